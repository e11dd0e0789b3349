//! The Rust client, and the command line on it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ebb_client::{Client, Options, Reason, Term, Value, v1};
use ebb_tests::{Cluster, Output, binary, free_address, key};
use futures::TryStreamExt;
use futures::future::join_all;

use crate::*;

fn connect(cluster: &Cluster) -> Client {
    let addresses = Vec::from_iter(cluster.nodes.iter().map(|node| &node.public));
    Client::connect(&addresses, &Options::default()).unwrap().within(ebb_tests::PATIENCE)
}

/// The first call of `method` gets no answer, whether or not it arrives. The calls are counted.
fn lossy(cluster: &Cluster, method: &'static str, arrives: bool) -> (Client, Arc<AtomicUsize>) {
    let real = kv_rpc::Channel::to(kv_rpc::endpoint(&cluster[0].public).unwrap().connect_lazy());
    let calls = Arc::new(AtomicUsize::new(0));
    let counted = calls.clone();
    let channel = kv_rpc::Channel(Arc::new(move |request| {
        let is_it = request.uri().path().rsplit('/').next() == Some(method);
        let is_lost = is_it && counted.fetch_add(1, Ordering::Relaxed) == 0;
        let answer = (arrives || !is_lost).then(|| real.0(request));
        Box::pin(async move {
            let answer = futures::future::OptionFuture::from(answer).await;
            answer.filter(|_| !is_lost).unwrap_or_else(|| Err("connection lost".into()))
        })
    }));
    (Client::over(vec![("lossy".to_owned(), channel)], None).unwrap(), calls)
}

fn append(value: &mut Value) {
    value.bytes = [&value.bytes[..], b"+"].concat().into();
}

#[tokio::test]
async fn an_update_keeps_the_details_resolves_siblings_and_never_creates() {
    let cluster = Cluster::of(3).start().await;
    cluster.client().create("t", Props::default()).await;
    let bucket = connect(&cluster).bucket("t/b");
    let value = Value { ttl: Some(Duration::from_secs(3600)), ..Value::new("") };
    let value = value.with_index("user", Term::Text("u1".into()));
    bucket.put_if_absent("k", value.clone()).await.unwrap();
    let stale = bucket.get("k").await.unwrap().unwrap();
    join_all((0..20).map(|_| bucket.update("k", append)))
        .await
        .into_iter()
        .for_each(|it| drop(it.unwrap()));
    let found = bucket.get_and_touch("k").await.unwrap().unwrap();
    assert_eq!(found.value, Value { bytes: "+".repeat(20).into(), ..value });
    assert_eq!(bucket.replace(&stale, Value::new("x")).await.unwrap_err().reason, Reason::Modified);

    assert_eq!(bucket.delete_where("user", Term::Text("u1".into())).await.unwrap(), 1);
    assert_eq!(bucket.update("k", append).await.unwrap(), None);
    assert_eq!(bucket.replace(&found, Value::new("x")).await.unwrap_err().reason, Reason::Modified);
    assert!(!bucket.touch("k").await.unwrap());

    for sibling in ["a", "b"] {
        bucket.put("k", Value::new(sibling)).await.unwrap();
    }
    assert_eq!(bucket.get("k").await.unwrap().unwrap().value.bytes, "b");
    let bucket =
        bucket.resolving(|all| Value::new(Vec::from_iter(all.into_iter().flat_map(|it| it.bytes))));
    assert_eq!(bucket.update("k", append).await.unwrap().unwrap().bytes, "ab+");
}

#[tokio::test]
async fn a_call_whose_answer_is_lost_applies_once_or_says_that_it_may_have() {
    let cluster = Cluster::of(1).start().await;
    let bucket = connect(&cluster).bucket("b");
    for (key, arrives) in [("arrives", true), ("does not", false)] {
        let through_loss = || lossy(&cluster, "Put", arrives).0.bucket("b");
        through_loss().put_if_absent(key, Value::new("v")).await.unwrap();
        through_loss().update(key, append).await.unwrap();
        assert_eq!(bucket.get(key).await.unwrap().unwrap().value.bytes, "v+");
    }

    let (client, calls) = lossy(&cluster, "EraseKeys", true);
    let filter = Some(v1::Filter { key_prefix: Some("a".into()), ..Default::default() });
    let job = client.bucket("b").erase(v1::EraseKeysRequest { filter, ..Default::default() }).await;
    assert_eq!((job.unwrap().await.unwrap().changed, calls.load(Ordering::Relaxed)), (1, 2));
    let jobs = client.call(v1::ListJobsRequest::default()).await.unwrap().jobs;
    assert_eq!(jobs.iter().filter(|job| job.kind() == v1::JobKind::EraseKeys).count(), 1);

    let (client, calls) = lossy(&cluster, "CreateType", true);
    let create = v1::CreateTypeRequest { bucket_type: "t".into(), ..Default::default() };
    let error = client.call(create).await.unwrap_err();
    assert_eq!((error.may_have_applied, calls.load(Ordering::Relaxed)), (true, 1));
}

#[tokio::test]
async fn calls_and_listings_go_on_past_a_dead_gateway_and_a_frozen_one() {
    let cluster = Cluster::of(3).start().await;
    let (client, keys) = (connect(&cluster), Vec::from_iter((0..2500).map(key)));
    let bucket = client.bucket("b");
    bucket.put_many(keys.iter().map(|key| (key.clone(), Value::new("v"))).collect()).await.unwrap();
    let addresses = format!("{},{}", free_address(), cluster.endpoints());
    for _ in 0..4 {
        let mut get = std::process::Command::new(binary());
        get.args(["get", "b", &keys[0], "--endpoint", &addresses]);
        assert_eq!(Output::of(get, b"").await.ok().trim(), "v");
    }

    cluster[0].pause();
    assert_eq!(bucket.get_many(&keys).await.unwrap().iter().flatten().count(), 2500);
    bucket.delete_many(&keys[..500]).await.unwrap();
    let found = bucket.find_keys(v1::Filter::default()).map_ok(|found| found.key);
    let mut found: Vec<_> = found.try_collect().await.unwrap();
    found.sort();
    assert_eq!(found, keys[500..]);
    let alone = Client::connect(&[&cluster[0].public], &Options::default()).unwrap();
    let late = alone.within(Duration::from_millis(200)).bucket("b").delete("k").await.unwrap_err();
    assert_eq!((late.reason, late.may_have_applied), (Reason::DeadlineExceeded, false));
}

#[test]
fn the_service_config_names_only_calls_that_exist() {
    let config = include_str!("../../clients/service-config.json");
    let config: serde_json::Value = serde_json::from_str(config).unwrap();
    let pool = prost_reflect::DescriptorPool::decode(proto::PUBLIC_DESCRIPTOR).unwrap();
    for name in config["methodConfig"][0]["name"].as_array().unwrap() {
        let service = pool.get_service_by_name(name["service"].as_str().unwrap()).unwrap();
        assert!(service.methods().any(|method| name["method"] == method.name()), "{name}");
    }
}
