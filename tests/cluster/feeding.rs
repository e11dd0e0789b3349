//! No event is lost to a crash, a lost disk, a transfer, a peer or a restore.

use std::collections::BTreeSet;

use ebb_tests::*;
use proto::v1::EventCause::{Deleted, Dropped, Expired};
use proto::v1::{self, Props};

use crate::feeds::{so_far, store, told};
use crate::*;

/// Reads until there is an event for each of these keys, and checks that repeats have their ids.
async fn expect(reader: &mut Reader, keys: std::ops::Range<usize>) {
    let wanted = BTreeSet::from_iter(keys.map(key));
    let of = |events: &[v1::FeedEvent]| BTreeSet::from_iter(events.iter().map(|it| it.key.clone()));
    let events = reader.until(|events| of(events).is_superset(&wanted)).await;
    assert_eq!(BTreeSet::from_iter(events.iter().map(|it| &it.id)).len(), of(&events).len());
}

#[tokio::test]
async fn events_outlast_a_kill_lost_disks_and_the_departure_of_their_nodes() {
    let mut cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    let mut reader = bucket.feed("f").await;
    bucket.load(0..900).await;
    cluster.kill(&[2]).await;
    bucket.delete_all(0..300).await;
    expect(&mut reader, 0..300).await;
    bucket.delete_all(300..600).await;
    cluster.kill_all();
    cluster.start_all().await;
    bucket.delete_all(600..900).await;
    cluster.kill(&[1]).await;
    cluster[1].wipe("vnode");
    cluster.start(&[1]).await;
    eventually_eq!(bucket.client.ready_members().await.len(), 3);

    let lone = cluster.client().create("lone", Props { n_val: Some(1), ..Props::default() }).await;
    let mut of_lone = lone.feed("lone").await;
    lone.load(0..300).await;
    lone.load_with(300..600, |number, put| put.ttl = seconds(1 + number as i64 % 9)).await;
    cluster.join(&["n4"]).await;
    lone.delete_all(0..150).await;
    bucket.client.await_done(&bucket.client.change_members(&["n3"], &[], None).await).await;
    cluster[2].kill();
    lone.delete_all(150..300).await;
    expect(&mut of_lone, 0..600).await;
    expect(&mut bucket.client.reader("f"), 0..900).await;
}

#[tokio::test]
async fn a_change_at_a_peer_is_reported_and_a_touch_there_is_waited_for() {
    let (x, y) = pair(Cluster::of(1), Cluster::of(1)).await;
    let here = x.client().create("t", Props::default()).await;
    let (there, mut reader) = (at_peer(&here, &y).await, here.feed("f").await);
    store(&here, "deleted", "deleted", |_| {}).await;
    store(&here, "touched", "touched", |put| put.ttl = seconds(10)).await;
    let first_deadline = now().plus(Duration::from_secs(10));
    eventually_eq!(there.census().await[0], 2);
    there.delete("deleted").await;
    assert_eq!(told(&reader.take(1).await), [("deleted", Deleted)]);

    y.client().pause_peer("x", true).await;
    let keep_alive = async {
        loop {
            assert!(there.touch("touched").await.found);
            until(now().plus(Duration::from_millis(200))).await;
        }
    };
    let quiet = async {
        here.client.await_agreed(first_deadline.plus(Duration::from_secs(4))).await;
        assert!(!here.get("touched").await.found);
        y.client().pause_peer("x", false).await;
        so_far(&mut reader, &here).await
    };
    tokio::select! { () = keep_alive => {}, events = quiet => assert_eq!(told(&events), []) }
    assert_eq!(told(&reader.take(1).await), [("touched", Expired)]);
    assert_eq!(y.client().status().await.feeds, [], "a feed belongs to one cluster");
}

#[tokio::test]
async fn an_event_that_waits_reaches_a_replica_that_was_away_for_the_whole_life_of_its_value() {
    let x = Cluster::of(3).set("node.roles", "gateway,vnode,aae,control,repl");
    let (mut x, y) = pair(x.member("s", &[("node.roles", "sweeper")]), Cluster::of(1)).await;
    let bucket = x.client().create("t", Props::default()).await;
    let mut reader = bucket.feed("f").await;
    at_peer(&bucket, &y).await;
    y.client().pause_peer("x", true).await;
    // With no sweeper, nothing is published.
    x.kill(&[2, 3]).await;
    store(&bucket, "brief", "brief", |put| put.ttl = seconds(1)).await;
    store(&bucket, "removed", "removed", |_| {}).await;
    bucket.delete("removed").await;
    bucket.client.await_agreed(now().plus(Duration::from_secs(1))).await;
    x.start(&[2]).await;
    let is_whole = |it: &v1::Member| it.name == "s" || (it.ready && it.owes.is_empty());
    eventually!(bucket.client.status().await.members.iter().all(is_whole));
    x.kill(&[0, 1]).await;
    [0, 1].into_iter().for_each(|node| x[node].wipe("vnode"));
    x.start(&[0, 1, 3]).await;
    y.client().pause_peer("x", false).await;
    assert_eq!(told(&reader.take(2).await), [("brief", Expired), ("removed", Deleted)]);
}

