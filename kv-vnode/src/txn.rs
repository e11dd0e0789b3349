//! One batch of writes: each object with its index entries, its listings by time and its change
//! record, committed together.

use std::collections::{BTreeMap, BTreeSet};

use crate::schema::{INDEX, TOMBSTONES};
use crate::slot::{Record, Slot};
use crate::state::State;
use crate::state::log::{Change, Changes};
use crate::state::notes::Fresh;
use crate::state::tallies::hint_date;
use crate::store::Store;
use crate::stripes::Preloaded;
use kv_core::layout::keys;
use kv_core::records::content::carriers;
use kv_core::records::encoding::{append_record, encode};
use kv_core::records::vector::Actor;
use kv_core::replication::departures::{Author, Rewrite, Shift};
use kv_core::scans::posting::Posting;
use kv_core::{Address, Name, Object, Result, Stamp, View};
use kv_store::{Batch, Reach};

/// What a record takes besides its bodies, roughly, with its entries in other families.
const RECORD_BYTES: u64 = 128;

pub struct Txn<'a> {
    pub store: &'a Store,
    pub view: &'a View,
    pub state: &'a mut State,
    /// Whether the write in hand is one for this store to send to peer clusters.
    pub for_peers: bool,
    /// The other stores that may lack the write in hand.
    pub lacking: Vec<Name>,
    /// Of the note that was last made for them.
    pub ticket: Option<u64>,
    /// Of the write in hand.
    pub author: Author,
    /// When the store took the batch.
    pub now: Stamp,
    pub batch: &'a mut Batch,
    /// Its entry in the log.
    pub changes: Changes,
    /// A record joins the batch at the end, so once however often it has changed.
    unwritten: BTreeSet<Slot>,
    /// The values in those.
    pub unwritten_bytes: usize,
}

impl<'a> Txn<'a> {
    /// What `work` has done is logged even if it then fails, since that is committed all the same.
    pub fn run<T>(
        state: &mut State,
        batch: &mut Batch,
        view: &View,
        work: impl FnOnce(&mut Txn) -> Result<T>,
    ) -> Result<T> {
        let (store, bytes_before) = (&state.store.clone(), batch.bytes());
        let (for_peers, lacking, ticket, author, now, changes, unwritten, unwritten_bytes) =
            Default::default();
        let mut txn = Txn {
            store,
            view,
            state,
            for_peers,
            lacking,
            ticket,
            author,
            now,
            batch,
            changes,
            unwritten,
            unwritten_bytes,
        };
        let done = work(&mut txn);
        txn.batch.reserve(txn.unwritten_bytes + 2 * RECORD_BYTES as usize * txn.unwritten.len());
        for slot in &txn.unwritten {
            if let Some(Some(Record { object, actor, family })) = txn.state.staged.get(slot) {
                txn.batch.put_with(family, &slot.key(view), |bytes| {
                    append_record(bytes, object, *actor)
                });
            }
        }
        txn.state.ledgers.save_if_due(txn.batch);
        txn.state.log.append(txn.batch, &txn.changes);
        store.space.lock().take(txn.batch.bytes() - bytes_before);
        done
    }

    pub fn load(&self, slot: &Slot) -> Result<Option<Record>> {
        let staged = self.state.staged.get(slot);
        staged.map_or_else(
            || self.store.load(slot, self.view, Reach::Disk),
            |staged| Ok(staged.clone()),
        )
    }

    /// Like [`Txn::load`], but with no read if the record has not changed since it was preloaded.
    pub fn reload(&self, slot: &Slot, preloaded: Preloaded) -> Result<Option<Record>> {
        let is_current = self.store.stripes.is_current(slot, &preloaded)
            && !self.state.staged.contains_key(slot);
        if is_current { Ok(preloaded.record) } else { self.load(slot) }
    }

    /// Replaces `old`, which [`Txn::load`] gave. If it fails, the batch is as it was.
    pub fn put(
        &mut self,
        slot: &Slot,
        old: Option<&Record>,
        object: Object,
        actor: Option<Actor>,
    ) -> Result<()> {
        let family = slot.families(self.view)?[0];
        assert!(object.has_bodies(), "a record is stored with all of its values");
        let nothing = Object::default();
        let before = old.map_or(&nothing, |old| &old.object);
        assert!(object.vector.descends(&before.vector), "a record never forgets a dot");
        if slot.hint_for.is_none() {
            self.reindex(&slot.address, before, &object)?;
        }
        self.watch(slot, before, Some(&object), Rewrite::shifts)?;
        match &slot.hint_for {
            Some(member) => {
                self.state.hints.add(member, &slot.address, self.now, hint_date(&object))
            }
            None => {
                self.account(&slot.address, before, &object);
                self.state.ledgers.take(&slot.address, &object);
                if old.is_some() {
                    self.unlist_tombstone(&slot.address, before);
                }
                self.list_tombstone(&slot.address, &object);
                self.log(&slot.address, &object);
            }
        }
        let loses_a_value = before.beyond(&object).next().is_some();
        kv_cluster::planted!("unsuspected-overwrite", let loses_a_value = false);
        if let Some(old) = old.filter(|old| old.family != family) {
            self.batch.delete(old.family, &slot.key(self.view));
        } else if loses_a_value {
            self.batch.suspect(family, &slot.key(self.view));
        }
        let replaced = if self.unwritten.insert(slot.clone()) { 0 } else { before.body_bytes() };
        self.unwritten_bytes = self.unwritten_bytes.saturating_sub(replaced) + object.body_bytes();
        self.state.staged.insert(slot.clone(), Some(Record { object, actor, family }));
        Ok(())
    }

