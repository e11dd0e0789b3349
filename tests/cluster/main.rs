//! Whole-cluster tests. Each starts its own processes.
#![expect(clippy::unwrap_used, reason = "helpers of tests may fail them too")]

mod anti_entropy;
mod audit;
mod availability;
mod backup;
mod claims;
mod clients;
mod clocks;
mod command_line;
mod console;
mod deadline;
mod debts;
mod deleting_types;
mod deploy;
mod disk;
mod erasing;
mod expiry;
mod failover;
mod faults;
mod feeding;
mod feeds;
mod first_write;
mod folds;
mod format;
mod guards;
mod holding;
mod importing;
mod indexes;
mod job_lists;
mod key_epochs;
mod layers;
mod ledger;
mod links;
mod lost_files;
mod manual;
mod membership;
mod moving_in;
mod objects;
mod old_copies;
mod own_ttl;
mod peer_rights;
mod properties;
mod purging;
mod python;
mod reaping;
mod receipts;
mod recovery;
mod replication;
mod restoring;
mod restoring_live;
mod round_trip;
mod s3;
mod security;
mod serving;
mod shapes;
mod touching;
mod undoing;
mod upgrade;
mod writes;

use std::path::PathBuf;
use std::time::Duration;

use ebb_tests::{Bucket, Builder, Cluster, Output, Process, Proxy, eventually, now, seconds};
use proto::v1::{DeleteMode, Props, PutRequest};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ttl {
    Sweeper,
    Backend,
}

impl Ttl {
    /// This kind of TTL on, and the other off.
    fn of(self, length: i64) -> Props {
        let (sweeper, backend) = if self == Self::Sweeper { (length, 0) } else { (0, length) };
        Props {
            sweeper_object_ttl: seconds(sweeper),
            backend_object_ttl: seconds(backend),
            ..Props::default()
        }
    }

    fn name(self) -> String {
        format!("{self:?}")
    }
}

/// Runs a scenario for each kind of TTL, side by side.
async fn for_both_ttls(scenario: impl AsyncFn(Ttl)) {
    tokio::join!(scenario(Ttl::Sweeper), scenario(Ttl::Backend));
}

fn deleting(mode: DeleteMode) -> Props {
    Props { delete_mode: Some(mode.into()), ..Props::default() }
}

/// Makes a Put an import of something this many seconds old.
fn aged(put: &mut PutRequest, age: i64) {
    put.last_modified =
        proto::time::timestamp(now().minus(Duration::from_secs(age.unsigned_abs())));
}

/// Bytes that do not compress, so they can be found in a file as they are.
fn noise(seed: usize, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    StdRng::seed_from_u64(seed as u64).fill_bytes(&mut bytes);
    bytes
}

/// Random letters, which no compression hides and no other data has.
fn tag(seed: usize) -> String {
    noise(seed, 20).into_iter().map(|byte| char::from(b'a' + byte % 25)).collect()
}

/// The files that hold a text, as it is or as an index stores a term.
fn traces<'a>(nodes: impl IntoIterator<Item = &'a Process>, text: &str) -> Vec<PathBuf> {
    let as_a_term = Vec::from_iter(text.bytes().map(|byte| byte + 1));
    let of =
        |node: &Process| [node.files_with(text.as_bytes()), node.files_with(&as_a_term)].concat();
    nodes.into_iter().flat_map(of).collect()
}

/// A purge's scrubs take any garbage in its bucket with them.
async fn scrub(bucket: &Bucket) {
    bucket.put("scrubbed", "v").await;
    let purge = bucket
        .erase(|erase, filter| (erase.purge, filter.key_prefix) = (true, Some("scrubbed".into())));
    bucket.client.await_done(&purge.await).await;
}

const NO_FILE: [PathBuf; 0] = [];

fn on_all_replicas(put: &mut PutRequest) {
    put.w = Some("all".to_owned());
}

/// Two clusters that send to each other.
async fn pair(x: Builder, y: Builder) -> (Cluster, Cluster) {
    let (x, y) = tokio::join!(x.start(), y.set("cluster.ring_size", "8").start());
    x.client().add_peer("y", y.addresses()).await;
    y.client().add_peer("x", x.addresses()).await;
    (x, y)
}

/// The bucket at another cluster, once its type has arrived there.
async fn at_peer(bucket: &Bucket, peer: &Cluster) -> Bucket {
    let bucket = bucket.via(peer.client());
    eventually!(bucket.try_get("k", |_| {}).await.is_ok());
    bucket
}

/// A cluster whose members can be cut off from each other.
async fn with_proxy(builder: Builder) -> (Cluster, Proxy) {
    let mut cluster = builder.stopped();
    let nodes = cluster.nodes.len();
    let proxy = Proxy::within(&mut cluster, nodes).await;
    (0..nodes).for_each(|node| proxy.spawn(&mut cluster, node));
    for node in &mut cluster.nodes {
        eventually!(node.is_ready().await);
    }
    cluster.await_views().await;
    (cluster, proxy)
}

/// A stopped cluster's data, from a backup of another.
async fn restore_into(new: &Cluster, at: &Cluster, arguments: &str) -> Output {
    let nodes = Vec::from_iter(new.nodes.iter().map(|node| node.name.clone())).join(",");
    at.ebb(&format!(
        "backup restore {arguments} --nodes {nodes} --data-dir {}",
        new.dir().display()
    ))
    .await
}

/// Runs a command that starts a job, and gives the job when it is done.
async fn job_of(cluster: &Cluster, command: &str) -> proto::v1::Job {
    cluster.client().await_done(&start_job(cluster, command).await).await
}

async fn start_job(cluster: &Cluster, command: &str) -> String {
    cluster.ebb(&format!("{command} --output json")).await.json()["job_id"]
        .as_str()
        .unwrap()
        .to_owned()
}

fn files_under(directory: &std::path::Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

/// The files of a directory of backups that hold a text.
fn files_with(directory: &std::path::Path, text: &str) -> Vec<PathBuf> {
    let has_it = |path: &PathBuf| {
        memchr::memmem::find(&std::fs::read(path).unwrap(), text.as_bytes()).is_some()
    };
    files_under(directory).into_iter().filter(has_it).collect()
}

async fn unpack(fixture: &str, into: &std::path::Path) {
    let archive = format!("{}/fixtures/{fixture}.tar.gz", env!("CARGO_MANIFEST_DIR"));
    std::fs::create_dir_all(into).unwrap();
    let mut tar = std::process::Command::new("tar");
    tar.args(["-xzf", &archive, "-C"]).arg(into);
    ebb_tests::Output::of(tar, b"").await.ok();
}
