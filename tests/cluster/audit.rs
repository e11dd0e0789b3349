//! The audit trail.

use ebb_tests::*;
use futures::stream::{self, StreamExt};
use kv_core::cluster::audit::Event;
use kv_core::layout::keys;
use kv_store::{Batch, Db, FamilySpec, Flow, LocalDisk, LogDamage};
use proto::v1::{self, Props};
use serde_json::{Value, json};

use crate::*;

fn control_store(node: &Process) -> Db {
    let (disk, specs) =
        (LocalDisk::shared(16 << 20, false), ["log", "audit"].map(FamilySpec::named));
    Db::open(&disk, &node.dir.join("control"), &specs, LogDamage::LosesTheRest).unwrap()
}

fn stored(node: &Process) -> Vec<Event> {
    let mut events = Vec::new();
    let keep = |_: &[u8], json: &[u8]| {
        events.push(Db::parse_json(json)?);
        Ok(Flow::Continue)
    };
    control_store(node).scan(&["audit"], &keys::everything(), keep).unwrap();
    events
}

async fn find(client: &Client, call: &str, outcome: &str) -> Vec<Event> {
    let events = client.trail().await.unwrap().into_iter();
    events.filter(|event| event.call == call && event.outcome == outcome).collect()
}

async fn listed(cluster: &Cluster, flags: &str) -> Vec<Value> {
    let page = cluster.ebb(&format!("audit list --output json {flags}")).await.json();
    page["events"].as_array().unwrap().clone()
}

#[tokio::test]
async fn changes_and_drops_are_recorded_with_their_values_reasons_and_counts() {
    let cluster = Cluster::of(1).start().await;
    let bucket = cluster.client().create("t", Ttl::Sweeper.of(30 * DAY)).await;
    bucket.load_with(0..50, |at, put| aged(put, if at < 8 { 20 * DAY } else { 0 })).await;
    cluster.ebb("bucket update t/b --sweeper-object-ttl 7d --validate-only").await.ok();
    cluster
        .ebb("bucket update t/b --sweeper-object-ttl 7d --yes --reason policy --wait")
        .await
        .ok();
    cluster.ebb("bucket drop t/b --yes --reason closed --wait").await.ok();
    cluster.ebb("bucket drop t/other --yes").await.ok();

    let events = listed(&cluster, "--bucket t/b").await;
    let calls = events.iter().map(|event| event["call"].as_str().unwrap());
    let expected = ["CreateType", "UpdateBucket", "UpdateBucket", "DropBucket", "DropBucket"];
    assert_eq!(Vec::from_iter(calls), expected);
    let said = |event: &Value| json!(["reason", "before", "after", "counts"].map(|it| &event[it]));
    let ttl = |days| json!({"sweeper_object_ttl": days});
    assert_eq!(said(&events[1]), json!(["policy", ttl("30d"), ttl("7d"), {"expired": 8}]));
    assert_eq!(said(&events[3]), json!(["closed", {}, {}, {"dropped": 42}]));
    let drop = bucket.client.job(events[3]["job_id"].as_str().unwrap()).await;
    assert_eq!((drop.changed, &*drop.reason), (42, "closed"));

    let time = events[3]["at"].as_str().unwrap();
    assert_eq!(listed(&cluster, &format!("--kind DROP --from {time}")).await[0], events[3]);
    assert!(listed(&cluster, &format!("--kind drop --before {time}")).await.is_empty());
    assert!(listed(&cluster, "--actor nobody").await.is_empty());
    assert!(listed(&cluster, "--bucket b").await.is_empty());
    assert!(cluster.ebb("audit list").await.ok().contains("sweeper_object_ttl=30d->7d expired=8"));
    cluster.ebb("audit list --kind drops").await.fails(2, "the kinds are");
    let page = cluster.grpcurl("Audit/ListEvents", json!({"page_size": 1})).await.json();
    assert!(page["events"][0]["details"]["formed"].is_string(), "{page}");
}

#[tokio::test]
async fn a_denied_call_is_recorded_and_a_stranger_writes_no_text() {
    let mut cluster = Cluster::of(1).secured_by(&Authority::named("ca")).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    for token in [Some(READER), Some(TENANT), None, None] {
        let theirs = bucket.via(cluster[0].client_with(token));
        theirs.try_drop(|drop| drop.reason = "why not".to_owned()).await.unwrap_err();
    }
    assert!(cluster[0].terminate().await.success());
    cluster.start_all().await;

    let denied = find(&cluster.client(), "DropBucket", "denied").await;
    let calls = denied.iter().flat_map(|it| {
        vec![
            format!("{}: {}/{} {}", it.actor, it.bucket_type, it.bucket, it.reason);
            it.counts["calls"] as usize
        ]
    });
    assert_eq!(
        Vec::from_iter(calls),
        ["report: t/b why not", "tenant: t/b why not", ": / ", ": / "]
    );
    assert_eq!(find(&cluster.client(), "CreateType", "accepted").await[0].actor, "operator");
}

