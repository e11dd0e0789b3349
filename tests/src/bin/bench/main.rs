//! Measures the figures in docs/performance.md, on processes with default settings.
#![expect(clippy::unwrap_used, reason = "a measurement that cannot go on should stop")]

mod backups;
mod cleaning;
mod crowds;
mod deadline;
mod etcd;
mod feeds;
mod figures;
mod foreground;
mod holds;
mod limits;
mod replication;
mod rig;
mod scale;
mod serving;
mod shapes;
mod space;

use clap::{Parser, ValueEnum};

use crate::figures::Figures;
use crate::foreground::Calls;

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Part {
    /// Against etcd
    Serving,
    /// Puts beside an erase, its reap and its compaction
    Foreground,
    /// The same for Gets and Puts at half of their peak
    ForegroundMixed,
    /// Puts beside erases of several rates
    EraseRates,
    /// Puts beside a backup, a purge, a tree rebuild, a refill and a transfer
    Upkeep,
    /// The same for Gets and Puts at half of their peak, from a tenth of the keys: they add millions
    UpkeepMixed,
    Scale,
    Sweeps,
    Tombstones,
    Disk,
    /// What scrubs write
    Deadline,
    /// Calls beside a thousand of them
    Holds,
    /// One beside churn, and beside an erase
    Feeds,
    /// To S3, and back
    Backups,
    Memory,
    Soak,
    Replication,
    /// Each limit, and a tenth of it
    Shapes,
    /// Many buckets, types and jobs at rest
    Crowds,
}

#[derive(Parser)]
struct Args {
    /// All of them if none is named
    #[arg(value_enum)]
    parts: Vec<Part>,
    /// Each figure is the median of this many runs
    #[arg(long, default_value_t = 3)]
    runs: usize,
    /// Of the shapes, only those with this in their name
    #[arg(long, default_value = "")]
    shape: String,
    /// The keys that the work beside the clients is about
    #[arg(long, default_value_t = 1_000_000)]
    keys: u64,
}

/// The seconds of processor that a virtual machine's host has given to others.
fn stolen_seconds() -> f64 {
    let stat = std::fs::read_to_string("/proc/stat").unwrap();
    stat.split_whitespace().nth(8).unwrap().parse::<f64>().unwrap() / 100.0
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let Args { parts, runs, shape, keys } = Args::parse();
    for part in if parts.is_empty() { Part::value_variants() } else { &parts } {
        let figures = &mut Figures::default();
        for _ in 0..runs {
            let (began, stolen) = (std::time::Instant::now(), stolen_seconds());
            match part {
                Part::Serving => serving::against_etcd(figures).await,
                Part::Foreground => foreground::erase(figures, keys, Calls::Puts).await,
                Part::ForegroundMixed => foreground::erase(figures, keys, Calls::Mixed).await,
                Part::EraseRates => foreground::by_erase_rate(figures, keys).await,
                Part::Upkeep => foreground::upkeep(figures, keys, Calls::Puts).await,
                Part::UpkeepMixed => foreground::upkeep(figures, keys / 10, Calls::Mixed).await,
                Part::Scale => scale::grow(figures).await,
                Part::Sweeps => cleaning::idle_sweep(figures).await,
                Part::Tombstones => cleaning::tombstones(figures).await,
                Part::Disk => space::disk(figures).await,
                Part::Deadline => deadline::cost(figures).await,
                Part::Holds => holds::a_thousand(figures).await,
                Part::Feeds => feeds::beside_churn_and_an_erase(figures, keys).await,
                Part::Backups => backups::a_gibibyte(figures).await,
                Part::Memory => space::memory(figures).await,
                Part::Soak => space::soak(figures).await,
                Part::Replication => replication::lag_and_full_sync(figures).await,
                Part::Shapes => shapes::of_each_limit(figures, &shape).await,
                Part::Crowds => crowds::at_rest(figures).await,
            }
            let cores = (stolen_seconds() - stolen) / began.elapsed().as_secs_f64();
            figures.add("cores taken by the host", cores);
        }
        println!("\n{part:?}\n{figures}");
    }
}
