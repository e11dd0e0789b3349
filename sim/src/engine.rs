//! The engine of simulated stores. It keeps them in memory, fails when its disk does, and applies
//! compaction filters at moments that the seed picks.

use std::path::PathBuf;
use std::sync::Arc;

use kv_core::layout::keys::{self, KeyRange};
use kv_core::{Reason, Result, ensure};
use kv_store::{
    Batch, Change, Engine, Family, FamilySpec, Flow, Reach, Scrubbed, Thoroughness, Visit,
};
use parking_lot::RwLock;

use crate::platter::Platter;
use crate::tables::Tables;
use crate::trace::TRACE;

/// The chance that a sync is followed by a compaction of one family.
const COMPACTION_CHANCE: f64 = 0.01;
const GARBLED: &str = "storage failed: a block is garbled";

pub struct Memory {
    pub platter: Arc<Platter>,
    pub path: PathBuf,
    pub tables: Arc<RwLock<Tables>>,
    pub specs: Vec<FamilySpec>,
}

impl Memory {
    fn check_read(&self) -> Result<()> {
        if self.tables.read().damage_after.is_some()
            && let Some(mut tables) = self.tables.try_write()
        {
            tables.damage_after = tables.damage_after.map(|reads| reads.saturating_sub(1));
        }
        ensure!(self.tables.read().damage_after != Some(0), Corrupt, "{GARBLED}");
        self.platter.check_read()
    }
}

impl Engine for Memory {
    fn get(
        &self,
        family: Family,
        key: &[u8],
        reach: Reach,
        read: &mut dyn FnMut(&[u8]),
    ) -> Result<()> {
        ensure!(
            reach == Reach::Disk || self.platter.has_in_memory(),
            Overloaded,
            "it is on the disk"
        );
        self.check_read()?;
        self.tables.read().get(family, key).into_iter().for_each(|value| read(value));
        Ok(())
    }

    fn scan(
        &self,
        families: &[Family],
        ranges: &[KeyRange],
        skip: usize,
        visit: Visit,
    ) -> Result<Flow> {
        self.check_read()?;
        let tables = self.tables.read();
        let meets_damage = tables.damage_after.is_some() && ranges == [keys::everything()];
        let each = ranges
            .iter()
            .flat_map(|range| families.iter().map(|family| tables.range(family, range).peekable()));
        let mut open = Vec::from_iter(each);
        loop {
            let heads = open
                .iter_mut()
                .filter_map(|entries| Some((entries.peek()?.0.get(skip..), entries)));
            let Some((key, value)) =
                heads.min_by_key(|(key, _)| *key).and_then(|(_, least)| least.next())
            else {
                ensure!(!meets_damage, Corrupt, "{GARBLED}");
                return Ok(Flow::Continue);
            };
            if visit(key, value)? == Flow::Stop {
                return Ok(Flow::Stop);
            }
        }
    }

    fn last(&self, family: Family, range: &KeyRange) -> Result<Option<(Vec<u8>, Vec<u8>)>> {
        self.check_read()?;
        let tables = self.tables.read();
        Ok(tables
            .range(family, range)
            .next_back()
            .map(|(key, value)| (key.to_vec(), value.to_vec())))
    }

    fn write(&self, batch: &Batch) -> Result<()> {
        let written = self.platter.check_write();
        // A write that fails may have reached the log all the same.
        if written.is_ok() || self.platter.chance(0.5) {
            TRACE.lock().absorb(batch.changes().flat_map(|(family, change)| match change {
                Change::Put { key, value } => [family.as_bytes(), key, value],
                Change::Delete { key } => [family.as_bytes(), key, &[]],
                Change::DeleteRange { start, end } => [family.as_bytes(), start, end],
            }));
            self.tables.write().write(batch);
        }
        written
    }

    fn is_holding_back(&self) -> bool {
        false
    }

    fn sync(&self) -> Result<()> {
        // What a failed fsync has dropped stays in view until the store is next opened.
        self.platter.check_write().inspect_err(|_| self.platter.note_failed_sync(&self.path))?;
        self.tables.write().sync();
        self.platter.note_sync(&self.path);
        if self.platter.chance(COMPACTION_CHANCE) {
            let family = self.specs[self.platter.below(self.specs.len())].name;
            self.compact(family, &keys::everything(), Thoroughness::Usual)?;
        }
        Ok(())
    }

    fn flush(&self) -> Result<()> {
        self.platter.check_write().map(|()| self.tables.write().sync())
    }

    fn compact(&self, family: Family, range: &KeyRange, _: Thoroughness) -> Result<()> {
        let spec = self.specs.iter().find(|spec| spec.name == family);
        if let Some(filter) =
            &spec.ok_or_else(|| Reason::Internal.because("there is no such family"))?.filter
        {
            self.tables.write().compact(family, range, &*filter());
        }
        Ok(())
    }

    fn begin_scrub(&self) -> Result<()> {
        self.flush().map(|()| self.tables.write().remains.begin_scrub())
    }

    fn scrub(&self, family: Family, ranges: &[KeyRange], _: &[u8]) -> Result<Scrubbed> {
        for range in ranges {
            self.compact(family, range, Thoroughness::Usual)?;
            self.tables.write().remains.scrub(family, range);
        }
        Ok(Scrubbed::default())
    }

    fn end_scrub(&self) -> Result<()> {
        self.tables.write().remains.end_scrub();
        Ok(())
    }

    fn bytes_in(&self, family: Family, range: &KeyRange) -> u64 {
        self.tables
            .read()
            .range(family, range)
            .map(|(key, value)| (key.len() + value.len()) as u64)
            .sum()
    }

    fn working_bytes(&self) -> Result<u64> {
        Ok(0)
    }

    /// It has no files, and its damage shows as it is opened or read.
    fn check_files(&self) -> Result<()> {
        Ok(())
    }

    fn halt(&self) {}
}
