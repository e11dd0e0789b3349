//! Runs seeds of the fault harness, and exits with 1 if any finds a violation.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use ebb_tests::faults::{Coverage, Trial};
use futures::StreamExt;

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
    /// Switch each planted bug on in turn, or those named, and fail unless some seed catches it
    #[arg(long, num_args = 0.., value_parser = PLANTED)]
    planted: Option<Vec<String>>,
}

impl Args {
    async fn run(&self, seed: u64, planted: Option<&str>) -> Result<Coverage, String> {
        let dir = self.out.join(format!("{}-{seed}", planted.unwrap_or("seed")));
        let trial = Trial {
            seed,
            length: Duration::from_secs(60 * self.minutes),
            dir: dir.clone(),
            planted: planted.map(str::to_owned),
        };
        trial.run().await.map_err(|violation| format!("{violation:.600}\n  see {}", dir.display()))
    }

    async fn all_pass(&self) -> bool {
        let run = async |seed| (seed, self.run(seed, None).await);
        let mut runs = futures::stream::iter(self.seed..self.seed + self.seeds)
            .map(run)
            .buffer_unordered(self.at_once.max(1));
        let (mut passed, mut totals) = (0, BTreeMap::<String, u64>::new());
        while let Some((seed, outcome)) = runs.next().await {
            match outcome {
                Ok(seen) => {
                    let counts = [
                        ("operations", seen.operations),
                        ("succeeded", seen.succeeded),
                        ("reaped", seen.reaped),
                    ];
                    println!("seed {seed} passed: {counts:?}");
                    passed += 1;
                    for (name, count) in seen
                        .faults
                        .into_iter()
                        .chain(counts.map(|(name, count)| (name.to_owned(), count)))
                    {
                        *totals.entry(name).or_default() += count;
                    }
                }
                Err(violation) => println!("seed {seed} FAILED: {violation}"),
            }
        }
        println!("{passed} of {} seeds passed, with {totals:?}", self.seeds);
        passed == self.seeds
    }

    /// Only the checker's own verdict counts, not a cluster that fails in some other way.
    async fn is_caught(&self, bug: &str) -> bool {
        for seed in self.seed..self.seed + self.seeds {
            match self.run(seed, Some(bug)).await {
                Err(violation)
                    if [1, 2, 3, 8, 9, 10]
                        .iter()
                        .any(|promise| violation.contains(&format!(": P{promise}: "))) =>
                {
                    println!("{bug} is caught by seed {seed}: {violation}");
                    return true;
                }
                other => println!("{bug} gets past the checker in seed {seed}: {:?}", other.err()),
            }
        }
        false
    }
}

#[tokio::main]
async fn main() -> ExitCode {
    let args = Args::parse();
    let is_well = match &args.planted {
        None => args.all_pass().await,
        Some(named) => {
            let bugs = PLANTED
                .into_iter()
                .filter(|bug| named.is_empty() || named.iter().any(|name| name == bug));
            let runs = futures::stream::iter(bugs)
                .map(|bug| args.is_caught(bug))
                .buffer_unordered(args.at_once.max(1));
            !runs.collect::<Vec<_>>().await.contains(&false)
        }
    };
    if is_well { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
