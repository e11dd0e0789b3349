//! Runs one seed, and prints its verdict as JSON.
//!
//! The services are given their clocks and their random numbers, but the libraries under them ask
//! the system: tokio for the order of a `select!`, openraft for its timeouts, h2 for the time. This
//! program answers those calls from the seed too, which is why each seed has a process of its own.

use std::path::PathBuf;

use clap::Parser;
use ebb_sim::Verdict;
use rand::SeedableRng;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
struct Args {
    seed: u64,
    /// Where a violation leaves its trace and histories
    dir: PathBuf,
    /// The planted bug to switch on
    #[cfg(feature = "planted-bugs")]
    bug: Option<String>,
}

fn end_with(verdict: &Verdict) -> ! {
    println!("{}", serde_json::json!(verdict));
    std::process::exit(0)
}

fn main() {
    let args = Args::parse();
    #[cfg(feature = "planted-bugs")]
    if let Some(bug) = args.bug {
        kv_cluster::planted::CHOSEN.get_or_init(|| bug);
    }
    let dir = args.dir.clone();
    std::panic::set_hook(Box::new(move |panic| {
        end_with(&ebb_sim::conclude(Err(panic.to_string()), &dir))
    }));
    mad_turmoil::rand::set_rng(SeedableRng::seed_from_u64(args.seed));
    let _clocks = mad_turmoil::time::SimClocksGuard::init();
    // A thread draws its keys for hashing once, and this one has drawn them already.
    std::thread::scope(|scope| {
        scope.spawn(|| end_with(&ebb_sim::run(args.seed, &args.dir)));
    });
}
