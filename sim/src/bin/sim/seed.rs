//! Runs one seed in this process, and prints its verdict as JSON.
//!
//! The services are given their clocks and their random numbers, but the libraries under them ask
//! the system: tokio for the order of a `select!`, openraft for its timeouts, std for the order of
//! a map. Those calls are answered from the seed too, which is why each seed has a process.

use std::path::Path;

use ebb_sim::Verdict;
use rand::SeedableRng;

fn end_with(verdict: &Verdict) -> ! {
    println!("{}", serde_json::json!(verdict));
    std::process::exit(0)
}

pub fn run(seed: u64, dir: &Path) {
    let own = dir.to_owned();
    std::panic::set_hook(Box::new(move |panic| {
        end_with(&ebb_sim::conclude(Err(panic.to_string()), &own))
    }));
    mad_turmoil::rand::set_rng(SeedableRng::seed_from_u64(seed));
    let _clocks = mad_turmoil::time::SimClocksGuard::init();
    // A thread draws its keys for hashing once, and this one has drawn them already.
    std::thread::scope(|scope| {
        scope.spawn(|| end_with(&ebb_sim::run(seed, dir)));
    });
}
