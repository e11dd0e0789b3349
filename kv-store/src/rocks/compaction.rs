//! Manual compactions.

use kv_core::layout::keys::{self, KeyRange};
use kv_core::{Result, ensure};
use rocksdb::{BottommostLevelCompaction, CompactOptions};

use super::handle::Rocks;
use crate::engine::{Family, META, Thoroughness};

impl Rocks {
    /// Rewrites a range down to the last level.
    pub fn compact_range(
        &self,
        family: Family,
        range: &KeyRange,
        thoroughness: Thoroughness,
    ) -> Result<()> {
        // Holding other compactions back would stall writes.
        self.compact_with(family, range, thoroughness, false)
    }

    /// Rewrites the store's own settings, after every compaction that is running has ended.
    pub fn compact_meta_alone(&self) -> Result<()> {
        self.compact_with(META, &keys::everything(), Thoroughness::Usual, true)
    }

    fn compact_with(
        &self,
        family: Family,
        range: &KeyRange,
        thoroughness: Thoroughness,
        is_alone: bool,
    ) -> Result<()> {
        let mut options = CompactOptions::default();
        options.set_bottommost_level_compaction(match thoroughness {
            Thoroughness::Usual => BottommostLevelCompaction::ForceOptimized,
            Thoroughness::EveryFile => BottommostLevelCompaction::Force,
        });
        options.set_exclusive_manual_compaction(is_alone);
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
