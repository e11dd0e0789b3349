//! Tombstones go, and what they covered never returns.

use ebb_tests::*;
use proto::v1::{self, ChangeMethod, DeleteMode, Props, ReplicaState};

use crate::availability::{fallbacks, primaries};
use crate::*;

#[tokio::test]
async fn an_erase_and_a_reap_by_hand_take_everything() {
    const KEYS: u64 = 50_000;
    let cluster = Cluster::of(4).set("cluster.ring_size", "16").start().await;
    let bucket = cluster.client().create("t", deleting(DeleteMode::Keep)).await;
    bucket.load(0..KEYS as usize).await;
    assert_eq!(bucket.count(|_| {}).await.count, KEYS);
    assert_eq!(bucket.client.await_done(&bucket.erase(|_, _| {}).await).await.changed, KEYS);
    assert_eq!((bucket.census().await, bucket.keys().await.len()), ([0, 0, KEYS], 0));
    let repairs = cluster.metric("ebb_repairs_total").await;
    assert_eq!(bucket.client.await_done(&bucket.reap().await).await.changed, KEYS);
    assert_eq!(
        (bucket.census().await, bucket.agreeing(0..1000, ReplicaState::Absent).await),
        ([0, 0, 0], 1000)
    );
    cluster.await_exchanges().await;
    let metrics = ["ebb_erased_total", "ebb_reaped_total", "ebb_repairs_total"]
        .map(|name| cluster.metric(name));
    assert_eq!(futures::future::join_all(metrics).await, [KEYS, KEYS, repairs]);
}

#[tokio::test]
async fn each_delete_mode_gives_its_tombstones_their_least_age() {
    let cluster = Cluster::of(3).start().await;
    let kept = cluster.client().create("kept", deleting(DeleteMode::Keep)).await;
    kept.load(0..100).await;
    kept.delete_all(0..100).await;
    let run = async |name, props, least_age: u64| {
        let bucket = cluster.client().create(name, props).await;
        bucket.load(0..100).await;
        let began = std::time::Instant::now();
        bucket.delete_all(0..100).await;
        assert!(bucket.keys().await.is_empty());
        eventually!(bucket.census().await[2] < 100);
        assert!(began.elapsed().as_secs() >= least_age, "{name} reaped early");
        eventually_eq!(bucket.agreeing(0..100, ReplicaState::Absent).await, 100);
    };
    tokio::join!(
        run("immediate", deleting(DeleteMode::Immediate), 0),
        run("delayed", Props { delete_delay: seconds(8), ..Props::default() }, 8),
        run("aged", Props { sweeper_tomb_ttl: seconds(8), ..deleting(DeleteMode::Keep) }, 8),
        run("expiring", Props { delete_delay: seconds(8), ..Ttl::Backend.of(1) }, 8),
    );
    assert_eq!(kept.census().await, [0, 0, 100]);
    kept.update(deleting(DeleteMode::Immediate)).await;
    eventually_eq!(kept.census().await, [0, 0, 0]);
}

#[tokio::test]
async fn erases_and_reaps_by_window_wait_for_a_node_that_is_down() {
    let mut cluster = Cluster::of(5).set("cluster.ring_size", "32").start().await;
    let bucket = cluster.client().create("t", deleting(DeleteMode::Keep)).await;
    let client = &bucket.client;
    let mut windows = Vec::new();
    for first in [0, 1000] {
        let began = now();
        bucket.load(first..first + 1000).await;
        bucket.delete_all(first..first + 1000).await;
        let tombs = bucket.get_all(first..first + 200).await;
        bucket
            .load_with(first..first + 400, |number, put| {
                put.context =
                    tombs.get(number - first).map(|tomb| tomb.context.clone()).unwrap_or_default()
            })
            .await;
        windows.push((first, proto::time::timestamp(began), proto::time::timestamp(now())));
    }
    assert_eq!(bucket.census().await, [800, 0, 1200]);
    for &(first, from, before) in &windows {
        let window = |filter: &mut v1::Filter| {
            (filter.modified_from, filter.modified_before) = (from, before)
        };
        let erase = bucket.erase(|_, filter| {
            (filter.start_key, filter.end_key) = (Some(key(first + 200)), Some(key(first + 999)));
            window(filter);
        });
        assert_eq!(client.await_done(&erase.await).await.changed, 200);
        assert_eq!(
            client
                .await_done(&bucket.reap_with(ChangeMethod::Job, window).await.job_id)
                .await
                .changed,
            600
        );
    }
    assert_eq!(
        bucket.census().await,
        [400, 0, 400],
        "an erase's tombstones are dated after the windows"
    );

    cluster.kill(&[4]).await;
    let (reap, erase) = (bucket.reap().await, bucket.erase(|_, _| {}).await);
    let (reaping, erasing) =
        (client.await_blocked(&reap, "n5").await, client.await_blocked(&erase, "n5").await);
    assert!(
        reaping.changed < 400 && erasing.changed == 400 && !reaping.blockers[0].remedy.is_empty()
    );
    assert_eq!(bucket.readable(0..2000).await, 0);
    cluster.start_all().await;
    assert_eq!(
        (client.await_done(&reap).await.changed, client.await_done(&erase).await.changed),
        (400, 400)
    );
    eventually_eq!(bucket.census().await, [0, 0, 400]);
}

