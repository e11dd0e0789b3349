//! Two and three clusters.

use std::time::Duration;

use ebb_tests::*;
use proto::v1::{self, DeleteMode, JobState, Props, ReplicaState};

use crate::*;

/// Returns what sets the link's state in both directions. It owns the proxies.
async fn peer_through_proxies(x: &Cluster, y: &Cluster) -> impl Fn(LinkState) + use<> {
    let (to_x, to_y) = (Proxy::to(x).await, Proxy::to(y).await);
    x.client().add_peer("y", to_y.addresses.clone()).await;
    y.client().add_peer("x", to_x.addresses.clone()).await;
    move |state| {
        to_x.set(state);
        to_y.set(state);
    }
}

#[tokio::test]
async fn nothing_comes_back_over_a_slow_or_broken_link() {
    const KEYS: usize = 100_000;
    let start = |nodes| Cluster::of(nodes).set("repl.full_sync_interval", "500ms").start();
    let (x, y) = tokio::join!(start(3), start(1));
    let set_link = peer_through_proxies(&x, &y).await;
    let here = x.client().create("t", deleting(DeleteMode::Immediate)).await;
    let there = at_peer(&here, &y).await;
    here.load_with(0..KEYS, |_, put| on_all_replicas(put)).await;
    eventually_eq!(there.census().await, [KEYS as u64, 0, 0]);
    for cluster in [&x, &y] {
        let during_the_load = cluster.metric("ebb_full_syncs_total").await;
        eventually!(cluster.metric("ebb_full_syncs_total").await > during_the_load);
    }
    let repairs = || y.metric("ebb_full_sync_repairs_total");
    assert_eq!(repairs().await, 0, "Y's full-sync changed something in X during the load");

    set_link(LinkState::Throttled(100_000));
    let erase = here.erase(|_, _| {}).await;
    let faults = async {
        eventually_eq!(here.count(|_| {}).await.count, 0);
        let reap = here.reap().await;
        eventually!(there.census().await[0] < KEYS as u64);
        set_link(LinkState::Cut);
        for job in [&erase, &reap] {
            here.client.await_blocked(job, "y").await;
        }
        // A job can run into the cut before the link's watcher does.
        eventually!(here.client.is_blocked_by("y", "no address").await);
        assert!(there.census().await[0] > 0);
        set_link(LinkState::Open);
        for job in [&erase, &reap] {
            here.client.await_done(job).await;
        }
        assert_eq!(there.count(|_| {}).await.count, 0, "the job was done before the peer was");
        eventually_eq!((here.census().await, there.census().await), ([0; 3], [0; 3]));
    };
    // A key that has once been unreadable in X must stay so. Any return is also in the counts.
    let watch = async {
        let (mut was_gone, mut least) = (vec![false; 500], u64::MAX);
        loop {
            for (was_gone, got) in was_gone.iter_mut().zip(here.get_all(0..500).await) {
                assert!(!(got.found && *was_gone), "a value came back");
                *was_gone = !got.found;
            }
            let live = here.count(|_| {}).await.count;
            assert!(live <= least, "values came back");
            least = live;
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    };
    tokio::select! { () = faults => {}, _ = watch => {} }
    assert_eq!(
        (x.client().full_sync("y").await, y.client().full_sync("x").await),
        ((0, 0), (0, 0))
    );
    eventually_eq!(here.agreeing(0..2000, ReplicaState::Absent).await, 2000);
    assert_eq!(repairs().await, 0, "Y's full-sync changed something in X after the load");
}

#[tokio::test]
async fn concurrent_writes_converge_to_the_same_siblings_and_stop_travelling() {
    let (x, y) = pair(Cluster::of(3), Cluster::of(2)).await;
    let here = x.client().create("t", Ttl::Backend.of(DAY)).await;
    let there = at_peer(&here, &y).await;
    let from = |value: &'static str| move |_, put: &mut v1::PutRequest| put.value = value.into();
    tokio::join!(here.load_with(0..500, from("x")), there.load_with(0..500, from("y")));
    eventually!(here.get_all(0..500).await.iter().all(|got| values(&got.siblings) == ["x", "y"]));
    eventually!(here.get_all(0..500).await == there.get_all(0..500).await);

    there.put("set", "0").await;
    eventually!(here.get("set").await.found);
    for number in 1..=100 {
        here.replace("set", &number.to_string()).await;
    }
    eventually_eq!(there.values("set").await, ["100"]);

    let sent = async || {
        tokio::join!(here.client.await_settled(), there.client.await_settled());
        x.metric("ebb_replicated_total").await + y.metric("ebb_replicated_total").await
    };
    assert_eq!(sent().await, sent().await);
    let peer = &here.client.status().await.peers[0];
    assert!(
        peer.up
            && peer.sending
            && peer.receiving
            && peer.backlog_bytes == 0
            && peer.blockers.is_empty()
    );
}

#[tokio::test]
async fn a_dropped_sibling_leaves_a_record_that_was_written_before_the_drop_arrived() {
    const KEYS: usize = 600;
    let (x, y) = tokio::join!(Cluster::of(1).start(), Cluster::of(3).start());
    let set_link = peer_through_proxies(&x, &y).await;
    let here = x.client().create("t", Props::default()).await;
    let there = at_peer(&here, &y).await;
    let write = async |value: &'static str| {
        let edit = |_, put: &mut v1::PutRequest| {
            on_all_replicas(put);
            put.value = value.into();
        };
        there.load_with(0..KEYS, edit).await
    };
    let is_on_disk = || y.nodes.iter().any(|node| node.has_on_disk(b"dropped-3f9a"));
    write("dropped-3f9a").await;
    eventually_eq!(here.readable(0..KEYS).await, KEYS);

    set_link(LinkState::Cut);
    let job = here.drop_with(|_| {}).await.job_id;
    write("later").await;
    assert!(is_on_disk());
    set_link(LinkState::Open);
    here.client.await_done(&job).await;
    eventually_eq!(here.readable(0..KEYS).await, KEYS);

    // Nothing is read at Y before this, as a read would repair it.
    eventually!(there.client.root(3).await.ok() == Some(here.client.root(3).await.unwrap()));
    eventually!(!is_on_disk());
    assert!(there.get_all(0..KEYS).await.iter().all(|got| values(&got.siblings) == ["later"]));
}

