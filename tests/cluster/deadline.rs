//! What is dead is in no file after `storage.erase_within`, however little it is.

use std::time::Duration;

use ebb_tests::*;
use proto::v1::{self, DeleteMode, Props};

use crate::*;

const AGE: &str = "ebb_oldest_garbage_seconds";

fn within(nodes: usize, deadline: &str) -> Builder {
    Cluster::of(nodes).set("storage.erase_within", deadline)
}

/// More than the janitor compacts for the sake of a few keys.
async fn fill(bucket: &Bucket, megabytes: usize) {
    for first in (0..megabytes * 10).step_by(100) {
        let large = |number, put: &mut v1::PutRequest| {
            put.value = noise(1000 + number, 100_000).into();
            on_all_replicas(put);
        };
        bucket.load_with(first..first + 100, large).await;
    }
}

/// Stores an object with `content` in its value and metadata, and `name` in its key and a term.
async fn plant(
    bucket: &Bucket,
    (content, name): (&str, &str),
    way: &str,
    edit: impl FnOnce(&mut v1::PutRequest),
) -> String {
    let key = format!("{way}/{name}");
    let marked = |put: &mut v1::PutRequest| {
        put.indexes = vec![entry("who", text(&key))];
        put.metadata = [("note".to_owned(), content.to_owned())].into();
        edit(put);
    };
    bucket.try_put(&key, content, marked).await.unwrap();
    key
}

#[tokio::test]
async fn no_marker_outlasts_the_deadline_however_it_was_removed() {
    const DEADLINE: Duration = Duration::from_secs(30);
    const LIFE: i64 = 12;
    let (mut x, y) = pair(within(3, "30s"), within(1, "30s")).await;
    let records = x.client().create("t", Ttl::Sweeper.of(30 * DAY)).await;
    let [sessions, dropped, cut] = ["sessions", "dropped", "cut"].map(|name| records.sibling(name));
    sessions.update(Ttl::Backend.of(DAY)).await;
    fill(&records, 200).await;
    fill(&sessions, 60).await;
    let there = at_peer(&records, &y).await;
    eventually_eq!(there.census().await, [2000, 0, 0]);
    eventually_eq!(there.sibling("sessions").census().await, [600, 0, 0]);

    let (content, name, kept) = (tag(1), tag(2), tag(3));
    let (doomed, as_it_is) = ((&*content, &*name), on_all_replicas);
    plant(&records, (&kept, &kept), "kept", as_it_is).await;
    let deleted = plant(&records, doomed, "deleted", as_it_is).await;
    let erased = plant(&records, doomed, "erased", as_it_is).await;
    let purged = plant(&records, doomed, "purged", as_it_is).await;
    plant(&dropped, doomed, "dropped", as_it_is).await;
    plant(&cut, doomed, "cut", |put| aged(put, 20 * DAY)).await;
    let old_term = |put: &mut v1::PutRequest| put.indexes = vec![entry("who", text(&name))];
    let overwritten = plant(&records, (&content, "k"), "overwritten", old_term).await;
    let sibling =
        plant(&records, (&content, "k"), "sibling", |put| aged(put, 30 * DAY - LIFE)).await;
    records.put(&sibling, "younger").await;
    plant(&records, doomed, "own", |put| put.ttl = seconds(LIFE)).await;
    plant(&records, doomed, "swept", |put| aged(put, 30 * DAY - LIFE)).await;
    let last = plant(&sessions, doomed, "backend", |put| aged(put, DAY - LIFE)).await;
    let expired = now().plus(Duration::from_secs(LIFE.unsigned_abs()));
    eventually!(there.sibling("sessions").get(&last).await.found);
    for node in x.nodes.iter().chain(&y.nodes) {
        assert!(node.has_on_disk(content.as_bytes()) && node.has_on_disk(name.as_bytes()));
    }

    x.kill(&[2]).await;
    records.delete(&deleted).await;
    records.replace(&overwritten, "new").await;
    let by_term = |term: &str, purge| {
        let index = Some(having("who", text(term)));
        records.erase(move |erase, filter| (erase.purge, filter.index) = (purge, index))
    };
    let jobs = [by_term(&erased, false).await, by_term(&purged, true).await];
    dropped.drop_with(|_| {}).await;
    cut.try_update(Ttl::Sweeper.of(10 * DAY), |update| update.confirm_expiry = Some(1))
        .await
        .unwrap();
    until(now().max(expired).plus(DEADLINE)).await;
    assert_eq!(traces(x.nodes[..2].iter().chain(&y.nodes), &content), NO_FILE);
    assert!(x[2].has_on_disk(content.as_bytes()));

    x.start_all().await;
    for job in jobs {
        records.client.await_done(&job).await;
    }
    for bucket in [&records, &there] {
        eventually_eq!(bucket.sibling("").census().await, [2603, 0, 0]);
    }
    until(now().plus(DEADLINE)).await;
    for marker in [&content, &name] {
        assert_eq!(traces(x.nodes.iter().chain(&y.nodes), marker), NO_FILE);
    }
    assert!(x.nodes.iter().chain(&y.nodes).all(|node| node.has_on_disk(kept.as_bytes())));
    assert_eq!(records.values(&sibling).await, ["younger"]);
    assert_eq!(records.agreeing(0..2000, v1::ReplicaState::Live).await, 2000);
}

