//! A write that was never acknowledged turns up late, and undoes nothing.

use ebb_tests::*;
use proto::v1::{self, Props};

use crate::*;

/// A key's bucket at the gateway of its coordinator and at another, and the coordinator's place.
async fn with_a_key(cluster: &Cluster) -> (Bucket, Bucket, usize) {
    let props = Props { allow_mult: Some(false), ..Props::default() };
    let bucket = cluster.client().create("t", props).await;
    bucket.try_put("k", "first", on_all_replicas).await.unwrap();
    let first = cluster.index_of(&bucket.inspect("k").await[0].node);
    (bucket.via(cluster.client_at(first)), bucket.via(cluster.client_at((first + 1) % 3)), first)
}

fn over(context: &bytes::Bytes) -> impl FnOnce(&mut PutRequest) {
    |put| (put.context, put.if_not_modified) = (context.clone(), true)
}

async fn on_every_replica(cluster: &Cluster, bucket: &Bucket) -> Vec<String> {
    cluster.await_views().await;
    let mut got;
    eventually!({
        got = bucket.try_get("k", |get| get.r = Some("all".to_owned())).await;
        got.is_ok()
    });
    values(&got.unwrap().siblings)
}

#[tokio::test]
async fn a_conditional_put_at_a_frozen_coordinator_does_not_replace_the_one_that_won() {
    let cluster = Cluster::of(3).start().await;
    let (_, bucket, first) = with_a_key(&cluster).await;
    let context = bucket.get("k").await.context;
    cluster[first].pause();
    bucket.try_put("k", "lost", over(&context)).await.unwrap_err();
    eventually!(bucket.try_put("k", "won", over(&context)).await.is_ok());
    cluster[first].resume();
    cluster.await_views().await;
    bucket.client.await_settled().await;
    assert_eq!(on_every_replica(&cluster, &bucket).await, ["won"]);
}

#[tokio::test]
async fn a_conditional_put_that_only_its_coordinator_has_does_not_outlive_a_delete() {
    let (mut cluster, proxy) = with_proxy(Cluster::of(3)).await;
    let (at_first, bucket, first) = with_a_key(&cluster).await;
    let (context, lost) = (bucket.get("k").await.context, tag(1));
    let set_its_links =
        |state| (1..3).for_each(|it| proxy.set_between(first, (first + it) % 3, state));
    set_its_links(LinkState::Delayed(Duration::from_millis(300)));
    tokio::select! {
        _ = async { loop { at_first.try_put("k", &lost, over(&context)).await.ok(); } } => {}
        () = async { eventually!(cluster[first].has_on_disk(lost.as_bytes())) } => {}
    }
    cluster[first].kill();
    set_its_links(LinkState::Cut);
    bucket.delete("k").await;
    proxy.set(LinkState::Open);
    proxy.spawn(&mut cluster, first);
    eventually!(cluster[first].is_ready().await);
    assert_eq!(on_every_replica(&cluster, &bucket).await, [""; 0]);
}

#[tokio::test]
async fn nothing_is_written_or_deleted_from_write_before_on() {
    let cluster = Cluster::of(1).start().await;
    let (bucket, mut calls) = (cluster.client().bucket("", "b"), cluster.client().key_value());
    let time = calls.get_time(v1::GetTimeRequest {}).await.unwrap().into_inner();
    assert_eq!(time.max_clock_offset, Some(proto::time::from_duration(Duration::from_millis(500))));
    let later = proto::time::timestamp(at(time.now).plus(PATIENCE));
    bucket.try_put("k", "in time", |put| put.write_before = later).await.unwrap();
    assert_eq!(
        reason(bucket.try_put("k", "late", |put| put.write_before = time.now).await),
        "TOO_LATE"
    );
    let delete = |write_before| v1::DeleteRequest { write_before, ..bucket.delete_request("k") };
    assert_eq!(reason(calls.delete(delete(time.now)).await), "TOO_LATE");
    assert_eq!(bucket.values("k").await, ["in time"]);
    calls.delete(delete(later)).await.unwrap();
    assert!(!bucket.get("k").await.found);
}
