//! Runs seeds of the simulator, and exits with 1 if any finds a violation.

mod seed;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use ebb_sim::{SEED_HOURS, Verdict};
use ebb_tests::faults::Coverage;
use futures::stream::{self, StreamExt, TryStreamExt};
use kv_cluster::Fsync;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const PLANTED: [&str; 18] = [
    "erase-of-the-held",
    "hold-without-a-round",
    "final-at-a-peer",
    "no-deadline",
    "unsuspected-overwrite",
    "unsuspected-expiry",
    "rewriting-touch",
    "against-the-link",
    "trusted-replica",
    "unconditional-erase",
    "reap-without-evidence",
    "restamping-handoff",
    "reused-dot",
    "destruction-by-one-clock",
    "purge-in-no-ledger",
    "restored-as-new",
    "unjudged-event",
    "unwatched-cut",
];

#[derive(Parser)]
struct Args {
    /// The first seed
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How long to simulate faults for; each seed has a quarter of an hour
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
    /// Run the first seed in this process, with `out` as its own directory
    #[arg(long, hide = true)]
    here: bool,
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
        let mut command = tokio::process::Command::new(std::env::current_exe()?);
        command.args(["--here", "--seed", &seed.to_string(), "--out"]).arg(self.dir(seed, bug));
        // Huge pages save a tenth of the time, for twice the memory.
        command.envs([("MIMALLOC_ALLOW_THP", "1"), ("MIMALLOC_ALLOW_LARGE_OS_PAGES", "1")]);
        let output = command.args(bug.map(|bug| format!("--planted={bug}"))).output().await?;
        let errors = String::from_utf8_lossy(&output.stderr);
        serde_json::from_slice(&output.stdout)
            .with_context(|| format!("seed {seed} ended with {}: {errors}", output.status))
    }

    async fn all_pass(&self) -> Result<bool> {
        let run = async |seed| anyhow::Ok((seed, self.run(seed, None).await?));
        let mut runs = stream::iter(self.seeds()).map(run).buffer_unordered(self.at_once()?);
        let (mut passed, mut totals) = (0, Coverage::default());
        while let Some((seed, Verdict { outcome, trace_hash })) = runs.try_next().await? {
            match outcome {
                Ok(seen) => {
                    println!(
                        "seed {seed} passed: {} s of faults, trace {trace_hash}",
                        seen.stormy_seconds
                    );
                    totals.add(seen);
                    passed += 1;
                }
                Err(violation) => println!(
                    "seed {seed} FAILED: {violation:.600}\n  see {}; to repeat it: make sim SEED={seed}",
                    self.dir(seed, None).display()
                ),
            }
        }
        let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
        let spent = (usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6;
        let (count, seconds) = (self.seeds().count(), totals.stormy_seconds as f64);
        println!("{passed} of {count} seeds passed, with {}", serde_json::to_string(&totals)?);
        println!(
            "{:.1} hours of faults, {:.0} minutes of them a minute on each core",
            seconds / 3600.0,
            seconds / spent
        );
        Ok(passed == count)
    }

    /// Only a broken promise or a failed audit counts, not a cluster that fails in some other way.
    async fn is_caught(&self, bug: &str) -> Result<bool> {
        let counts = |violation: &String| {
            let is_promise =
                |part: &str| part.strip_prefix('P').is_some_and(|it| it.parse::<u8>().is_ok());
            violation.starts_with("audit: ") || violation.split(": ").any(is_promise)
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

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    anyhow::ensure!(
        cfg!(feature = "planted-bugs") || args.planted.is_none(),
        "build with the planted-bugs feature"
    );
    if args.here {
        #[cfg(feature = "planted-bugs")]
        if let Some(bug) = args.planted.iter().flatten().next() {
            kv_cluster::planted::CHOSEN.get_or_init(|| bug.clone());
        }
        seed::run(args.seed, &args.out);
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let is_well = match &args.planted {
        None => runtime.block_on(args.all_pass())?,
        Some(named) => runtime.block_on(args.all_are_caught(named))?,
    };
    Ok(if is_well { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