#[tokio::test]
async fn what_expired_under_a_ttl_that_was_raised_goes_without_the_job_of_that_change() {
    let cluster = within(1, "10s").set("node.roles", "gateway,vnode,aae,control").start().await;
    let bucket = cluster.client().create("t", Ttl::Sweeper.of(DAY)).await;
    bucket.try_put("expired", &tag(1), |put| aged(put, DAY - 3)).await.unwrap();
    bucket.put("alive", &tag(2)).await;
    eventually!(!bucket.get("expired").await.found);
    bucket.client.await_agreed(now().plus(Duration::from_secs(1))).await;
    bucket.try_update(Ttl::Sweeper.of(365 * DAY), |_| {}).await.unwrap();
    eventually_eq!(traces(&cluster.nodes, &tag(1)), NO_FILE);
    assert_eq!(bucket.values("alive").await, [tag(2)]);
    eventually_eq!(cluster[0].metric(AGE).await, 0.0);
}

#[tokio::test]
async fn a_store_with_no_garbage_is_never_rewritten() {
    let cluster = within(1, "10s").start().await;
    let archive = cluster.client().create("t", Ttl::Backend.of(DAY)).await;
    fill(&archive, 40).await;
    assert_eq!(cluster[0].metric(AGE).await, 0.0);
    let other = cluster.client().bucket("", "b");
    let scrub_after_an_overwrite = async |seed| {
        other.replace("k", &tag(seed)).await;
        other.replace("k", &tag(0)).await;
        eventually_eq!(traces(&cluster.nodes, &tag(seed)), NO_FILE);
        eventually_eq!(cluster[0].metric(AGE).await, 0.0);
        cluster[0].files_with(&noise(1000, 32))
    };
    // The load's own compactions come to an end.
    eventually!(scrub_after_an_overwrite(1).await == scrub_after_an_overwrite(2).await);
    assert!(cluster.metric("ebb_scrubbed_bytes_total").await < 1_000_000);
}

#[tokio::test]
async fn garbage_keeps_its_age_through_a_crash_and_shows_when_it_is_overdue() {
    let mut cluster = within(1, "1h").start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    bucket.put("k", &tag(1)).await;
    // A restart puts it in a table file. From memory, any flush would take it.
    cluster.kill_all();
    cluster.start_all().await;
    let bucket = bucket.via(cluster.client());
    // It frees no space, so the janitor leaves it.
    bucket.replace("k", &tag(2)).await;
    eventually!(cluster[0].metric(AGE).await > 10.0);
    assert!(cluster[0].has_on_disk(tag(1).as_bytes()));
    cluster.kill_all();
    cluster[0].set("storage.erase_within", "10s");
    cluster.start_all().await;
    eventually!(cluster[0].log().contains("vnode/ holds dead data beyond storage.erase_within"));
    eventually_eq!(cluster[0].metric(AGE).await, 0.0);
    assert_eq!(traces(&cluster.nodes, &tag(1)), NO_FILE);
    assert_eq!(cluster.client().status().await.blockers, []);
}

#[tokio::test]
async fn hints_notes_and_the_log_keep_nothing_for_those_who_are_away() {
    let (mut x, y) = pair(within(4, "10s"), within(1, "10s")).await;
    let records = x.client().create("t", deleting(DeleteMode::Immediate)).await;
    let (dropped, there) = (records.sibling("dropped"), at_peer(&records, &y).await);
    x.client().pause_peer("y", true).await;
    x.kill(&[3]).await;
    let (content, name) = (tag(1), tag(2));
    for number in 0..20 {
        plant(&records, (&content, "k"), &format!("erased/{number}"), |_| {}).await;
        plant(&dropped, (&content, &name), &number.to_string(), |_| {}).await;
    }
    records.load(0..100).await;
    eventually!(x.metric("ebb_hinted_members").await > 0 && x.metric("ebb_owed_members").await > 0);
    let erase = records.erase(|_, filter| filter.key_prefix = Some("erased/".into())).await;
    dropped.drop_with(|_| {}).await;
    for marker in [&content, &name] {
        eventually_eq!(traces(&x.nodes, marker), NO_FILE);
    }

    x.start_all().await;
    x.client().pause_peer("y", false).await;
    records.client.await_done(&erase).await;
    eventually_eq!(records.agreeing(0..100, v1::ReplicaState::Live).await, 100);
    for bucket in [&records, &there] {
        eventually_eq!(bucket.sibling("").census().await, [100, 0, 0]);
    }
}

#[tokio::test]
async fn an_old_copy_goes_by_the_deadline_though_its_refill_waits() {
    let (mut cluster, dead) = (within(3, "10s").start().await, tag(1));
    let bucket = cluster.client().create("t", Props::default()).await;
    bucket.try_put("k", &dead, on_all_replicas).await.unwrap();
    cluster.kill(&[2]).await;
    cluster[2].save_copy("vnode");
    cluster.start_all().await;
    bucket.delete("k").await;
    eventually_eq!(bucket.states("k").await, [v1::ReplicaState::Absent; 3]);
    cluster.kill(&[1, 2]).await;
    cluster[2].restore_copy("vnode");
    cluster.start(&[2]).await;
    assert!(cluster[2].log().contains("setting it aside"));
    eventually_eq!(traces([&cluster[2]], &dead), NO_FILE);
    assert!(!cluster[2].log().contains("has been refilled"));
}
