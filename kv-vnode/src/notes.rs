//! A store's notes of what other stores may lack; [`kv_core::debt`] has the protocol.
//!
//! 1. A fresh note is in memory. Its change is marked in the log, in the batch that stores it.
//! 2. Most are struck out within moments. One that is not goes to disk, for the courier.
//! 3. A start notes again whatever is marked in the log beyond the oldest note that was fresh.
//!
//! Invariant: a note that has not been struck out is on disk, or its change is in that part of
//! the log.

use std::collections::{BTreeMap, BTreeSet};

use kv_core::debt::Debts;
use kv_core::encoding::decode_head;
use kv_core::{Address, Name, Reason, Result, Stamp, View, keys};
use kv_store::fold::clipped;
use kv_store::{Batch, Db, Flow};
use proto::internal::ConfirmRequest;

use crate::schema::{NOTES, OBJECTS};
use crate::store::Store;
use crate::tallies::Tallies;

/// Where in the log the fresh notes begin. Format 1 had none.
const CURSOR: &str = "noted_from";
const UNCOMPARED: &str = "uncompared";
const FRESH_BYTES_MAX: usize = 32 << 20;
const PAGE_RECORDS: usize = 4096;

pub struct Fresh {
    pub address: Address,
    pub lacking: Vec<Name>,
    pub noted_at: Stamp,
    /// Of its entry in the log.
    pub offset: u64,
}

impl Fresh {
    fn bytes(&self) -> usize {
        self.address.joined().len() + 2 * size_of::<Self>()
    }
}

pub struct Notes {
    /// By ticket, which is in the order of the log.
    fresh: BTreeMap<u64, Fresh>,
    fresh_bytes: usize,
    last_ticket: u64,
    pub on_disk: Tallies,
    /// See [`crate::comparison`].
    pub uncompared: BTreeSet<Name>,
}

/// When a note on disk was last made.
pub fn date(value: &[u8]) -> Result<Stamp> {
    let bytes = value.try_into().map_err(|_| Reason::Corrupt.because("a note is garbled"))?;
    Ok(Stamp(i64::from_be_bytes(bytes)))
}

impl Notes {
    pub fn load(db: &Db) -> Result<Self> {
        Ok(Self {
            fresh: BTreeMap::new(),
            fresh_bytes: 0,
            // A ticket of an earlier run must not pass for one of this.
            last_ticket: rand::random::<u64>() >> 1,
            on_disk: Tallies::load(db, NOTES, date)?,
            uncompared: db.meta(UNCOMPARED)?.unwrap_or_default(),
        })
    }

    /// Returns the note's ticket.
    pub fn add(&mut self, note: Fresh, batch: &mut Batch) -> u64 {
        self.last_ticket += 1;
        self.fresh_bytes += note.bytes();
        self.fresh.insert(self.last_ticket, note);
        self.write_down_while(batch, |_| false);
        self.last_ticket
    }

    fn write_down(&mut self, batch: &mut Batch, note: &Fresh) {
        for member in &note.lacking {
            batch.put(NOTES, &keys::hint(member, &note.address), &note.noted_at.0.to_be_bytes());
            self.on_disk.add(member, &note.address, note.noted_at, note.noted_at);
        }
    }

    /// Writes the oldest fresh notes down, for as long as they are due or too many.
    pub fn write_down_while(&mut self, batch: &mut Batch, is_due: impl Fn(&Fresh) -> bool) {
        while let Some(oldest) = self.fresh.first_entry()
            && (self.fresh_bytes > FRESH_BYTES_MAX || is_due(oldest.get()))
        {
            let note = oldest.remove();
            self.fresh_bytes -= note.bytes();
            self.write_down(batch, &note);
        }
    }

    /// The log must be kept from here on.
    pub fn offset(&self, log_end: u64) -> u64 {
        self.fresh.values().next().map_or(log_end, |oldest| oldest.offset)
    }

    pub fn save(&self, batch: &mut Batch, log_end: u64) {
        batch.set_meta(CURSOR, &self.offset(log_end));
    }

    /// When the oldest note was made.
    pub fn since(&self) -> Stamp {
        let fresh = self.fresh.values().next().map_or(Stamp::MAX, |oldest| oldest.noted_at);
        if self.uncompared.is_empty() { fresh.min(self.on_disk.since()) } else { Stamp::MIN }
    }

    /// The members that are owed more than is on its way, each with since when.
    pub fn owed(&self, started: Stamp) -> BTreeMap<Name, Stamp> {
        let uncompared = self.uncompared.iter().map(|member| (member.clone(), started));
        uncompared.chain(self.on_disk.oldest()).collect()
    }
}

