//! Measures the figures in docs/performance.md, on processes with default settings.
//! With arguments, it runs only the measurements that they name.
#![expect(clippy::unwrap_used, reason = "a measurement that cannot go on should stop")]

use std::time::{Duration, Instant};

use ebb_tests::*;
use futures::future::join_all;
use proto::v1::{DeleteMode, Props, PutRequest};
use rand::Rng;

const CALLERS: usize = 32;
const MIB: f64 = (1 << 20) as f64;
const GIVE_UP: Duration = Duration::from_secs(300);

async fn three_nodes() -> Cluster {
    Cluster::of(3).with_default_settings().start().await
}

fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    rand::rng().fill_bytes(&mut bytes);
    bytes
}

fn filled(length: usize) -> impl Fn(usize, &mut PutRequest) {
    move |_, put| put.value = noise(length).into()
}

fn keeping() -> Props {
    Props { delete_mode: Some(DeleteMode::Keep.into()), ..Props::default() }
}

fn percentile(mut samples: Vec<Duration>, percent: usize) -> Duration {
    samples.sort();
    samples[(samples.len() - 1) * percent / 100]
}

/// Prints and returns the rate of some work on `count` keys.
async fn rate(what: &str, count: usize, work: impl Future) -> f64 {
    let began = Instant::now();
    work.await;
    let rate = count as f64 / began.elapsed().as_secs_f64();
    println!("{what}: {rate:.0}/s");
    rate
}

/// Makes `count` single calls, from callers that are spread over the gateways.
async fn calls(
    what: &str,
    cluster: &Cluster,
    bucket: &Bucket,
    count: usize,
    call: impl AsyncFn(&Bucket, usize),
) -> f64 {
    let gateways = [0, 1, 2].map(|node| bucket.via(cluster.client_at(node)));
    let caller = async |first: usize| {
        let mut latencies = Vec::new();
        for number in (first..count).step_by(CALLERS) {
            let began = Instant::now();
            call(&gateways[first % 3], number).await;
            latencies.push(began.elapsed());
        }
        latencies
    };
    let mut latencies = Vec::new();
    let rate =
        rate(what, count, async { latencies = join_all((0..CALLERS).map(caller)).await.concat() })
            .await;
    println!("{what} p99: {:.1?}", percentile(latencies, 99));
    rate
}

async fn put_one(bucket: &Bucket, number: usize) {
    bucket.client.key_value().put(bucket.put_request(&key(number), noise(1024))).await.unwrap();
}

async fn rates() {
    const KEYS: usize = 200_000;
    let cluster = three_nodes().await;
    let bucket = cluster.client().create("t", keeping()).await;
    calls("PUT", &cluster, &bucket, KEYS / 2, put_one).await;
    calls("GET", &cluster, &bucket, KEYS / 2, async |bucket, number| {
        assert!(bucket.get(&key(number)).await.found)
    })
    .await;
    rate("BatchPut", KEYS / 2, bucket.load_with(KEYS / 2..KEYS, filled(1024))).await;
    bucket.stats().await;
    rate("ObjectStats", KEYS, async { assert_eq!(bucket.stats().await.total_count, KEYS as u64) })
        .await;
    rate("erase", KEYS, async { bucket.client.await_done(&bucket.erase(|_, _| {}).await).await })
        .await;
    rate("reap", KEYS, async { bucket.client.await_done(&bucket.reap().await).await }).await;
}

async fn tombstones() {
    let cluster = three_nodes().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    bucket.load(0..10_000).await;
    bucket.delete_all(0..10_000).await;
    let due = Instant::now() + Duration::from_secs(3);
    eventually_eq!(bucket.census().await, [0, 0, 0]);
    eventually_eq!(bucket.agreeing(9900..10_000, proto::v1::ReplicaState::Absent).await, 100);
    println!("tombstones gone after their least age: {:.1?}", due.elapsed());
}