#[tokio::test]
async fn a_delete_that_a_node_missed_stays_deleted() {
    // Nothing but the reaper itself can tell the third node of the deletes.
    let mut cluster = Cluster::of(3).without_exchanges().start().await;
    let bucket = cluster.client().create("t", deleting(DeleteMode::Immediate)).await;
    bucket.load_with(0..200, |_, put| on_all_replicas(put)).await;
    assert!(cluster[2].terminate().await.success());
    cluster.await_views().await;
    bucket.delete_all(0..200).await;
    eventually!(bucket.client.is_blocked_by("n3", "no tombstone is reaped").await);
    let sweeps = cluster.metric("ebb_sweeps_total").await;
    eventually!(cluster.metric("ebb_sweeps_total").await > sweeps + 4);
    assert_eq!(bucket.census().await, [0, 0, 200]);
    assert!(cluster[0].metric("ebb_settled_lag_seconds").await > 4.0);

    cluster.start_all().await;
    eventually_eq!(bucket.agreeing(0..200, ReplicaState::Absent).await, 200);
    let compactions = cluster.metric("ebb_janitor_compactions_total").await;
    bucket.load(200..1000).await;
    bucket.delete_all(200..300).await;
    eventually!(cluster.metric("ebb_janitor_compactions_total").await > compactions);
    cluster.kill_all();
    cluster.start_all().await;
    assert_eq!(bucket.via(cluster.client()).agreeing(0..200, ReplicaState::Absent).await, 200);
}

#[tokio::test]
async fn a_reap_waits_for_a_value_that_a_stopped_fallback_holds() {
    let mut cluster = Cluster::of(4).start().await;
    let bucket = cluster.client().create("t", deleting(DeleteMode::Immediate)).await;
    let primaries = primaries(&cluster, &bucket, "k").await;
    let (bucket, fallback) =
        (bucket.via(cluster.client_at(primaries[0])), fallbacks(&cluster, &bucket, "k").await[0]);
    cluster.kill(&primaries[2..]).await;
    bucket.try_put("k", "v", on_all_replicas).await.unwrap();
    eventually!(bucket.client.is_blocked_by(&cluster[fallback].name, "holds writes for").await);
    cluster.kill(&[fallback]).await;
    cluster.start(&primaries[2..]).await;
    cluster.await_views().await;
    bucket.delete("k").await;
    let reap = bucket.reap().await;
    bucket.client.await_blocked(&reap, &cluster[fallback].name).await;
    eventually_eq!(bucket.states("k").await, [ReplicaState::Tombstone; 3]);

    cluster.start_all().await;
    bucket.client.await_done(&reap).await;
    eventually_eq!(
        bucket.inspect("k").await.iter().map(v1::Replica::state).collect::<Vec<_>>(),
        [ReplicaState::Absent; 3]
    );
    assert!(!bucket.get("k").await.found);
}

#[tokio::test]
async fn tombstones_reach_zero_unread_despite_a_slow_node_and_a_restart() {
    let mut cluster = Cluster::of(3).start().await;
    let bucket = cluster.client_at(1).create("t", Props::default()).await;
    bucket.load(0..20_000).await;
    for first in (0..20_000).step_by(2000) {
        cluster[2].pause();
        let resume = async {
            tokio::time::sleep(std::time::Duration::from_millis(300)).await;
            cluster[2].resume();
        };
        tokio::join!(bucket.delete_all(first..first + 2000), resume);
    }
    cluster[0].kill();
    cluster.start_all().await;
    eventually_eq!(bucket.census().await, [0, 0, 0]);
    eventually_eq!(bucket.agreeing(0..20_000, ReplicaState::Absent).await, 20_000);
}

#[tokio::test]
async fn a_restored_disk_brings_nothing_back() {
    let mut cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().create("t", deleting(DeleteMode::Immediate)).await;
    // First the store alone is put back, then the whole data directory with its Raft log.
    for store in ["vnode", ""] {
        bucket.load_with(0..400, |_, put| on_all_replicas(put)).await;
        cluster.kill(&[2]).await;
        cluster[2].save_copy(store);
        cluster.start_all().await;
        assert!(
            !cluster[2].log().contains("old copy") || store.is_empty(),
            "a crash was taken for a restore"
        );
        bucket.delete_all(0..200).await;
        eventually_eq!(bucket.agreeing(0..200, ReplicaState::Absent).await, 200);
        bucket.client.await_settled().await;

        cluster.kill(&[2]).await;
        cluster[2].restore_copy(store);
        cluster.start_all().await;
        cluster.await_exchanges().await;
        assert_eq!(bucket.agreeing(0..200, ReplicaState::Absent).await, 200);
        assert_eq!(bucket.agreeing(200..400, ReplicaState::Live).await, 200);
        assert!(!cluster[2].dir.join("vnode.aside").exists());
        std::fs::remove_dir_all(cluster[2].dir.with_extension("copy")).unwrap();
    }
    assert!(cluster[2].log().contains("replacing a control store"));
    cluster.kill(&[0]).await;
    eventually!(cluster.client().try_create("after", Props::default()).await.is_ok());
}

#[tokio::test]
async fn a_restored_disk_with_the_only_replica_waits_for_the_operator() {
    let mut cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().create("t", Props { n_val: Some(1), ..Props::default() }).await;
    bucket.load(0..300).await;
    cluster.kill(&[2]).await;
    cluster[2].save_copy("vnode");
    cluster.start_all().await;
    bucket.client.await_settled().await;
    cluster.kill(&[2]).await;
    cluster[2].restore_copy("vnode");
    cluster[2].spawn();
    eventually!(bucket.client.is_blocked_by("n3", "old copy").await);
    assert!(!cluster[2].is_ready().await);

    cluster.kill(&[2]).await;
    cluster[2].set("storage.if_restored", "keep");
    cluster.start_all().await;
    assert_eq!(bucket.readable(0..300).await, 300);
}
