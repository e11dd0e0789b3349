//! A Touch extends a version, and makes no new one.

use ebb_tests::*;
use futures::future::join_all;
use proto::v1::{self, Props, ReplicaState};

use crate::*;

/// Touches the numbered keys for as long as some work takes.
async fn touching<T>(bucket: &Bucket, keys: usize, work: impl Future<Output = T>) -> T {
    let touch = async {
        loop {
            join_all((0..keys).map(async |number| bucket.touch(&key(number)).await)).await;
        }
    };
    tokio::select! { done = work => done, () = touch => unreachable!() }
}

#[tokio::test]
async fn a_purge_takes_what_is_touched_meanwhile_and_counts_what_is_written() {
    let cluster = Cluster::of(3).start().await;
    let sessions = cluster.client().create("t", Ttl::Backend.of(HOUR)).await;
    let of_user = |_, put: &mut PutRequest| put.indexes = vec![entry("user", text("u1"))];
    for (bucket, rate_limit) in
        [(sessions.sibling("slow"), Some(10)), (sessions.sibling("fast"), None)]
    {
        let marker = format!("secret-of-{}", bucket.name);
        bucket
            .load_with(0..40, |number, put| {
                of_user(number, put);
                put.value = marker.clone().into();
            })
            .await;
        let purge = async {
            let job = bucket
                .erase(|erase, filter| {
                    (erase.purge, erase.rate_limit) = (true, rate_limit);
                    filter.index = Some(having("user", text("u1")));
                })
                .await;
            bucket.load_with(40..43, of_user).await;
            bucket.client.await_done(&job).await
        };
        let job = touching(&bucket, 40, purge).await;
        assert_eq!((bucket.readable(0..40).await, bucket.readable(40..43).await), (0, 3));
        assert_eq!(job.purged.len(), 3);
        assert!(rate_limit.is_none() || job.written_since == 3, "{job:?}");
        assert!(cluster.nodes.iter().all(|node| !node.has_on_disk(marker.as_bytes())));
    }
}

#[tokio::test]
async fn an_erase_by_date_goes_by_the_dates_that_keys_had_when_it_began() {
    let cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().create("t", Ttl::Sweeper.of(30 * DAY)).await;
    bucket.load_with(0..50, |_, put| aged(put, 2 * DAY)).await;
    join_all((40..50).map(async |number| bucket.touch(&key(number)).await)).await;
    let job = bucket
        .erase(|erase, filter| (erase.rate_limit, filter.older_than) = (Some(10), seconds(DAY)))
        .await;
    let began = now();
    touching(&bucket, 50, bucket.client.await_done(&job)).await;
    assert_eq!(bucket.keys().await, Vec::from_iter((40..50).map(key)));
    assert!(at(bucket.get(&key(40)).await.siblings[0].last_modified) > began);

    // Each key counts once, though it moves under the scan.
    bucket.load(0..40).await;
    let job = bucket.erase(|erase, _| erase.rate_limit = Some(10)).await;
    let job = touching(&bucket, 50, bucket.client.await_done(&job)).await;
    assert_eq!((job.matched, job.changed), (50, 50));
}

#[tokio::test]
async fn a_touch_in_one_cluster_does_not_undo_a_delete_in_the_other() {
    let (x, y) = pair(Cluster::of(1), Cluster::of(1)).await;
    let here =
        x.client().create("t", Props { allow_mult: Some(false), ..Ttl::Backend.of(HOUR) }).await;
    let there = at_peer(&here, &y).await;
    here.load(0..30).await;
    eventually_eq!(there.readable(0..30).await, 30);
    here.client.pause_peer("y", true).await;
    for key in (0..30).map(key) {
        here.delete(&key).await;
        assert!(there.touch(&key).await.found);
    }
    here.client.pause_peer("y", false).await;
    tokio::join!(here.client.await_settled(), there.client.await_settled());
    assert_eq!((here.readable(0..30).await, there.readable(0..30).await), (0, 0));
}

#[tokio::test]
async fn a_touch_leaves_contexts_valid() {
    let cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().create("t", Ttl::Sweeper.of(HOUR)).await;
    bucket.load(0..3).await;
    let read = bucket.get_all(0..3).await;
    for (number, before) in read.iter().enumerate() {
        let touched = bucket.touch(&key(number)).await;
        assert!(at(touched.expires_at) > at(before.siblings[0].expires_at));
        assert_eq!(touched.context, before.context);
    }
    let delete =
        v1::DeleteRequest { context: read[0].context.clone(), ..bucket.delete_request(&key(0)) };
    bucket.client.key_value().delete(delete).await.unwrap();
    assert!(!bucket.get(&key(0)).await.found);
    bucket.put_over(&key(1), "new", &read[1].context).await;
    assert_eq!(bucket.values(&key(1)).await, ["new"]);

    let updates = async {
        for value in 0..30 {
            let context = bucket.get(&key(2)).await.context;
            let update =
                |put: &mut PutRequest| (put.context, put.if_not_modified) = (context, true);
            bucket.try_put(&key(2), &value.to_string(), update).await.unwrap();
        }
    };
    let others = [1, 2].map(|node| bucket.via(cluster.client_at(node)));
    touching(&bucket, 3, touching(&others[0], 3, touching(&others[1], 3, updates))).await;
    assert_eq!(bucket.values(&key(2)).await, ["29"]);
}

