//! Quorums, fallbacks, handoff and read repair.

use ebb_tests::*;
use proto::v1::{self, Props, ReplicaState};

use crate::*;

/// The nodes that are the primaries of a key, in order of preference.
pub async fn primaries(cluster: &Cluster, bucket: &Bucket, key: &str) -> Vec<usize> {
    bucket
        .inspect(key)
        .await
        .iter()
        .filter(|replica| replica.primary)
        .map(|replica| cluster.index_of(&replica.node))
        .collect()
}

/// The nodes that are not, in the order in which they stand in.
pub async fn fallbacks(cluster: &Cluster, bucket: &Bucket, key: &str) -> Vec<usize> {
    let status = bucket.client.status().await;
    let storing = status.members.iter().filter(|member| member.partitions > 0);
    let names = Vec::from_iter(storing.map(|member| kv_core::Name::from(&*member.name)));
    let ring = kv_core::cluster::plan::first_ring(
        status.ring_size as u16,
        names.iter().map(|name| (name, "")),
    );
    let address = kv_core::Address::new(&bucket.bucket_type, &bucket.name, key).unwrap();
    let n_val = primaries(cluster, bucket, key).await.len() as u32;
    let standing_in = ring.fallbacks(ring.partition(&address), n_val);
    standing_in.iter().map(|name| cluster.index_of(name)).collect()
}

async fn converges_without_a_read(mut cluster: Cluster, victims: &[usize]) {
    let bucket = cluster.client().create("t", deleting(v1::DeleteMode::Keep)).await;
    let contexts = bucket.load_with(0..600, |_, put| on_all_replicas(put)).await;
    victims.iter().for_each(|&node| cluster[node].kill());
    cluster.await_views().await;
    bucket
        .load_with(0..200, |number, put| {
            (put.value, put.context) = ("new".into(), contexts[number].clone())
        })
        .await;
    bucket.delete_all(200..400).await;
    bucket.load(600..800).await;
    let found = bucket.get_all(0..800).await;
    assert!(found[..200].iter().all(|got| values(&got.siblings) == ["new"]));
    assert!(
        found[200..400].iter().all(|got| !got.found) && found[400..].iter().all(|got| got.found)
    );

    cluster.start_all().await;
    eventually_eq!(bucket.agreeing(0..200, ReplicaState::Live).await, 200);
    eventually_eq!(bucket.agreeing(200..400, ReplicaState::Tombstone).await, 200);
    eventually_eq!(bucket.agreeing(400..800, ReplicaState::Live).await, 400);
    let stamps =
        |all: &[v1::GetResponse]| all.iter().map(|got| got.siblings.clone()).collect::<Vec<_>>();
    assert_eq!(
        stamps(&bucket.via(cluster.client_at(victims[0])).get_all(0..800).await),
        stamps(&found)
    );
}

#[tokio::test]
async fn one_of_three_can_be_down_and_exchanges_bring_it_level() {
    converges_without_a_read(Cluster::of(3).start().await, &[1]).await;
}

#[tokio::test]
async fn two_of_five_can_be_down_and_handoff_brings_them_level() {
    converges_without_a_read(Cluster::of(5).without_exchanges().start().await, &[2, 3]).await;
}

#[tokio::test]
async fn reads_and_writes_go_on_without_a_control_quorum() {
    let stores = [("node.roles", "gateway,vnode,aae,sweeper")];
    let builder = Cluster::of(0).member("n1", &stores).member("n2", &stores).member("n3", &stores);
    let mut cluster = builder.member("control", &[("node.roles", "control")]).start().await;
    let bucket = cluster.client().create("t", Ttl::Sweeper.of(HOUR)).await;
    cluster.kill(&[3]).await;
    bucket
        .load_with(0..200, |number, put| aged(put, if number < 100 { HOUR - 3 } else { 0 }))
        .await;
    assert_eq!(
        reason(bucket.client.try_create("other", Props::default()).await.map(drop)),
        "NO_LEADER"
    );
    eventually!(bucket.client.is_blocked_by("n1", "no control quorum").await);
    // They are hidden by the clock, but not destroyed without agreement.
    assert_eq!((bucket.readable(0..200).await, bucket.census().await), (100, [100, 100, 0]));
    cluster.kill(&[2]).await;
    bucket.replace(&key(150), "new").await;
    assert_eq!(bucket.values(&key(150)).await, ["new"]);
    cluster.start_all().await;
    bucket.sibling("").update(Ttl::Sweeper.of(HOUR - 1)).await;
    eventually_eq!(bucket.census().await, [100, 0, 0]);
}