    /// Forgets a tombstone, or a hint. Neither is in any tree or index, so nothing is logged.
    pub fn remove(&mut self, slot: &Slot, old: &Record) -> Result<()> {
        self.watch(slot, &old.object, None, Rewrite::shifts)?;
        self.batch.delete(old.family, &slot.key(self.view));
        if slot.hint_for.is_none() {
            self.unlist_tombstone(&slot.address, &old.object);
            self.state
                .ledgers
                .of(&slot.address)
                .removed(RECORD_BYTES + slot.address.joined().len() as u64);
        }
        self.state.staged.insert(slot.clone(), None);
        Ok(())
    }

    /// Forgets a record that was dropped, or whose partition has gone to other nodes.
    pub fn remove_replica(&mut self, slot: &Slot, old: &Record) -> Result<()> {
        let nothing = Object::default();
        self.reindex(&slot.address, &old.object, &nothing)?;
        self.account(&slot.address, &old.object, &nothing);
        self.log(&slot.address, &nothing);
        self.remove(slot, old)
    }

    /// Keeps the feeds' watches in step with a change of a record.
    pub fn watch<'o>(
        &mut self,
        slot: &Slot,
        before: &'o Object,
        after: Option<&'o Object>,
        shifts_of: impl FnOnce(&Rewrite<'o>) -> Vec<Shift<'o>>,
    ) -> Result<()>
    where
        'a: 'o,
    {
        let (view, address) = (self.view, &slot.address);
        let mut feeds = view.catalog.feeds_on(address).peekable();
        if feeds.peek().is_none() {
            return Ok(());
        }
        let (rules, agreed) = (view.catalog.rules_at(address)?, view.times.agreed);
        let now = self.now.known().or_else(|| self.store.node.clock.now().ok()).unwrap_or(agreed);
        let mut shifts =
            shifts_of(&Rewrite { before, after, author: self.author.clone(), rules, agreed, now });
        // A fallback that has become a primary has one watch for both copies.
        if slot.hint_for.is_some()
            && let Some(own) = self.load(&Slot { address: address.clone(), hint_for: None })?
        {
            shifts.retain(|shift| own.object.sibling(shift.version().dot).is_none());
        }
        for (feed, shift) in feeds.flat_map(|feed| shifts.iter().map(move |shift| (feed, shift))) {
            self.state.watches.shift(self.batch, (feed, address, rules), shift)?;
        }
        Ok(())
    }

    pub fn log(&mut self, address: &Address, head: &Object) {
        let State { log, outboxes, notes, .. } = &mut *self.state;
        let lacking = std::mem::take(&mut self.lacking);
        let (for_peers, is_noted) = (self.for_peers, !lacking.is_empty());
        if is_noted {
            let note =
                Fresh { address: address.clone(), lacking, noted_at: self.now, offset: log.end() };
            self.ticket = Some(notes.add(note, self.batch));
        }
        if is_noted || log.followed_to.is_some() || !outboxes.is_empty() {
            let (address, head) = (address.joined().to_owned(), encode(head).into());
            self.changes.heads.push(Change { address, head, for_peers, is_noted });
        }
    }

    fn tombstone_key(&self, address: &Address, tombstone: &Object) -> Vec<u8> {
        keys::timed(address, self.view.ring().partition(address), tombstone.fold_time())
    }

    fn list_tombstone(&mut self, address: &Address, object: &Object) {
        if object.is_tombstone() {
            self.batch.put(TOMBSTONES, &self.tombstone_key(address, object), &encode(object));
            if !self.state.types_with_tombstones.contains(address.bucket_type()) {
                self.state.types_with_tombstones.insert(address.bucket_type().to_owned());
            }
        }
    }

    pub fn unlist_tombstone(&mut self, address: &Address, object: &Object) {
        if object.is_tombstone() {
            self.batch.delete(TOMBSTONES, &self.tombstone_key(address, object));
        }
    }

    fn reindex(&mut self, address: &Address, before: &Object, after: &Object) -> Result<()> {
        let (old, new): (BTreeMap<_, _>, _) = (carriers(before)?, carriers(after)?);
        for entry in old.keys().filter(|entry| !new.contains_key(entry)) {
            self.batch.delete(INDEX, &keys::index(address, entry));
        }
        for (entry, carriers) in new {
            let posting = Posting { head: after.clone(), carriers };
            self.batch.put(INDEX, &keys::index(address, &entry), &encode(&posting));
        }
        self.state.dues.relist(self.batch, address, before, after);
        Ok(())
    }

    /// An overwrite counts only for what it shrinks by: writes bring ordinary compactions about.
    fn account(&mut self, address: &Address, before: &Object, after: &Object) {
        let ledger = self.state.ledgers.of(address);
        let bytes = |sibling: &kv_core::Sibling| RECORD_BYTES + sibling.body_bytes() as u64;
        let (lost, gained): (u64, u64) =
            (before.beyond(after).map(bytes).sum(), after.beyond(before).map(bytes).sum());
        ledger.removed(lost.saturating_sub(gained));
        ledger.superseded(before.body_bytes() as u64);
        // Compaction goes by the record's dates, which can be later than an import's own.
        after.ahead_of(before).for_each(|sibling| ledger.stored(after.stamps, bytes(sibling)));
    }
}
