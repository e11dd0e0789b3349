//! A whole cluster that comes back from the past brings nothing back with it.

use ebb_tests::*;
use proto::v1::{Props, ReplicaState};

use crate::*;

const OLD_COPY: &str = "put back from an old copy";

async fn copy_of_all(cluster: &mut Cluster) {
    cluster.kill_all();
    cluster.nodes.iter().for_each(|node| node.save_copy(""));
    cluster.start_all().await;
}

async fn put_back(cluster: &mut Cluster) {
    cluster.kill_all();
    cluster.nodes.iter().for_each(|node| node.restore_copy(""));
    cluster.start_all().await;
}

#[tokio::test]
async fn a_peer_that_is_put_back_from_before_a_reap_is_shut_out() {
    let (mut x, mut y) = pair(Cluster::of(1), Cluster::of(3)).await;
    let bucket = x.client().create("t", deleting(DeleteMode::Keep)).await;
    bucket.load(0..100).await;
    eventually_eq!(at_peer(&bucket, &y).await.readable(0..100).await, 100);
    copy_of_all(&mut y).await;

    // While the tombstones are there, an old copy only lacks them.
    bucket.delete_all(0..50).await;
    eventually_eq!(bucket.via(y.client()).readable(0..100).await, 50);
    put_back(&mut y).await;
    bucket.client.await_done(&bucket.reap().await).await;
    assert_eq!(bucket.via(y.client()).readable(0..100).await, 50);

    put_back(&mut y).await;
    let old = bucket.via(y.client());
    old.put("new", "at the old copy").await;
    eventually!(bucket.client.is_blocked_by("y", OLD_COPY).await);
    eventually!(old.client.is_blocked_by("x", OLD_COPY).await);
    // The survivor's word lasts, and no way of sending gets past it.
    x.kill_all();
    x.start_all().await;
    y.ebb("peer sync x").await.fails(5, OLD_COPY);
    x.ebb("peer sync y").await.fails(5, OLD_COPY);
    y.ebb(&format!("peer add x {}", x.addresses()[0])).await.fails(5, OLD_COPY);
    let bucket = bucket.via(x.client());
    assert_eq!((old.readable(0..100).await, bucket.keys().await.len()), (100, 50));

    x.ebb("peer remove y --yes").await.ok();
    bucket.delete_all(50..60).await;
    bucket.client.await_done(&bucket.reap().await).await;
    assert_eq!(bucket.agreeing(0..60, ReplicaState::Absent).await, 60);
}

#[tokio::test]
async fn a_source_that_is_put_back_is_shut_out_by_a_cluster_that_only_receives() {
    let (mut source, mirror) = tokio::join!(Cluster::of(1).start(), Cluster::of(1).start());
    source.client().add_peer("mirror", mirror.addresses()).await;
    let bucket = source.client().create("t", Props::default()).await;
    bucket.load(0..10).await;
    let at_mirror = at_peer(&bucket, &mirror).await;
    copy_of_all(&mut source).await;
    job_of(&source, "fold erase t/b --purge --yes").await;
    put_back(&mut source).await;
    eventually!(source.client().is_blocked_by("mirror", OLD_COPY).await);
    source.ebb("peer sync mirror").await.fails(5, OLD_COPY);
    assert_eq!(at_mirror.readable(0..10).await, 0);
}

#[tokio::test]
async fn a_restored_cluster_is_linked_to_none_that_outlived_its_backup() {
    let (x, y) = pair(Cluster::of(1), Cluster::of(1)).await;
    let bucket = x.client().create("t", Props::default()).await;
    bucket.load(0..10).await;
    job_of(&x, "backup create backup").await;
    let mut restored = Cluster::of(1).stopped();
    restore_into(&restored, &x, "backup").await.ok();
    restored.start_all().await;
    let standby = Cluster::of(1).start().await;
    restored.client().add_peer("standby", standby.addresses()).await;
    standby.client().add_peer("restored", restored.addresses()).await;
    eventually_eq!(at_peer(&bucket, &standby).await.readable(0..10).await, 10);

    for (old, survivor) in [(&restored, &x), (&restored, &y), (&standby, &y)] {
        for (from, to) in [(old, survivor), (survivor, old)] {
            from.ebb(&format!("peer add other {}", to.addresses()[0]))
                .await
                .fails(5, "data from a backup");
        }
    }
}