#[tokio::test]
async fn no_write_is_lost_to_a_crash_of_either_side_or_to_a_log_overrun() {
    let (mut x, mut y) =
        pair(Cluster::of(3).set("storage.log_max", "256KiB"), Cluster::of(2)).await;
    // Outside the trees, so that nothing but the stream can carry the writes.
    let mut here = x.client().create("t", Ttl::Backend.of(DAY)).await;
    at_peer(&here, &y).await;
    eventually!(!here.client.status().await.peers[0].resending);
    here.load(0..500).await;
    y.kill_all();
    here.load(500..1000).await;
    x.kill_all();
    tokio::join!(x.start_all(), y.start_all());
    here = here.via(x.client());
    eventually_eq!(here.via(y.client()).readable(0..1000).await, 1000);

    here.client.pause_peer("y", true).await;
    here.load(1000..11_000).await;
    here.delete_all(0..100).await;
    eventually!(
        here.client.status().await.peers[0].resending
            && here.client.is_blocked_by("y", "paused").await
    );
    assert!(x[0].metric("ebb_peer_lag_seconds").await > 0.0);
    assert_eq!(here.via(y.client()).census().await, [1000, 0, 0]);
    here.client.pause_peer("y", false).await;
    x.kill(&[2]).await;
    x.start_all().await;
    eventually_eq!(here.via(y.client()).census().await, [10_900, 0, 0]);
    assert_eq!(here.via(y.client()).readable(100..11_000).await, 10_900);
}

