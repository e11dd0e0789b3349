//! The machine's own file system.

use std::any::Any;
use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;

use kv_core::policy::space::file_bytes;
use kv_core::{Reason, Result};
use rocksdb::{ColumnFamilyDescriptor, DB};
use tokio::runtime::Runtime;

use super::courtesy::{Courtesy, start_flusher};
use super::failure::failed;
use super::filter::Factory;
use super::handle::Rocks;
use super::options::Budget;
use super::turns::Turns;
use crate::db::Db;
use crate::disk::{Disk, Duty, Threads, Work};
use crate::engine::{Engine, Family, FamilySpec, LogDamage, META};
use crate::files;

/// What a store keeps open, if it may.
pub const OPEN_TABLES_MAX: u32 = 512;

pub struct LocalDisk {
    budget: Budget,
    courtesy: Arc<Courtesy>,
    open_tables: u32,
    loses_unsynced: bool,
}

impl LocalDisk {
    /// All the stores that it opens share `memory` bytes. With `loses_unsynced` the end of the
    /// process takes what a loss of power could, which is for tests.
    pub fn shared(memory: usize, loses_unsynced: bool) -> Arc<dyn Disk> {
        Self::within(memory, OPEN_TABLES_MAX, loses_unsynced)
    }

    /// The same, with a bound on the tables that each store keeps open.
    pub fn within(memory: usize, open_tables: u32, loses_unsynced: bool) -> Arc<dyn Disk> {
        start_flusher();
        let (budget, courtesy) = (Budget::new(memory), Arc::new(Courtesy::new()));
        Arc::new(Self { budget, courtesy, open_tables, loses_unsynced })
    }
}

/// Opens a store without changing any of its files, and refuses one that has lost a part. A store
/// that `was_closed`, as a checkpoint is, has no table beyond those that it lists.
pub fn inspect(path: &Path, families: &[Family], was_closed: bool) -> Result<Db> {
    start_flusher();
    let mut options = rocksdb::Options::default();
    options.set_max_open_files(OPEN_TABLES_MAX.cast_signed());
    options.set_wal_recovery_mode(rocksdb::DBRecoveryMode::TolerateCorruptedTailRecords);
    let families = [families, &[META]].concat();
    let rocks = Rocks::new(
        DB::open_cf_for_read_only(&options, path, &families, false).map_err(failed)?,
        families.into_iter().map(FamilySpec::named).collect(),
        0,
        Arc::new(Courtesy::new()),
    );
    if was_closed && let Some(stray) = rocks.stray_tables()?.first() {
        return Err(
            Reason::Corrupt.because(format!("its MANIFEST does not list {}", stray.display()))
        );
    }
    Ok(Db::over(Box::new(rocks), LocalDisk::shared(0, false), path))
}

impl Disk for LocalDisk {
    fn open(
        &self,
        path: &Path,
        specs: &[FamilySpec],
        damage: LogDamage,
    ) -> Result<Box<dyn Engine>> {
        files::create_dir(path).map_err(|error| files::failed(path, &error))?;
        let file_bytes = file_bytes(fs4::total_space(path).map_err(unmeasured)?);
        let mut options =
            self.budget.db_options(damage, self.open_tables, file_bytes).map_err(failed)?;
        options.set_manual_wal_flush(self.loses_unsynced);
        let turns = Arc::new(Turns::new(path, file_bytes));
        let family = |spec: &FamilySpec| {
            let mut options = self.budget.family_options(spec, file_bytes);
            let (removes, courtesy) = (spec.filter.clone(), self.courtesy.clone());
            options.set_compaction_filter_factory(Factory {
                removes,
                courtesy,
                turns: turns.clone(),
            });
            ColumnFamilyDescriptor::new(spec.name, options)
        };
        let db =
            DB::open_cf_descriptors(&options, path, specs.iter().map(family)).map_err(failed)?;
        Ok(Box::new(Rocks::new(db, specs.to_vec(), file_bytes, self.courtesy.clone())))
    }

    fn threads(&self, duty: Duty) -> Result<Box<dyn Threads>> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .max_blocking_threads(duty.threads())
            .thread_name(format!("store-{duty:?}").to_lowercase())
            // Each thread otherwise counts every comparison, for statistics that nothing reads.
            .on_thread_start(|| rocksdb::perf::set_perf_stats(rocksdb::PerfStatsLevel::Disable))
            .build();
        let runtime = runtime
            .map_err(|error| Reason::Internal.because(format!("cannot start threads: {error}")))?;
        Ok(Box::new(BlockingThreads(Some(runtime))))
    }

    fn note_client_call(&self) {
        self.courtesy.note_client_call();
    }

    fn give_way(&self) {
        self.courtesy.give_way();
    }

    fn claim(&self, directory: &Path) -> io::Result<Box<dyn Any + Send + Sync>> {
        files::create_dir(directory)?;
        let lock = File::open(directory)?;
        lock.try_lock()?;
        Ok(Box::new(lock))
    }

    fn first_content(&self, directory: &Path) -> io::Result<Option<String>> {
        files::first_content(directory)
    }

    fn read(&self, directory: &Path, name: &str) -> io::Result<Option<Vec<u8>>> {
        match std::fs::read(directory.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            read => read.map(Some),
        }
    }

    fn write(&self, directory: &Path, name: &str, bytes: &[u8]) -> io::Result<()> {
        files::write(directory, name, bytes)
    }

    fn remove(&self, directory: &Path, name: &str) -> io::Result<()> {
        files::remove(directory, name)
    }

    fn has_store(&self, path: &Path) -> Result<bool> {
        path.try_exists().map_err(|error| files::failed(path, &error))
    }

    fn remove_store(&self, path: &Path) -> Result<()> {
        files::remove_dir(path)
    }

    fn move_store(&self, from: &Path, to: &Path) -> Result<()> {
        std::fs::rename(from, to).and_then(|()| files::sync_parent(to)).map_err(|error| {
            Reason::Internal.because(format!("cannot move the store to {}: {error}", to.display()))
        })
    }

    fn free_bytes(&self, path: &Path) -> Result<u64> {
        fs4::available_space(path).map_err(unmeasured)
    }
}

fn unmeasured(error: io::Error) -> kv_core::Error {
    Reason::NotReady.because(format!("cannot measure the disk: {error}"))
}

/// A runtime that is there only for its threads, which come and go with the load.
struct BlockingThreads(Option<Runtime>);

impl Threads for BlockingThreads {
    fn run(&self, work: Work) {
        if let Some(runtime) = &self.0 {
            runtime.spawn_blocking(work);
        }
    }
}

impl Drop for BlockingThreads {
    fn drop(&mut self) {
        // It may be one of its own threads that lets go of it last.
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
