//! Trees, exchanges, rebuilds and refills. No client read does the repair here.

use ebb_tests::*;
use proto::v1::{self, DeleteMode, Props, ReplicaState};

use crate::*;

#[tokio::test]
async fn wiped_stores_heal() {
    let mut cluster = Cluster::of(4).set("cluster.ring_size", "16").start().await;
    let bucket = cluster.client().create("t", deleting(DeleteMode::Keep)).await;
    let excluded = cluster.client().create("excluded", Ttl::Backend.of(DAY)).await;
    for bucket in [&bucket, &excluded] {
        bucket.load_with(0..1000, |_, put| on_all_replicas(put)).await;
    }
    bucket.delete_all(900..1000).await;
    let root = async |cluster: &Cluster| cluster.client().root(3).await.unwrap();
    let before = root(&cluster).await;

    for stores in [&["vnode"][..], &["aae"], &["vnode", "aae"], &[""]] {
        cluster.kill(&[1]).await;
        stores.iter().for_each(|store| cluster[1].wipe(store));
        cluster.start(&[1]).await;
        assert_eq!(bucket.census().await, [900, 0, 100], "an empty store counts in no fold");
        cluster.await_views().await;
        assert_eq!(bucket.agreeing(0..900, ReplicaState::Live).await, 900);
        assert_eq!(bucket.agreeing(900..1000, ReplicaState::Tombstone).await, 100);
        assert_eq!(excluded.agreeing(0..1000, ReplicaState::Live).await, 1000);
        eventually!(cluster[1].metric("ebb_aae_rebuilds_total").await >= 1.0);
        cluster.await_exchanges().await;
        assert!(root(&cluster).await == before);
        assert_eq!(cluster.metric("ebb_repairs_total").await, 0);
    }
    // The member that lost its Raft log votes again, under a new id.
    cluster.kill(&[0]).await;
    eventually!(cluster.client().try_create("after", Props::default()).await.is_ok());
}

#[tokio::test]
async fn writes_go_on_while_the_aae_service_is_stopped() {
    let store = [("node.roles", "gateway,vnode,sweeper,control"), ("storage.log_max", "64KiB")];
    let builder = Cluster::of(2).member("n3", &store);
    let mut cluster =
        builder.member("n3-aae", &[("node.roles", "aae"), ("aae.vnode", "n3")]).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    eventually!(cluster[3].metric("ebb_aae_rebuilds_total").await == 1.0);
    let mut loaded = 0;
    for (count, rebuilds) in [(100, 0.0), (10_000, 1.0)] {
        cluster.kill(&[3]).await;
        bucket.load_with(loaded..loaded + count, |_, put| on_all_replicas(put)).await;
        loaded += count;
        assert_eq!(bucket.census().await, [loaded as u64, 0, 0]);
        bucket.client.await_settled().await;
        assert!((1.0..=65_536.0).contains(&cluster[2].metric("ebb_log_bytes").await));

        cluster.start_all().await;
        eventually!(
            cluster[3].metric("ebb_aae_rebuilds_total").await == rebuilds
                && cluster[2].metric("ebb_log_bytes").await == 0.0
        );
        assert_eq!(bucket.census().await, [loaded as u64, 0, 0]);
    }
    // The store that was behind gives the heads of its own partitions, at least.
    cluster.kill(&[0]).await;
    let before = cluster[3].metric("ebb_fold_examined_total").await;
    assert_eq!(bucket.via(cluster.client()).census().await, [loaded as u64, 0, 0]);
    assert!(cluster[3].metric("ebb_fold_examined_total").await - before > loaded as f64 / 4.0);
}