#[tokio::test]
async fn one_trigger_reaches_every_cluster_of_a_chain() {
    let start = |nodes, ring| Cluster::of(nodes).set("cluster.ring_size", ring).start();
    let (a, b, c) = tokio::join!(start(1, "8"), start(3, "32"), start(2, "16"));
    let with_n = |n_val| Props { n_val: Some(n_val), ..deleting(DeleteMode::Keep) };
    let buckets = [
        a.client().create("t", with_n(1)).await,
        b.client().create("t", with_n(3)).await,
        c.client().create("t", with_n(2)).await,
    ];
    let secret = |number: usize| format!("{:x}", kv_core::records::encoding::subject(&number));
    // A is full before it has a peer, so the others are seeded.
    buckets[0]
        .load_with(0..1000, |number, put| {
            put.value = secret(number).into();
            aged(put, if number < 300 { 5 * DAY } else { HOUR });
        })
        .await;
    a.client().add_peer("b", b.addresses()).await;
    b.client().add_peer("c", c.addresses()).await;
    let everywhere = async || futures::future::join_all(buckets.iter().map(Bucket::census)).await;
    eventually_eq!(everywhere().await, [[1000, 0, 0]; 3]);

    let job = buckets[0].update(Ttl::Sweeper.of(DAY)).await.job_id;
    a.client().await_done(&job).await;
    assert_eq!(everywhere().await, [[700, 0, 300]; 3]);
    let props = buckets[2].props().await.props.unwrap();
    assert_eq!((props.sweeper_object_ttl, props.n_val), (seconds(DAY), Some(2)));
    assert_eq!(buckets[0].get(&key(999)).await.siblings, buckets[2].get(&key(999)).await.siblings);

    b.client().pause_peer("c", true).await;
    buckets[0].put("waiting", "v").await;
    let purge = buckets[0]
        .erase(|erase, filter| (erase.purge, filter.key_prefix) = (true, Some("k00003".into())))
        .await;
    eventually!(a.client().job(&purge).await.state() == JobState::Blocked);
    b.client().pause_peer("c", false).await;
    assert_eq!(a.client().await_done(&purge).await.purged.len(), 6);
    let mut nodes = [&a, &b, &c].into_iter().flat_map(|cluster| &cluster.nodes);
    assert!(
        nodes.all(|node| !(300..310).any(|number| node.has_on_disk(secret(number).as_bytes())))
    );

    a.client().await_done(&buckets[0].reap().await).await;
    eventually_eq!(everywhere().await, [[601, 0, 0]; 3]);
    assert_eq!(
        (a.client().full_sync("b").await, b.client().full_sync("c").await),
        ((0, 0), (0, 0))
    );
    a.client().await_done(&buckets[0].drop_with(|_| {}).await.job_id).await;
    assert_eq!(everywhere().await, [[0; 3]; 3]);
}

#[tokio::test]
async fn tombstones_leave_both_clusters_and_do_not_bounce() {
    let (mut x, mut y) = pair(Cluster::of(3), Cluster::of(3)).await;
    let here = x.client().create("t", Props { n_val: Some(2), ..deleting(DeleteMode::Keep) }).await;
    let there = at_peer(&here, &y).await;
    let both = async || (here.census().await, there.census().await);
    let write_here_delete_there = async || {
        here.load(0..2000).await;
        eventually_eq!(there.readable(0..2000).await, 2000);
        there.delete_all(0..2000).await;
        eventually_eq!(both().await, ([0, 0, 2000], [0, 0, 2000]));
    };
    for (cluster, holder) in [(&mut x, "n3"), (&mut y, "y")] {
        write_here_delete_there().await;
        cluster.kill(&[2]).await;
        let reap = here.reap().await;
        here.client.await_blocked(&reap, holder).await;
        cluster.start_all().await;
        here.client.await_done(&reap).await;
        assert_eq!(both().await, ([0; 3], [0; 3]));
    }
    write_here_delete_there().await;
    there.update(Props { delete_delay: seconds(1), ..deleting(DeleteMode::Delayed) }).await;
    eventually_eq!(both().await, ([0; 3], [0; 3]));
    for _ in 0..8 {
        assert_eq!(
            (x.client().full_sync("y").await, y.client().full_sync("x").await),
            ((0, 0), (0, 0))
        );
    }
    eventually_eq!(
        (
            here.agreeing(0..2000, ReplicaState::Absent).await,
            there.agreeing(0..2000, ReplicaState::Absent).await
        ),
        (2000, 2000)
    );
}

