//! The change log: the new head of each object, in the order of commits.
//!
//! 1. A batch's changes are one entry, committed with it, under its byte offset in the log.
//! 2. Each start opens an epoch. A position names its epoch, so a reader that had got further
//!    than a log that lost its tail is told of the gap.
//! 3. The log is trimmed to its slowest reader, but never kept past its cap.
//!
//! Invariant: a reader gets every change after its position, or is told that it cannot.

use std::collections::BTreeMap;

use kv_core::encoding::{FORMAT, is_readable};
use kv_core::keys::{self, KeyRange};
use kv_core::{Reason, Result};
use kv_store::{Batch, Db, Flow};
use prost::Message;
use proto::internal::{Changes, LogPosition, ReadLogRequest, ReadLogResponse};
use serde::{Deserialize, Serialize};

use crate::schema::LOG;
use crate::store::Store;

const PAGE_BYTES: usize = 512 << 10;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Extent {
    start: u64,
    /// Each epoch, with the offset at which it began.
    epochs: Vec<(u64, u64)>,
}

pub struct Log {
    extent: Extent,
    end: u64,
    /// What each reader has stored. One that has not called yet holds the whole log.
    readers: BTreeMap<String, u64>,
    /// Bytes that have been trimmed, and may still be in files.
    pub trimmed: u64,
}

fn offsets(range: std::ops::Range<u64>) -> KeyRange {
    range.start.to_be_bytes().to_vec()..range.end.to_be_bytes().to_vec()
}

fn garbled() -> kv_core::Error {
    Reason::Corrupt.because("an entry of the change log is garbled")
}

fn end_of(key: &[u8], entry: &[u8]) -> Result<u64> {
    Ok(u64::from_be_bytes(key.try_into().map_err(|_| garbled())?) + entry.len() as u64)
}

impl Log {
    pub fn open(db: &Db, epoch: u64, aae_enabled: bool) -> Result<Self> {
        let mut extent: Extent = db.meta("log")?.unwrap_or_default();
        let last = db.last(LOG, &keys::everything())?;
        let end = last.map_or(Ok(0), |(key, entry)| end_of(&key, &entry))?.max(extent.start);
        extent.epochs.push((epoch, end));
        let readers = BTreeMap::from_iter(aae_enabled.then(|| (proto::AAE_READER.to_owned(), 0)));
        if readers.is_empty() {
            // Changes go unlogged from here on, so no position may outlive this run.
            extent.epochs.clear();
        }
        db.set_meta("log", &extent)?;
        Ok(Self { trimmed: end, extent, end, readers })
    }

    pub fn has_readers(&self) -> bool {
        !self.readers.is_empty()
    }

    pub fn start(&self) -> u64 {
        self.extent.start
    }

    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn bytes(&self) -> u64 {
        self.end - self.extent.start
    }

    /// Adds an entry to a batch, and returns where the log ends once that is committed.
    pub fn stage(&self, batch: &mut Batch, changes: &Changes) -> u64 {
        if changes.heads.is_empty() {
            return self.end;
        }
        let entry = [&[FORMAT][..], &changes.encode_to_vec()].concat();
        batch.put(LOG, &self.end.to_be_bytes(), &entry);
        self.end + entry.len() as u64
    }

    pub fn committed(&mut self, end: u64) {
        self.end = end;
    }

    pub fn trim(&mut self, batch: &mut Batch, others: impl Iterator<Item = u64>, bytes_max: u64) {
        let slowest = self.readers.values().copied().chain(others).min().unwrap_or(self.end);
        let start = slowest.max(self.end.saturating_sub(bytes_max));
        if start <= self.extent.start {
            return;
        }
        batch.delete_range(LOG, &offsets(self.extent.start..start));
        self.trimmed += start - self.extent.start;
        self.extent.start = start;
        let over =
            self.extent.epochs.iter().skip(1).take_while(|(_, began)| *began < start).count();
        self.extent.epochs.drain(..over);
        batch.set_meta("log", &self.extent);
    }

    fn contains(&self, position: LogPosition) -> bool {
        let mut from_its_epoch =
            self.extent.epochs.iter().skip_while(|(epoch, _)| *epoch != position.epoch);
        let is_known = from_its_epoch.next().is_some();
        let epoch_end = from_its_epoch.next().map_or(self.end, |(_, began)| *began);
        is_known && (self.extent.start..=epoch_end).contains(&position.sequence)
    }

    fn position(&self, sequence: u64) -> Option<LogPosition> {
        let latest = self.extent.epochs.iter().rfind(|(_, began)| *began <= sequence);
        latest.map(|&(epoch, _)| LogPosition { epoch, sequence })
    }
}

impl Store {
    /// Visits the entries at these offsets, each with the offset of the next.
    pub fn scan_log(
        &self,
        range: std::ops::Range<u64>,
        mut visit: impl FnMut(Changes, u64) -> Result<Flow>,
    ) -> Result<()> {
        let visit = |key: &[u8], entry: &[u8]| {
            let readable = entry.split_first().filter(|(format, _)| is_readable((**format).into()));
            let changes = readable.and_then(|(_, changes)| Changes::decode(changes).ok());
            visit(changes.ok_or_else(garbled)?, end_of(key, entry)?)
        };
        self.db.scan(&[LOG], &offsets(range), visit).map(drop)
    }
    pub fn read_log(&self, request: &ReadLogRequest) -> Result<ReadLogResponse> {
        let (from, end) = {
            let log = &mut self.writer.lock().log;
            let from = request.from.filter(|&from| log.contains(from)).map(|from| from.sequence);
            let off = || {
                Reason::AaeOff.because(format!("{} keeps no log for that reader", self.node.name))
            };
            let stored = log.readers.get_mut(&request.reader).ok_or_else(off)?;
            *stored = from.unwrap_or(*stored);
            (from, log.end)
        };
        let (mut batches, mut next) = (Vec::new(), from.unwrap_or(end));
        self.scan_log(next..end, |changes, after| {
            batches.push(changes);
            next = after;
            let is_full = from.is_some_and(|from| next - from >= PAGE_BYTES as u64);
            Ok(if is_full { Flow::Stop } else { Flow::Continue })
        })?;

        let log = &self.writer.lock().log;
        // The cap may have cut into the range while it was being read.
        let gap = from.is_none_or(|from| from < log.extent.start);
        Ok(ReadLogResponse {
            batches: if gap { Vec::new() } else { batches },
            next: log.position(if gap { log.end } else { next }),
            end: log.position(log.end),
            gap,
            catalog_version: self.node.view().catalog.changed_at,
        })
    }
}
