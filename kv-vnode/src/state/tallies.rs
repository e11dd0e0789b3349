//! A summary, for each member, of the hints or of the notes that a store holds for it.

use std::collections::BTreeMap;

use kv_core::layout::keys;
use kv_core::records::encoding::decode_head;
use kv_core::replication::debt::{Debts, Slices};
use kv_core::{Address, Name, Object, Result, Stamp};
use kv_store::{Db, Family, Flow};

use crate::schema::HINTS;

#[derive(Clone, Copy)]
struct Tally {
    /// When the store took the first of them; [`Stamp::MIN`] if that was in an earlier run.
    since: Stamp,
    /// The earliest of their dates. A hint that is a tombstone has [`Stamp::MAX`].
    oldest: Stamp,
    slices: Slices,
}

impl Tally {
    const NONE: Self = Self { since: Stamp::MAX, oldest: Stamp::MAX, slices: Slices::NONE };
}

#[derive(Default)]
pub struct Tallies {
    all: BTreeMap<Name, Tally>,
    /// Of those that were added since a pass over the member's began.
    new: BTreeMap<Name, Tally>,
}

impl Tallies {
    pub fn load(db: &Db, family: Family, date: impl Fn(&[u8]) -> Result<Stamp>) -> Result<Self> {
        let mut tallies = Self::default();
        db.scan(&[family], &keys::everything(), |key, value| {
            let (member, address) = keys::parse_hint(key)?;
            tallies.add(&member.into(), &address, Stamp::MIN, date(value)?);
            Ok(Flow::Continue)
        })?;
        Ok(tallies)
    }

    pub fn add(&mut self, member: &Name, address: &Address, since: Stamp, date: Stamp) {
        for tallies in [&mut self.all, &mut self.new] {
            let tally = tallies.entry(member.clone()).or_insert(Tally::NONE);
            (tally.since, tally.oldest) = (tally.since.min(since), tally.oldest.min(date));
            tally.slices.add(address);
        }
    }

    /// Gives the members that it has begun a pass for.
    pub fn begin_passes(&mut self, is_due: impl Fn(&Name) -> bool) -> Vec<Name> {
        let due: Vec<_> = self.all.keys().filter(|member| is_due(member)).cloned().collect();
        self.new.retain(|member, _| !due.contains(member));
        due
    }

    /// Each one from before the pass has been removed, or added again since.
    pub fn end_pass(&mut self, member: &Name) {
        self.all.remove(member);
        self.all.extend(self.new.get(member).map(|&tally| (member.clone(), tally)));
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn oldest(&self) -> BTreeMap<Name, Stamp> {
        self.all.iter().map(|(member, tally)| (member.clone(), tally.oldest)).collect()
    }

    pub fn since(&self) -> Stamp {
        self.all.values().map(|tally| tally.since).fold(Stamp::MAX, Stamp::min)
    }

    pub fn tell(&self, debts: &mut Debts, noted_by: Stamp) {
        for (member, tally) in self.all.iter().filter(|(_, tally)| tally.since <= noted_by) {
            debts.owed.entry(member.clone()).or_default().join(&tally.slices);
        }
    }
}

/// What a hint holds the closed time back to.
pub fn hint_date(hint: &Object) -> Stamp {
    kv_core::replication::reap::oldest_sibling(hint).unwrap_or(Stamp::MAX)
}

pub fn load_hints(db: &Db) -> Result<Tallies> {
    Tallies::load(db, HINTS, |value| Ok(hint_date(&decode_head(value)?)))
}
