//! A scrub, as RocksDB does it.
//!
//! 1. Flush, and wait for the old write-ahead logs to go. Wait for older snapshots and running
//!    compactions too, since those would copy garbage into new files.
//! 2. Read the suspect keys of each file of the last level, with all that lies above it. Compact it
//!    if the read has passed over a hidden entry, or met one that the filter removes.
//! 3. Have the MANIFEST replaced, and wait until every file that is not part of the store is gone.
//!
//! Invariant: afterwards no file holds an entry of the ranges that was garbage at step 1.

use std::time::{Duration, Instant};

use kv_core::layout::keys::{self, KeyRange};
use kv_core::{Reason, Result, ensure};
use rocksdb::perf::{PerfContext, PerfMetric, PerfStatsLevel, set_perf_stats};

use super::failure::{failed, read_failed};
use super::handle::{Rocks, bounded};
use crate::engine::{Engine, Family, META, Scrubbed, Thoroughness};

/// An old file stays for as long as a scan or an earlier compaction runs.
const PATIENCE: Duration = Duration::from_secs(600);
const POLL: Duration = Duration::from_millis(10);
/// Other chores wait for one step.
const FILES_PER_STEP: usize = 16;

/// The parts of ranges in order that lie in a span.
fn inside(ranges: &[KeyRange], span: &KeyRange) -> Vec<KeyRange> {
    let rest = &ranges[ranges.partition_point(|range| range.end <= span.start)..];
    let clip = |range: &KeyRange| {
        (&range.start).max(&span.start).clone()..(&range.end).min(&span.end).clone()
    };
    rest.iter().take_while(|range| range.start < span.end).map(clip).collect()
}

impl Rocks {
    /// Step 1.
    pub fn empty_the_logs(&self) -> Result<()> {
        let logs = self.files(".log")?;
        self.touch()?;
        self.flush_all()?;
        let now = self.db.latest_sequence_number();
        self.patiently("an old snapshot is still in use", || {
            let none = self.property("rocksdb.num-snapshots")? == 0;
            Ok(none || self.property("rocksdb.oldest-snapshot-sequence")? >= now)
        })?;
        self.compact_meta_alone()?;
        self.patiently("an old write-ahead log is still in use", || {
            Ok(self.files(".log")?.iter().all(|log| !logs.contains(log)))
        })
    }

    /// Step 2, for one run of neighbouring files.
    pub fn rewrite_littered(
        &self,
        family: Family,
        ranges: &[KeyRange],
        from: &[u8],
    ) -> Result<Scrubbed> {
        // A read does not count what a deleted range hides.
        if from.is_empty() && self.has_deleted_ranges(family)? {
            let bytes = self.bytes_in(family, &keys::everything());
            self.compact_range(family, &keys::everything(), Thoroughness::Usual)?;
            return Ok(Scrubbed { bytes, next: None });
        }
        let (mut littered, mut bytes, mut read) = (None::<KeyRange>, 0, 0);
        let mut start = from.to_vec();
        for end in self.ends_of_files(family)?.into_iter().filter(|end| **end > *from) {
            let span = std::mem::replace(&mut start, end.clone())..end;
            let suspect = inside(ranges, &span);
            read += usize::from(!suspect.is_empty());
            match suspect.first().zip(suspect.last()) {
                Some((first, last)) if self.holds_garbage(family, &suspect)? => {
                    littered.get_or_insert_with(|| first.clone()).end.clone_from(&last.end);
                    bytes += self.bytes_in(family, &span);
                }
                _ if littered.is_some() => break,
                _ => {}
            }
            if read == FILES_PER_STEP {
                break;
            }
        }
        if let Some(range) = littered {
            self.compact_range(family, &range, Thoroughness::Usual)?;
        }
        let goes_on = ranges.last().is_some_and(|last| start < last.end);
        self.check_open().map(|()| Scrubbed { bytes, next: goes_on.then_some(start) })
    }

    /// Step 3.
    pub fn await_old_files(&self) -> Result<()> {
        let manifests = self.files("MANIFEST-")?;
        self.patiently("an old MANIFEST is still in use", || {
            self.touch()?;
            self.db.flush_cf(self.family(META)).map_err(failed)?;
            Ok(self.files("MANIFEST-")?.iter().all(|manifest| !manifests.contains(manifest)))
        })?;
        let mut lingering = self.stray_tables()?;
        self.patiently("old files are still in use", || {
            let strays = self.stray_tables()?;
            lingering.retain(|table| strays.contains(table));
            Ok(lingering.is_empty())
        })
    }

    /// Gives a flush something to write, so that it starts a new log and adds to the MANIFEST.
    fn touch(&self) -> Result<()> {
        self.db.delete_cf(self.family(META), []).map_err(failed)
    }

    fn has_deleted_ranges(&self, family: Family) -> Result<bool> {
        let name = "rocksdb.aggregated-table-properties";
        let sums = self.db.property_value_cf(self.family(family), name).map_err(failed)?;
        let count = sums.as_deref().and_then(|sums| sums.split_once("# range deletions="));
        let unread = || Reason::NotReady.because("the properties of a table cannot be read");
        Ok(!count.ok_or_else(unread)?.1.starts_with('0'))
    }

    /// The key after each file of the last level, and the end of all keys.
    fn ends_of_files(&self, family: Family) -> Result<Vec<Vec<u8>>> {
        let mut files = self.db.live_files().map_err(failed)?;
        files.retain(|file| file.column_family_name == family);
        let last_level = files.iter().map(|file| file.level).max();
        files.retain(|file| Some(file.level) == last_level);
        let ends = files.iter().filter_map(|file| file.end_key.as_deref()).map(keys::after);
        let mut ends = Vec::from_iter(ends.chain([keys::everything().end]));
        ends.sort();
        ends.dedup();
        Ok(ends)
    }

    fn holds_garbage(&self, family: Family, ranges: &[KeyRange]) -> Result<bool> {
        let removes = self.filter(family).map(|filter| filter());
        set_perf_stats(PerfStatsLevel::EnableCount);
        let mut counters = PerfContext::default();
        for range in ranges {
            let mut options = bounded(range);
            options.fill_cache(false);
            let mut entries = self.db.raw_iterator_cf_opt(self.family(family), options);
            counters.reset();
            entries.seek_to_first();
            // RocksDB counts each entry that it has moved on from, shown or not.
            for shown in 0.. {
                let passed = counters.metric(PerfMetric::InternalKeySkippedCount)
                    + counters.metric(PerfMetric::InternalDeleteSkippedCount);
                let entry = entries.item();
                let is_dead = entry.zip(removes.as_ref()).is_some_and(|((k, v), it)| it(k, v));
                if passed > shown || is_dead {
                    return Ok(true);
                }
                if entry.is_none() {
                    break;
                }
                entries.next();
                self.courtesy.give_way();
            }
            entries.status().map_err(read_failed)?;
        }
        Ok(false)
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
}
