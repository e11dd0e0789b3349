//! Legal loads of awkward shapes. Each test counts work or memory, never time.

use std::collections::BTreeSet;
use std::time::Duration;

use ebb_tests::*;
use futures::{StreamExt, stream};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use proto::v1::{self, DeleteMode, Props};
use tokio::net::TcpStream;
use tonic::{Status, Streaming};

use crate::*;

const MIB: usize = 1 << 20;
const CALLS: &str = "ebb_member_calls_total";

/// A client that gives the gateway no window to send its replies into.
fn deaf_client(node: &Process) -> Client {
    let endpoint = kv_rpc::endpoint(&node.public).unwrap().initial_stream_window_size(1);
    Client::on(kv_rpc::Channel::to(endpoint.connect_lazy()))
}

/// Returns at the reply's headers.
async fn begin_get(bucket: &Bucket, key: &str) -> Result<Streaming<v1::GetResponse>, Status> {
    let mut grpc = tonic::client::Grpc::new(bucket.client.0.channel());
    grpc.ready().await.unwrap();
    let (request, path) = (bucket.get_request(key), "/ebb.v1.KeyValue/Get".parse().unwrap());
    let codec = tonic_prost::ProstCodec::default();
    Ok(grpc.server_streaming(tonic::Request::new(request), path, codec).await?.into_inner())
}

#[tokio::test]
async fn replies_that_nobody_reads_are_bounded_and_then_dropped() {
    let cluster = Cluster::of(1).start().await;
    let (bucket, value) = (cluster.client().bucket("", "b"), noise(0, 16 * MIB));
    bucket.client.key_value().put(bucket.put_request("large", &value)).await.unwrap();
    bucket.put("small", "v").await;

    let deaf = bucket.via(deaf_client(&cluster[0]));
    let gets = futures::future::join_all((0..100).map(|_| begin_get(&deaf, "large"))).await;
    let (unread, refused): (Vec<_>, Vec<_>) = gets.into_iter().partition(Result::is_ok);
    assert!(!unread.is_empty() && refused.len() >= 50, "{} were taken", unread.len());
    // A value's size is known only when it has been read, which the last may not live to see.
    let mut reasons = BTreeSet::from_iter(refused.into_iter().map(reason));
    reasons.remove("DEADLINE_EXCEEDED");
    assert_eq!(reasons, ["OVERLOADED"].into());
    assert_eq!(bucket.values("small").await, ["v"]);
    let peak = cluster[0].memory("VmHWM");
    assert!(peak < 800, "{peak} MiB");

    let is_whole = |got: v1::GetResponse| got.siblings[0].value == value;
    eventually!(bucket.try_get("large", |_| {}).await.is_ok_and(is_whole));
    drop(unread);
}

#[tokio::test]
async fn a_batch_get_stops_reading_when_its_reply_is_full() {
    use v1::batch_get_result::Result::{Error, Response};
    let cluster = Cluster::of(1).start().await;
    let bucket = cluster.client().bucket("", "b");
    bucket.client.key_value().put(bucket.put_request("k", noise(0, 8 * MIB))).await.unwrap();

    let before = cluster[0].metric(CALLS).await;
    let batch = v1::BatchGetRequest { requests: vec![bucket.get_request("k"); 500] };
    let results = bucket.client.key_value().batch_get(batch).await.unwrap().into_inner().results;
    // A value of this size takes a call of its own.
    let calls = cluster[0].metric(CALLS).await - before;
    assert!(calls < 100.0, "{calls} calls");
    let results = Vec::from_iter(results.into_iter().flat_map(|result| result.result));
    let count = |is_it: fn(&&_) -> bool| results.iter().filter(is_it).count();
    assert_eq!(count(|result| matches!(result, Response(got) if got.found)), 3);
    assert_eq!(count(|result| matches!(result, Error(e) if e.reason == "OBJECT_TOO_LARGE")), 497);
}

#[tokio::test]
async fn streams_that_nobody_reads_keep_out_no_job_and_give_their_room_up() {
    let cluster = Cluster::of(1).start().await;
    let bucket = cluster.client().bucket("", "b");
    bucket.load(0..100).await;
    let (deaf, mut streams) = (deaf_client(&cluster[0]), Vec::new());
    let request =
        v1::FindKeysRequest { filter: Some(bucket.filter()), page_size: 1, ..Default::default() };
    let refusal = loop {
        match deaf.folds().find_keys(request.clone()).await {
            Ok(stream) => streams.push(stream.into_inner()),
            refusal => break refusal,
        }
        assert!(streams.len() < 100, "a stream holds no room");
    };
    assert_eq!(reason(refusal), "OVERLOADED");
    assert!(streams.len() >= 32);
    bucket.sibling("other").erase(|_, _| {}).await;
    eventually!(bucket.client.folds().find_keys(request.clone()).await.is_ok());

    // One that was ended must not look complete.
    let mut failures = Vec::new();
    for stream in streams {
        match futures::TryStreamExt::try_collect::<Vec<_>>(stream).await {
            Ok(pages) => assert_eq!(pages.iter().flat_map(|page| &page.keys).count(), 100),
            failure => failures.push(reason(failure)),
        }
    }
    failures.dedup();
    assert_eq!(failures, ["DEADLINE_EXCEEDED"]);
}

