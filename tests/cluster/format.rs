//! A data directory of format 1 opens, whole. `fixtures/README.md` says how it was made.

use ebb_tests::*;
use proto::v1::{JobState, ReplicaState};

use crate::*;

#[tokio::test]
async fn a_format_1_directory_opens() {
    let mut cluster = Cluster::of(1).set("aae.rebuild_interval", "100years").stopped();
    unpack("format-1", &cluster[0].dir).await;
    cluster.start_all().await;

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
