//! What `storage.erase_within` and purges cost in bytes written.

use std::time::Duration;

use ebb_tests::{Process, key};
use kv_cli::load::scatter;
use proto::v1::{self, Props};

use crate::figures::Figures;
use crate::rig::{KIB, MIB, Rig};

const KEYS: u64 = 1 << 17;
const DEADLINE: Duration = Duration::from_secs(60);

impl Rig {
    /// What the first node writes, from the start of some work until no node has garbage.
    async fn cost_of(&self, work: impl Future<Output = ()>) -> (f64, f64) {
        let (before, mut oldest) = (self.cluster[0].bytes_written(), 0f64);
        work.await;
        let mut quiet_for = 0;
        while quiet_for < 10 {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let mut age = 0f64;
            for node in &self.cluster.nodes {
                age = age.max(node.metric("ebb_oldest_garbage_seconds").await);
            }
            (oldest, quiet_for) = (oldest.max(age), if age > 0.0 { 0 } else { quiet_for + 1 });
        }
        ((self.cluster[0].bytes_written() - before) as f64 / MIB, oldest)
    }
}

/// Two gibibytes on each node, in values of 16 KiB.
pub async fn cost(figures: &mut Figures) {
    let within = format!("{}s", DEADLINE.as_secs());
    let rig = Rig::start_with(Props::default(), &[("storage.erase_within", &within)]).await;
    rig.load(0..KEYS, 16 * KIB).await;
    rig.quiet().await;
    figures.add("on disk, MiB", rig.highest(Process::disk_bytes) / MIB);
    let (bucket, mut taken) = (rig.bucket(), 0..);
    let mut some = |count| {
        Vec::from_iter(taken.by_ref().take(count).map(|at| key(scatter(at, KEYS) as usize)))
    };
    let mut add = |what: &str, (written, oldest)| {
        figures.add(&format!("written for {what}, MiB"), written);
        figures.add(&format!("oldest garbage for {what}, s"), oldest);
    };
    add("a period with no garbage", rig.cost_of(tokio::time::sleep(DEADLINE)).await);
    for (what, count) in [("the first delete", 1), ("a delete", 1), ("1,000 deletes", 1000)] {
        let keys = some(count);
        let delete = async {
            for key in &keys {
                bucket.delete(key).await;
            }
        };
        add(what, rig.cost_of(delete).await);
    }
    let purge = async |key: &String| {
        let keys = Some(v1::KeyList { any_of: vec![key.clone()] });
        bucket.erase(|erase, filter| (erase.purge, filter.key_list) = (true, keys)).await
    };
    for (what, count) in [("a purge", 1), ("100 purges", 100)] {
        let keys = some(count);
        let purges = async {
            let mut jobs = Vec::new();
            for key in &keys {
                jobs.push(purge(key).await);
            }
            futures::future::join_all(jobs.into_iter().map(|job| rig.finish(job))).await;
        };
        add(what, rig.cost_of(purges).await);
    }
}
