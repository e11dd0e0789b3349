//! What this store has yet to send to each peer cluster.
//!
//! 1. A peer's place in the change log is kept here, and moves only when a page is acknowledged.
//! 2. The log names keys; what is sent is each key's record as it stands, read afresh.
//! 3. A new peer, or one that the log's cap has overrun, gets every record by a scan.
//!
//! Invariant: every change from before `delivered` has been acknowledged by the peer.

use std::collections::{BTreeMap, BTreeSet};

use kv_core::encoding::encode_object;
use kv_core::peer::{Backlog, ClusterId, Peer};
use kv_core::{Address, Reason, Result, Stamp, View, keys};
use kv_rpc::BATCH_BYTES;
use kv_store::fold::clipped;
use kv_store::{Batch, Db, Flow};
use proto::internal::{Document, Entry, OutboxRequest, OutboxResponse};
use serde::{Deserialize, Serialize};

use crate::log::Log;
use crate::schema::OBJECTS;
use crate::store::{Slot, Store};

/// Keeps one call short, however little is for this peer.
const EXAMINED_MAX: usize = 8192;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Resend {
    from: Vec<u8>,
    /// A new peer needs each key from its first primary only; a lost change may be held only here.
    every_replica: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Cursor {
    /// The peer's `since` that this belongs to.
    link: Stamp,
    offset: u64,
    /// How many changes of the entry at `offset` are done.
    done: usize,
    delivered: Stamp,
    resend: Option<Resend>,
    /// Whether the scan has its turn, if there is one.
    scans_next: bool,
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
            batch.set_meta("outboxes", &self.cursors);
        }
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

/// The records of one page.
struct Page<'a> {
    store: &'a Store,
    view: &'a View,
    peer: &'a Peer,
    limit: usize,
    taken: BTreeSet<Address>,
    entries: Vec<Entry>,
    bytes: usize,
    examined: usize,
}

impl Page<'_> {
    fn is_full(&self) -> bool {
        self.entries.len() >= self.limit
            || self.bytes >= BATCH_BYTES / 4
            || self.examined >= EXAMINED_MAX
    }

    fn add(&mut self, address: Address) -> Result<()> {
        if !self.peer.sends(address.bucket_type()) || !self.taken.insert(address.clone()) {
            return Ok(());
        }
        let slot = Slot { address, hint_for: None };
        let Some(mut object) = self.store.peek(&slot, self.view, false)? else { return Ok(()) };
        let (rules, agreed) = (self.view.catalog.rules_at(&slot.address)?, self.view.agreed());
        // The peer has the same rules, so it removes what is dead by itself.
        if !rules.is_spent(&object, agreed) {
            rules.shed(&mut object, agreed.time);
            let object = encode_object(&object);
            self.bytes += object.len();
            self.entries.push(Entry::new(&slot.address, object));
        }
        Ok(())
    }

    fn fill_from_log(&mut self, cursor: &mut Cursor, end: u64) -> Result<()> {
        let is_complete = cursor.resend.is_none();
        self.store.scan_log(cursor.offset..end, |changes, next| {
            let is_echo = changes.from_peer == self.peer.id;
            for change in changes.heads.iter().skip(cursor.done) {
                if self.is_full() {
                    return Ok(Flow::Stop);
                }
                if change.for_peers && !is_echo {
                    self.add(Address::from_joined(&change.address)?)?;
                }
                (cursor.done, self.examined) = (cursor.done + 1, self.examined + 1);
            }
            (cursor.offset, cursor.done) = (next, 0);
            if is_complete {
                cursor.delivered = cursor.delivered.max(Stamp(changes.logged_at));
            }
            Ok(Flow::Continue)
        })
    }

    /// Returns how the scan goes on, unless it has ended.
    fn fill_by_scan(&mut self, resend: &Resend) -> Result<Option<Resend>> {
        let (store, mut rest) = (self.store, None);
        store.db.scan(OBJECTS, &clipped(keys::everything(), &resend.from), |key, _| {
            if self.is_full() {
                rest = Some(Resend { from: key.to_vec(), ..*resend });
                return Ok(Flow::Stop);
            }
            let address = keys::parse_object(key)?;
            if resend.every_replica
                || self.view.primaries(&address)?.first() == Some(&store.node.name)
            {
                self.add(address)?;
            }
            self.examined += 1;
            Ok(Flow::Continue)
        })?;
        Ok(rest)
    }
}

impl Store {
    pub fn outbox(&self, request: &OutboxRequest) -> Result<OutboxResponse> {
        let view = self.node.view();
        let unknown = || Reason::UnknownPeer.because("this store sends nothing to that cluster");
        let peer = view.topology.peers.get(&request.peer).ok_or_else(unknown)?;
        let (before, end) = {
            let writer = &mut *self.writer.lock();
            writer.outboxes.follow(&self.node.view(), &writer.log);
            let cursor = writer.outboxes.cursors.get_mut(&peer.id).ok_or_else(unknown)?;
            let unacknowledged = cursor.clone();
            cursor.acknowledge(Document::field(&request.receipt)?, request.left_some_out);
            writer.outboxes.is_saved &= *cursor == unacknowledged;
            (cursor.clone(), writer.log.end())
        };

        let (read_at, limit, mut after) =
            (self.proof(&view, self.stamp(&view)?), request.limit as usize, before.clone());
        let mut page = Page {
            store: self,
            view: &view,
            peer,
            limit,
            taken: BTreeSet::new(),
            entries: Vec::new(),
            bytes: 0,
            examined: 0,
        };
        let may_scan = !request.hold_resend && view.topology.is_filled(&self.node.name);
        match before
            .resend
            .as_ref()
            .filter(|_| may_scan && (before.scans_next || before.offset == end))
        {
            Some(resend) => (after.resend, after.scans_next) = (page.fill_by_scan(resend)?, false),
            None => {
                page.fill_from_log(&mut after, end)?;
                after.scans_next |= after != before;
            }
        }
        let receipt = (after != before).then(|| Document::of(&(&before, &after)));
        let has_more = after.offset < end || (may_scan && after.resend.is_some());
        Ok(OutboxResponse {
            entries: page.entries,
            has_more,
            read_at: read_at.0,
            receipt,
            catalog_version: view.catalog.changed_at,
        })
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
