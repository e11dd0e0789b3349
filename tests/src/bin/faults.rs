//! Runs seeds of the fault harness on real processes, and exits with 1 if any finds a violation.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use ebb_tests::faults::{Coverage, Trial};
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

impl Args {
    async fn run(&self, seed: u64) -> Result<Coverage, String> {
        let dir = self.out.join(format!("seed-{seed}"));
        let trial =
            Trial { seed, length: Duration::from_secs(60 * self.minutes), dir: dir.clone() };
        trial
            .run_on_processes()
            .await
            .map_err(|violation| format!("{violation:.600}\n  see {}", dir.display()))
    }

    async fn all_pass(&self) -> bool {
        let run = async |seed| (seed, self.run(seed).await);
        let mut runs = futures::stream::iter(self.seed..self.seed + self.seeds)
            .map(run)
            .buffer_unordered(self.at_once.max(1));
        let (mut passed, mut totals) = (0, Coverage::default());
        while let Some((seed, outcome)) = runs.next().await {
            match outcome {
                Ok(seen) => {
                    println!("seed {seed} passed");
                    passed += 1;
                    totals.add(seen);
                }
                Err(violation) => println!("seed {seed} FAILED: {violation}"),
            }
        }
        println!("{passed} of {} seeds passed, with {totals:?}", self.seeds);
        passed == self.seeds
    }
}

#[tokio::main]
async fn main() -> ExitCode {
    if Args::parse().all_pass().await { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
