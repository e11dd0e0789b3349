//! Runs one seed.

use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, UNIX_EPOCH};

use ebb_tests::faults::machines::NAMES;
use ebb_tests::faults::{Coverage, Trial};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde::{Deserialize, Serialize};

use crate::links::TICK;
use crate::machines::Park;
use crate::trace::{TRACE, now};

/// How long the storms of one seed go on.
pub const SEED_HOURS: f64 = 0.25;
/// The start of 2030.
const EPOCH: Duration = Duration::from_secs(1_893_456_000);
const WORKLOAD: &str = "clients";

#[derive(Debug, Serialize, Deserialize)]
pub struct Verdict {
    pub outcome: Result<Coverage, String>,
    pub trace_hash: String,
}

/// Once in a process. On a violation, `dir` gets the trace and the histories.
pub fn run(seed: u64, dir: &Path) -> Verdict {
    let seeds = &mut StdRng::seed_from_u64(!seed);
    let park = Park::new(seeds);
    ebb_tests::CLOCK.set(now).unwrap();
    crate::events::listen(park.clone());
    kv_store::files::remove_dir(dir).unwrap();
    let trial =
        Trial { seed, length: Duration::from_secs_f64(SEED_HOURS * 3600.0), dir: dir.to_owned() };
    let mut simulation = turmoil::Builder::new()
        .rng_seed(seeds.random())
        .epoch(UNIX_EPOCH + EPOCH)
        .simulation_duration(Duration::MAX)
        .tick_duration(TICK)
        .build();
    for (machine, name) in NAMES.into_iter().enumerate() {
        let park = park.clone();
        simulation.host(name, move || park.clone().boot(machine));
    }
    // It runs last in each step, so a machine that it stops takes no step with a disk that it changed.
    let (outcome, machines) = (Rc::new(RefCell::new(None)), Box::new(park.clone()));
    let result = outcome.clone();
    let (watched, luck) = (park.clone(), StdRng::seed_from_u64(seeds.random()));
    simulation.client(WORKLOAD, async move {
        tokio::spawn(crate::deadline::watch(watched.clone()));
        let whole = async {
            let coverage = trial.run(machines).await?;
            crate::disasters::strike(watched, &coverage.archive, luck).await.map(|()| coverage)
        };
        result.replace(Some(whole.await));
        Ok(())
    });
    park.wires.links.lock().luck = seeds.random();
    while !simulation.step().unwrap() && TRACE.lock().violations.is_empty() {
        for (machine, name) in NAMES.into_iter().enumerate() {
            if std::mem::take(&mut park.at(machine).must_restart) {
                simulation.bounce(name);
            }
        }
        park.wires.deliver();
    }
    // Ending every task in good order would only take time.
    std::mem::forget(simulation);
    let violation = TRACE.lock().violations.first().cloned();
    conclude(violation.map(Err).or(outcome.take()).unwrap(), dir)
}

/// Also for a run that a panic has cut short.
pub fn conclude(outcome: Result<Coverage, String>, dir: &Path) -> Verdict {
    let trace = TRACE.lock();
    if outcome.is_err() {
        std::fs::create_dir_all(dir).unwrap();
        std::fs::write(dir.join("trace.log"), &trace.text).unwrap();
    }
    Verdict { outcome, trace_hash: trace.hash() }
}