#[tokio::test]
async fn idle_connections_take_no_descriptor_that_a_store_needs() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    for (hard_limit, has_room) in [(1024, false), (8192, true)] {
        let mut cluster = Cluster::of(1).stopped();
        cluster[0].open_files = Some((1024, hard_limit));
        cluster.start_all().await;
        let bucket = cluster.client().bucket("", "b");
        bucket.load(0..10).await;
        let mut idle = Vec::new();
        for _ in 0..1100 {
            idle.push(TcpStream::connect(&cluster[0].public).await.unwrap());
        }
        assert_eq!(bucket.via(cluster.client()).try_get("k", |_| {}).await.is_ok(), has_room);
        // A purge makes the store open new files.
        bucket.client.await_done(&bucket.erase(|erase, _| erase.purge = true).await).await;
        assert!(cluster[0].is_ready().await);
    }
}

#[tokio::test]
async fn index_entries_that_repeat_long_keys_are_written_a_little_at_a_time() {
    let cluster = Cluster::of(1).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    let long_key = |at: usize| format!("{at:04000}");
    let put = |at| v1::PutRequest {
        indexes: (0..1000).map(|term| entry("i", number(term))).collect(),
        ..bucket.put_request(&long_key(at), "v")
    };
    let batch = v1::BatchPutRequest { requests: (0..300).map(put).collect() };
    bucket.client.key_value().batch_put(batch).await.unwrap();
    let [stored, ..] = bucket.census().await;
    assert!(stored > 0);
    bucket.client.await_done(&bucket.erase(|_, _| {}).await).await;
    let peak = cluster[0].memory("VmHWM");
    assert!(peak < 600, "{peak} MiB");
}

#[tokio::test]
async fn garbage_in_many_buckets_costs_about_one_rewrite() {
    let cluster = Cluster::of(1).start().await;
    let bucket = cluster.client().create("t", deleting(DeleteMode::Keep)).await;
    let spread = |at: usize, put: &mut v1::PutRequest| {
        (put.bucket, put.key) = ((at / 2).to_string(), ["kept", "lost"][at % 2].to_owned());
        put.value = noise(at, 10_000).into();
    };
    bucket.load_with(0..4000, spread).await;

    let before = cluster[0].bytes_written();
    let erase = bucket.sibling("").erase(|_, filter| filter.key_prefix = Some("lost".into())).await;
    bucket.client.await_done(&erase).await;
    eventually!(cluster[0].disk_bytes() < 30 * MIB as u64);
    let written = (cluster[0].bytes_written() - before) / MIB as u64;
    assert!(written < 200, "{written} MiB");
    assert_eq!(bucket.sibling("").census().await, [2000, 0, 2000]);
}

#[tokio::test]
async fn jobs_that_wait_for_a_node_ask_nobody() {
    let mut cluster = Cluster::of(3).set("cluster.ring_size", "8").start().await;
    let (client, mut jobs) = (cluster.client(), Vec::new());
    cluster.kill(&[2]).await;
    let erase = async |at: usize| client.bucket("", &at.to_string()).erase(|_, _| {}).await;
    for first in (0..600).step_by(20) {
        jobs.extend(futures::future::join_all((first..first + 20).map(erase)).await);
    }
    for job in &jobs {
        client.await_blocked(job, "n3").await;
    }
    // To look at the stores every two seconds would take 6,000 calls.
    let before = cluster.sum(CALLS).await;
    client.await_agreed(now().plus(Duration::from_secs(10))).await;
    let calls = cluster.sum(CALLS).await - before;
    assert!(calls < 1200.0, "{calls} calls");

    cluster.start_all().await;
    for job in &jobs {
        client.await_done(job).await;
    }
}

#[tokio::test]
async fn a_batch_of_large_siblings_writes_its_record_a_few_times() {
    let cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    let written = || cluster.nodes.iter().map(Process::bytes_written).sum::<u64>() / MIB as u64;
    let before = written();
    let sibling = |at, put: &mut v1::PutRequest| {
        (put.key, put.value) = ("k".to_owned(), noise(at, 500_000).into());
        on_all_replicas(put);
    };
    bucket.load_with(0..60, sibling).await;
    // Once for each sibling would be 900 MiB on each node.
    let written = written() - before;
    assert!(written < 1000, "{written} MiB");
    assert_eq!(bucket.get("k").await.siblings.len(), 60);
    let peak = cluster.nodes.iter().map(|node| node.memory("VmHWM")).max().unwrap();
    assert!(peak < 800, "{peak} MiB");
}

