//! A dot is never reused, so nothing old can swallow a new write.

use ebb_tests::*;
use proto::v1::{DeleteMode, Props, ReplicaState};

use crate::availability::{fallbacks, primaries};
use crate::*;

/// Control runs apart from the stores, so that any number of them can be down.
fn stores(count: usize) -> Builder {
    let roles = [("node.roles", "gateway,vnode,sweeper"), ("aae.enabled", "false")];
    let builder = (1..=count)
        .fold(Cluster::of(0), |builder, number| builder.member(&format!("n{number}"), &roles));
    builder.member("control", &[("node.roles", "control")])
}

async fn without_hints(bucket: &Bucket) {
    eventually!(
        bucket
            .inspect("k")
            .await
            .iter()
            .all(|replica| replica.primary && replica.state() != ReplicaState::Unreachable)
    );
}

#[tokio::test]
async fn a_late_tombstone_does_not_swallow_a_new_value() {
    let mut cluster = Cluster::of(4).start().await;
    let bucket = cluster.client().create("t", deleting(DeleteMode::Immediate)).await;
    let primaries = primaries(&cluster, &bucket, "k").await;
    let (bucket, fallback) =
        (bucket.via(cluster.client_at(primaries[0])), fallbacks(&cluster, &bucket, "k").await[0]);
    for wipes_coordinator in [false, true] {
        for value in ["a", "b", "c"] {
            bucket.replace("k", value).await;
        }
        cluster.kill(&primaries[2..]).await;
        bucket
            .client
            .key_value()
            .delete(proto::v1::DeleteRequest {
                w: Some("all".into()),
                ..bucket.delete_request("k")
            })
            .await
            .unwrap();
        cluster.kill(&[fallback]).await;
        cluster.start(&primaries[2..]).await;
        eventually!(bucket.client.is_blocked_by(&cluster[fallback].name, "down").await);
        if wipes_coordinator {
            cluster[primaries[0]].kill();
            cluster[primaries[0]].wipe("vnode");
            cluster.start(&primaries[..1]).await;
        }
        eventually!(bucket.try_put("k", "new", |put| put.if_none_match = true).await.is_ok());
        cluster.start_all().await;
        without_hints(&bucket).await;
        eventually_eq!(bucket.states("k").await, [ReplicaState::Live; 3]);
        assert_eq!(bucket.values("k").await, ["new"]);
    }
}

#[tokio::test]
async fn a_key_written_again_after_its_reap_is_not_covered_by_the_old_context() {
    let mut cluster = Cluster::of(4).start().await;
    let bucket = cluster.client().create("t", deleting(DeleteMode::Immediate)).await;
    let primaries = primaries(&cluster, &bucket, "k").await;
    let bucket = bucket.via(cluster.client_at(primaries[0]));
    let mut old = Default::default();
    for value in ["a", "b", "c"] {
        old = bucket.put_over("k", value, &old).await;
    }
    bucket.delete("k").await;
    eventually_eq!(bucket.states("k").await, [ReplicaState::Absent; 3]);
    bucket.put("k", "new").await;
    bucket
        .client
        .key_value()
        .delete(proto::v1::DeleteRequest { context: old, ..bucket.delete_request("k") })
        .await
        .unwrap();
    assert_eq!(bucket.values("k").await, ["new"]);

    // A primary that crashed holding the tombstone returns after the key was written again.
    bucket
        .client
        .key_value()
        .delete(proto::v1::DeleteRequest { w: Some("all".into()), ..bucket.delete_request("k") })
        .await
        .unwrap();
    cluster.kill(&primaries[2..]).await;
    bucket.put("k", "newer").await;
    cluster.start_all().await;
    eventually_eq!(bucket.states("k").await, [ReplicaState::Live; 3]);
    assert_eq!(bucket.values("k").await, ["newer"]);
}

#[tokio::test]
async fn a_coordinator_that_lost_its_store_makes_a_sibling() {
    let mut cluster = stores(3).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    let coordinator = primaries(&cluster, &bucket, "k").await[0];
    for value in ["a", "b"] {
        bucket.try_put("k", value, on_all_replicas).await.unwrap();
    }
    cluster[coordinator].kill();
    cluster[coordinator].wipe("vnode");
    cluster.start_all().await;
    let bucket = bucket.via(cluster.client());
    bucket.put("k", "c").await;
    assert_eq!(bucket.values("k").await, ["a", "b", "c"]);
}

#[tokio::test]
async fn a_coordinator_that_sees_only_stale_fallbacks_makes_a_sibling() {
    let mut cluster = stores(6).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    let primaries = primaries(&cluster, &bucket, "k").await;
    let fallbacks = fallbacks(&cluster, &bucket, "k").await;
    let (coordinator, others) = (primaries[0], &primaries[1..]);
    let bucket = bucket.via(cluster.client_at(coordinator));
    let write = async |value| {
        let context = bucket.get("k").await.context;
        bucket
            .try_put("k", value, |put| (put.context, put.w) = (context, Some("all".into())))
            .await
            .unwrap();
    };
    cluster.kill(others).await;
    write("v1").await;
    write("v2").await;
    cluster.kill(&fallbacks).await;
    cluster.start(others).await;
    cluster.await_views().await;
    write("v3").await;
    write("v4").await;

    cluster.kill(&primaries).await;
    cluster[coordinator].wipe("vnode");
    cluster.start(&[&fallbacks[..], &[coordinator]].concat()).await;
    let bucket = bucket.via(cluster.client_at(coordinator));
    eventually_eq!(
        bucket.try_get("k", |_| {}).await.ok().map(|got| values(&got.siblings)),
        Some(vec!["v2".to_owned()])
    );
    bucket.replace("k", "v5").await;
    cluster.start_all().await;
    without_hints(&bucket).await;
    assert_eq!(bucket.values("k").await, ["v4", "v5"]);
}

#[tokio::test]
async fn old_copies_on_fallbacks_return_in_any_order() {
    let mut cluster = stores(5).start().await;
    let bucket = cluster.client().create("t", Props { n_val: Some(2), ..Props::default() }).await;
    let primaries = primaries(&cluster, &bucket, "k").await;
    let [first, second, third] = fallbacks(&cluster, &bucket, "k").await.try_into().unwrap();
    let bucket = bucket.via(cluster.client_at(primaries[0]));
    cluster.kill(&primaries[1..]).await;
    bucket.replace("k", "w1").await;
    cluster.kill(&[first]).await;
    bucket.replace("k", "w2").await;
    bucket.replace("k", "w3").await;

    cluster.kill(&[primaries[0], second]).await;
    cluster[primaries[0]].wipe("vnode");
    cluster.start(&primaries[1..]).await;
    cluster.await_views().await;
    bucket.via(cluster.client_at(third)).put("k", "x").await;
    cluster.start(&[primaries[0], first]).await;
    let bucket = bucket.via(cluster.client_at(primaries[0]));
    eventually_eq!(bucket.states("k").await, [ReplicaState::Live; 2]);
    let read = async || bucket.try_get("k", |get| get.r = Some("1".into())).await.unwrap();
    eventually_eq!(values(&read().await.siblings), ["w1", "x"]);
    bucket.put_over("k", "w4", &read().await.context).await;
    cluster.start_all().await;
    without_hints(&bucket).await;
    assert_eq!(bucket.values("k").await, ["w3", "w4"]);
}