#[tokio::test]
async fn a_peer_records_what_it_was_made_to_do() {
    let (east, west) = tokio::join!(Cluster::of(1).start(), Cluster::of(1).start());
    let (bucket, theirs) = (east.client().create("t", Ttl::Sweeper.of(DAY)).await, west.client());
    bucket.client.add_peer("west", west.addresses()).await;
    bucket.client.await_done(&bucket.update(Ttl::Sweeper.of(2 * DAY)).await.job_id).await;
    let erase = bucket.erase(|erase, _| erase.reason = "old".to_owned()).await;
    bucket.client.await_done(&erase).await;

    let updates = find(&theirs, "UpdateBucket", "accepted").await;
    assert!(
        updates.iter().any(|it| it.after.get("sweeper_object_ttl").is_some_and(|to| to == "2d"))
    );
    let part = &find(&theirs, "EraseKeys", "accepted").await[0];
    assert!(part.actor.starts_with("peer ") && part.reason.contains("old"), "{part:?}");
    assert_eq!(find(&theirs, "EraseKeys", "done").await[0].actor, part.actor);

    bucket.client.full_sync("west").await;
    eventually_eq!(find(&bucket.client, "FullSync", "done").await.len(), 1);
    bucket.client.pause_peer("west", true).await;
    east.ebb("peer remove west --yes").await.ok();
    for call in ["AddPeer", "PausePeer", "RemovePeer"] {
        assert_eq!(find(&bucket.client, call, "accepted").await[0].details["peer"], "west");
    }
}

#[tokio::test]
async fn a_member_that_starts_from_a_snapshot_gets_every_event() {
    let mut cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    cluster.kill(&[2]).await;
    let job_id = &bucket.erase(|_, _| {}).await;
    let pause = async |_| {
        let request = v1::PauseJobRequest { job_id: job_id.clone() };
        bucket.client.jobs().pause_job(request).await.unwrap();
    };
    // The leader keeps the last 512 entries before a snapshot.
    stream::iter(0..1200).for_each_concurrent(32, pause).await;
    cluster[2].wipe("control");
    cluster.start_all().await;
    eventually!(cluster.client().status().await.members.iter().all(|member| member.voter));
    let trail = cluster.client().trail().await.unwrap();
    cluster.ebb("audit verify").await.ok();
    cluster.kill_all();
    assert!(trail.len() > 1200 && stored(&cluster[2]) == trail);
}

#[tokio::test]
async fn a_changed_event_fails_the_chain_in_a_store_and_in_a_backup() {
    let mut cluster = Cluster::of(1).start().await;
    cluster.ebb("bucket drop b --yes --reason mistake --wait").await.ok();
    cluster.ebb("backup create backup --wait").await.ok();
    let ends = cluster.ebb("audit verify --output json").await.json();
    let hash = ends["latest"]["hash"].as_str().unwrap();
    cluster.ebb(&format!("audit verify --through {hash}")).await.ok();
    cluster.ebb(&format!("audit verify --through {}", "0".repeat(64))).await.fails(5, "no event");

    let file = files_with(&cluster.dir().join("backup"), "mistake").remove(0);
    let intact = std::fs::read(&file).unwrap();
    std::fs::write(&file, &intact[..intact.len() - 1]).unwrap();
    cluster.ebb("backup verify backup").await.fails(2, "is damaged");

    // A restart makes the events of the log again, so this one comes from before the log.
    std::fs::write(&file, intact).unwrap();
    let mut restored = Cluster::of(1).stopped();
    let into = restored.dir().display().to_string();
    cluster.ebb(&format!("backup restore backup --data-dir {into}")).await.ok();
    cluster.kill_all();
    let mut event = stored(&restored[0]).into_iter().find(|it| it.kind == "drop").unwrap();
    event.reason = "planned".to_owned();
    let mut batch = Batch::default();
    batch.put_json("audit", &event.sequence.to_be_bytes(), &event);
    control_store(&restored[0]).prepare(&batch).unwrap();
    restored.start_all().await;
    restored
        .ebb("audit verify")
        .await
        .fails(5, &format!("event {} has been changed", event.sequence));

    restored.ebb("backup create backup --wait").await.ok();
    restored.ebb("backup verify backup").await.fails(5, "can be restored");
    restored.ebb("backup restore backup --data-dir again").await.ok();
}

