//! Siblings, contexts, conditions, batches and limits.

use std::collections::BTreeSet;

use ebb_tests::*;
use kv_core::base::limits::MIB;
use proto::v1::{self, DeleteMode, Props, PutRequest};

use crate::*;

#[tokio::test]
async fn concurrent_writes_become_siblings_and_a_context_resolves_them() {
    let cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    let first = bucket.put("k", "a").await;
    let unseen = bucket.via(cluster.client_at(1)).put("k", "b").await;
    assert!(
        unseen.is_empty(),
        "a caller who was not shown `a` must not get a context that covers it"
    );
    assert_eq!(bucket.put_over("k", "c", &first).await, first);
    assert_eq!(bucket.values("k").await, ["b", "c"]);
    assert!(bucket.touch("k").await.context.is_empty());

    let seen = bucket.get("k").await.context;
    bucket.put("k", "d").await;
    bucket
        .client
        .key_value()
        .delete(v1::DeleteRequest { context: seen, ..bucket.delete_request("k") })
        .await
        .unwrap();
    assert_eq!(bucket.values("k").await, ["d"]);
    bucket.delete("k").await;
    assert!(!bucket.get("k").await.found);

    let described = |put: &mut PutRequest| {
        (put.content_type, put.metadata) = ("text/plain".into(), [("by".into(), "é".into())].into())
    };
    bucket.try_put("described", "v", described).await.unwrap();
    let head = &bucket.try_get("described", |get| get.head = true).await.unwrap().siblings[0];
    assert_eq!(
        (head.value.len(), &*head.content_type, &*head.metadata["by"], head.expires_at),
        (0, "text/plain", "é", None)
    );

    let legacy = cluster.client().bucket("", "b");
    legacy.put("k", "a").await;
    legacy.via(cluster.client_at(2)).put("k", "b").await;
    assert_eq!(legacy.values("k").await, ["b"]);

    let props = Props { allow_mult: Some(false), last_write_wins: Some(true), ..Props::default() };
    let last_wins = cluster.client().create("lww", props).await;
    let stale = last_wins.put("k", "a").await;
    last_wins.put("k", "b").await;
    last_wins
        .client
        .key_value()
        .delete(v1::DeleteRequest { context: stale, ..last_wins.delete_request("k") })
        .await
        .unwrap();
    assert!(!last_wins.get("k").await.found);
}

#[tokio::test]
async fn two_alternating_writers_leave_two_siblings() {
    let cluster = Cluster::of(1).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    let union = |siblings: &[v1::Sibling]| -> BTreeSet<u32> {
        values(siblings)
            .iter()
            .flat_map(|set| set.split(','))
            .map(|number| number.parse().unwrap())
            .collect()
    };
    let mut last = [v1::PutResponse::default(), v1::PutResponse::default()];
    for number in 0..99 {
        let own = &mut last[number as usize % 2];
        let set: Vec<_> =
            union(&own.siblings).into_iter().chain([number]).map(|n| n.to_string()).collect();
        *own = bucket
            .try_put("k", &set.join(","), |put| {
                (put.context, put.return_body) = (own.context.clone(), true)
            })
            .await
            .unwrap();
    }
    let siblings = bucket.get("k").await.siblings;
    assert_eq!((siblings.len(), union(&siblings)), (2, (0..99).collect()));
}

#[tokio::test]
async fn conditions_are_checked_atomically() {
    let run = async |nodes| {
        let cluster = Cluster::of(nodes).start().await;
        let bucket = cluster.client().create("t", deleting(DeleteMode::Keep)).await;
        let context = bucket.put("k", "old").await;
        bucket
            .client
            .key_value()
            .delete(v1::DeleteRequest { context, ..bucket.delete_request("k") })
            .await
            .unwrap();
        assert_eq!(bucket.client.await_done(&bucket.reap().await).await.changed, 1);
        let stale = bucket.put("k", "fresh").await;
        assert_eq!(bucket.values("k").await, ["fresh"]);

        assert_eq!(
            reason(bucket.try_put("k", "v", |put| put.if_none_match = true).await),
            "KEY_EXISTS"
        );
        let if_current = async |key, value, context: &bytes::Bytes| {
            bucket
                .try_put(key, value, |put| {
                    (put.if_not_modified, put.context) = (true, context.clone())
                })
                .await
        };
        if_current("k", "second", &stale).await.unwrap();
        assert_eq!(reason(if_current("k", "lost", &stale).await), "MODIFIED");
        bucket.put_over("k", "third", &stale).await;
        assert_eq!(bucket.values("k").await, ["second", "third"]);
        let context =
            if_current("k", "merged", &bucket.get("k").await.context).await.unwrap().context;
        assert_eq!(bucket.values("k").await, ["merged"]);
        bucket.delete("k").await;
        assert_eq!(reason(if_current("k", "gone", &context).await), "MODIFIED");

        let race = async |racer: usize| {
            bucket
                .via(cluster.client_at(racer % nodes))
                .try_put("lock", "v", |put| put.if_none_match = true)
                .await
                .is_ok()
        };
        let winners = futures::future::join_all((0..20).map(race))
            .await
            .into_iter()
            .filter(|won| *won)
            .count();
        assert_eq!((winners, bucket.values("lock").await.len()), (1, 1));
    };
    tokio::join!(run(1), run(5));
}

