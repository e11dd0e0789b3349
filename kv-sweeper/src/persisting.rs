//! Repeats a step of a job until it succeeds, or never can.

use kv_core::cluster::blocker::Blocker;
use kv_core::cluster::errand::Findings;
use kv_core::control::{BackupChange, Command};
use kv_core::{Error, Result};
use kv_replicas::errands::{Failure, is_lasting};

use crate::run::{Run, SAVE_INTERVAL};

pub enum Setback {
    /// Of the sweeper's own. It ends the job if it [`is_lasting`].
    Error(Error),
    Passing(Vec<Failure>),
    Blocked(Vec<Blocker>),
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

impl Setback {
    /// For an errand that the nodes which are up have to carry out.
    pub fn unless_any(
        (found, failures): (Vec<Findings>, Vec<Failure>),
    ) -> Result<Vec<Findings>, Self> {
        match failures.iter().find(|(_, error)| is_lasting(error)) {
            Some((name, error)) => Err(error.reason.because(format!("{name}: {error}")).into()),
            None if found.is_empty() => Err(Self::Passing(failures)),
            None => Ok(found),
        }
    }
}

impl Run {
    pub async fn persist<T, F: Future<Output = Result<T, Setback>>>(
        &self,
        step: impl Fn() -> F,
    ) -> Result<T> {
        loop {
            let blockers = match step().await {
                Ok(done) => {
                    self.block(Vec::new());
                    return Ok(done);
                }
                Err(Setback::Error(error)) if is_lasting(&error) => return Err(error),
                Err(Setback::Error(error)) => vec![self.failure_blocker(&self.node.name, &error)],
                Err(Setback::Passing(all)) => {
                    all.iter().map(|(name, it)| self.failure_blocker(name, it)).collect()
                }
                Err(Setback::Blocked(blockers)) => blockers,
            };
            self.block(blockers);
            tokio::time::sleep(SAVE_INTERVAL).await;
        }
    }

    pub async fn change_backups(&self, change: BackupChange) -> Result<()> {
        self.node.propose(Command::ChangeBackups(change)).await.map(drop)
    }

    /// Takes the backups off the register that every node has found to be gone.
    pub async fn note_gone(&self, found: Vec<Findings>) -> Result<()> {
        match found
            .into_iter()
            .map(|it| it.places)
            .reduce(|a, b| &a & &b)
            .filter(|it| !it.is_empty())
        {
            Some(gone) => self.change_backups(BackupChange::Gone(gone)).await,
            None => Ok(()),
        }
    }
}
