//! A load for each limit in docs/reference.md. Its work is in proportion to its size.

use ebb_tests::{Bucket, entry, eventually, key, number, seconds, text};
use futures::future::{LocalBoxFuture, join_all};
use futures::{StreamExt, stream};
use kv_cli::load::noise;
use kv_core::base::limits;
use kv_core::records::encoding::seal;
use kv_core::records::vector::Dot;
use kv_core::{Address, Stamp};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use proto::v1::{Props, PutRequest};

use crate::rig::{KIB, Rig};

pub struct Shape {
    pub name: &'static str,
    pub limit: usize,
    pub load: fn(&Rig, usize) -> LocalBoxFuture<'_, ()>,
}

macro_rules! shapes {
    ($($load:ident: $limit:expr,)*) => {
        &[$(Shape { name: stringify!($load), limit: $limit, load: |rig, size| Box::pin($load(rig, size)) }),*]
    };
}

pub const ALL: &[Shape] = shapes! {
    name_bytes: limits::NAME_BYTES,
    key_bytes: limits::KEY_BYTES,
    term_bytes: limits::TERM_BYTES,
    value_bytes: limits::VALUE_BYTES,
    metadata_bytes: limits::METADATA_BYTES,
    object_bytes: limits::OBJECT_BYTES,
    siblings: limits::SIBLINGS,
    siblings_one_by_one: limits::SIBLINGS,
    index_entries: limits::INDEX_ENTRIES,
    writers: limits::ACTORS,
    batch_requests: limits::BATCH_REQUESTS,
    batch_bytes: limits::BATCH_BYTES,
    page_items: limits::PAGE_SIZE,
    types: limits::TYPES,
    configured_buckets: limits::CONFIGURED_BUCKETS,
    dropped_buckets: limits::CONFIGURED_BUCKETS,
    active_jobs: limits::ACTIVE_JOBS,
    requests_in_progress: 32_768,
    folds_in_progress: 32,
    waits_in_progress: 1024,
    connections: 4096,
};

async fn each(count: usize, at_once: usize, work: impl AsyncFn(usize)) {
    stream::iter(0..count).for_each_concurrent(at_once, |at| work(at)).await;
}

async fn erase(rig: &Rig, bucket: &Bucket) -> u64 {
    rig.finish(bucket.erase(|_, _| {}).await).await
}

/// Puts objects one by one, gets them, and erases them.
async fn life(rig: &Rig, bucket: &Bucket, count: usize, edit: impl Fn(usize, &mut PutRequest)) {
    let put_and_get = async |at: usize| {
        let mut put = bucket.put_request(&key(at), "v");
        edit(at, &mut put);
        let key = put.key.clone();
        bucket.client.key_value().put(put).await.unwrap();
        assert!(bucket.get(&key).await.found);
    };
    each(count, 4, put_and_get).await;
    assert_eq!(erase(rig, bucket).await, count as u64);
}

async fn name_bytes(rig: &Rig, bytes: usize) {
    let name = "n".repeat(bytes);
    let bucket = rig.bucket().client.create(&name, Props::default()).await.sibling(&name);
    let edit = |_, put: &mut PutRequest| {
        (put.content_type, put.indexes) = (name.clone(), vec![entry(&name, number(0))]);
    };
    life(rig, &bucket, 2000, edit).await;
}

async fn key_bytes(rig: &Rig, bytes: usize) {
    life(rig, rig.bucket(), 2000, |at, put| put.key = format!("{at:0bytes$}")).await;
}

async fn term_bytes(rig: &Rig, bytes: usize) {
    let term = |at: usize| entry("i", text(&format!("{at:0bytes$}")));
    life(rig, rig.bucket(), 2000, |at, put| put.indexes = vec![term(at)]).await;
}

async fn value_bytes(rig: &Rig, bytes: usize) {
    life(rig, rig.bucket(), 32, |at, put| put.value = noise(at as u64, bytes)).await;
}

async fn metadata_bytes(rig: &Rig, bytes: usize) {
    let metadata = || [("m".to_owned(), "m".repeat(bytes - 1))].into();
    life(rig, rig.bucket(), 2000, |_, put| put.metadata = metadata()).await;
}

async fn index_entries(rig: &Rig, count: usize) {
    let entries = || (0..count as i64).map(|term| entry("i", number(term))).collect();
    life(rig, rig.bucket(), 300, |_, put| put.indexes = entries()).await;
}

/// The coordinator is the last writer. Their context takes about half of the limit on its size.
async fn writers(rig: &Rig, count: usize) {
    let dots = Vec::from_iter((1..count as u64).map(|at| Dot { actor: at << 47, counter: 1 }));
    let edit = |_, put: &mut PutRequest| {
        let address = Address::new(&put.bucket_type, &put.bucket, &put.key).unwrap();
        put.context = seal(&(&dots, Stamp::MIN, Stamp::MIN), address.placement_hash()).into();
    };
    life(rig, rig.bucket(), 100, edit).await;
}

/// Every call rewrites the whole object.
async fn rivals(rig: &Rig, keys: usize, count: usize, bytes: usize, calls: usize) {
    let bucket = rig.bucket();
    let fill = async |at: usize| {
        let rival = |sibling, put: &mut PutRequest| {
            (put.key, put.value) = (key(at), noise(sibling as u64, bytes));
        };
        for call in 0..calls {
            bucket.load_with(call * count / calls..(call + 1) * count / calls, rival).await;
        }
        assert_eq!(bucket.get(&key(at)).await.siblings.len(), count);
    };
    each(keys, (limits::BATCH_BYTES / (count * bytes)).clamp(1, 4), fill).await;
    assert_eq!(erase(rig, bucket).await, keys as u64);
}

