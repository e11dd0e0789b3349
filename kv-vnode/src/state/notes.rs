//! A store's notes of what other stores may lack; [`kv_core::replication::debt`] has the protocol.
//!
//! 1. A fresh note is in memory. Its change is marked in the log, in the batch that stores it.
//! 2. Most are struck out within moments. One that is not goes to disk, for the courier.
//! 3. A start notes again whatever is marked in the log beyond the oldest note that was fresh.
//!
//! Invariant: a note that has not been struck out is on disk, or its change is in that part of
//! the log.

use std::collections::{BTreeMap, BTreeSet};

use kv_core::layout::keys;
use kv_core::replication::debt::Debts;
use kv_core::{Address, Name, Reason, Result, Stamp};
use kv_store::{Batch, Db};

use super::tallies::Tallies;
use crate::schema::NOTES;

/// Where in the log the fresh notes begin. Format 1 had none.
pub const CURSOR: &str = "noted_from";

const UNCOMPARED: &str = "uncompared";

const FRESH_BYTES_MAX: usize = 32 << 20;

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
    /// The members that may lack any write from format 1, which kept no notes.
    pub uncompared: BTreeSet<Name>,
}

/// When a note on disk was last made.
pub fn date(value: &[u8]) -> Result<Stamp> {
    let bytes = value.try_into().map_err(|_| Reason::Corrupt.because("a note is garbled"))?;
    Ok(Stamp(i64::from_be_bytes(bytes)))
}

impl Notes {
    pub fn load(db: &Db, random: u64) -> Result<Self> {
        Ok(Self {
            fresh: BTreeMap::new(),
            fresh_bytes: 0,
            // A ticket of an earlier run must not pass for one of this.
            last_ticket: random >> 1,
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

    /// Strikes out the members that have a ticket's write, and writes the note down for the rest.
    pub fn confirm(&mut self, ticket: u64, stored_at: &[String], batch: &mut Batch) {
        let Some(mut note) = self.fresh.remove(&ticket) else { return };
        self.fresh_bytes -= note.bytes();
        note.lacking.retain(|name| stored_at.iter().all(|at| **name != **at));
        self.write_down(batch, &note);
    }

    pub fn set_uncompared(&mut self, members: BTreeSet<Name>, batch: &mut Batch) {
        batch.set_meta(UNCOMPARED, &members);
        self.uncompared = members;
    }

    pub fn tell(&self, debts: &mut Debts, noted_by: Stamp) {
        self.on_disk.tell(debts, noted_by);
        for note in self.fresh.values().take_while(|note| note.noted_at <= noted_by) {
            for member in &note.lacking {
                debts.owed.entry(member.clone()).or_default().add(&note.address);
            }
        }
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
