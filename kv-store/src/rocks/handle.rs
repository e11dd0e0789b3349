//! One open RocksDB.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use kv_core::base::pace::compactions_are_behind;
use kv_core::layout::keys::KeyRange;
use kv_core::policy::space::Contents;
use kv_core::{Reason, Result, ensure};
use parking_lot::Mutex;
use rocksdb::{ColumnFamily, DB, FlushOptions, LiveFile, ReadOptions, ReadTier};

use super::backpressure::Backpressure;
use super::courtesy::{BACKLOG_INTERVAL, Courtesy};
use super::failure::failed;
use crate::engine::{Family, FamilySpec, Reach, Removes};

pub struct Rocks {
    pub db: DB,
    pub is_halted: AtomicBool,
    pub file_bytes: u64,
    pub courtesy: Arc<Courtesy>,
    pub backpressure: Backpressure,
    pub next_backlog_look: Mutex<Instant>,
    from_memory: ReadOptions,
    from_disk: ReadOptions,
    specs: Vec<FamilySpec>,
}

pub fn bounded(range: &KeyRange) -> ReadOptions {
    let mut options = ReadOptions::default();
    options.set_iterate_lower_bound(range.start.clone());
    options.set_iterate_upper_bound(range.end.clone());
    options
}

impl Rocks {
    pub fn new(db: DB, specs: Vec<FamilySpec>, file_bytes: u64, courtesy: Arc<Courtesy>) -> Self {
        let (mut from_memory, from_disk) = (ReadOptions::default(), ReadOptions::default());
        from_memory.set_read_tier(ReadTier::BlockCache);
        let (is_halted, next_backlog_look) = (AtomicBool::new(false), Mutex::new(Instant::now()));
        Self {
            db,
            is_halted,
            file_bytes,
            courtesy,
            backpressure: Backpressure::new(),
            next_backlog_look,
            from_memory,
            from_disk,
            specs,
        }
    }

    pub fn read_options(&self, reach: Reach) -> &ReadOptions {
        if reach == Reach::Memory { &self.from_memory } else { &self.from_disk }
    }

    pub fn holds_values(&self, family: Family) -> bool {
        self.specs.iter().any(|spec| spec.name == family && spec.holds_values)
    }

    pub fn family(&self, name: Family) -> &ColumnFamily {
        self.db.cf_handle(name).expect("column families are fixed at open")
    }

    pub fn filter(&self, family: Family) -> Option<&Removes> {
        self.specs.iter().find(|spec| spec.name == family)?.filter.as_ref()
    }

    pub fn check_open(&self) -> Result<()> {
        ensure!(!self.is_halted.load(Ordering::Acquire), NotReady, "the store is closing");
        Ok(())
    }

    pub fn property(&self, name: &str) -> Result<u64> {
        Ok(self.db.property_int_value(name).map_err(failed)?.unwrap_or(0))
    }

    fn property_of(&self, family: &ColumnFamily, name: &str) -> Result<u64> {
        Ok(self.db.property_int_value_cf(family, name).map_err(failed)?.unwrap_or(0))
    }

    /// Tells the compactions if they are behind. Only writes make them so, and only clients make them rest.
    pub fn watch_backlog(&self) -> Result<()> {
        let (now, mut next_look) = (Instant::now(), self.next_backlog_look.lock());
        if now < *next_look || !self.courtesy.is_busy(now) {
            return Ok(());
        }
        *next_look = now + BACKLOG_INTERVAL;
        for family in self.specs.iter().map(|spec| self.family(spec.name)) {
            if compactions_are_behind(
                self.property_of(family, "rocksdb.num-files-at-level0")?,
                self.property_of(family, "rocksdb.estimate-pending-compaction-bytes")?,
            ) {
                self.courtesy.note_backlog(now);
            }
        }
        Ok(())
    }

    pub fn live_tables(&self) -> Result<BTreeSet<PathBuf>> {
        let path = |file: LiveFile| self.db.path().join(file.name.trim_start_matches('/'));
        Ok(self.db.live_files().map_err(failed)?.into_iter().map(path).collect())
    }

    /// The files in its directory that have this in their names.
    pub fn files(&self, kind: &str) -> Result<Vec<PathBuf>> {
        let mut paths: Vec<_> = std::fs::read_dir(self.db.path())
            .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect())
            .map_err(|error| Reason::Internal.because(format!("cannot list the store: {error}")))?;
        paths.retain(|path| path.file_name().is_some_and(|it| it.to_string_lossy().contains(kind)));
        Ok(paths)
    }

    /// The table files in its directory that are not part of it.
    pub fn stray_tables(&self) -> Result<Vec<PathBuf>> {
        let (mut tables, live) = (self.files(".sst")?, self.live_tables()?);
        tables.retain(|path| !live.contains(path));
        Ok(tables)
    }

    pub fn contents(&self) -> Result<Contents> {
        let mut contents = Contents::default();
        for family in self.specs.iter().map(|spec| self.family(spec.name)) {
            let number = |name| self.property_of(family, name);
            contents.in_memory += number("rocksdb.cur-size-all-mem-tables")?;
            contents.in_files += number("rocksdb.live-sst-files-size")?;
            // Below its heading, each line has a level, its files and their mebibytes.
            let levels = self.db.property_value_cf(family, "rocksdb.levelstats").map_err(failed)?;
            let newest = [0, number("rocksdb.base-level")?];
            for line in levels.unwrap_or_default().lines() {
                let figures: Vec<u64> = line.split_whitespace().flat_map(str::parse).collect();
                let [level, files @ (1..), mebibytes] = figures[..] else { continue };
                contents.mean_file = contents.mean_file.max((mebibytes << 20) / files);
                if newest.contains(&level) {
                    contents.in_newest_files += mebibytes << 20;
                }
            }
        }
        Ok(contents)
    }

    pub fn flush_all(&self) -> Result<()> {
        let families: Vec<_> = self.specs.iter().map(|spec| self.family(spec.name)).collect();
        self.db.flush_cfs_opt(&families, &FlushOptions::default()).map_err(failed)
    }
}
