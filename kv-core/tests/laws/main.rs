//! Properties that must hold for all inputs. The cases are seeded, so a failure repeats.
#![expect(clippy::unwrap_used, reason = "helpers of tests may fail them too")]

mod audit;
mod catalog;
mod feeds;
mod formats;
mod holds;
mod objects;
mod placement;
mod props;
mod purges;
mod receipts;
mod recovery;
mod restoring;
mod rules;
mod undo;

use proptest::test_runner::{Config, RngSeed};

fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(1000) }
}

fn address() -> kv_core::Address {
    kv_core::Address::new("t", "b", "k").unwrap()
}