#[tokio::test]
async fn a_write_that_a_drop_takes_as_it_arrives_is_reported_without_its_coordinator() {
    // A drop is dated this far ahead.
    let mut cluster = Cluster::of(3).set("cluster.max_clock_offset", "10s").start().await;
    let bucket = cluster[1].client().create("t", Props::default()).await;
    let (mut reader, at_first) = (bucket.feed("f").await, bucket.via(cluster[0].client()));
    store(&bucket, "early", "early", on_all_replicas).await;
    let write = async {
        for node in 0..3 {
            eventually!(!bucket.via(cluster[node].client()).get("early").await.found);
        }
        store(&at_first, "late", "late", on_all_replicas).await;
        assert!(!at_first.get("late").await.found, "the write came after the drop's date");
    };
    tokio::select! { () = write => {}, _ = bucket.drop_with(|_| {}) => panic!("no time to write") }
    cluster.kill(&[0]).await;
    cluster[0].wipe("vnode");
    cluster.start(&[0]).await;
    assert_eq!(told(&reader.take(2).await), [("early", Dropped), ("late", Dropped)]);
}

#[tokio::test]
async fn a_restored_cluster_has_its_feeds_and_tells_their_readers_of_the_gap() {
    let old = Cluster::of(1).start().await;
    let bucket = old.client().create("t", Props::default()).await;
    let mut reader = bucket.feed("f").await;
    store(&bucket, "k", "k", |_| {}).await;
    so_far(&mut reader, &bucket).await;
    let directory = old.dir().join("backup").display().to_string();
    let request = v1::BackupRequest { directory: directory.clone(), ..Default::default() };
    let backup = bucket.client.cluster().backup(request).await.unwrap().into_inner();
    bucket.client.await_done(&backup.job_id).await;
    let mut new = Cluster::of(1).stopped();
    restore_into(&new, &old, &directory).await.ok();
    new.start_all().await;

    let bucket = bucket.via(new.client());
    let mut anew = bucket.feed("f").await;
    reader.0.client = new.client().0;
    assert_eq!(reason(reader.try_ack().await), "INVALID_ARGUMENT");
    for reader in [&mut reader, &mut anew] {
        assert!(reader.try_read(0).await.unwrap().gap.unwrap().reason.contains("restored"));
    }
    bucket.drop_with(|_| {}).await;
    reader.until(|events| events.iter().any(|event| event.key == "k")).await;
}

/// Reads past the gap that a reader is owed, and acknowledges it.
async fn cross_the_gap(reader: &mut Reader) {
    eventually!(reader.try_read(0).await.is_ok_and(|read| read.gap.is_some()));
    reader.try_ack().await.unwrap();
}

#[tokio::test]
async fn a_feed_goes_on_after_its_clock_is_rewound() {
    let mut cluster = Cluster::of(1).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    let mut reader = bucket.feed("f").await;
    cluster[0].kill();
    cluster[0].set_clock("365d");
    cluster.start_all().await;
    bucket.load(0..20).await;
    bucket.load_with(20..30, |_, put| put.ttl = seconds(20)).await;
    bucket.delete_all(0..10).await;
    expect(&mut reader, 0..10).await;
    cluster[0].kill();
    cluster[0].set_clock("0s");
    cluster.start_all().await;
    cluster.ebb("cluster rewind --yes").await.ok();
    eventually!(bucket.try_put("lasting", "v", |_| {}).await.is_ok());

    cross_the_gap(&mut reader).await;
    bucket.delete_all(10..20).await;
    expect(&mut reader, 10..30).await;
    reader.try_ack().await.unwrap();
    eventually_eq!(bucket.client.status().await.feeds[0].waiting_events, 0);
}

#[tokio::test]
async fn a_feed_goes_on_after_a_recovery_from_one_survivor() {
    let mut cluster = Cluster::of(3).start().await;
    let bucket = cluster.client_at(0).create("t", Props::default()).await;
    let mut reader = bucket.feed("f").await;
    bucket.load_with(0..30, |_, put| on_all_replicas(put)).await;
    bucket.delete_all(0..10).await;
    expect(&mut reader, 0..10).await;
    cluster.kill_all();
    [1, 2].into_iter().for_each(|lost| cluster[lost].wipe(""));
    cluster.ebb("cluster recover --data-dir n1 --yes").await.ok();
    cluster.start_all().await;

    cross_the_gap(&mut reader).await;
    eventually_eq!(bucket.client.ready_members().await.len(), 3);
    bucket.delete_all(10..20).await;
    bucket.drop_with(|_| {}).await;
    expect(&mut reader, 10..30).await;
}

#[tokio::test]
async fn the_example_deletes_files_as_their_records_expire_though_it_is_killed() {
    const FILES: usize = 2000;
    let cluster = Cluster::of(1).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    let (files, python) = (cluster.dir().join("files"), Python::install(cluster.dir()).await);
    std::fs::create_dir(&files).unwrap();
    let start = || {
        let example = python.command(&["remove_files.py", &cluster[0].public, "uploads"]);
        let mut example = tokio::process::Command::from(example);
        example.arg(&files).kill_on_drop(true).spawn().unwrap()
    };

    bucket.feed("uploads").await;
    (0..=FILES).for_each(|number| std::fs::write(files.join(key(number)), "").unwrap());
    std::fs::write(cluster.dir().join("outside"), "").unwrap();
    store(&bucket, "stray", "../outside", |put| put.ttl = seconds(1)).await;
    store(&bucket, "stays", &key(FILES), |_| {}).await;
    let mut example = start();
    let upload = |number: usize, put: &mut v1::PutRequest| {
        (put.ttl, put.metadata) =
            (seconds(1 + number as i64 % 6), [("path".to_owned(), key(number))].into())
    };
    bucket.load_with(0..FILES, upload).await;
    eventually!(files_under(&files).len() <= FILES);
    example.kill().await.unwrap();
    let _example = start();
    eventually_eq!(files_under(&files), [files.join(key(FILES))]);
    eventually_eq!(bucket.client.status().await.feeds[0].waiting_events, 0);
    assert!(cluster.dir().join("outside").exists());
}
