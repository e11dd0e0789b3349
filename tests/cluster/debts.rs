//! A missed write is owed to its replica.

use ebb_tests::*;
use futures::StreamExt;
use proto::v1::{DeleteMode, Props, ReplicaState};

use crate::*;

#[tokio::test]
async fn a_node_gets_what_it_missed_and_no_fold_trusts_it_before() {
    let mut cluster = Cluster::of(3).start().await;
    let props = Props { delete_mode: Some(DeleteMode::Keep.into()), ..Ttl::Backend.of(DAY) };
    let bucket = cluster.client().create("t", props).await;
    bucket.load_with(0..300, |_, put| on_all_replicas(put)).await;
    cluster.kill(&[2]).await;
    bucket.load_with(300..3300, |_, put| aged(put, HOUR)).await;
    bucket.delete_all(0..300).await;
    eventually!(bucket.client.is_blocked_by("n1", "owes n3").await);
    assert_eq!(bucket.client.member("n1").await.owes, ["n3"]);

    // The notes outlive a crash, and the node cannot take the writes yet.
    cluster.kill_all();
    cluster[2].set("storage.reserve", "1000TiB");
    cluster.start_all().await;
    let bucket = bucket.via(cluster.client_at(2));
    let check = async || {
        assert_eq!(bucket.census().await, [3000, 0, 300]);
        assert_eq!(
            bucket.find_keys(|_| {}).await.iter().map(|page| page.keys.len()).sum::<usize>(),
            3000
        );
        assert_eq!((bucket.count(|_| {}).await.count, bucket.keys().await.len()), (3000, 3000));
        let preview = bucket.try_update(Ttl::Backend.of(60), |update| {
            (update.validate_only, update.allow_short_ttl) = (true, true)
        });
        assert_eq!(preview.await.unwrap().would_expire, 3000);
    };
    check().await;
    let is_current =
        async |node: &Process| node.http_get("/readyz/current").await.unwrap().0 == 200;
    eventually!(is_current(&cluster[0]).await);
    assert!(!is_current(&cluster[2]).await, "a rollout would go on");
    assert!(
        !bucket.client.is_safe_to_stop("n1").await && bucket.client.is_safe_to_stop("n3").await
    );
    let request = proto::v1::SafeToStopRequest { members: vec!["n1".into()] };
    let reasons = bucket.client.cluster().safe_to_stop(request).await.unwrap().into_inner().reasons;
    assert!(reasons.iter().all(|reason| !reason.contains("voters")), "n3 votes: {reasons:?}");

    cluster[2].kill();
    cluster[2].set("storage.reserve", "1MiB");
    cluster.start_all().await;
    eventually!(is_current(&cluster[2]).await);
    eventually!(bucket.client.is_safe_to_stop("n1").await);
    assert_eq!(bucket.agreeing(300..3300, ReplicaState::Live).await, 3000);
    assert_eq!(bucket.agreeing(0..300, ReplicaState::Tombstone).await, 300);
    check().await;
    eventually!(bucket.client.status().await.blockers.is_empty());
}

#[tokio::test]
async fn a_fallback_takes_a_write_beside_an_older_sibling() {
    let mut cluster = Cluster::of(5).without_exchanges().start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    bucket.load_with(0..500, |_, put| on_all_replicas(put)).await;
    bucket.client.await_settled().await;
    cluster.kill(&[3, 4]).await;
    bucket.load_with(0..500, |_, put| put.value = "second".into()).await;
    assert!(bucket.get_all(0..500).await.iter().all(|got| got.siblings.len() == 2));
    cluster.start_all().await;
    eventually_eq!(bucket.agreeing(0..500, ReplicaState::Live).await, 500);
    assert!(bucket.inspect(&key(0)).await.iter().all(|replica| replica.sibling_count == 2));
}

#[tokio::test]
async fn a_write_whose_caller_has_given_up_reaches_every_replica_or_none() {
    let cluster = Cluster::of(3).set("aae.enabled", "false").start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    let put = async |number: usize| {
        let (mut calls, request) =
            (bucket.client.key_value(), bucket.put_request(&key(number), vec![7; 100_000]));
        let patience = Duration::from_micros(400 + number as u64 % 27 * 100);
        tokio::time::timeout(patience, calls.put(request)).await.is_err()
    };
    let given_up = futures::stream::iter(0..600)
        .then(put)
        .filter(|late| std::future::ready(*late))
        .count()
        .await;
    assert!(given_up > 0);
    let whole = async || {
        bucket.agreeing(0..600, ReplicaState::Live).await
            + bucket.agreeing(0..600, ReplicaState::Absent).await
    };
    eventually_eq!(whole().await, 600);
}

#[tokio::test]
async fn a_store_that_crashes_before_it_is_told_anything_still_owes_the_write() {
    let (mut cluster, proxy) = with_proxy(Cluster::of(3).set("aae.enabled", "false")).await;
    let bucket = cluster.client().create("t", Props::default()).await;
    proxy.set_between(0, 2, LinkState::Stalled);
    proxy.set_between(0, 1, LinkState::Stalled);
    // Those that n1 coordinates are acknowledged, while their copies hang.
    let put = async |number| {
        let (key, alone) = (key(number), |put: &mut PutRequest| put.w = Some("one".to_owned()));
        bucket.try_put(&key, "v", alone).await.map(|_| number)
    };
    let mut puts = futures::stream::iter(0..30).map(put).buffer_unordered(30);
    let number = puts.next().await.unwrap().unwrap();
    cluster[0].kill();
    proxy.set(LinkState::Cut);
    for node in [1, 2] {
        eventually!(!cluster.client_at(node).member("n1").await.up);
    }
    proxy.set(LinkState::Open);
    cluster.start_all().await;
    eventually_eq!(
        bucket.via(cluster.client_at(1)).agreeing(number..number + 1, ReplicaState::Live).await,
        1
    );
}

#[tokio::test]
async fn a_write_that_only_fallbacks_took_reaches_every_primary() {
    let mut cluster = Cluster::of(7).set("aae.enabled", "false").start().await;
    let props = Props { n_val: Some(2), w: Some("one".to_owned()), ..Props::default() };
    let bucket = cluster.client().create("t", props).await;
    let primaries =
        bucket.inspect(&key(0)).await.into_iter().map(|replica| cluster.index_of(&replica.node));
    let primaries: Vec<_> = primaries.collect();
    cluster.kill(&primaries).await;
    let bucket = bucket.via(cluster.client());
    bucket.put(&key(0), "v").await;
    cluster.start_all().await;
    eventually_eq!(bucket.agreeing(0..1, ReplicaState::Live).await, 1);
}