#[tokio::test]
async fn a_restored_member_that_has_lost_the_trail_forms_no_cluster() {
    let mut cluster = Cluster::of(1).start().await;
    cluster.ebb("backup create backup --wait").await.ok();
    let mut restored = Cluster::of(1).stopped();
    let into = restored.dir().display().to_string();
    cluster.ebb(&format!("backup restore backup --data-dir {into}")).await.ok();
    cluster.kill_all();
    restored[0].wipe("control");
    restored[0].spawn();
    eventually!(restored[0].log().contains("has lost the backup's audit trail"));
    assert!(!restored[0].is_ready().await);
}

#[tokio::test]
async fn a_denial_is_recorded_once_through_a_lost_quorum_and_not_by_a_wrong_clock() {
    let mut cluster = Cluster::of(3).secured_by(&Authority::named("ca")).start().await;
    let stranger = cluster[0].client_with(None).bucket("default", "b");
    [1, 2].into_iter().for_each(|node| cluster[node].pause());
    stranger.try_drop(|_| {}).await.unwrap_err();
    // It takes as long to give up as the gateway's first attempt does.
    let given_up = cluster.client().audit().list_events(v1::ListEventsRequest::default()).await;
    assert_eq!(reason(given_up), "NO_LEADER");
    [1, 2].into_iter().for_each(|node| cluster[node].resume());
    eventually!(cluster.client().trail().await.is_ok());

    cluster[0].set_clock("1000d");
    eventually!(!cluster[0].is_ready().await);
    stranger.try_erase(v1::ChangeMethod::Job, |_, _| {}).await.unwrap_err();
    let client = cluster.client_at(1);
    let has_erase = |events: Vec<Event>| events.iter().any(|event| event.kind == "erase");
    eventually!(client.trail().await.is_ok_and(has_erase));
    assert!(find(&client, "EraseKeys", "denied").await[0].at <= now());
    assert_eq!(find(&client, "DropBucket", "denied").await.len(), 1);
}

#[tokio::test]
async fn clocks_that_run_ahead_do_not_take_the_trail_at_once() {
    let mut cluster = Cluster::of(1).start().await;
    cluster.client().create("t", Props::default()).await;
    cluster[0].set_clock("3000d");
    let ahead = now().plus(std::time::Duration::from_secs(3000 * DAY.unsigned_abs() + 3));
    cluster.client().await_agreed(ahead).await;
    assert!(cluster[0].terminate().await.success());
    cluster.start_all().await;
    cluster.client().await_agreed(ahead.plus(std::time::Duration::from_secs(6))).await;
    assert_eq!(find(&cluster.client(), "CreateType", "accepted").await.len(), 1);
}

#[tokio::test]
async fn a_restored_cluster_carries_the_chain_on_and_gives_it_to_new_members() {
    let mut cluster = Cluster::of(1).start().await;
    cluster.ebb("bucket drop b --yes --wait").await.ok();
    cluster.ebb("backup create backup --wait").await.ok();
    let mut before = cluster.client().trail().await.unwrap();
    assert_eq!(before.pop().unwrap().outcome, "done", "the backup's own end comes after it");
    let mut restored = Cluster::of(1).stopped();
    let into = restored.dir().display().to_string();
    cluster.ebb(&format!("backup restore backup --data-dir {into}")).await.ok();
    cluster.kill_all();

    restored.start_all().await;
    restored.join(&["n2"]).await;
    let after = restored.client().trail().await.unwrap();
    assert!(after.starts_with(&before) && after[before.len()].details.contains_key("backup"));
    assert!(restored[1].terminate().await.success());
    assert!(stored(&restored[1]).starts_with(&before));
}

#[tokio::test]
async fn events_go_when_their_retention_is_over() {
    let mut cluster = Cluster::of(1).set("audit.retention", "10s").start().await;
    cluster.client().create("t", Props::default()).await;
    let created = find(&cluster.client(), "CreateType", "accepted").await[0].at;
    eventually!(find(&cluster.client(), "CreateType", "accepted").await.is_empty());
    assert!(now().since(created).as_secs() >= 10);
    cluster.ebb("audit verify").await.ok();
    assert!(cluster[0].terminate().await.success());
    assert!(stored(&cluster[0]).iter().all(|event| event.call.is_empty()));
}