#[tokio::test]
async fn a_touch_that_races_a_delete_does_not_outlive_it() {
    let cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().create("t", Ttl::Backend.of(HOUR)).await;
    let other = bucket.via(cluster.client_at(1));
    bucket.load(0..300).await;
    for key in (0..300).map(key) {
        tokio::join!(other.touch(&key), bucket.delete(&key));
    }
    assert_eq!(bucket.readable(0..300).await, 0);
}

#[tokio::test]
async fn bad_requests_are_refused_and_change_nothing() {
    let cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    let foreign = bucket.put("other", "v").await;
    let mut garbled = bucket.put("k", "v").await.to_vec();
    garbled[3] ^= 1;
    let cases: Vec<(&str, PutRequest)> = {
        let put = || bucket.put_request("k", "changed");
        vec![
            ("UNKNOWN_TYPE", PutRequest { bucket_type: "nope".into(), ..put() }),
            ("INVALID_ARGUMENT", PutRequest { bucket: String::new(), ..put() }),
            ("INVALID_ARGUMENT", PutRequest { bucket: "a\0b".into(), ..put() }),
            ("INVALID_ARGUMENT", PutRequest { key: String::new(), ..put() }),
            ("INVALID_ARGUMENT", PutRequest { w: Some("4".into()), ..put() }),
            ("INVALID_ARGUMENT", PutRequest { w: Some("0".into()), ..put() }),
            ("INVALID_ARGUMENT", PutRequest { pw: Some("most".into()), ..put() }),
            (
                "INVALID_ARGUMENT",
                PutRequest { ttl: seconds(5), expires_at: Some(Default::default()), ..put() },
            ),
            ("INVALID_ARGUMENT", PutRequest { ttl: seconds(-5), ..put() }),
            ("INVALID_ARGUMENT", PutRequest { if_not_modified: true, ..put() }),
            ("INVALID_ARGUMENT", PutRequest { indexes: vec![entry("$key", text("x"))], ..put() }),
            ("INVALID_ARGUMENT", PutRequest { indexes: vec![entry("i", None)], ..put() }),
            (
                "INVALID_ARGUMENT",
                PutRequest {
                    last_modified: Some(prost_types::Timestamp { seconds: i64::MIN, nanos: 0 }),
                    ..put()
                },
            ),
            ("INVALID_CONTEXT", PutRequest { context: garbled.into(), ..put() }),
            ("INVALID_CONTEXT", PutRequest { context: foreign, ..put() }),
            ("INVALID_CONTEXT", PutRequest { context: "x".into(), ..put() }),
            ("LIMIT_EXCEEDED", PutRequest { bucket: "b".repeat(256), ..put() }),
            ("LIMIT_EXCEEDED", PutRequest { key: "k".repeat(4097), ..put() }),
            ("LIMIT_EXCEEDED", PutRequest { value: vec![0; 16 * MIB + 1].into(), ..put() }),
            (
                "LIMIT_EXCEEDED",
                PutRequest {
                    indexes: (0..1001).map(|term| entry("i", number(term))).collect(),
                    ..put()
                },
            ),
        ]
    };
    let mut key_value = bucket.client.key_value();
    for (at, (expected, request)) in cases.into_iter().enumerate() {
        assert_eq!(reason(key_value.put(request).await), expected, "case {at}");
    }
    for requests in [
        vec![bucket.put_request("k", "v"); 1001],
        vec![bucket.put_request("k", vec![0; 11 * MIB]); 3],
    ] {
        assert_eq!(
            reason(key_value.batch_put(v1::BatchPutRequest { requests }).await),
            "LIMIT_EXCEEDED"
        );
    }
    assert_eq!(
        (bucket.values("k").await, bucket.census().await),
        (vec!["v".to_owned()], [2, 0, 0])
    );

    let requests = vec![bucket.put_request("", "v"), bucket.put_request(&"é".repeat(2048), "v")];
    let results =
        key_value.batch_put(v1::BatchPutRequest { requests }).await.unwrap().into_inner().results;
    use v1::batch_put_result::Result::{Error, Response};
    assert!(
        matches!((&results[0].result, &results[1].result), (Some(Error(bad)), Some(Response(_))) if bad.code == 3)
    );
}

#[tokio::test]
async fn objects_grow_to_their_limits_and_no_further() {
    let cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    bucket.load_with(0..100, |_, put| put.key = "many".into()).await;
    assert_eq!(reason(bucket.try_put("many", "v", |_| {}).await), "OBJECT_TOO_LARGE");
    bucket.replace("many", "one").await;
    assert_eq!(bucket.values("many").await, ["one"]);

    let largest = ["a", "b", "c", "d"].map(|letter| letter.repeat(16 * MIB));
    for value in &largest[..3] {
        bucket.put("large", value).await;
    }
    assert_eq!(reason(bucket.try_put("large", &largest[3], |_| {}).await), "OBJECT_TOO_LARGE");
    assert!(bucket.values("large").await == largest[..3]);
    let requests = vec![bucket.get_request("many"), bucket.get_request("large")];
    let results = bucket
        .client
        .key_value()
        .batch_get(v1::BatchGetRequest { requests })
        .await
        .unwrap()
        .into_inner()
        .results;
    use v1::batch_get_result::Result::{Error, Response};
    assert!(matches!(
        (&results[0].result, &results[1].result),
        (Some(Response(_)), Some(Error(_)))
    ));
}