/// A gigabyte on each node is removed, and the cluster is left idle.
async fn disk(how: &str, keys: usize) {
    let cluster = three_nodes().await;
    let ttl = if how == "expire" { 45 } else { 0 };
    let bucket = cluster
        .client()
        .create("t", Props { backend_object_ttl: seconds(ttl), ..Props::default() })
        .await;
    bucket.load_with(0..keys, filled((1 << 30) / keys)).await;
    let fullest = || cluster.nodes.iter().map(Process::disk_bytes).max().unwrap() as f64 / MIB;
    let (full, mut began) = (fullest(), Instant::now());
    match how {
        "erase" => drop(bucket.erase(|_, _| {}).await),
        "drop" => {
            bucket.drop_with(|_| {}).await;
            println!("drop of {keys} keys returns in: {:.2?}", began.elapsed());
        }
        _ => began += Duration::from_secs(ttl.unsigned_abs()),
    }
    while fullest() > 102.4 && began.elapsed() < GIVE_UP {
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    println!("disk after {how}: {full:.0} MiB to {:.0} MiB in {:.0?}", fullest(), began.elapsed());
}

/// The highest resident memory of any node during an erase, on nodes restarted just before it.
async fn memory(keys: usize) {
    let mut cluster = three_nodes().await;
    let bucket = cluster.client().create("t", keeping()).await;
    bucket.load_with(0..keys, filled(1024)).await;
    for node in &mut cluster.nodes {
        node.terminate().await;
    }
    cluster.start_all().await;
    let bucket = bucket.via(cluster.client());
    let job = bucket.erase(|_, _| {}).await;
    while !bucket.client.job(&job).await.state().has_ended() {
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    assert_eq!(bucket.client.job(&job).await.changed, keys as u64);
    let peak = |node: &Process| {
        let status = std::fs::read_to_string(format!("/proc/{}/status", node.pid())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<u64>().unwrap() / 1024
    };
    println!(
        "peak memory erasing {keys} keys: {:?} MiB",
        cluster.nodes.iter().map(peak).collect::<Vec<_>>()
    );
}

/// Lag is the time from a write's acknowledgement until the peer shows it, under steady load.
async fn replication() {
    const KEYS: usize = 1_000_000;
    let (x, y) = tokio::join!(three_nodes(), three_nodes());
    x.client().add_peer("y", y.addresses()).await;
    let here = x.client().create("t", Props::default()).await;
    let there = here.via(y.client());
    let caught_up = async |count: usize| {
        while there.try_get("k", |_| {}).await.is_err()
            || there.stats().await.total_count < count as u64
        {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    };
    caught_up(0).await;
    let peak = calls("PUT with a peer", &x, &here, 50_000, put_one).await;
    caught_up(50_000).await;

    let (began, count, mut lags) = (tokio::time::Instant::now(), (peak * 7.5) as usize, Vec::new());
    let (acknowledged, mut samples) = tokio::sync::mpsc::unbounded_channel();
    let steady = calls("PUT at half of that", &x, &here, count, async move |bucket, number| {
        tokio::time::sleep_until(began + Duration::from_secs_f64(2.0 * number as f64 / peak)).await;
        put_one(bucket, 50_000 + number).await;
        if number % 100 == 0 {
            acknowledged.send((50_000 + number, Instant::now())).unwrap();
        }
    });
    let watch = async {
        while let Some((number, written)) = samples.recv().await {
            while !there.get(&key(number)).await.found {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
            lags.push(Instant::elapsed(&written));
        }
    };
    tokio::join!(steady, watch);
    println!(
        "replication lag: p50 {:.0?}, p99 {:.0?}",
        percentile(lags.clone(), 50),
        percentile(lags, 99)
    );

    here.load(50_000 + count..KEYS).await;
    caught_up(KEYS).await;
    here.client.await_settled().await;
    for _ in 0..3 {
        let (began, synced) = (Instant::now(), here.client.full_sync("y").await);
        println!("full-sync of {KEYS} keys: {synced:?} in {:.0?}", began.elapsed());
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let named: Vec<_> = std::env::args().skip(1).collect();
    let is_wanted = |name: &str| named.is_empty() || named.iter().any(|wanted| wanted == name);
    if is_wanted("rates") {
        rates().await;
    }
    if is_wanted("tombstones") {
        tombstones().await;
    }
    if is_wanted("replication") {
        replication().await;
    }
    if is_wanted("memory") {
        memory(200_000).await;
        memory(2_000_000).await;
    }
    if is_wanted("disk") {
        disk("expire", 1 << 18).await;
        disk("erase", 1 << 18).await;
        disk("drop", 1 << 20).await;
    }
}