#[tokio::test]
async fn buckets_with_properties_of_their_own_are_read_together() {
    let cluster = Cluster::of(1).start().await;
    let bucket = cluster.client().create("t", deleting(DeleteMode::Immediate)).await;
    let configure = async |at: usize| {
        let props = match at % 2 {
            0 => Props { r: Some("1".to_owned()), ..Props::default() },
            _ => Props { aae_tree_exclude: Some(true), ..Props::default() },
        };
        bucket.sibling(&at.to_string()).update(props).await.job_id
    };
    let jobs = stream::iter(0..1000).map(configure).buffered(16).collect::<Vec<_>>().await;
    bucket.client.await_done(jobs.last().unwrap()).await;
    for name in ["b", "500", "501"] {
        bucket.sibling(name).put("k", "v").await;
    }

    let before = cluster.sum(CALLS).await;
    let pages = bucket.sibling("").find_keys(|_| {}).await;
    let calls = cluster.sum(CALLS).await - before;
    let found =
        BTreeSet::from_iter(pages.iter().flat_map(|page| &page.keys).map(|key| &*key.bucket));
    assert_eq!(found, ["500", "501", "b"].into());
    // One for each of 64 partitions, in the AAE store and outside it.
    assert!(calls < 500.0, "{calls} calls");

    let before = cluster.sum(CALLS).await;
    bucket.delete("k").await;
    eventually_eq!(bucket.census().await, [0, 0, 0]);
    let calls = cluster.sum(CALLS).await - before;
    assert!(calls < 1000.0, "{calls} calls");
}

#[tokio::test]
async fn idle_types_share_their_sweeps_calls() {
    let cluster = Cluster::of(1).start().await;
    let client = cluster.client();
    let create = async |at: usize| client.create(&at.to_string(), Ttl::Sweeper.of(10)).await;
    let buckets = stream::iter(0..400).map(create).buffered(16).collect::<Vec<_>>().await;
    let (sweeps, calls) = (cluster.sum("ebb_sweeps_total").await, cluster.sum(CALLS).await);
    eventually!(cluster.sum("ebb_sweeps_total").await > sweeps + 2000.0);
    let calls = cluster.sum(CALLS).await - calls;
    assert!(calls < 400.0, "{calls} calls for 2,000 sweeps");

    buckets[200].try_put("k", "v", |put| aged(put, 8)).await.unwrap();
    eventually_eq!(cluster.metric("ebb_erased_total").await, 1);
}

#[tokio::test]
async fn a_longer_ttl_reads_and_rewrites_nothing() {
    for_both_ttls(async |ttl| {
        let cluster = Cluster::of(1).start().await;
        let bucket = cluster.client().create("t", ttl.of(DAY)).await;
        bucket.load_with(0..10_000, |at, put| put.bucket = at.to_string()).await;
        let work = async || {
            let counters = ["ebb_fold_examined_total", "ebb_janitor_compactions_total"];
            futures::future::join_all(counters.map(|name| cluster.metric(name))).await
        };
        let rest = || bucket.client.await_agreed(now().plus(Duration::from_secs(3)));
        // A new AAE store compacts once.
        eventually!(work().await[1] > 0);
        rest().await;
        let (before, all) = (work().await, bucket.sibling(""));
        for days in 2..12 {
            bucket.client.await_done(&all.update(ttl.of(days * DAY)).await.job_id).await;
        }
        bucket.client.await_settled().await;
        rest().await;
        assert_eq!(work().await, before, "{ttl:?}");
        assert_eq!(all.census().await, [10_000, 0, 0]);
    })
    .await;
}

#[tokio::test]
async fn a_listing_that_is_read_slowly_goes_on_after_the_gateway_has_ended_it() {
    use std::io::BufRead;
    const KEYS: usize = 20_000;
    let cluster = Cluster::of(1).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    // Far more than the pipe and the connection hold.
    bucket.load_with(0..KEYS, |at, put| put.key = format!("{at:01000}")).await;
    let mut ebb = std::process::Command::new(binary());
    ebb.args(["fold", "keys", "t/b"]).env("EBB_ENDPOINT", &cluster[0].public);
    let mut listing = ebb.stdout(std::process::Stdio::piped()).spawn().unwrap();
    let mut lines = std::io::BufReader::new(listing.stdout.take().unwrap()).lines();
    lines.next().unwrap().unwrap();

    let (deaf, request) = (
        deaf_client(&cluster[0]),
        v1::FindKeysRequest { filter: Some(bucket.filter()), page_size: 1, ..Default::default() },
    );
    let mut crowd = Vec::new();
    // Until streams have been ended that began long after the listing stalled.
    eventually!({
        while let Ok(stream) = deaf.folds().find_keys(request.clone()).await {
            crowd.push(stream);
        }
        crowd.len() > 64
    });
    drop(crowd);
    let stats = v1::ObjectStatsRequest { filter: Some(bucket.filter()) };
    eventually!(bucket.client.folds().object_stats(stats.clone()).await.is_ok());
    assert_eq!(lines.count(), KEYS);
    assert!(listing.wait().unwrap().success());
}