#[tokio::test]
async fn expiry_and_a_rebuild_cause_no_repair() {
    const EXPIRING: usize = 100_000;
    let mut cluster = Cluster::of(3).start().await;
    let swept = cluster.client().create("swept", Props::default()).await;
    let compacted = cluster.client().create("compacted", Props::default()).await;
    let old = |_, put: &mut _| {
        aged(put, 2 * DAY);
        on_all_replicas(put);
    };
    swept.load_with(0..EXPIRING, old).await;
    compacted.load_with(0..5000, old).await;
    let repairs = async |cluster: &Cluster, nodes: &[usize]| {
        let mut sum = 0.0;
        for &node in nodes {
            sum += cluster[node].metric("ebb_repairs_total").await;
        }
        sum
    };
    let before = repairs(&cluster, &[0, 1]).await;

    // The third node misses the expiry and one live write; the second rebuilds its trees.
    cluster.kill(&[2]).await;
    let job = swept.update(Ttl::Sweeper.of(DAY)).await.job_id;
    compacted.update(Ttl::Backend.of(DAY)).await;
    swept.put("live", "v").await;
    swept.client.await_blocked(&job, "n3").await;
    assert_eq!(repairs(&cluster, &[0, 1]).await, before);
    cluster.start_all().await;
    let before = repairs(&cluster, &[0]).await;
    cluster.kill(&[1]).await;
    cluster[1].wipe("aae");
    cluster.start_all().await;

    assert_eq!(swept.client.await_done(&job).await.changed, EXPIRING as u64);
    eventually_eq!(swept.states("live").await, [ReplicaState::Live; 3]);
    eventually_eq!((swept.census().await, compacted.census().await), ([1, 0, 0], [0, 0, 0]));
    cluster.await_exchanges().await;
    assert_eq!(cluster[1].metric("ebb_aae_rebuilds_total").await, 1.0);
    assert!(
        repairs(&cluster, &[0, 1, 2]).await - before <= 1.0,
        "only the live write may need one"
    );
    eventually_eq!(swept.agreeing(0..1000, ReplicaState::Absent).await, 1000);
}

#[tokio::test]
async fn exchanges_repair_each_missed_key_once_and_leave_excluded_buckets_alone() {
    let run = async |rebuild_interval| {
        let mut cluster =
            Cluster::of(3).set("aae.rebuild_interval", rebuild_interval).start().await;
        let client = cluster.client();
        let excluded = Props { aae_tree_exclude: Some(true), ..Props::default() };
        let (plain, own) =
            (client.create("t", Props::default()).await, client.bucket("default", "own"));
        own.update(excluded.clone()).await;
        let buckets =
            [plain, client.bucket("default", "b"), own, client.create("x", excluded).await];
        cluster.kill(&[2]).await;
        for bucket in &buckets {
            bucket.load(0..500).await;
        }
        cluster.lose_notes().await;
        cluster.start_all().await;
        for bucket in &buckets[..2] {
            eventually_eq!(bucket.agreeing(0..500, ReplicaState::Live).await, 500);
        }
        cluster.await_exchanges().await;
        assert_eq!(cluster.metric("ebb_repairs_total").await, 1000);
        for bucket in &buckets[2..] {
            assert_eq!(bucket.agreeing(0..500, ReplicaState::Live).await, 0);
        }
        buckets[2].update(Props { aae_tree_exclude: Some(false), ..Props::default() }).await;
        eventually_eq!(buckets[2].agreeing(0..500, ReplicaState::Live).await, 500);
        assert_eq!(cluster.metric("ebb_repairs_total").await, 1500);
    };
    tokio::join!(run("14d"), run("3s"));
}

#[tokio::test]
async fn a_scheduled_rebuild_finds_what_a_store_lost_silently() {
    let mut cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    bucket.load_with(0..200, |_, put| on_all_replicas(put)).await;
    cluster.await_exchanges().await;
    assert!(cluster[2].terminate().await.success());
    cluster[2].lose("main", None);
    cluster.start_all().await;
    cluster.await_exchanges().await;
    assert_eq!(bucket.agreeing(0..200, ReplicaState::Live).await, 0, "the trees cannot know yet");

    cluster.kill(&[2]).await;
    cluster[2].set("aae.rebuild_interval", "4s");
    cluster.start_all().await;
    eventually_eq!(bucket.agreeing(0..200, ReplicaState::Live).await, 200);
}

