//! Runs seeds of the simulator, and exits with 1 if any finds a violation.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Parser;
use ebb_sim::{SEED_HOURS, Verdict};
use ebb_tests::faults::Coverage;
use futures::stream::{self, StreamExt, TryStreamExt};
use kv_cluster::Fsync;

const PLANTED: [&str; 8] = [
    "rewriting-touch",
    "against-the-link",
    "trusted-replica",
    "unconditional-erase",
    "reap-without-evidence",
    "restamping-handoff",
    "reused-dot",
    "destruction-by-one-clock",
];

#[derive(Parser)]
struct Args {
    /// The first seed
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How long to simulate faults for; each seed has a tenth of an hour
    #[arg(long, default_value_t = SEED_HOURS)]
    hours: f64,
    /// How many seeds run side by side [default: one for each core]
    #[arg(long)]
    at_once: Option<usize>,
    /// A seed that fails leaves its trace and histories in a directory here
    #[arg(long, default_value = "target/failed-seeds")]
    out: PathBuf,
    /// Switch each planted bug on in turn, or those named, and fail unless some seed catches it
    #[arg(long, num_args = 0..)]
    planted: Option<Vec<String>>,
}

impl Args {
    fn seeds(&self) -> std::ops::Range<u64> {
        self.seed..self.seed.saturating_add((self.hours / SEED_HOURS).round().max(1.0) as u64)
    }

    fn at_once(&self) -> Result<usize> {
        Ok(self.at_once.unwrap_or(std::thread::available_parallelism()?.get()).max(1))
    }

    fn dir(&self, seed: u64, bug: Option<&str>) -> PathBuf {
        self.out.join(format!("{}-{seed}", bug.unwrap_or("seed")))
    }

    async fn run(&self, seed: u64, bug: Option<&str>) -> Result<Verdict> {
        let mut command =
            tokio::process::Command::new(std::env::current_exe()?.with_file_name("sim-seed"));
        let output =
            command.arg(seed.to_string()).arg(self.dir(seed, bug)).args(bug).output().await?;
        let errors = String::from_utf8_lossy(&output.stderr);
        serde_json::from_slice(&output.stdout)
            .with_context(|| format!("seed {seed} ended with {}: {errors}", output.status))
    }

    async fn all_pass(&self) -> Result<bool> {
        let timed = async |seed| {
            let began = Instant::now();
            anyhow::Ok((seed, self.run(seed, None).await?, began.elapsed()))
        };
        let mut runs = stream::iter(self.seeds()).map(timed).buffer_unordered(self.at_once()?);
        let (mut passed, mut totals, mut spent) = (0, Coverage::default(), Duration::ZERO);
        while let Some((seed, Verdict { outcome, trace_hash }, took)) = runs.try_next().await? {
            match outcome {
                Ok(seen) => {
                    println!(
                        "seed {seed} passed: {} s of faults in {took:.1?}, trace {trace_hash}",
                        seen.stormy_seconds
                    );
                    totals.add(seen);
                    (passed, spent) = (passed + 1, spent + took);
                }
                Err(violation) => println!(
                    "seed {seed} FAILED: {violation:.600}\n  see {}; to repeat it: make sim SEED={seed}",
                    self.dir(seed, None).display()
                ),
            }
        }
        let (count, seconds) = (self.seeds().count(), totals.stormy_seconds as f64);
        println!("{passed} of {count} seeds passed, with {totals:?}");
        println!(
            "{:.1} hours of faults, {:.0} minutes of them a minute on each core",
            seconds / 3600.0,
            seconds / spent.as_secs_f64().max(1e-9)
        );
        Ok(passed == count)
    }

    /// Only a broken promise or a failed audit counts, not a cluster that fails in some other way.
    async fn is_caught(&self, bug: &str) -> Result<bool> {
        let counts = |violation: &String| {
            violation.starts_with("audit: ")
                || (1..=10).any(|promise| violation.contains(&format!(": P{promise}: ")))
        };
        for seed in self.seeds() {
            if let Some(violation) = self.run(seed, Some(bug)).await?.outcome.err().filter(counts) {
                println!("{bug} is caught by seed {seed}: {violation:.300}");
                return Ok(true);
            }
        }
        println!("{bug} gets past every seed");
        Ok(false)
    }

    async fn all_are_caught(&self, named: &[String]) -> Result<bool> {
        let mut bugs = Vec::from_iter(
            PLANTED.map(str::to_owned).into_iter().chain(Fsync::ALL.map(Fsync::bug)),
        );
        if let Some(unknown) = named.iter().find(|name| !bugs.contains(name)) {
            anyhow::bail!("{unknown} is not among the planted bugs: {}", bugs.join(", "));
        }
        bugs.retain(|bug| named.is_empty() || named.contains(bug));
        let runs =
            stream::iter(&bugs).map(|bug| self.is_caught(bug)).buffer_unordered(self.at_once()?);
        Ok(!runs.try_collect::<Vec<_>>().await?.contains(&false))
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<ExitCode> {
    let args = Args::parse();
    let is_well = match &args.planted {
        None => args.all_pass().await?,
        Some(named) => args.all_are_caught(named).await?,
    };
    Ok(if is_well { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
