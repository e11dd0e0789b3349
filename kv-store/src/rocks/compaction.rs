//! Manual compactions, and the scrub that a purge's receipt rests on.
//!
//! 1. Flush, so that no write-ahead log is needed, and wait for older snapshots to end.
//! 2. Rewrite the ranges, and check that none of their files is still part of the store.
//! 3. Wait until the old logs, and every file that is not part of the store, are gone. Another
//!    compaction may have copied a value into such a file meanwhile.
//!
//! Invariant: after a scrub, no file holds a value of its ranges that was overwritten before it.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use kv_core::layout::keys::KeyRange;
use kv_core::{Reason, Result, ensure};
use rocksdb::{BottommostLevelCompaction, CompactOptions, LiveFile, WriteBatch};

use super::failure::failed;
use super::handle::Rocks;
use crate::engine::{Family, Thoroughness};

/// An old file stays for as long as a scan, a checkpoint or an earlier compaction runs.
const PATIENCE: Duration = Duration::from_secs(600);
const POLL: Duration = Duration::from_millis(100);

fn overlaps(file: &LiveFile, (family, range): &(Family, KeyRange)) -> bool {
    file.column_family_name == *family
        && file.start_key.as_ref().is_none_or(|start| *start < range.end)
        && file.end_key.as_ref().is_none_or(|end| *end >= range.start)
}

impl Rocks {
    /// Rewrites a range down to the last level.
    pub fn compact_range(
        &self,
        family: Family,
        range: &KeyRange,
        thoroughness: Thoroughness,
    ) -> Result<()> {
        let mut options = CompactOptions::default();
        options.set_bottommost_level_compaction(match thoroughness {
            Thoroughness::Usual => BottommostLevelCompaction::ForceOptimized,
            Thoroughness::EveryFile => BottommostLevelCompaction::Force,
        });
        // Holding other compactions back would stall writes.
        options.set_exclusive_manual_compaction(false);
        let errors = self.property("rocksdb.background-errors")?;
        let (start, end) = (Some(&range.start), Some(&range.end));
        self.db.compact_range_cf_opt(self.family(family), start, end, &options);
        // The call itself reports neither a failure nor that it was cancelled.
        ensure!(
            self.property("rocksdb.background-errors")? == errors,
            Internal,
            "a compaction failed; see the LOG file in {}",
            self.db.path().display()
        );
        self.check_open()
    }

    pub fn scrub_ranges(&self, ranges: &[(Family, KeyRange)]) -> Result<()> {
        let mut lingering = self.files("log")?;
        // A marker inside each range makes the compaction take every file that spans it.
        let mut markers = WriteBatch::default();
        ranges
            .iter()
            .for_each(|(family, range)| markers.delete_cf(self.family(family), &range.start));
        self.db.write(markers).map_err(failed)?;
        self.flush_all()?;
        self.await_older_snapshots()?;

        let old = self.live_files(|file| ranges.iter().any(|range| overlaps(file, range)))?;
        ranges.iter().try_for_each(|(family, range)| {
            self.compact_range(family, range, Thoroughness::EveryFile)
        })?;
        ensure!(
            self.live_files(|_| true)?.is_disjoint(&old),
            NotReady,
            "a compaction left old files in the store"
        );

        lingering.extend(self.files("sst")?);
        self.patiently("old files are still in use", || {
            let live = self.live_files(|_| true)?;
            lingering.retain(|path| !live.contains(path) && path.exists());
            Ok(lingering.is_empty())
        })
    }

    /// The table files in its directory that are not part of it.
    pub fn stray_tables(&self) -> Result<Vec<PathBuf>> {
        let (live, mut tables) = (self.live_files(|_| true)?, self.files("sst")?);
        tables.retain(|path| !live.contains(path));
        Ok(tables)
    }

    /// A snapshot that is older than an erasure would keep its values through the compaction.
    fn await_older_snapshots(&self) -> Result<()> {
        let now = self.db.latest_sequence_number();
        self.patiently("an old snapshot is still in use", || {
            let none = self.property("rocksdb.num-snapshots")? == 0;
            Ok(none || self.property("rocksdb.oldest-snapshot-sequence")? >= now)
        })
    }

    fn patiently(&self, otherwise: &str, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
        let began = Instant::now();
        while !is_done()? {
            self.check_open()?;
            ensure!(began.elapsed() < PATIENCE, NotReady, "{otherwise}");
            std::thread::sleep(POLL);
        }
        Ok(())
    }

    fn check_open(&self) -> Result<()> {
        ensure!(!self.is_halted.load(Ordering::Acquire), NotReady, "the store is closing");
        Ok(())
    }

    fn property(&self, name: &str) -> Result<u64> {
        Ok(self.db.property_int_value(name).map_err(failed)?.unwrap_or(0))
    }

    pub fn live_files(&self, is_wanted: impl Fn(&LiveFile) -> bool) -> Result<BTreeSet<PathBuf>> {
        let live = self.db.live_files().map_err(failed)?;
        let path = |file: LiveFile| self.db.path().join(file.name.trim_start_matches('/'));
        Ok(live.into_iter().filter(is_wanted).map(path).collect())
    }

    fn files(&self, extension: &str) -> Result<Vec<PathBuf>> {
        let mut paths: Vec<_> = std::fs::read_dir(self.db.path())
            .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect())
            .map_err(|error| Reason::Internal.because(format!("cannot list the store: {error}")))?;
        paths.retain(|path| path.extension().is_some_and(|found| found == extension));
        Ok(paths)
    }
}

#[cfg(test)]
mod tests {
    use kv_core::layout::keys;

    use crate::{FamilySpec, LocalDisk, LogDamage, Thoroughness};

    #[test]
    fn a_cancelled_compaction_is_not_taken_for_a_finished_one() {
        let (dir, specs) = (tempfile::TempDir::new().unwrap(), [FamilySpec::named("f")]);
        let engine = LocalDisk::shared(16 << 20, false)
            .open(dir.path(), &specs, LogDamage::LosesTheRest)
            .unwrap();
        let compact = || engine.compact("f", &keys::everything(), Thoroughness::EveryFile);
        assert!(compact().is_ok());
        engine.halt();
        assert!(compact().is_err());
    }
}
