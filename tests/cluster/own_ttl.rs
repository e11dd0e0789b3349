//! Values that expire before their record does are removed, and only they are read.

use ebb_tests::*;
use proto::v1::{self, Props};

use crate::*;

fn brief(seed: usize) -> impl Fn(&mut v1::PutRequest) {
    move |put| (put.value, put.ttl) = (noise(seed, 32).into(), seconds(2))
}

#[tokio::test]
async fn a_value_leaves_every_file_at_its_own_ttl_in_any_bucket() {
    let cluster = Cluster::of(3).start().await;
    let all = [Ttl::Sweeper.of(30 * DAY), Ttl::Backend.of(30 * DAY), Props::default()];
    for (seed, props) in all.into_iter().enumerate() {
        let bucket = cluster.client().create(&seed.to_string(), props).await;
        let indexed = |number, put: &mut v1::PutRequest| {
            put.indexes = vec![entry("all", text("yes"))];
            (number >= 10).then(|| brief(seed)(put));
        };
        bucket.load_with(0..1500, indexed).await;
        eventually_eq!(bucket.census().await, [10, 0, 0]);
        eventually!(cluster.nodes.iter().all(|node| !node.has_on_disk(&noise(seed, 32))));
        assert_eq!(bucket.query("all", |query| query.equals = text("yes")).await.len(), 10);
    }
}

#[tokio::test]
async fn a_sibling_leaves_every_file_while_a_younger_one_stays() {
    for_both_ttls(async |ttl| {
        let cluster = Cluster::of(1).start().await;
        let bucket = cluster.client().create("t", ttl.of(2 * HOUR)).await;
        let old = |put: &mut v1::PutRequest| {
            put.value = noise(1, 32).into();
            aged(put, HOUR - 8);
        };
        bucket.try_put("k", "", old).await.unwrap();
        bucket.try_put("k", "", brief(2)).await.unwrap();
        bucket.put("k", "young").await;
        // It is listed already, and falls due by the new TTL.
        bucket.update(ttl.of(HOUR)).await;
        eventually!((1..=2).all(|seed| !cluster[0].has_on_disk(&noise(seed, 32))));
        assert_eq!(bucket.values("k").await, ["young"]);
    })
    .await;
}

#[tokio::test]
async fn a_touch_moves_the_removal_and_a_restart_does_not_lose_it() {
    let mut cluster = Cluster::of(1).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    let lasting = |put: &mut v1::PutRequest| {
        put.ttl = seconds(HOUR);
        aged(put, HOUR - 8);
    };
    for key in ["touched", "left"] {
        bucket.try_put(key, "v", lasting).await.unwrap();
    }
    bucket.touch("touched").await;
    cluster.kill_all();
    cluster.start_all().await;
    let bucket = bucket.via(cluster.client());
    eventually_eq!(bucket.census().await, [1, 0, 0]);
    assert_eq!(bucket.values("touched").await, ["v"]);
}

#[tokio::test]
async fn values_from_before_the_listings_are_removed_too() {
    let mut cluster = Cluster::of(1).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    bucket.load_with(0..1200, |number, put| put.ttl = seconds(8).filter(|_| number > 0)).await;
    assert!(cluster[0].terminate().await.success());
    cluster[0].lose("deadlines", None);
    cluster[0].lose(kv_store::META, Some("deadlines are listed"));
    cluster.start_all().await;
    eventually_eq!(bucket.via(cluster.client()).census().await, [1, 0, 0]);
}

#[tokio::test]
async fn a_replica_that_missed_the_value_does_not_uncover_the_one_before() {
    let mut cluster = Cluster::of(3).start().await;
    let single = Props { allow_mult: Some(false), ..Props::default() };
    let bucket = cluster.client().create("t", single).await;
    bucket.try_put("k", "old", on_all_replicas).await.unwrap();
    cluster.kill(&[2]).await;
    bucket.try_put("k", "", brief(1)).await.unwrap();
    eventually!(cluster.nodes[..2].iter().all(|node| !node.has_on_disk(&noise(1, 32))));
    cluster.start_all().await;
    let strictly = |get: &mut v1::GetRequest| get.pr = Some("all".to_owned());
    assert!(bucket.try_get("k", strictly).await.unwrap().siblings.is_empty());
    eventually_eq!(bucket.states("k").await, [v1::ReplicaState::Absent; 3]);
}
