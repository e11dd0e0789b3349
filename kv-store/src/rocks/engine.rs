//! RocksDB as an engine.

use std::sync::atomic::Ordering;
use std::time::Instant;

use kv_core::layout::keys::KeyRange;
use kv_core::policy::space::working_bytes;
use kv_core::{Result, ensure};
use rocksdb::{DBRawIterator, WriteBatch};

use super::failure::{failed, read_failed};
use super::handle::{Rocks, bounded};
use crate::batch::{Batch, Change};
use crate::engine::{Engine, Family, Flow, Reach, Scrubbed, Thoroughness, Visit};
use crate::files;

/// At most what a change takes in a `WriteBatch`, besides its key and value.
const CHANGE_BYTES: usize = 16;

impl Rocks {
    fn encode(&self, batch: &Batch) -> WriteBatch {
        let mut own = WriteBatch::with_capacity_bytes(
            batch.bytes() + (batch.changes().len() + 1) * CHANGE_BYTES,
        );
        for (family, change) in batch.changes() {
            let family = self.family(family);
            match change {
                Change::Put { key, value } => own.put_cf(family, key, value),
                Change::Delete { key } => own.delete_cf(family, key),
                Change::DeleteRange { start, end } => own.delete_range_cf(family, start, end),
            }
        }
        own
    }
}

impl Engine for Rocks {
    fn get(
        &self,
        family: Family,
        key: &[u8],
        reach: Reach,
        read: &mut dyn FnMut(&[u8]),
    ) -> Result<()> {
        let value = self.db.get_pinned_cf_opt(self.family(family), key, self.read_options(reach));
        let value = value.map_err(read_failed)?;
        value.iter().for_each(|value| read(value));
        Ok(())
    }

    fn scan(
        &self,
        families: &[Family],
        ranges: &[KeyRange],
        skip: usize,
        visit: Visit,
    ) -> Result<Flow> {
        // One snapshot, so that a record that moves between families is seen exactly once.
        let snapshot = (families.len() > 1).then(|| self.db.snapshot());
        let mut open = Vec::new();
        for range in ranges.iter().filter(|range| range.start < range.end) {
            for &family in families {
                let mut options = bounded(range);
                // A scan of values would push those out of the cache that clients read.
                options.fill_cache(!self.holds_values(family));
                snapshot.iter().for_each(|snapshot| options.set_snapshot(snapshot));
                let mut iterator = self.db.raw_iterator_cf_opt(self.family(family), options);
                iterator.seek_to_first();
                enqueue(&mut open, iterator, skip)?;
            }
        }
        while let Some(mut least) = open.pop() {
            if let Some((key, value)) = least.item()
                && visit(key, value)? == Flow::Stop
            {
                return Ok(Flow::Stop);
            }
            least.next();
            enqueue(&mut open, least, skip)?;
        }
        Ok(Flow::Continue)
    }

    fn last(&self, family: Family, range: &KeyRange) -> Result<Option<(Vec<u8>, Vec<u8>)>> {
        let mut iterator = self.db.raw_iterator_cf_opt(self.family(family), bounded(range));
        iterator.seek_to_last();
        iterator.status().map_err(read_failed)?;
        Ok(iterator.item().map(|(key, value)| (key.to_vec(), value.to_vec())))
    }

    fn write(&self, batch: &Batch) -> Result<()> {
        self.watch_backlog()?;
        self.backpressure.write(&self.db, || self.encode(batch)).map_err(failed)
    }

    fn is_holding_back(&self) -> bool {
        self.backpressure.excuses_a_write(Instant::now())
    }

    fn sync(&self) -> Result<()> {
        self.db.flush_wal(true).map_err(failed)
    }

    fn flush(&self) -> Result<()> {
        self.flush_all()
    }

    fn compact(&self, family: Family, range: &KeyRange, thoroughness: Thoroughness) -> Result<()> {
        self.compact_range(family, range, thoroughness)
    }

    fn begin_scrub(&self) -> Result<()> {
        self.empty_the_logs()
    }

    fn scrub(&self, family: Family, ranges: &[KeyRange], from: &[u8]) -> Result<Scrubbed> {
        self.rewrite_littered(family, ranges, from)
    }

    fn end_scrub(&self) -> Result<()> {
        self.await_old_files()
    }

    fn bytes_in(&self, family: Family, range: &KeyRange) -> u64 {
        let range = rocksdb::Range::new(&range.start, &range.end);
        self.db.get_approximate_sizes_cf(self.family(family), &[range]).iter().sum()
    }

    fn working_bytes(&self) -> Result<u64> {
        Ok(working_bytes(self.contents()?, self.file_bytes))
    }

    fn check_files(&self) -> Result<()> {
        for table in self.live_tables()? {
            let is_there = table.try_exists().map_err(|error| files::failed(&table, &error))?;
            // A compaction may have replaced it since it was listed.
            let is_lost = !is_there && self.live_tables()?.contains(&table);
            ensure!(!is_lost, Corrupt, "{} is missing", table.display());
        }
        Ok(())
    }

    fn halt(&self) {
        self.is_halted.store(true, Ordering::Release);
        self.db.cancel_all_background_work(true);
    }
}

/// Keeps `open` sorted with the least key last, and drops an iterator that has ended.
fn enqueue<'a>(
    open: &mut Vec<DBRawIterator<'a>>,
    iterator: DBRawIterator<'a>,
    skip: usize,
) -> Result<()> {
    let Some(key) = iterator.key() else { return iterator.status().map_err(read_failed) };
    let at =
        open.partition_point(|other| other.key().and_then(|key| key.get(skip..)) > key.get(skip..));
    open.insert(at, iterator);
    Ok(())
}
