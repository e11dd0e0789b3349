//! Runs seeds of the fault harness, and exits with 1 if any finds a violation.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use futures::StreamExt;

#[derive(Parser)]
struct Args {
    /// The first seed
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How many seeds to run
    #[arg(long, default_value_t = 1)]
    seeds: u64,
    /// How many run side by side
    #[arg(long, default_value_t = 1)]
    at_once: usize,
    /// How long the faults of each seed go on
    #[arg(long, default_value_t = 3)]
    minutes: u64,
    /// Each seed leaves its schedule, logs and any offending history in a directory here
    #[arg(long, default_value = "target/faults")]
    out: PathBuf,
}

#[tokio::main]
async fn main() -> ExitCode {
    let args = Args::parse();
    let run = async |seed| {
        let dir = args.out.join(format!("seed-{seed}"));
        (
            seed,
            ebb_tests::faults::run(seed, Duration::from_secs(60 * args.minutes), &dir).await,
            dir,
        )
    };
    let mut runs = futures::stream::iter(args.seed..args.seed + args.seeds)
        .map(run)
        .buffer_unordered(args.at_once.max(1));
    let (mut failed, mut totals) = (0, BTreeMap::<String, u64>::new());
    while let Some((seed, outcome, dir)) = runs.next().await {
        match outcome {
            Ok(seen) => {
                let counts = [
                    ("operations", seen.operations),
                    ("succeeded", seen.succeeded),
                    ("reaped", seen.reaped),
                ];
                println!("seed {seed} passed: {counts:?}");
                for (name, count) in seen
                    .faults
                    .into_iter()
                    .chain(counts.map(|(name, count)| (name.to_owned(), count)))
                {
                    *totals.entry(name).or_default() += count;
                }
            }
            Err(violation) => {
                failed += 1;
                println!("seed {seed} FAILED: {violation:.600}\n  see {}", dir.display());
            }
        }
    }
    println!("{} of {} seeds passed, with {totals:?}", args.seeds - failed, args.seeds);
    if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