#[tokio::test]
async fn a_touch_at_a_member_that_is_cut_off_does_not_outlive_a_drop() {
    let (cluster, proxy) = with_proxy(Cluster::of(3)).await;
    let props = Props { n_val: Some(1), ..Ttl::Backend.of(HOUR) };
    let bucket = cluster.client().create("t", props).await;
    bucket.load(0..30).await;
    proxy.isolate(&cluster, 2).await;
    let job = bucket.drop_with(|_| {}).await.job_id;
    let cut_off = bucket.via(cluster.client_at(2));
    let touches = join_all((0..30).map(async |number| cut_off.try_touch(&key(number)).await)).await;
    assert!(touches.into_iter().flatten().any(|touched| touched.found));
    proxy.set(LinkState::Open);
    bucket.client.await_done(&job).await;
    cluster.await_views().await;
    assert_eq!((bucket.readable(0..30).await, cut_off.readable(0..30).await), (0, 0));
}

#[tokio::test]
async fn a_touch_outlasts_the_expiry_at_a_cluster_that_missed_it() {
    let (x, y) = pair(Cluster::of(3), Cluster::of(1)).await;
    let mut buckets = Vec::new();
    for ttl in [Ttl::Sweeper, Ttl::Backend] {
        let here = x.client().create(&ttl.name(), ttl.of(8)).await;
        buckets.push((at_peer(&here, &y).await, here));
    }
    for (there, here) in &buckets {
        here.load(0..20).await;
        eventually_eq!(there.readable(0..20).await, 20);
    }
    x.client().pause_peer("y", true).await;
    let missed = async {
        for (there, here) in &buckets {
            // The other cluster lets the values go, and tells this one all that it knows.
            eventually!(matches!(there.census().await, [0, 0, _]));
            y.client().full_sync("x").await;
            assert_eq!(here.readable(0..20).await, 10);
        }
        x.client().pause_peer("y", false).await;
        for (there, here) in &buckets {
            eventually_eq!((here.census().await, there.census().await), ([10, 0, 0], [10, 0, 0]));
        }
    };
    touching(&buckets[0].1, 10, touching(&buckets[1].1, 10, missed)).await;
}

#[tokio::test]
async fn a_replica_that_missed_a_delete_cannot_touch_the_value_past_its_tombstone() {
    let (x, y) = pair(Cluster::of(1), Cluster::of(1)).await;
    let here = x.client().create("t", Ttl::Backend.of(4)).await;
    let there = at_peer(&here, &y).await;
    here.load(0..2).await;
    eventually_eq!(there.readable(0..2).await, 2);
    let missed = async {
        x.client().pause_peer("y", true).await;
        y.client().pause_peer("x", true).await;
        here.delete(&key(0)).await;
        here.replace(&key(1), "replacement").await;
        // Both would have been forgotten by now, if nobody had missed them.
        here.client.await_agreed(now().plus(Duration::from_secs(12))).await;
        assert_eq!(there.readable(0..2).await, 2);
        y.client().pause_peer("x", false).await;
        y.client().full_sync("x").await;
        assert_eq!(here.readable(0..2).await, 0);
        x.client().pause_peer("y", false).await;
        eventually_eq!(there.readable(0..2).await, 0);
    };
    touching(&there, 2, missed).await;
    eventually_eq!(here.agreeing(0..2, ReplicaState::Absent).await, 2);
}

#[tokio::test]
async fn a_get_can_touch() {
    let authority = Authority::named("ca");
    let cluster = Cluster::of(3).secured_by(&authority).start().await;
    let bucket = cluster.client().create("t", Ttl::Backend.of(HOUR)).await;
    bucket.try_put("k", "v", |put| aged(put, 600)).await.unwrap();
    let (began, touch) = (now(), |get: &mut v1::GetRequest| get.touch = true);
    let reader = bucket.via(cluster[0].client_with(Some(READER)));
    assert_eq!(reason(reader.try_get("k", touch).await), "PERMISSION_DENIED");
    assert!(at(reader.get("k").await.siblings[0].last_modified) < began);

    let got = bucket.try_get("k", touch).await.unwrap();
    assert_eq!(values(&got.siblings), ["v"]);
    assert!(at(got.siblings[0].expires_at) > began.plus(Duration::from_secs(3600)));
    assert_eq!(bucket.get("k").await, got);
    assert!(!bucket.try_get("absent", touch).await.unwrap().found);
    assert_eq!(bucket.states("absent").await, [ReplicaState::Absent; 3]);
}
