//! One batch of writes: each object with its index entries, its tombstone entry and its change
//! record, committed together.

use std::collections::{BTreeMap, HashMap};

use kv_core::encoding::{encode, encode_record};
use kv_core::index::{self, Posting};
use kv_core::write::Actor;
use kv_core::{Address, Name, Object, Result, Stamp, View, keys};
use kv_store::Batch;
use proto::internal::{Changes, Entry};

use crate::notes::Fresh;
use crate::preload::Preloaded;
use crate::schema::{INDEX, TOMBSTONES};
use crate::store::{Record, Slot, Store, Writer, hint_date};

/// What a record takes besides its bodies, roughly, with its entries in other families.
const RECORD_BYTES: u64 = 128;

pub struct Txn<'a> {
    pub store: &'a Store,
    pub view: &'a View,
    pub writer: &'a mut Writer,
    /// Whether the write in hand is one for this store to send to peer clusters.
    pub for_peers: bool,
    /// The other stores that may lack the write in hand.
    pub lacking: Vec<Name>,
    /// Of the note that was last made for them.
    pub ticket: Option<u64>,
    /// When the store took the batch.
    pub now: Stamp,
    pub batch: Batch<'a>,
    /// What this batch has written so far.
    staged: HashMap<Slot, Option<Record>>,
    changes: Vec<Entry>,
}

impl<'a> Txn<'a> {
    pub fn new(store: &'a Store, view: &'a View, writer: &'a mut Writer) -> Self {
        Self {
            store,
            view,
            writer,
            for_peers: false,
            lacking: Vec::new(),
            ticket: None,
            now: Stamp::MIN,
            batch: store.db.batch(),
            staged: HashMap::new(),
            changes: Vec::new(),
        }
    }

    pub fn load(&self, slot: &Slot) -> Result<Option<Record>> {
        self.staged
            .get(slot)
            .map_or_else(|| self.store.load(slot, self.view), |staged| Ok(staged.clone()))
    }

    /// Like [`Txn::load`], but with no read if the record has not changed since it was preloaded.
    pub fn reload(&self, slot: &Slot, preloaded: Option<Preloaded>) -> Result<Option<Record>> {
        let is_current = |preloaded: &Preloaded| {
            self.store.stripes.is_current(slot, preloaded) && !self.staged.contains_key(slot)
        };
        preloaded.filter(is_current).map_or_else(|| self.load(slot), |current| Ok(current.record))
    }

    /// Replaces `old`, which [`Txn::load`] gave. If it fails, the batch is as it was.
    pub fn put(
        &mut self,
        slot: &Slot,
        old: Option<&Record>,
        object: Object,
        actor: Option<Actor>,
    ) -> Result<()> {
        let (key, family) = (slot.key(self.view), slot.families(self.view)?[0]);
        let nothing = Object::default();
        let before = old.map_or(&nothing, |old| &old.object);
        match &slot.hint_for {
            Some(member) => {
                self.writer.hints.add(member, &slot.address, self.now, hint_date(&object))
            }
            None => {
                self.reindex(&slot.address, before, &object)?;
                self.account(&slot.address, before, &object);
                if old.is_some() {
                    self.unlist_tombstone(&slot.address, before);
                }
                self.list_tombstone(&slot.address, &object);
                self.log(&slot.address, &object);
            }
        }
        if let Some(old) = old.filter(|old| old.family != family) {
            self.batch.delete(old.family, &key);
        }
        self.batch.put(family, &key, &encode_record(&object, actor));
        self.staged.insert(slot.clone(), Some(Record { object, actor, family }));
        Ok(())
    }

    /// Forgets a tombstone, or a hint. Neither is in any tree or index, so nothing is logged.
    pub fn remove(&mut self, slot: &Slot, old: &Record) {
        self.batch.delete(old.family, &slot.key(self.view));
        if slot.hint_for.is_none() {
            self.unlist_tombstone(&slot.address, &old.object);
            self.writer
                .ledgers
                .of(&slot.address)
                .removed(RECORD_BYTES + slot.address.joined().len() as u64);
        }
        self.staged.insert(slot.clone(), None);
    }