#[tokio::test]
async fn full_sync_and_range_jobs_carry_what_the_stream_has_not() {
    let (a, b) =
        tokio::join!(Cluster::of(1).set("cluster.ring_size", "8").start(), Cluster::of(3).start());
    let here = a.client().create("t", Props { n_val: Some(1), ..deleting(DeleteMode::Keep) }).await;
    let there = b.client().create("t", deleting(DeleteMode::Keep)).await;
    a.client().create("local", Props::default()).await.put("k", "v").await;
    // One link carries one type, so it needs range trees; the other carries the rest too.
    a.client().try_add_peer("b", b.addresses(), &["t"]).await.unwrap();
    b.client().add_peer("a", a.addresses()).await;
    tokio::join!(here.client.pause_peer("b", true), there.client.pause_peer("a", true));
    let excluded = here.sibling("excluded");
    here.client.await_done(&excluded.update(Ttl::Backend.of(DAY)).await.job_id).await;
    let (forth, back) =
        (async || here.client.full_sync("b").await, async || there.client.full_sync("a").await);
    assert_eq!(forth().await, (0, 0));

    here.load(0..1000).await;
    excluded.load(0..100).await;
    assert_eq!(back().await, (1100, 0), "the wrong direction repairs nothing");
    assert_eq!((forth().await, forth().await), ((1100, 1100), (0, 0)));
    here.delete_all(0..100).await;
    assert_eq!((back().await, here.readable(0..100).await), ((100, 0), 0));
    assert_eq!((forth().await, there.census().await), ((100, 100), [900, 0, 100]));

    here.delete_all(100..200).await;
    let job = a.ebb("fold repl t/b --peer b --wait --output json").await.json();
    assert_eq!((job["matched"].as_u64(), there.census().await), (Some(1000), [800, 0, 200]));
    a.ebb("fold repl local/b --peer b").await.fails(2, "not sent to b");
    a.ebb("peer resume b").await.ok();
    here.put("later", "v").await;
    eventually!(there.get("later").await.found);
    assert_eq!(
        reason(there.client.bucket("local", "b").try_get("k", |_| {}).await),
        "UNKNOWN_TYPE"
    );
    assert!(
        a.ebb("peer list").await.ok().contains("both")
            && a.ebb("peer sync b").await.ok().contains("repaired")
    );
}

#[tokio::test]
async fn a_type_that_one_side_cannot_follow_is_left_out_until_it_can() {
    let (x, y) = pair(Cluster::of(1), Cluster::of(1).set("aae.enabled", "false")).await;
    let (swept, plain) =
        (x.client().create("swept", Ttl::Sweeper.of(DAY)).await, x.client().bucket("", "b"));
    swept.load(0..100).await;
    plain.load(0..100).await;
    eventually!(x.client().is_blocked_by("y", "swept differ").await);
    eventually_eq!(plain.via(y.client()).readable(0..100).await, 100);
    swept.sibling("").update(Ttl::Backend.of(DAY)).await;
    eventually_eq!(at_peer(&swept, &y).await.readable(0..100).await, 100);
    eventually!(x.client().status().await.blockers.is_empty());
}