#[tokio::test]
async fn pr_and_pw_count_primaries_only() {
    let mut cluster = Cluster::of(4).start().await;
    let plain = cluster.client().bucket("", "b");
    let primaries = primaries(&cluster, &plain, "k").await;
    let bucket = plain.via(cluster.client_at(primaries[0]));
    let put = async |pw: &str| bucket.try_put("k", "v", |put| put.pw = Some(pw.into())).await;
    let get = async |pr: &str| bucket.try_get("k", |get| get.pr = Some(pr.into())).await;
    assert!(put("all").await.is_ok() && get("all").await.is_ok());
    assert_eq!(
        (reason(put("junk").await), reason(get("junk").await)),
        ("INVALID_ARGUMENT", "INVALID_ARGUMENT")
    );

    cluster[primaries[2]].pause();
    let (quorum, all, read_all) = tokio::join!(put("quorum"), put("all"), get("all"));
    quorum.unwrap();
    read_all.unwrap_err();
    assert!(all.unwrap_err().message().contains("pw needs 3 primaries and has 2"));
    cluster.kill(&[primaries[2]]).await;
    let refusal = put("all").await.unwrap_err();
    assert!(
        refusal.message().contains("nothing was written")
            && refusal.code() == tonic::Code::Unavailable
    );
    assert!(bucket.try_put("k", "v", on_all_replicas).await.is_ok(), "a fallback counts towards w");
    bucket
        .update(Props { pw: Some("all".into()), pr: Some("all".into()), ..Props::default() })
        .await;
    assert_eq!(
        (reason(bucket.try_put("k", "v", |_| {}).await), reason(bucket.try_get("k", |_| {}).await)),
        ("QUORUM_NOT_MET", "QUORUM_NOT_MET")
    );
    bucket.update(Props { sloppy_quorum: Some(false), ..Props::default() }).await;
    assert_eq!(
        reason(
            bucket
                .try_put("k", "v", |put| (put.w, put.pw) = (Some("all".into()), Some("0".into())))
                .await
        ),
        "QUORUM_NOT_MET"
    );

    cluster[primaries[1]].pause();
    assert_eq!(reason(put("quorum").await), "QUORUM_NOT_MET");
    cluster[primaries[1]].resume();
    cluster.start_all().await;
    assert!(put("all").await.is_ok() && get("all").await.is_ok());

    // A primary that is up but cannot store fails `all`, and the caller is told that it may have applied.
    cluster.kill(&[primaries[2]]).await;
    cluster[primaries[2]].set("storage.reserve", "1000PB");
    cluster.start_all().await;
    assert!(put("all").await.unwrap_err().message().contains("may have applied"));
    assert!(put("quorum").await.is_ok());
}

