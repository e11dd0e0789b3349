//! A data directory of each format opens, whole. `fixtures/README.md` says how they were made.

use ebb_tests::*;
use proto::v1::{JobState, ReplicaState};

use crate::*;

async fn check_objects(cluster: &Cluster) {
    let records = cluster.client().bucket("records", "b");
    assert_eq!(
        (records.values("siblings").await, records.census().await),
        (vec!["one".to_owned(), "two".to_owned()], [2, 0, 1])
    );
    let dated = &records.get("dated").await.siblings[0];
    assert_eq!(
        (dated.last_modified.unwrap().seconds, &*dated.content_type, &*dated.metadata["by"]),
        (1_577_836_800, "text/plain", "fixture")
    );
    assert_eq!(at(dated.expires_at).since(at(dated.last_modified)).as_secs(), 36_500 * DAY as u64);
    assert_eq!(records.query("colour", |query| query.equals = text("red")).await, ["dated"]);
    assert_eq!(records.query("size", |query| query.from = number(-10)).await, ["dated"]);
    assert_eq!(records.states("deleted").await, [ReplicaState::Tombstone]);
    assert_eq!(records.sibling("dropped").keys().await, ["after"]);
    assert_eq!(records.sibling("expiring").values("k").await, ["v"]);
}

async fn check_own_state(cluster: &Cluster) {
    let jobs = cluster
        .client()
        .jobs()
        .list_jobs(proto::v1::ListJobsRequest::default())
        .await
        .unwrap()
        .into_inner()
        .jobs;
    assert!(
        jobs.iter()
            .any(|job| job.purge && job.state() == JobState::Done && job.reason == "fixture")
    );
    assert_eq!(
        cluster[0].metric("ebb_aae_rebuilds_total").await,
        0.0,
        "the AAE store did not open"
    );
}

#[tokio::test]
async fn a_format_1_directory_opens() {
    let mut cluster = Cluster::of(1).set("aae.rebuild_interval", "100years").stopped();
    unpack("format-1", &cluster[0].dir).await;
    cluster.start_all().await;

    check_objects(&cluster).await;
    check_own_state(&cluster).await;
}

#[tokio::test]
async fn a_format_2_directory_opens_and_its_backup_is_restored() {
    let mut cluster = Cluster::of(1).set("aae.rebuild_interval", "100years").stopped();
    unpack("format-2", cluster.dir()).await;
    cluster[0].dir = cluster.dir().join("n1");
    cluster.start_all().await;
    let (mut restored, backups) = (Cluster::of(1).stopped(), cluster.dir().join("backups"));
    let source = format!("{0}/first --ledger {0}", backups.display());
    restore_into(&restored, &cluster, &source).await.ok();
    restored.start_all().await;

    for cluster in [&cluster, &restored] {
        check_objects(cluster).await;
        let records = cluster.client().bucket("records", "held");
        assert_eq!(records.get("k").await.siblings[0].holds, ["case"]);
        assert_eq!(
            records.sibling("expiring").get("k").await.siblings[0].ttl,
            seconds(36_000 * DAY)
        );
        assert_eq!(records.sibling("purged").census().await, [0; 3]);
    }
    check_own_state(&cluster).await;
    let (client, dropped) = (cluster.client(), cluster.client().bucket("records", "dropped"));
    assert!(client.trail().await.is_ok());
    client.try_undo(&dropped.props().await.undo_windows[0].job_id).await.unwrap();
    eventually_eq!(dropped.keys().await, ["after", "before"]);
    dropped.sibling("fed").delete("watched").await;
    let events = client.reader("removals").take(2).await;
    assert_eq!(Vec::from_iter(events.iter().map(|it| &it.metadata["path"])), ["gone", "watched"]);
}
