//! Wrong clocks.

use ebb_tests::*;
use proto::v1::ReplicaState;

use crate::*;

async fn a_wrong_clock_destroys_nothing(offset: &str) {
    let mut cluster = Cluster::of(3).start().await;
    let healthy = cluster.client_at(1);
    let buckets = [
        healthy.create("s", Ttl::Sweeper.of(HOUR)).await,
        healthy.create("b", Ttl::Backend.of(HOUR)).await,
    ];
    for bucket in &buckets {
        bucket.load_with(0..300, |_, put| on_all_replicas(put)).await;
    }

    // First the clock of the running leader jumps; then the node starts with it wrong.
    let mut loaded = 300;
    cluster[0].set_clock(offset);
    for restarts in [false, true] {
        if restarts {
            cluster[0].kill();
            cluster[0].spawn();
        }
        let skewed = buckets[0].via(cluster.client_at(0));
        eventually!(
            skewed
                .try_get("k", |_| {})
                .await
                .is_err_and(|status| proto::from_status(&status).reason.name() == "CLOCK_SKEW")
        );
        assert_eq!(reason(skewed.try_put("k", "v", |_| {}).await), "CLOCK_SKEW");
        assert_eq!(reason(skewed.try_update(Ttl::Sweeper.of(DAY), |_| {}).await), "CLOCK_SKEW");
        eventually!(!cluster[0].is_ready().await && healthy.is_blocked_by("n1", "clock").await);
        eventually!(healthy.member("n1").await.clock_offset.unwrap().seconds.abs() > DAY - 5);

        let began = now();
        for bucket in &buckets {
            bucket.load(loaded..loaded + 100).await;
            let dates = bucket
                .get_all(loaded..loaded + 100)
                .await
                .into_iter()
                .map(|got| at(got.siblings[0].last_modified));
            assert!(dates.into_iter().all(|date| (began..now()).contains(&date)));
        }
        loaded += 100;
        healthy.await_agreed(now()).await;
        assert!(at(healthy.status().await.agreed_time) < now());
    }

    cluster[0].set_clock("0s");
    cluster.await_views().await;
    for bucket in &buckets {
        // A purge of nothing makes every store compact the bucket.
        healthy
            .await_done(
                &bucket
                    .erase(|erase, filter| {
                        (erase.purge, filter.key_prefix) = (true, Some("none".into()))
                    })
                    .await,
            )
            .await;
        assert_eq!(bucket.agreeing(0..300, ReplicaState::Live).await, 300);
        assert_eq!(bucket.via(cluster.client_at(0)).readable(0..loaded).await, loaded);
    }
    assert_eq!(cluster.metric("ebb_erased_total").await, 0);
}

#[tokio::test]
async fn a_node_a_day_ahead_steps_aside_and_returns() {
    a_wrong_clock_destroys_nothing("24h").await;
}

#[tokio::test]
async fn a_node_a_day_behind_steps_aside_and_returns() {
    a_wrong_clock_destroys_nothing("-24h").await;
}

#[tokio::test]
async fn clocks_within_the_offset_keep_the_order_of_writes_and_deletes() {
    let mut cluster = Cluster::of(3).stopped();
    cluster[0].set_clock("150ms");
    cluster[2].set_clock("-150ms");
    cluster.start_all().await;
    let (ahead, behind) =
        (cluster.client_at(0).bucket("", "b"), cluster.client_at(2).bucket("", "b"));
    for key in (0..30).map(key) {
        ahead.put(&key, "first").await;
        behind.put(&key, "second").await;
        assert_eq!(ahead.values(&key).await, ["second"]);
        ahead.delete(&key).await;
        behind.put(&key, "third").await;
        assert_eq!(ahead.values(&key).await, ["third"]);
    }
    behind.client.await_done(&behind.erase(|_, _| {}).await).await;
    assert_eq!(ahead.readable(0..30).await, 0);
    ahead.load(0..30).await;
    behind.drop_with(|_| {}).await;
    behind.load(30..60).await;
    assert_eq!((ahead.readable(0..30).await, ahead.readable(30..60).await), (0, 30));
}

#[tokio::test]
async fn ttls_work_again_after_a_lone_node_has_run_a_year_ahead() {
    let mut cluster = Cluster::of(1).start().await;
    let lasting = cluster.client().create("lasting", Default::default()).await;
    lasting.load(0..3000).await;
    lasting.sibling("dropped").load(0..10).await;
    cluster[0].kill();
    cluster[0].set_clock("365d");
    cluster.start_all().await;
    lasting.load(3000..6000).await;
    lasting.delete(&key(0)).await;
    lasting.sibling("dropped").drop_with(|_| {}).await;
    lasting.sibling("dropped").load(10..20).await;
    let mut expiring = Vec::new();
    for ttl in [Ttl::Sweeper, Ttl::Backend] {
        let bucket = cluster.client().create(&ttl.name(), ttl.of(15)).await;
        bucket.load(0..10).await;
        expiring.push(bucket);
    }

    cluster[0].kill();
    cluster[0].set_clock("0s");
    cluster.start_all().await;
    assert!(cluster.ebb("cluster status").await.ok().contains("ebb cluster rewind"));
    assert_eq!(reason(lasting.try_drop(|_| {}).await), "CLOCK_SKEW");
    cluster.ebb("cluster rewind").await.fails(5, "add --yes");
    cluster.ebb("cluster rewind --yes").await.ok();
    cluster[0].kill();
    cluster.start_all().await;

    assert_eq!(lasting.readable(0..6000).await, 5999);
    assert_eq!(lasting.sibling("dropped").keys().await, Vec::from_iter((10..20).map(key)));
    for bucket in &expiring {
        bucket.load(10..20).await;
        assert!(at(bucket.get(&key(10)).await.siblings[0].last_modified) <= now());
    }
    for bucket in &expiring {
        eventually_eq!(bucket.census().await, [0; 3]);
    }
    lasting.client.await_done(&lasting.erase(|_, _| {}).await).await;
    eventually_eq!(lasting.census().await, [0; 3]);
    eventually_eq!(lasting.client.status().await.blockers, Vec::<proto::v1::Blocker>::new());
    cluster.ebb("cluster rewind --yes").await.fails(2, "nothing to rewind");
}
