//! Measures the figures in docs/performance.md, on processes with default settings.
#![expect(clippy::unwrap_used, reason = "a measurement that cannot go on should stop")]

mod backups;
mod cleaning;
mod crowds;
mod deadline;
mod etcd;
mod figures;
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

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Part {
    /// Against etcd
    Serving,
    Foreground,
    Scale,
    Sweeps,
    Tombstones,
    Disk,
    /// What scrubs write
    Deadline,
    /// Calls beside a thousand of them
    Holds,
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
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let Args { parts, runs, shape } = Args::parse();
    for part in if parts.is_empty() { Part::value_variants() } else { &parts } {
        let figures = &mut Figures::default();
        for _ in 0..runs {
            match part {
                Part::Serving => serving::against_etcd(figures).await,
                Part::Foreground => cleaning::foreground(figures).await,
                Part::Scale => scale::grow(figures).await,
                Part::Sweeps => cleaning::idle_sweep(figures).await,
                Part::Tombstones => cleaning::tombstones(figures).await,
                Part::Disk => space::disk(figures).await,
                Part::Deadline => deadline::cost(figures).await,
                Part::Holds => holds::a_thousand(figures).await,
                Part::Backups => backups::a_gibibyte(figures).await,
                Part::Memory => space::memory(figures).await,
                Part::Soak => space::soak(figures).await,
                Part::Replication => replication::lag_and_full_sync(figures).await,
                Part::Shapes => shapes::of_each_limit(figures, &shape).await,
                Part::Crowds => crowds::at_rest(figures).await,
            }
        }
        println!("\n{part:?}\n{figures}");
    }
}
