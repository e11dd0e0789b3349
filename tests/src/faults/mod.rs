//! Tries to break the promises: a workload runs against three clusters of real processes while a
//! seed's faults strike, and a checker then judges the history. docs/testing.md has the method.

mod checker;
mod gateway;
mod healing;
mod history;
mod nemesis;
mod schedule;
mod workload;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use self::history::{History, Outcome};
use self::nemesis::World;
use self::workload::Workload;

/// What a run that passed has been through.
#[derive(Debug, Default)]
pub struct Coverage {
    pub faults: BTreeMap<String, u64>,
    pub operations: u64,
    pub succeeded: u64,
    pub reaped: u64,
}

#[derive(Clone)]
pub struct Trial {
    pub seed: u64,
    pub length: Duration,
    /// Gets the schedule and the logs and, on a violation, the histories.
    pub dir: PathBuf,
    /// The bug to switch on, in a build that has them.
    pub planted: Option<String>,
}

async fn exercise(trial: Trial, history: Arc<History>) -> Result<Coverage, String> {
    let Trial { seed, length, dir, planted } = trial;
    let storms = schedule::draw(seed, length);
    std::fs::write(dir.join("schedule.txt"), schedule::describe(&storms)).unwrap();
    let mut world = World::start(&dir, planted).await;
    let workload = Workload::start(seed, &world, history.clone()).await;
    for storm in &storms {
        world.endure(storm).await?;
    }
    world.attend(workload.stop()).await?;
    let reaped = healing::check(&mut world, &history).await?;
    let events = history.events();
    let succeeded = events.iter().filter(|event| event.outcome == Outcome::Done).count() as u64;
    if reaped == 0 || succeeded * 10 < events.len() as u64 {
        return Err(format!(
            "the run showed too little: {reaped} reaps, {succeeded} operations done"
        ));
    }
    Ok(Coverage { faults: world.fired.clone(), operations: events.len() as u64, succeeded, reaped })
}

impl Trial {
    pub async fn run(&self) -> Result<Coverage, String> {
        let dir = &self.dir;
        kv_store::remove_dir(dir).unwrap();
        std::fs::create_dir_all(dir).unwrap();
        let history = Arc::new(History::default());
        let exercised = tokio::spawn(exercise(self.clone(), history.clone())).await;
        let (events, exercised) =
            (history.events(), exercised.map_err(|error| error.to_string()).flatten());
        let outcome = match checker::check(&events) {
            Ok(()) => exercised,
            Err(violation) => {
                let related = events.iter().filter(|event| event.bears_on(&violation.place));
                history::save(&dir.join("key-history.txt"), related);
                Err(format!("{}: {}", violation.place, violation.what))
            }
        };
        if let Err(violation) = &outcome {
            history::save(&dir.join("history.txt"), events.iter());
            std::fs::write(dir.join("violation.txt"), violation).unwrap();
        }
        outcome
    }
}
