//! The control store's part in scrubs. Jobs' filters and cursors put users' keys into the Raft log,
//! so a scrub replaces the log with a snapshot.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use kv_core::{Result, ensure};
use kv_scrub::Keeper;
use kv_store::{Family, Owner};
use openraft::type_config::alias::LogIdOf;
use tokio::time::Instant;

use crate::commands::Snapshotted;
use crate::control::Running;
use crate::types::{Types, raft_failed};

const POLL: Duration = Duration::from_millis(50);
/// A leader keeps the entries that it is sending.
const PATIENCE: Duration = Duration::from_secs(15);

impl Running {
    /// Whether the log id that is stored under a name has reached an index.
    async fn has_reached(&self, name: &'static str, index: u64) -> Result<bool> {
        let stored = self.log.owner.read(|db| db.meta::<Option<LogIdOf<Types>>>(name)).await?;
        Ok(stored.flatten().is_some_and(|id| id.index >= index))
    }

    /// For a purge, which has taken its names out of the state by this version.
    pub async fn scrub(&self, version: u64) -> Result<()> {
        let began = Instant::now();
        while self.machine.read(|state| state.view.version) < version {
            ensure!(began.elapsed() < PATIENCE, NotReady, "its Raft log is behind");
            tokio::time::sleep(POLL).await;
        }
        self.scrubs.scrub([Vec::new()]).await
    }
}

impl Keeper for Running {
    type State = Snapshotted;

    const DIRECTORY: &'static str = "control";
    const BY_BUCKET: &'static [Family] = &[];

    fn owner(&self) -> &Arc<Owner<Snapshotted>> {
        &self.log.owner
    }

    async fn let_go(&self) -> Result<()> {
        let (began, Some(applied)) = (Instant::now(), self.machine.last_applied()) else {
            return Ok(());
        };
        while !self.has_reached("purged", applied).await? {
            ensure!(began.elapsed() < PATIENCE, NotReady, "the Raft log is still in use");
            if self.has_reached("snapshot id", applied).await? {
                self.raft.trigger().purge_log(applied).await.map_err(raft_failed)?;
            } else {
                self.machine.is_wanted.store(true, Ordering::Relaxed);
                self.raft.trigger().snapshot().await.map_err(raft_failed)?;
            }
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    }
}
