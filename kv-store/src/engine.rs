//! What a store needs of its storage engine. `sim/tests/conformance.rs` is the contract.

use std::sync::Arc;

use kv_core::Result;
use kv_core::layout::keys::KeyRange;

use crate::batch::Batch;
pub use crate::batch::{Family, META};

/// Whether a scan goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Continue,
    Stop,
}

/// How far a lookup may go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// It fails rather than wait for the disk, so any thread may make it.
    Memory,
    Disk,
}

pub type Visit<'a> = &'a mut dyn FnMut(&[u8], &[u8]) -> Result<Flow>;

/// Called as a compaction starts; gives the test of a key and value that it removes by.
pub type Removes = Arc<dyn Fn() -> Box<dyn Fn(&[u8], &[u8]) -> bool> + Send + Sync>;

/// A column family, and how it is used.
#[derive(Clone, Default)]
pub struct FamilySpec {
    pub name: Family,
    pub point_reads: bool,
    pub holds_values: bool,
    /// Whether the engine should revisit its files by age.
    pub expiring: bool,
    /// The engine may apply it at any time.
    pub filter: Option<Removes>,
}

impl FamilySpec {
    pub fn named(name: Family) -> Self {
        Self { name, ..Self::default() }
    }
}

/// What a bad record in the write-ahead log means, unless it is a last one that was cut short.
#[derive(Clone, Copy, Debug)]
pub enum LogDamage {
    /// The store opens as it was before that record, like an old copy. A power cut can cause it.
    LosesTheRest,
    IsCorruption,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Thoroughness {
    /// Spares what another compaction writes to the last level meanwhile.
    Usual,
    /// Spares no file, at up to twice the cost.
    EveryFile,
}

/// One step of a scrub.
#[derive(Debug, Default)]
pub struct Scrubbed {
    /// Roughly what the files took that it has rewritten.
    pub bytes: u64,
    pub next: Option<Vec<u8>>,
}

/// Every method blocks, but for a lookup in memory. Damage, an unreadable file included, is `Corrupt`. A read that fails for a
/// passing cause is `Overloaded`.
pub trait Engine: Send + Sync {
    /// Calls `read` with the value, if there is one.
    fn get(
        &self,
        family: Family,
        key: &[u8],
        reach: Reach,
        read: &mut dyn FnMut(&[u8]),
    ) -> Result<()>;

    /// Visits one state of several ranges and families at once, in the order of what follows each
    /// key's first `skip` bytes.
    fn scan(
        &self,
        families: &[Family],
        ranges: &[KeyRange],
        skip: usize,
        visit: Visit,
    ) -> Result<Flow>;

    fn last(&self, family: Family, range: &KeyRange) -> Result<Option<(Vec<u8>, Vec<u8>)>>;

    /// Applies all of a batch or none. A loss of power may take the batches since the last sync,
    /// but only from some point on.
    fn write(&self, batch: &Batch) -> Result<()>;

    /// Whether a write is waiting, not yet for too long, for flushes or compactions to catch up.
    /// It never blocks.
    fn is_holding_back(&self) -> bool;

    /// Makes every batch so far survive a loss of power.
    fn sync(&self) -> Result<()>;

    /// Moves every batch so far out of memory and out of the write-ahead log.
    fn flush(&self) -> Result<()>;

    /// Applies the family's filter to what has been flushed of a range.
    fn compact(&self, family: Family, range: &KeyRange, thoroughness: Thoroughness) -> Result<()>;

    /// The first step of a scrub. After the last, no file holds an entry of the scrubbed ranges,
    /// or of [`META`], that had been overwritten or deleted by now, or that the filter removes.
    fn begin_scrub(&self) -> Result<()>;

    /// Rewrites the next few files that have such an entry, and leaves the others. The ranges are in
    /// order. The first call for a family, from no key, also takes every range that was deleted.
    fn scrub(&self, family: Family, ranges: &[KeyRange], from: &[u8]) -> Result<Scrubbed>;

    fn end_scrub(&self) -> Result<()>;

    /// Roughly what the flushed part of a range takes.
    fn bytes_in(&self, family: Family, range: &KeyRange) -> u64;

    /// The free space that its flushes and compactions may need.
    fn working_bytes(&self) -> Result<u64>;

    /// Fails if a file is gone, which reads may not notice for a long time.
    fn check_files(&self) -> Result<()>;

    /// Ends background work, so that the process can exit.
    fn halt(&self);
}