    /// Forgets a record whose partition has gone to other nodes.
    pub fn remove_replica(&mut self, slot: &Slot, old: &Record) -> Result<()> {
        let nothing = Object::default();
        self.reindex(&slot.address, &old.object, &nothing)?;
        self.account(&slot.address, &old.object, &nothing);
        self.log(&slot.address, &nothing);
        self.remove(slot, old);
        Ok(())
    }

    pub fn log(&mut self, address: &Address, head: &Object) {
        let Writer { log, outboxes, notes, .. } = &mut *self.writer;
        let lacking = std::mem::take(&mut self.lacking);
        let (for_peers, is_noted) = (self.for_peers, !lacking.is_empty());
        if is_noted {
            let note =
                Fresh { address: address.clone(), lacking, noted_at: self.now, offset: log.end() };
            self.ticket = Some(notes.add(note, &mut self.batch));
        }
        if is_noted || log.has_readers() || !outboxes.is_empty() {
            self.changes.push(Entry { for_peers, is_noted, ..Entry::head(address, head) });
        }
    }

    fn tombstone_key(&self, address: &Address, tombstone: &Object) -> Vec<u8> {
        keys::timed(address, self.view.ring().partition(address), tombstone.fold_time())
    }

    fn list_tombstone(&mut self, address: &Address, object: &Object) {
        if object.is_tombstone() {
            self.batch.put(TOMBSTONES, &self.tombstone_key(address, object), &encode(object));
            if !self.writer.types_with_tombstones.contains(address.bucket_type()) {
                self.writer.types_with_tombstones.insert(address.bucket_type().to_owned());
            }
        }
    }

    pub fn unlist_tombstone(&mut self, address: &Address, object: &Object) {
        if object.is_tombstone() {
            self.batch.delete(TOMBSTONES, &self.tombstone_key(address, object));
        }
    }

    fn reindex(&mut self, address: &Address, before: &Object, after: &Object) -> Result<()> {
        let (old, new): (BTreeMap<_, _>, _) = (index::carriers(before)?, index::carriers(after)?);
        for entry in old.keys().filter(|entry| !new.contains_key(entry)) {
            self.batch.delete(INDEX, &keys::index(address, entry));
        }
        for (entry, carriers) in new {
            let posting = Posting { head: after.clone(), carriers };
            self.batch.put(INDEX, &keys::index(address, &entry), &encode(&posting));
        }
        Ok(())
    }

    /// An overwrite counts only for what it shrinks by: writes bring ordinary compactions about.
    fn account(&mut self, address: &Address, before: &Object, after: &Object) {
        let ledger = self.writer.ledgers.of(address);
        let bytes = |sibling: &kv_core::Sibling| RECORD_BYTES + sibling.body_bytes() as u64;
        let (lost, gained): (u64, u64) =
            (before.beyond(after).map(bytes).sum(), after.beyond(before).map(bytes).sum());
        ledger.removed(lost.saturating_sub(gained));
        // Compaction goes by the record's dates, which can be later than an import's own.
        after.ahead_of(before).for_each(|sibling| ledger.stored(after.stamps, bytes(sibling)));
    }

    /// `about` describes the batch in the log.
    pub fn commit(mut self, about: Changes) -> Result<()> {
        let changes = Changes { heads: self.changes, ..about };
        let log_end = self.writer.log.stage(&mut self.batch, &changes);
        // A job that resumes after a crash would find nothing left to count.
        if changes.origin() == proto::internal::Origin::Job {
            self.writer.ledgers.save(&mut self.batch);
        }
        let committed = self.batch.commit();
        self.staged.keys().for_each(|slot| self.store.stripes.note_commit(slot));
        committed?;
        self.writer.log.committed(log_end);
        self.writer.commits += u64::from(!self.staged.is_empty());
        if !changes.heads.is_empty() {
            self.store.log_grew.notify_waiters();
        }
        Ok(())
    }
}