async fn object_bytes(rig: &Rig, bytes: usize) {
    rivals(rig, 4, 4, bytes / 4 - KIB, 4).await;
}

async fn siblings(rig: &Rig, count: usize) {
    rivals(rig, 200, count, KIB, 4).await;
}

async fn siblings_one_by_one(rig: &Rig, count: usize) {
    rivals(rig, 50, count, KIB, count).await;
}

async fn batches(rig: &Rig, calls: usize, requests: usize, bytes: usize) {
    for keys in (0..calls).map(|call| call * requests..(call + 1) * requests) {
        rig.bucket().load_with(keys.clone(), |at, put| put.value = noise(at as u64, bytes)).await;
        assert_eq!(rig.bucket().readable(keys.clone()).await, requests);
        rig.bucket().delete_all(keys).await;
    }
}

async fn batch_requests(rig: &Rig, requests: usize) {
    batches(rig, 30, requests, KIB).await;
}

async fn batch_bytes(rig: &Rig, bytes: usize) {
    batches(rig, 10, 100, bytes / 100 - KIB).await;
}

async fn page_items(rig: &Rig, items: usize) {
    let bucket = rig.bucket();
    bucket.load(0..3 * items).await;
    for _ in 0..10 {
        let keys = bucket.query("$key", |query| query.page_size = items as u32).await;
        assert_eq!(keys.len(), 3 * items);
    }
}

/// Two exist already.
async fn types(rig: &Rig, count: usize) {
    let props = || Props { sweeper_object_ttl: seconds(60), ..Props::default() };
    let create = async |at: usize| {
        rig.bucket().client.create(&at.to_string(), props()).await.put("k", "v").await;
    };
    each(count - 2, 8, create).await;
}

async fn configured_buckets(rig: &Rig, count: usize) {
    let configure = async |at: usize| {
        let bucket = rig.bucket().sibling(&at.to_string());
        let props = Props { backend_object_ttl: seconds(86_400 + at as i64), ..Props::default() };
        rig.finish(bucket.update(props).await.job_id).await;
        bucket.put("k", "v").await;
    };
    each(count, 8, configure).await;
    assert_eq!(erase(rig, &rig.bucket().sibling("")).await, count as u64);
}

/// A drop waits a second for the clocks, so each gateway takes as many as it will.
async fn dropped_buckets(rig: &Rig, count: usize) {
    let fill_and_drop = async |at: usize| {
        let bucket = rig.gateways[at % 3].sibling(&at.to_string());
        bucket.put("k", "v").await;
        rig.finish(bucket.drop_with(|_| {}).await.job_id).await;
    };
    let lane = async |first: usize| {
        let of_lane = stream::iter((first..count).step_by(3));
        of_lane.for_each_concurrent(30, &fill_and_drop).await;
    };
    join_all([0, 1, 2].map(lane)).await;
    assert_eq!(rig.bucket().sibling("").census().await, [0, 0, 0]);
}

/// They wait for a node, so that all are active at once.
async fn active_jobs(rig: &Rig, count: usize) {
    let client = &rig.bucket().client;
    rig.bucket().load_with(0..count, |at, put| put.bucket = at.to_string()).await;
    rig.cluster[2].pause();
    eventually!(!client.member("n3").await.up);
    let start = async |at: usize| {
        let bucket = rig.bucket().sibling(&at.to_string());
        bucket.erase(|erase, _| erase.reason = "r".repeat(limits::REASON_BYTES)).await
    };
    let jobs = stream::iter(0..count).map(start).buffered(32).collect::<Vec<_>>().await;
    client.await_blocked(jobs.last().unwrap(), "n3").await;
    rig.cluster[2].resume();
    for job in jobs {
        rig.finish(job).await;
    }
    assert_eq!(rig.bucket().sibling("").census().await[0], 0);
}

async fn requests_in_progress(rig: &Rig, count: usize) {
    for round in 0..3 {
        let first = |call: usize| round * count + call * (count / 64);
        join_all((0..64).map(|call| rig.bucket().load(first(call)..first(call + 1)))).await;
    }
}

async fn folds_in_progress(rig: &Rig, count: usize) {
    rig.bucket().load(0..20_000).await;
    let count_all = async |_| assert_eq!(rig.bucket().census().await[0], 20_000);
    for _ in 0..10 {
        each(count, count, count_all).await;
    }
}

async fn waits_in_progress(rig: &Rig, count: usize) {
    rig.bucket().load(0..500).await;
    let job = rig.bucket().erase(|erase, _| erase.rate_limit = Some(100)).await;
    each(count, count, async |_| assert_eq!(rig.finish(job.clone()).await, 500)).await;
}

/// The rig has one of its own.
async fn connections(rig: &Rig, count: usize) {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let buckets = Vec::from_iter((1..count).map(|_| rig.bucket().via(rig.cluster.client())));
    for _ in 0..3 {
        each(buckets.len(), 32, async |at| drop(buckets[at].put(&key(at), "v").await)).await;
    }
}