#[tokio::test]
async fn a_repair_job_mends_the_range_that_it_is_given() {
    let mut cluster = Cluster::of(3).without_exchanges().start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    cluster.kill(&[2]).await;
    bucket.load_with(0..3000, |number, put| aged(put, (number as i64 / 1000) * DAY + HOUR)).await;
    cluster.lose_notes().await;
    cluster.start_all().await;
    for (older_than, repaired) in [(2 * DAY, 2000..3000), (DAY, 1000..3000)] {
        let filter = Some(v1::Filter { older_than: seconds(older_than), ..bucket.filter() });
        let started = bucket
            .client
            .folds()
            .repair_keys_range(v1::RepairKeysRangeRequest { filter, ..Default::default() })
            .await;
        assert_eq!(
            bucket.client.await_done(&started.unwrap().get_ref().job_id).await.changed,
            1000
        );
        assert_eq!(bucket.agreeing(0..3000, ReplicaState::Live).await, repaired.len());
        assert_eq!(cluster.metric("ebb_repairs_total").await, repaired.len() as u64);
    }
}

#[tokio::test]
async fn a_full_disk_does_not_stop_repair_between_the_others() {
    let mut cluster = Cluster::of(3).stopped();
    cluster[0].set("storage.reserve", "1000PB");
    cluster.start_all().await;
    let bucket = cluster.client_at(1).create("t", Props::default()).await;
    cluster.kill(&[0, 2]).await;
    bucket.load_with(0..50, |_, put| put.w = Some("one".to_owned())).await;
    cluster.lose_notes().await;
    cluster.start_all().await;
    eventually!(cluster[2].metric("ebb_repairs_total").await >= 50.0);
    assert!(cluster[0].metric("ebb_repairs_total").await < 1.0);
}

#[tokio::test]
async fn a_bucket_that_is_included_again_while_its_aae_store_is_down_gets_its_heads_back() {
    let aae = [("node.roles", "aae"), ("aae.vnode", "n1")];
    let rest = Cluster::of(1).set("node.roles", "gateway,vnode,sweeper,control");
    let mut cluster = rest.member("n1-aae", &aae).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    bucket.load(0..100).await;
    let (client, whole) = (cluster.client(), cluster.client().root(3).await.unwrap());
    let excluded = |is_so| Props { aae_tree_exclude: Some(is_so), ..Props::default() };
    bucket.update(excluded(true)).await;
    eventually!(client.root(3).await.is_ok_and(|root| root.iter().all(|&hash| hash == 0)));
    assert!(cluster[1].terminate().await.success());

    bucket.update(excluded(false)).await;
    cluster.start_all().await;
    eventually!(client.root(3).await.is_ok_and(|root| root == whole));
}

#[tokio::test]
async fn a_refill_takes_what_only_its_last_source_has() {
    let mut cluster = Cluster::of(3).without_exchanges().start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    // Several pages, so that the second source is asked for heads.
    bucket.load_with(0..10_000, |_, put| on_all_replicas(put)).await;
    cluster.kill(&[1]).await;
    let late = bucket.sibling("late");
    late.load(0..20).await;
    cluster.lose_notes().await;
    cluster[2].wipe("vnode");
    cluster.start(&[0, 1, 2]).await;
    let late = late.via(cluster.client());
    eventually!(late.client.member("n3").await.ready);
    for number in 0..20 {
        let replicas = late.inspect(&key(number)).await;
        let refilled = replicas.iter().find(|replica| replica.node == "n3").unwrap();
        assert_eq!(refilled.state(), ReplicaState::Live);
    }
}

#[tokio::test]
async fn trees_outlast_a_crash_with_no_rebuild() {
    let mut cluster = Cluster::of(1).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    bucket.load(0..2000).await;
    bucket.delete_all(0..500).await;
    let before = bucket.client.root(3).await.unwrap();
    assert!(before.iter().any(|hash| *hash != 0));
    for (loses_them, rebuilds) in [(false, 0), (true, 1)] {
        cluster.kill_all();
        if loses_them {
            cluster[0].wipe("aae");
        }
        cluster.start_all().await;
        assert_eq!(cluster.client().root(3).await.unwrap(), before);
        assert_eq!(cluster.metric("ebb_aae_rebuilds_total").await, rebuilds);
    }
}
