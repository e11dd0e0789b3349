//! What clients feel of the work in the background.

use std::cell::Cell;
use std::time::{Duration, Instant};

use ebb_tests::{Bucket, Process, key};
use kv_cli::load::{Load, Measured, noise, scatter};
use proto::v1::{self, Props};

use crate::figures::Figures;
use crate::figures::Target::{AtLeast, AtMost};
use crate::rig::{CALLERS, KIB, Rig};

const ALONE: Duration = Duration::from_secs(20);
/// The keys that mixed calls read.
const READ: u64 = 50_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Calls {
    /// A thousand a second.
    Puts,
    /// As many Gets as Puts, at half of the most that the cluster takes.
    Mixed,
}

/// They write new keys to a bucket of their own.
struct Clients {
    calls: Calls,
    gateways: Vec<Bucket>,
    rate: Option<f64>,
    written: Cell<u64>,
}

impl Clients {
    async fn of(rig: &Rig, calls: Calls, gateways: usize) -> Self {
        let gateways = rig.gateways[..gateways].iter().map(|it| it.sibling("foreground")).collect();
        let mut clients = Self { calls, gateways, rate: None, written: Cell::new(READ) };
        rig.load_with(0..READ, KIB, |_, put| put.bucket = "foreground".to_owned()).await;
        rig.quiet().await;
        clients.rate = Some(match calls {
            Calls::Puts => 1000.0,
            Calls::Mixed => clients.during(tokio::time::sleep(ALONE / 4)).await.per_second / 2.0,
        });
        rig.quiet().await;
        clients
    }

    fn name(&self) -> &'static str {
        if self.calls == Calls::Puts { "PUT" } else { "mixed calls" }
    }

    async fn during(&self, work: impl Future) -> Measured {
        let (is_over, first) = (Cell::new(false), self.written.get());
        let call = async |caller: usize, call: u64| {
            let bucket = &self.gateways[caller % self.gateways.len()];
            if self.calls == Calls::Mixed && call % 2 == 1 {
                return Ok(bucket.get(&key(scatter(call, READ) as usize)).await.found.into());
            }
            self.written.set(first + call + 1);
            let request = bucket.put_request(&key((first + call) as usize), noise(call, KIB));
            Ok(bucket.client.key_value().put(request).await.map(|_| 1)?)
        };
        let load = Load { rate: self.rate, ..Load::closed(CALLERS, u64::MAX) };
        let work = async { (work.await, is_over.set(true)) };
        tokio::join!(load.run_until(|| is_over.get(), call), work).0.unwrap()
    }

    /// The better of two tries, as a high one would flatter every ratio.
    async fn alone(&self, figures: &mut Figures) {
        let once = || self.during(tokio::time::sleep(ALONE));
        let p99 = |measured: &Measured| measured.latency.unwrap().p99_ms;
        let best = std::cmp::min_by(once().await, once().await, |a, b| p99(a).total_cmp(&p99(b)));
        figures.add_calls(&format!("{} alone", self.name()), best);
    }

    async fn beside(&self, figures: &mut Figures, what: &str, work: impl Future) {
        let (name, measured) = (self.name(), self.during(work).await);
        let p99 = format!("{name} beside {what} p99, ms");
        figures.add(&p99, measured.latency.unwrap().p99_ms);
        figures.add(&format!("{what} beside {name}, s"), measured.seconds);
        figures.judge(&p99, Some(&format!("{name} alone p99, ms")), AtMost(1.25));
    }
}

async fn loaded(keys: u64) -> Rig {
    let rig = Rig::start(Props::default()).await;
    rig.load(0..keys, KIB).await;
    rig
}

/// Asks so seldom that it adds nothing to the load.
async fn until(is_met: impl AsyncFn() -> bool) {
    while !is_met().await {
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// From the start of an erase until its tombstones are reaped, and nine tenths of its space are back.
pub async fn erase(figures: &mut Figures, keys: u64, calls: Calls) {
    let rig = loaded(keys).await;
    let clients = Clients::of(&rig, calls, 3).await;
    clients.alone(figures).await;
    let (rate, reaped) = (Cell::new(0.0), async || {
        rig.cluster.metric("ebb_reaped_total").await >= keys - keys / 100
    });
    let work = async {
        let began = Instant::now();
        assert_eq!(rig.finish(rig.bucket().erase(|_, _| {}).await).await, keys);
        rate.set(keys as f64 / began.elapsed().as_secs_f64());
        until(reaped).await;
        // What the clients have written is in a log too, for a while.
        let own = || clients.written.get() / if calls == Calls::Mixed { 2 } else { 1 };
        let left = || (own() + keys / 10) as f64 * 1.3 * KIB as f64 + f64::from(256 << 20);
        until(async || rig.highest(Process::disk_bytes) < left()).await;
    };
    clients.beside(figures, "an erase", work).await;
    figures.add_judged(
        &format!("keys erased beside {}/s", clients.name()),
        rate.get(),
        AtLeast(5000.0),
    );
}

/// Erases under rate limits, each for a while and with its reap.
pub async fn by_erase_rate(figures: &mut Figures, keys: u64) {
    let rig = loaded(keys).await;
    let clients = Clients::of(&rig, Calls::Puts, 3).await;
    clients.alone(figures).await;
    for limit in [2500, 5000, 7500, 10_000, 15_000] {
        let job_id = rig.bucket().erase(|request, _| request.rate_limit = Some(limit)).await;
        let measured = clients.during(tokio::time::sleep(ALONE)).await;
        let job = rig.bucket().client.jobs().cancel_job(v1::CancelJobRequest { job_id }).await;
        let erased = job.unwrap().get_ref().changed as f64;
        figures.add(&format!("keys erased under a limit of {limit}/s"), erased / measured.seconds);
        figures.add(
            &format!("PUT p99 under a limit of {limit}, ms"),
            measured.latency.unwrap().p99_ms,
        );
        until(async || rig.bucket().census().await[2] == 0).await;
        rig.quiet().await;
    }
}

/// The clients use the two nodes that stay up.
pub async fn upkeep(figures: &mut Figures, keys: u64, calls: Calls) {
    let mut rig = loaded(keys).await;
    let (clients, client) = (Clients::of(&rig, calls, 2).await, rig.bucket().client.clone());
    clients.alone(figures).await;

    let directory = rig.cluster.dir().join("backups").display().to_string();
    let backup =
        client.cluster().backup(v1::BackupRequest { directory, ..Default::default() }).await;
    clients.beside(figures, "a backup", rig.finish(backup.unwrap().into_inner().job_id)).await;
    rig.quiet().await;

    // A thousand keys, which lie in every file.
    let purge = rig
        .bucket()
        .erase(|request, filter| (request.purge, filter.end_key) = (true, Some(key(1000))));
    clients.beside(figures, "a purge", rig.finish(purge.await)).await;
    rig.quiet().await;

    rig.lose("aae").await;
    let rebuilt = async || rig.cluster[2].metric("ebb_aae_rebuilds_total").await > 0.0;
    clients.beside(figures, "a tree rebuild", until(rebuilt)).await;
    rig.quiet().await;

    rig.lose("vnode").await;
    let refilled = async || client.ready_members().await.len() == 3;
    clients.beside(figures, "a refill", until(refilled)).await;
    rig.quiet().await;

    rig.cluster.join(&["n4"]).await;
    let transfer = client.change_members(&[], &[], None).await;
    clients.beside(figures, "a transfer", rig.finish(transfer)).await;
}