impl Store {
    pub fn other_holders(&self, view: &View, address: &Address) -> Result<Vec<Name>> {
        Ok(view.holders(address)?.filter(|name| **name != self.node.name).cloned().collect())
    }

    pub fn confirm(&self, request: &ConfirmRequest) -> Result<()> {
        let (notes, mut batch) = (&mut self.writer.lock().notes, self.db.batch());
        for confirmation in &request.confirmations {
            for ticket in &confirmation.tickets {
                let Some(mut note) = notes.fresh.remove(ticket) else { continue };
                notes.fresh_bytes -= note.bytes();
                note.lacking.retain(|name| confirmation.stored_at.iter().all(|at| **name != **at));
                notes.write_down(&mut batch, &note);
            }
        }
        batch.commit()
    }

    pub fn debts(&self, noted_by: Stamp) -> Result<Debts> {
        let writer = self.writer.lock();
        let mut debts = Debts { clock: self.node.clock.stamp()?, ..Debts::default() };
        let view = self.node.view();
        for member in &writer.notes.uncompared {
            let (slices, ring) = (debts.owed.entry(member.clone()).or_default(), view.ring());
            let own = ring.owned_by(&self.node.name, view.catalog.widest_n_val());
            own.into_iter().for_each(|partition| slices.add_partition(partition, ring));
        }
        writer.hints.tell(&mut debts, noted_by);
        writer.notes.on_disk.tell(&mut debts, noted_by);
        for note in writer.notes.fresh.values().take_while(|note| note.noted_at <= noted_by) {
            for member in &note.lacking {
                debts.owed.entry(member.clone()).or_default().add(&note.address);
            }
        }
        Ok(debts)
    }

    /// Step 3, before the store serves.
    pub fn recover_notes(&self) -> Result<()> {
        let (view, log_end) = (self.node.view(), self.writer.lock().log.end());
        match self.db.meta(CURSOR)? {
            Some(offset) => self.scan_log(offset..log_end, |changes, _| {
                let noted = changes.heads.iter().filter(|entry| entry.is_noted);
                let addresses = noted.map(|entry| Address::from_joined(&entry.address));
                self.note_again(&view, addresses.collect::<Result<_>>()?).map(|()| Flow::Continue)
            })?,
            None if self.db.first_key(OBJECTS, &keys::everything())?.is_none() => {}
            None => {
                self.note_what_no_tree_covers()?;
                let others = view.topology.storage_nodes().filter(|name| **name != self.node.name);
                let uncompared = &mut self.writer.lock().notes.uncompared;
                *uncompared = others.filter(|_| view.topology.has_aae()).cloned().collect();
                self.db.set_meta(UNCOMPARED, uncompared)?;
            }
        }
        self.db.set_meta(CURSOR, &log_end)
    }

    pub fn end_comparison(&self, member: &Name) -> Result<()> {
        let uncompared = &mut self.writer.lock().notes.uncompared;
        uncompared.remove(member);
        self.db.set_meta(UNCOMPARED, uncompared)
    }

    /// For writes that are older than their notes.
    pub fn note_again(&self, view: &View, addresses: Vec<Address>) -> Result<()> {
        let (mut writer, mut batch) = (self.writer.lock(), self.db.batch());
        let now = self.node.clock.unchecked();
        for address in addresses {
            for member in self.other_holders(view, &address)? {
                batch.put(NOTES, &keys::hint(&member, &address), &now.0.to_be_bytes());
                writer.notes.on_disk.add(&member, &address, Stamp::MIN, now);
            }
        }
        batch.commit()
    }

    /// For a store that has lost its notes with its disk, or had none in format 1.
    pub fn note_what_no_tree_covers(&self) -> Result<()> {
        let view = self.node.view();
        let has_aae = view.topology.has_aae();
        let mut next = Some(Vec::new());
        while let Some(from) = next.take() {
            let mut addresses = Vec::new();
            self.db.scan(OBJECTS, &clipped(keys::everything(), &from), |key, value| {
                let address = keys::parse_object(key)?;
                let rules = view.catalog.rules_at(&address)?;
                if has_aae && !rules.props.aae_tree_exclude {
                    next = Some(keys::starting_with(address.bucket_prefix()).end);
                    return Ok(Flow::Stop);
                }
                if !rules.expiry.is_gone(decode_head(value)?.reach(), view.times.agreed) {
                    addresses.push(address);
                }
                next = (addresses.len() == PAGE_RECORDS).then(|| keys::after(key));
                Ok(if next.is_some() { Flow::Stop } else { Flow::Continue })
            })?;
            self.note_again(&view, addresses)?;
        }
        Ok(())
    }
}