#[tokio::test]
async fn bad_peers_are_refused_and_nothing_changes() {
    let (x, mut y) = tokio::join!(Cluster::of(1).start(), Cluster::of(1).start());
    let here = x.client().create("t", deleting(DeleteMode::Immediate)).await;
    here.client.create("ttl", Ttl::Backend.of(HOUR)).await;
    let theirs = y.client().create("ttl", Props::default()).await;
    let add =
        async |addresses, types: &[&str]| x.client().try_add_peer("y", addresses, types).await;
    assert_eq!(reason(add(vec![free_address()], &[]).await), "PEER_UNREACHABLE");
    assert!(
        add(vec![y[0].public.clone()], &[]).await.unwrap_err().message().contains("cluster port")
    );
    assert!(add(x.addresses(), &[]).await.unwrap_err().message().contains("own"));
    assert_eq!(reason(add(vec!["nonsense".into()], &[]).await), "INVALID_ARGUMENT");
    assert_eq!(reason(add(y.addresses(), &["nope"]).await), "UNKNOWN_TYPE");
    assert_eq!(reason(add(y.addresses(), &[]).await), "PEER_CONFLICT");
    // X's old drop would take the data that Y has in a bucket of the same name.
    y.client().bucket("", "b").put("k", "v").await;
    x.client().bucket("", "b").drop_with(|_| {}).await;
    assert_eq!(reason(add(y.addresses(), &["default"]).await), "PEER_CONFLICT");
    assert!(
        x.client().status().await.peers.is_empty() && y.client().status().await.peers.is_empty()
    );
    assert!(
        y.client().bucket("", "b").get("k").await.found
            && theirs.props().await.props.unwrap().backend_object_ttl == seconds(0)
    );

    add(y.addresses(), &["t"]).await.unwrap();
    at_peer(&here, &y).await;
    y.client().try_add_peer("x", x.addresses(), &["t"]).await.unwrap();
    here.load(0..100).await;
    eventually_eq!(at_peer(&here, &y).await.readable(0..100).await, 100);
    y.kill_all();
    here.delete_all(0..100).await;
    eventually!(here.client.is_blocked_by("y", "no address").await);
    assert!(x.ebb("peer remove y --validate-only").await.ok().contains("new, empty cluster"));
    x.ebb("peer remove y").await.fails(5, "--yes");
    assert_eq!(here.census().await, [0, 0, 100]);
    x.ebb("peer remove y --yes").await.ok();
    eventually_eq!(here.census().await, [0; 3]);

    y.start_all().await;
    eventually!(y.client().is_blocked_by("x", "has removed this cluster").await);
    assert_eq!(reason(add(y.addresses(), &["t"]).await), "PEER_REMOVED");
    assert_eq!(
        reason(y.client().peers().full_sync(v1::FullSyncRequest { name: "x".into() }).await),
        "PEER_REMOVED"
    );
    assert_eq!((here.census().await, here.via(y.client()).census().await), ([0; 3], [100, 0, 0]));

    y.kill_all();
    y[0].wipe("");
    y.start_all().await;
    here.put("k", "v").await;
    add(y.addresses(), &[]).await.unwrap();
    eventually_eq!(at_peer(&here, &y).await.keys().await, ["k"]);
}

#[tokio::test]
async fn a_peer_is_not_blamed_for_a_node_here_that_is_down() {
    let (mut x, _y) = pair(Cluster::of(3), Cluster::of(1)).await;
    x.kill(&[2]).await;
    let client = x.client();
    let peer = async || {
        let listed = client.peers().list_peers(v1::ListPeersRequest::default()).await;
        listed.unwrap().into_inner().peers.remove(0)
    };
    eventually!(x[0].metric("ebb_peer_lag_seconds").await > 11.0);
    assert_eq!(peer().await.lag, None);
    eventually_eq!(Vec::from_iter(peer().await.blockers.into_iter().map(|b| b.holder)), ["n3"]);
    x.ebb("fold erase b").await.fails(5, "in the cluster y");
}
