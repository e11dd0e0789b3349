//! What a simulated disk holds, how it is faring, and its luck.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use kv_core::{Result, Stamp, ensure};
use kv_store::Duty;
use parking_lot::{Mutex, MutexGuard, RwLock};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::sync::watch;

use crate::tables::Tables;
use crate::trace::now;

#[derive(Default)]
pub struct Contents {
    pub files: BTreeMap<PathBuf, Vec<u8>>,
    pub stores: BTreeMap<PathBuf, Arc<RwLock<Tables>>>,
    /// The stores that lose their unsynced batches when they are next opened.
    pub failed_syncs: BTreeSet<PathBuf>,
    /// When each store last fsynced.
    pub synced_at: BTreeMap<PathBuf, Stamp>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Health {
    pub is_full: bool,
    /// The chances that a read and a write fail.
    pub read_failures: f64,
    pub write_failures: f64,
    /// The work that has to wait.
    pub stalled: &'static [Duty],
    pub is_paused: bool,
}

pub struct Platter {
    pub health: watch::Sender<Health>,
    contents: Mutex<Contents>,
    luck: Mutex<SmallRng>,
}

impl Platter {
    pub fn new(seed: u64) -> Self {
        let (health, contents) = Default::default();
        Self { health, contents, luck: Mutex::new(SmallRng::seed_from_u64(seed)) }
    }

    pub fn contents(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock()
    }

    pub fn chance(&self, of: f64) -> bool {
        of > 0.0 && self.luck.lock().random_bool(of)
    }

    pub fn below(&self, bound: usize) -> usize {
        self.luck.lock().random_range(0..bound)
    }

    pub fn check_read(&self) -> Result<()> {
        ensure!(
            !self.chance(self.health.borrow().read_failures),
            Overloaded,
            "storage failed: too many open files"
        );
        Ok(())
    }

    /// Nothing is while reads have to wait, so that a stall or a pause holds them all up.
    pub fn has_in_memory(&self) -> bool {
        let Health { is_paused, stalled, .. } = *self.health.borrow();
        !is_paused && !stalled.contains(&Duty::Read) && self.chance(0.7)
    }

    pub fn check_write(&self) -> Result<()> {
        ensure!(
            !self.chance(self.health.borrow().write_failures),
            Internal,
            "storage failed: the disk refused a write"
        );
        Ok(())
    }

    pub fn note_sync(&self, store: &Path) {
        self.contents().synced_at.insert(store.to_owned(), now());
    }

    pub fn note_failed_sync(&self, store: &Path) {
        self.contents().failed_syncs.insert(store.to_owned());
    }

    /// Half of the time, the system had written none of it back yet.
    pub fn lose_unsynced(&self, tables: &mut Tables) {
        let kept = if self.chance(0.5) { 0 } else { self.below(tables.unsynced_batches() + 1) };
        tables.lose_power(kept);
    }

    /// Waits for as long as some work takes.
    pub async fn wait_for(&self, duty: Duty) {
        let millis = match duty {
            _ if self.chance(0.002) => 20 + self.below(200),
            Duty::Chore => 1 + self.below(30),
            Duty::Sync => 1 + self.below(4),
            Duty::Commit | Duty::Read => usize::from(self.chance(0.15)) * (1 + self.below(3)),
        };
        if millis > 0 {
            tokio::time::sleep(Duration::from_millis(millis as u64)).await;
        }
        let may_run = |health: &Health| !health.is_paused && !health.stalled.contains(&duty);
        if !may_run(&self.health.borrow()) {
            self.health.subscribe().wait_for(may_run).await.unwrap();
        }
    }
}
