//! What this store has yet to send to each peer cluster.
//!
//! 1. A peer's place in the change log is kept here, and moves only when a page is acknowledged.
//! 2. The log names keys; what is sent is each key's record as it stands, read afresh.
//! 3. A new peer, or one that the log's cap has overrun, gets every record by a scan.
//!
//! Invariant: every change from before `delivered` has been acknowledged by the peer.

use std::collections::BTreeMap;

use kv_core::cluster::peer::{Backlog, ClusterId};
use kv_core::{Result, Stamp, View};
use kv_store::{Batch, Db};
use serde::{Deserialize, Serialize};

use super::log::Log;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Resend {
    pub from: Vec<u8>,
    /// A new peer needs each key from its first primary only; a lost change may be held only here.
    pub every_replica: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    /// The peer's `since` that this belongs to.
    link: Stamp,
    pub offset: u64,
    /// How many changes of the entry at `offset` are done.
    pub done: usize,
    pub delivered: Stamp,
    pub resend: Option<Resend>,
    /// Whether the scan has its turn, if there is one.
    pub scans_next: bool,
}

impl Resend {
    fn all() -> Self {
        Self { from: Vec::new(), every_replica: true }
    }
}

impl Cursor {
    /// A receipt holds the cursor that its page was read from, and the one that the page reached.
    fn acknowledge(&mut self, receipt: Option<(Self, Self)>, left_some_out: bool) {
        if let Some((read_from, reached)) = receipt
            && (Self { delivered: self.delivered, ..read_from }) == *self
        {
            let delivered = if left_some_out { Stamp::MIN } else { reached.delivered };
            *self = Self { delivered: self.delivered.max(delivered), ..reached };
        }
        // The log goes on meanwhile, for the types that can be delivered.
        if left_some_out {
            self.resend = Some(Resend::all());
        }
    }
}

#[derive(Default)]
pub struct Outboxes {
    cursors: BTreeMap<ClusterId, Cursor>,
    is_saved: bool,
}

impl Outboxes {
    pub fn load(db: &Db) -> Result<Self> {
        Ok(Self { cursors: db.meta("outboxes")?.unwrap_or_default(), is_saved: true })
    }

    pub fn is_empty(&self) -> bool {
        self.cursors.is_empty()
    }

    /// Whether some peer lacks a change from before a time.
    pub fn lags_behind(&self, time: Stamp) -> bool {
        self.cursors.values().any(|cursor| cursor.delivered < time)
    }

    fn follow(&mut self, view: &View, log: &Log) {
        // First primaries change in a transfer, and keys would fall between their scans.
        for resend in self.cursors.values_mut().filter_map(|cursor| cursor.resend.as_mut()) {
            if view.topology.transfer.is_some() && !resend.every_replica {
                *resend = Resend::all();
            }
        }
        let linked =
            |id: &ClusterId| view.topology.peers.get(id).filter(|peer| peer.sends.is_some());
        self.cursors.retain(|id, cursor| linked(id).is_some_and(|peer| peer.since == cursor.link));
        for peer in view.topology.peers.keys().filter_map(linked) {
            self.cursors.entry(peer.id.clone()).or_insert_with(|| {
                self.is_saved = false;
                let resend = Some(Resend { from: Vec::new(), every_replica: false });
                Cursor {
                    link: peer.since,
                    offset: log.end(),
                    done: 0,
                    delivered: Stamp::MIN,
                    resend,
                    scans_next: true,
                }
            });
        }
    }

    /// Takes in a peer's receipt, and gives its cursor.
    pub fn acknowledge(
        &mut self,
        view: &View,
        log: &Log,
        peer: &str,
        receipt: Option<(Cursor, Cursor)>,
        left_some_out: bool,
    ) -> Option<Cursor> {
        self.follow(view, log);
        let cursor = self.cursors.get_mut(peer)?;
        let unacknowledged = cursor.clone();
        cursor.acknowledge(receipt, left_some_out);
        self.is_saved &= *cursor == unacknowledged;
        Some(cursor.clone())
    }

    /// Trims the log, and adds the cursors to the same batch so that the two always agree.
    pub fn trim(
        &mut self,
        view: &View,
        log: &mut Log,
        batch: &mut Batch,
        bytes_max: u64,
        noted_from: u64,
        now: Stamp,
    ) {
        let before = self.cursors.clone();
        self.follow(view, log);
        log.trim(
            batch,
            self.cursors.values().map(|cursor| cursor.offset).chain([noted_from]),
            bytes_max,
        );
        for cursor in self.cursors.values_mut() {
            if cursor.offset < log.start() {
                (cursor.offset, cursor.done, cursor.resend) = (log.end(), 0, Some(Resend::all()));
            } else if cursor.offset == log.end() && cursor.resend.is_none() {
                cursor.delivered = now;
            }
        }
        if !std::mem::replace(&mut self.is_saved, true) || before != self.cursors {
            self.save(batch);
        }
    }

    pub fn save(&self, batch: &mut Batch) {
        batch.set_meta("outboxes", &self.cursors);
    }

    /// Where the scans stand, each of which is the key after one that it has read.
    pub fn places(&mut self) -> impl Iterator<Item = &mut Vec<u8>> {
        self.cursors.values_mut().filter_map(|cursor| Some(&mut cursor.resend.as_mut()?.from))
    }

    pub fn backlogs(&self, log: &Log) -> BTreeMap<ClusterId, Backlog> {
        let backlog = |cursor: &Cursor| Backlog {
            bytes: log.end() - cursor.offset,
            delivered: cursor.delivered,
            is_resending: cursor.resend.is_some(),
        };
        self.cursors.iter().map(|(id, cursor)| (id.clone(), backlog(cursor))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(offset: u64, delivered: i64) -> Cursor {
        let (link, delivered) = (Stamp(1), Stamp(delivered));
        Cursor { link, offset, done: 0, delivered, resend: None, scans_next: false }
    }

    #[test]
    fn a_receipt_counts_only_for_the_cursor_that_its_page_was_read_from() {
        let mut cursor = at(10, 100);
        cursor.acknowledge(Some((at(10, 100), at(20, 200))), false);
        assert_eq!(cursor, at(20, 200));
        cursor.acknowledge(Some((at(10, 100), at(30, 300))), false);
        assert_eq!(cursor, at(20, 200));
    }

    #[test]
    fn a_page_that_the_peer_took_only_in_part_is_not_delivered() {
        let mut cursor = at(10, 100);
        cursor.acknowledge(Some((at(10, 100), at(20, 200))), true);
        assert_eq!(cursor, Cursor { resend: Some(Resend::all()), ..at(20, 100) });
    }
}
