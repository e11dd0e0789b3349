//! One seed, from its first start to the verdict.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::history::{self, History, Outcome};
use super::machines::Machines;
use super::nemesis::World;
use super::processes::Processes;
use super::readers::Readers;
use super::schedule::{self, Storm};
use super::workload::{Archive, Pace, Workload};
use super::{calm, checker, healing, reports};

/// What a run that passed has been through.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Coverage {
    pub faults: BTreeMap<String, u64>,
    /// From the first storm to the end of the last one's calm.
    pub stormy_seconds: u64,
    pub operations: u64,
    pub succeeded: u64,
    pub reaped: u64,
    #[serde(skip)]
    pub archive: Archive,
}

impl Coverage {
    pub fn add(&mut self, other: Self) {
        for (fault, count) in other.faults {
            *self.faults.entry(fault).or_default() += count;
        }
        self.stormy_seconds += other.stormy_seconds;
        self.operations += other.operations;
        self.succeeded += other.succeeded;
        self.reaped += other.reaped;
    }
}

pub struct Trial {
    pub seed: u64,
    pub length: Duration,
    /// On a violation it gets the schedule and the histories.
    pub dir: PathBuf,
}

async fn exercise(
    seed: u64,
    storms: Vec<Storm>,
    machines: Box<dyn Machines>,
    history: Arc<History>,
) -> Result<Coverage, String> {
    let pace = if machines.is_simulated() { Pace::SPARSE } else { Pace::STEADY };
    let mut world = World::start(machines).await?;
    let workload = Workload::start(
        seed,
        pace,
        world.gateways(&history),
        history.clone(),
        world.machines.repositories(),
    )
    .await;
    let readers = Readers::start(seed, world.gateways(&history)).await;
    workload.hold(false);
    let began = Instant::now();
    for storm in &storms {
        world.endure(storm, &workload).await?;
    }
    let stormy_seconds = began.elapsed().as_secs();
    let archive = world.attend(workload.stop()).await?;
    let reaped = healing::check(&mut world, &history).await?;
    let are_reported = async || {
        let unreported = reports::check_none_unreported(&history.events(), &readers.types);
        unreported
            .map_err(|it| tonic::Status::failed_precondition(format!("{}: {}", it.place, it.what)))
    };
    let reported = healing::in_the_end(&mut world, are_reported).await;
    readers.check().and(reported)?;
    calm::check(&mut world).await?;
    let events = history.events();
    let succeeded = events.iter().filter(|event| event.outcome == Outcome::Done).count() as u64;
    if reaped == 0 || succeeded * 10 < events.len() as u64 {
        return Err(format!(
            "the run showed too little: {reaped} reaps, {succeeded} operations done"
        ));
    }
    Ok(Coverage {
        faults: world.fired,
        stormy_seconds,
        operations: events.len() as u64,
        succeeded,
        reaped,
        archive,
    })
}

impl Trial {
    /// The processes leave their logs in the trial's directory.
    pub async fn run_on_processes(&self) -> Result<Coverage, String> {
        kv_store::files::remove_dir(&self.dir).unwrap();
        std::fs::create_dir_all(&self.dir).unwrap();
        self.run(Box::new(Processes::new(&self.dir).await)).await
    }

    pub async fn run(&self, machines: Box<dyn Machines>) -> Result<Coverage, String> {
        let storms = schedule::draw(self.seed, self.length, machines.is_simulated());
        let (dir, history) = (&self.dir, Arc::new(History::default()));
        let exercised =
            tokio::spawn(exercise(self.seed, storms.clone(), machines, history.clone())).await;
        let events = history.events();
        let (violation, place) = match checker::check(&events) {
            Err(violation) => {
                (format!("{}: {}", violation.place, violation.what), Some(violation.place))
            }
            Ok(()) => match exercised.map_err(|error| error.to_string()).flatten() {
                Ok(coverage) => return Ok(coverage),
                Err(violation) => (violation, None),
            },
        };
        std::fs::create_dir_all(dir).unwrap();
        if let Some(place) = place {
            history::save(
                &dir.join("key-history.txt"),
                events.iter().filter(|event| event.bears_on(&place)),
            );
        }
        history::save(&dir.join("history.txt"), events.iter());
        std::fs::write(dir.join("schedule.txt"), schedule::describe(&storms)).unwrap();
        std::fs::write(dir.join("violation.txt"), &violation).unwrap();
        Err(violation)
    }
}
