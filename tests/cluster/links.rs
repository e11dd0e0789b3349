//! Nothing flows against a link.

use ebb_tests::*;
use proto::v1::{self, ChangeMethod, DeleteMode, Props};

use crate::*;

async fn three() -> (Cluster, Cluster, Cluster) {
    tokio::join!(Cluster::of(1).start(), Cluster::of(1).start(), Cluster::of(1).start())
}

/// Why each kind of change fails.
async fn refusals(bucket: &Bucket) -> [&'static str; 9] {
    let reap = v1::ReapTombsRequest {
        filter: Some(bucket.filter()),
        change_method: ChangeMethod::Job.into(),
        ..Default::default()
    };
    let waive = |update: &mut v1::UpdateTypeRequest| {
        (update.allow_short_ttl, update.confirm_expiry) = (true, Some(u64::MAX))
    };
    [
        reason(bucket.try_put(&key(0), "v", |_| {}).await),
        reason(bucket.try_touch(&key(0)).await),
        reason(bucket.try_get(&key(0), |get| get.touch = true).await),
        reason(bucket.client.key_value().delete(bucket.delete_request(&key(0))).await),
        reason(bucket.try_erase(ChangeMethod::Job, |_, _| {}).await),
        reason(bucket.client.folds().reap_tombs(reap).await),
        reason(bucket.try_drop(|_| {}).await),
        reason(bucket.try_update(Ttl::Backend.of(1), waive).await),
        reason(bucket.sibling("").try_update(Ttl::Sweeper.of(1), waive).await),
    ]
}

#[tokio::test]
async fn a_type_that_arrives_one_way_is_read_only_until_a_link_leads_back() {
    let (a, b, c) = three().await;
    let source = a.client().create("t", Props::default()).await;
    source.load(0..100).await;
    a.client().add_peer("b", b.addresses()).await;
    assert_eq!(refusals(&source.via(b.client())).await, ["READ_ONLY_TYPE"; 9]);
    b.client().add_peer("c", c.addresses()).await;
    let (middle, end) = (source.via(b.client()), source.via(c.client()));
    assert_eq!(refusals(&end).await, ["READ_ONLY_TYPE"; 9]);
    eventually_eq!(end.readable(0..100).await, 100);
    let refusal = middle.try_put("k", "v", |_| {}).await.unwrap_err();
    assert!(refusal.message().contains(&a[0].cluster), "{refusal:?}");
    b.ebb("bucket drop t/b --yes").await.fails(5, "read-only");

    // What is not shared stays the mirror's own.
    assert!(
        middle
            .update(Props { r: Some("one".to_owned()), ..Props::default() })
            .await
            .reaches
            .is_empty()
    );
    b.client().create("own", Props::default()).await.put("k", "v").await;
    source.client.await_settled().await;
    assert_eq!(
        (source.census().await, source.props().await.props.unwrap().r),
        ([100, 0, 0], Some("quorum".to_owned()))
    );

    // The ring makes all three sources.
    c.client().try_add_peer("a", a.addresses(), &["t", "default"]).await.unwrap();
    eventually!(middle.try_put("from-b", "v", |_| {}).await.is_ok());
    eventually!(source.get("from-b").await.found);
}

#[tokio::test]
async fn a_mirror_that_has_removed_its_source_changes_only_itself() {
    let (a, b) = tokio::join!(Cluster::of(1).start(), Cluster::of(1).start());
    let source = a.client().create("t", deleting(DeleteMode::Immediate)).await;
    source.load(0..100).await;
    a.client().add_peer("b", b.addresses()).await;
    let mirror = source.via(b.client());
    eventually_eq!(mirror.readable(0..100).await, 100);
    let name = b.client().status().await.peers[0].name.clone();
    b.ebb(&format!("peer remove {name} --yes")).await.ok();
    mirror.client.await_done(&mirror.erase(|_, _| {}).await).await;
    mirror.update(Ttl::Backend.of(1)).await;
    eventually_eq!(mirror.census().await, [0; 3]);
    assert_eq!(source.census().await, [100, 0, 0]);
    assert_eq!(source.props().await.props.unwrap().backend_object_ttl, seconds(0));
}

#[tokio::test]
async fn what_a_mirror_did_before_the_link_stays_there() {
    let (a, b) = tokio::join!(Cluster::of(1).start(), Cluster::of(1).start());
    let (source, mirror) = (a.client().bucket("", "b"), b.client().bucket("", "b"));
    source.load(0..100).await;
    source.client.await_settled().await;
    // These tombstones remove whatever was written before them.
    mirror.update(Props { delete_delay: seconds(8), ..deleting(DeleteMode::Delayed) }).await;
    mirror.delete_all(0..10).await;
    a.client().add_peer("b", b.addresses()).await;
    source.delete_all(50..100).await;
    eventually_eq!(source.census().await, [50, 0, 0]);
    mirror.client.await_agreed(now().plus(Duration::from_secs(8))).await;
    assert_eq!(source.readable(0..50).await, 50);
    assert_eq!(
        source.props().await.props.unwrap().delete_delay,
        a.client().bucket("", "other").props().await.props.unwrap().delete_delay
    );
}

#[tokio::test]
async fn two_sources_that_do_not_reach_each_other_cannot_feed_one_cluster() {
    let (a, b, c) = three().await;
    for source in [&a, &b] {
        source.client().create("t", Props::default()).await;
    }
    b.client().create("other", Props::default()).await;
    a.client().try_add_peer("c", c.addresses(), &["t"]).await.unwrap();
    assert_eq!(reason(b.client().try_add_peer("c", c.addresses(), &["t"]).await), "PEER_CONFLICT");
    b.client().try_add_peer("c", c.addresses(), &["other"]).await.unwrap();
}

#[tokio::test]
async fn every_prompt_and_preview_names_the_clusters_that_it_reaches() {
    let (a, b, c) = three().await;
    a.client().create("t", Props::default()).await.load(0..3).await;
    a.client().add_peer("staging", b.addresses()).await;
    b.client().add_peer("archive", c.addresses()).await;
    let both = "in the clusters archive, staging";
    eventually!(a.ebb("bucket drop t/b --validate-only").await.ok().contains(both));
    for asks in ["bucket drop t/b", "fold erase t/b", "fold erase t/b --purge", "fold reap t/b"] {
        a.ebb(asks).await.fails(5, both);
    }
    assert!(a.ebb("fold erase t/b --count").await.stderr.contains(both));
    assert!(
        a.ebb("type update t --backend-object-ttl 30d --validate-only").await.ok().contains(both)
    );
}
