//! The change log: the new head of each object, in the order of commits.
//!
//! 1. A batch's changes are one entry, committed with it, under its byte offset in the log.
//! 2. Each start opens an epoch. A position names its epoch, so a reader that had got further
//!    than a log that lost its tail is told of the gap.
//! 3. The log is trimmed to its slowest reader, but kept neither past its cap nor past a scrub
//!    that finds one of its keys gone.
//!
//! Invariant: a reader gets every change after its position, or is told that it cannot.

use std::ops::Range;

use bytes::Bytes;
use kv_core::layout::keys::{self, KeyRange};
use kv_core::records::encoding::{FORMAT, is_readable};
use kv_core::{Reason, Result};
use kv_store::{Batch, Db, Flow};
use prost::Message;
use proto::internal::LogPosition;
use serde::{Deserialize, Serialize};

use crate::schema::LOG;
/// An entry, as it is stored. Its tags are part of the format, and tag 1 is taken in format 1.
#[derive(Clone, PartialEq, Message)]
pub struct Changes {
    #[prost(message, repeated, tag = "2")]
    pub heads: Vec<Change>,
    /// The cluster that they came from, which need not be sent them.
    #[prost(string, tag = "3")]
    pub from_peer: String,
    #[prost(sint64, tag = "4")]
    pub logged_at: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Change {
    #[prost(string, tag = "1")]
    pub address: String,
    #[prost(bytes = "bytes", tag = "2")]
    pub head: Bytes,
    /// Whether it is for this store to send the change to peer clusters.
    #[prost(bool, tag = "3")]
    pub for_peers: bool,
    /// Whether the change was noted for the key's other holders.
    #[prost(bool, tag = "4")]
    pub is_noted: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Extent {
    start: u64,
    /// Each epoch, with the offset at which it began.
    epochs: Vec<(u64, u64)>,
}

#[derive(Clone)]
pub struct Log {
    extent: Extent,
    end: u64,
    /// What the AAE store has stored, if there is one. Until it has called, it holds the whole log.
    pub followed_to: Option<u64>,
    /// Bytes that have been trimmed, and may still be in files.
    pub trimmed: u64,
    /// What lies before this names a key that is gone, and may wait for no reader.
    pub overdue_to: u64,
}

fn offsets(range: Range<u64>) -> KeyRange {
    range.start.to_be_bytes().to_vec()..range.end.to_be_bytes().to_vec()
}

fn garbled() -> kv_core::Error {
    Reason::Corrupt.because("an entry of the change log is garbled")
}

fn end_of(key: &[u8], entry: &[u8]) -> Result<u64> {
    Ok(u64::from_be_bytes(key.try_into().map_err(|_| garbled())?) + entry.len() as u64)
}

/// Visits the entries at these offsets, each with the offsets that it takes up.
pub fn scan(
    db: &Db,
    range: Range<u64>,
    mut visit: impl FnMut(Changes, Range<u64>) -> Result<Flow>,
) -> Result<Flow> {
    db.scan(&[LOG], &offsets(range), |key, entry| {
        let readable = entry.split_first().filter(|(format, _)| is_readable((**format).into()));
        let changes = readable.and_then(|(_, changes)| Changes::decode(changes).ok());
        visit(changes.ok_or_else(garbled)?, end_of(key, &[])?..end_of(key, entry)?)
    })
}

impl Log {
    pub fn open(db: &Db, batch: &mut Batch, epoch: u64, aae_enabled: bool) -> Result<Self> {
        let mut extent: Extent = db.meta("log")?.unwrap_or_default();
        let last = db.last(LOG, &keys::everything())?;
        let end = last.map_or(Ok(0), |(key, entry)| end_of(&key, &entry))?.max(extent.start);
        extent.epochs.push((epoch, end));
        if !aae_enabled {
            // Changes go unlogged from here on, so no position may outlive this run.
            extent.epochs.clear();
        }
        batch.set_meta("log", &extent);
        Ok(Self { trimmed: end, overdue_to: 0, extent, end, followed_to: aae_enabled.then_some(0) })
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

    pub fn append(&mut self, batch: &mut Batch, changes: &Changes) {
        if !changes.heads.is_empty() {
            let entry = [&[FORMAT][..], &changes.encode_to_vec()].concat();
            batch.put(LOG, &self.end.to_be_bytes(), &entry);
            self.end += entry.len() as u64;
        }
    }

    pub fn trim(&mut self, batch: &mut Batch, others: impl Iterator<Item = u64>, bytes_max: u64) {
        let slowest = self.followed_to.into_iter().chain(others).min().unwrap_or(self.end);
        assert!(slowest <= self.end, "a reader is at {slowest}, past the log's end");
        let start = slowest.max(self.end.saturating_sub(bytes_max)).max(self.overdue_to);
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

    pub fn contains(&self, position: LogPosition) -> bool {
        let mut from_its_epoch =
            self.extent.epochs.iter().skip_while(|(epoch, _)| *epoch != position.epoch);
        let is_known = from_its_epoch.next().is_some();
        let epoch_end = from_its_epoch.next().map_or(self.end, |(_, began)| *began);
        is_known && (self.extent.start..=epoch_end).contains(&position.sequence)
    }

    pub fn position(&self, sequence: u64) -> Option<LogPosition> {
        let latest = self.extent.epochs.iter().rfind(|(_, began)| *began <= sequence);
        latest.map(|&(epoch, _)| LogPosition { epoch, sequence })
    }
}