#[tokio::test]
async fn fallbacks_never_outvote_the_one_primary() {
    let mut cluster = Cluster::of(5).without_exchanges().start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    let primaries = primaries(&cluster, &bucket, "k").await;
    let fallbacks = fallbacks(&cluster, &bucket, "k").await;
    let bucket = bucket.via(cluster.client_at(fallbacks[0]));
    bucket.try_put("k", "v1", on_all_replicas).await.unwrap();
    cluster.kill(&primaries[..2]).await;
    for _ in 0..100 {
        assert_eq!(bucket.values("k").await, ["v1"]);
    }
    assert_eq!(
        reason(bucket.try_put("k", "v2", |put| put.pw = Some("2".into())).await),
        "QUORUM_NOT_MET"
    );
    assert_eq!(
        reason(
            bucket
                .try_get("k", |get| (get.notfound_ok, get.r) = (Some(false), Some("2".into())))
                .await
        ),
        "QUORUM_NOT_MET"
    );
    bucket.replace("k", "v2").await;

    // With no primary at all, a fallback coordinates.
    cluster.kill(&primaries[2..]).await;
    bucket.put("k", "v3").await;
    assert_eq!(
        reason(bucket.try_get("k", |get| get.r = Some("all".into())).await),
        "QUORUM_NOT_MET"
    );
    cluster.start_all().await;
    eventually_eq!(
        bucket.inspect("k").await.iter().map(|replica| replica.sibling_count).collect::<Vec<_>>(),
        [2, 2, 2]
    );
    assert_eq!(bucket.values("k").await, ["v2", "v3"]);
}

#[tokio::test]
async fn a_read_repairs_the_replica_that_it_finds_behind() {
    let mut cluster = Cluster::of(3).without_exchanges().start().await;
    let bucket = cluster.client().create("t", deleting(v1::DeleteMode::Keep)).await;
    bucket.try_put("deleted", "v", on_all_replicas).await.unwrap();
    cluster.kill(&[2]).await;
    bucket.put("missed", "v").await;
    bucket.delete("deleted").await;
    cluster.lose_notes().await;
    cluster.start_all().await;
    assert!(bucket.states("missed").await.contains(&ReplicaState::Absent));

    let strict = async || {
        bucket
            .try_get("missed", |get| (get.notfound_ok, get.r) = (Some(false), Some("all".into())))
            .await
    };
    assert_eq!(reason(strict().await), "QUORUM_NOT_MET");
    eventually_eq!(bucket.states("missed").await, [ReplicaState::Live; 3]);
    assert!(strict().await.unwrap().found);
    assert!(!bucket.via(cluster.client_at(2)).get("deleted").await.found);
    eventually_eq!(bucket.states("deleted").await, [ReplicaState::Tombstone; 3]);
    assert_eq!(
        cluster.metric("ebb_repairs_total").await,
        1,
        "settling a missed delete is no repair"
    );
}

#[tokio::test]
async fn handoff_keeps_the_deadline_and_the_index_entries() {
    let mut cluster = Cluster::of(4).without_exchanges().start().await;
    let bucket = cluster.client().create("t", Ttl::Backend.of(HOUR)).await;
    let primaries = primaries(&cluster, &bucket, "k").await;
    let bucket = bucket.via(cluster.client_at(primaries[1]));
    cluster.kill(&primaries[..1]).await;
    let indexed = |put: &mut v1::PutRequest| {
        (put.indexes, put.w) = (vec![entry("i", number(7))], Some("all".into()))
    };
    bucket.try_put("k", "v", indexed).await.unwrap();
    let deadline = bucket.touch("k").await.expires_at;
    eventually!(bucket.inspect("k").await.iter().any(|replica| !replica.primary));
    cluster.start_all().await;
    eventually_eq!(bucket.inspect("k").await.len(), 3);
    eventually_eq!(bucket.states("k").await, [ReplicaState::Live; 3]);

    // A fold reads the first primary, once that is owed nothing.
    eventually!(bucket.client.status().await.members.iter().all(|member| member.owes.is_empty()));
    let index = Some(having("i", number(7)));
    assert_eq!(bucket.count(|filter| filter.index = index).await.count, 1);

    let bucket = bucket.via(cluster.client_at(primaries[0]));
    cluster.kill(&primaries[1..]).await;
    let alone = bucket.try_get("k", |get| get.r = Some("1".into())).await.unwrap();
    assert_eq!(
        (values(&alone.siblings), alone.siblings[0].expires_at),
        (vec!["v".to_owned()], deadline)
    );
}
