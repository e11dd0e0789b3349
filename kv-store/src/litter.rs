//! What a store knows of the garbage in its files: since when it has had any, and about where.
//!
//! Only the date is stored, as the places are made of users' keys. So a store that opens with a
//! date suspects everything.
//!
//! Invariant: a batch that leaves garbage is committed with a date, unless one is stored already.

use std::collections::BTreeMap;

use kv_core::policy::suspects::Suspects;
use kv_core::{Result, Stamp};

use crate::batch::{Batch, Family};
use crate::db::Db;

const SINCE: &str = "garbage since";
/// A store has no clock, so new garbage has this date until it is next asked about.
const UNDATED: Stamp = Stamp::MAX;

pub type Places = BTreeMap<Family, Suspects>;

#[derive(Default)]
struct Heap {
    since: Option<Stamp>,
    places: Places,
}

impl Heap {
    fn add(&mut self, family: Family, prefix: &[u8]) {
        self.since.get_or_insert(UNDATED);
        self.places.entry(family).or_default().add(prefix);
    }
}

fn joined(mut places: Places, others: &Places) -> Places {
    others.iter().for_each(|(family, other)| places.entry(family).or_default().join(other));
    places
}

pub struct Litter {
    /// What a scrub of the whole store has begun on.
    in_hand: Heap,
    fresh: Heap,
    /// `None` if the store says nothing.
    stored: Option<Option<Stamp>>,
}

impl Litter {
    pub(crate) fn load(db: &Db) -> Result<Self> {
        let (stored, mut fresh) = (db.meta(SINCE)?, Heap::default());
        // Format 1 kept no date.
        fresh.since = stored.unwrap_or((!db.was_blank).then_some(UNDATED));
        if fresh.since.is_some() {
            db.families.iter().for_each(|family| fresh.add(family, &[]));
        }
        Ok(Self { in_hand: Heap::default(), fresh, stored })
    }

    fn oldest(&self) -> Option<Stamp> {
        self.in_hand.since.into_iter().chain(self.fresh.since).min()
    }

    pub(crate) fn note(&mut self, batch: &mut Batch) {
        batch.suspects().for_each(|(family, prefix)| self.fresh.add(family, prefix));
        if !self.is_stored() {
            batch.set_meta(SINCE, self.stored.insert(self.oldest()));
        }
    }

    /// Whether its date is as the last batch had it.
    pub fn is_stored(&self) -> bool {
        self.stored == Some(self.oldest())
    }

    /// The date of the oldest garbage. What has none, or a later one, is dated `now`.
    pub fn since(&mut self, now: Stamp) -> Option<Stamp> {
        let dates = self.in_hand.since.iter_mut().chain(&mut self.fresh.since);
        dates.for_each(|since| *since = now.min(*since));
        self.oldest()
    }

    pub fn places(&self) -> Places {
        joined(self.in_hand.places.clone(), &self.fresh.places)
    }

    /// Gives the places that [`Litter::end_scrub`] will forget.
    pub fn begin_scrub(&mut self) -> Places {
        self.in_hand = Heap { since: self.oldest(), places: self.places() };
        self.fresh = Heap::default();
        self.in_hand.places.clone()
    }

    pub fn end_scrub(&mut self) {
        self.in_hand = Heap::default();
    }
}
