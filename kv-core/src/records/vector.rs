//! Dots and version vectors.

use serde::{Deserialize, Serialize};

/// Names one write. No dot is ever used twice.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Dot {
    pub actor: u64,
    pub counter: u64,
}

/// The latest dot of each actor, sorted by actor.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct VersionVector(Vec<Dot>);

impl VersionVector {
    /// No real counter gets here, so counting on from a decoded one cannot overflow.
    const COUNTER_MAX: u64 = 1 << 62;
    /// A client can forge a context, and must leave room to count on from it.
    const CLAIMED_MAX: u64 = Self::COUNTER_MAX / 2;

    fn find(&self, actor: u64) -> Result<usize, usize> {
        self.0.binary_search_by_key(&actor, |dot| dot.actor)
    }

    fn counter(&self, actor: u64) -> u64 {
        self.find(actor).map_or(0, |at| self.0[at].counter)
    }

    pub fn covers(&self, dot: Dot) -> bool {
        dot.counter <= self.counter(dot.actor)
    }

    /// Each dot with the counter that `other` has for its actor, in one pass over both.
    fn beside(&self, other: &Self) -> impl Iterator<Item = (Dot, u64)> {
        let mut theirs = other.dots().peekable();
        self.dots().map(move |dot| {
            while theirs.next_if(|it| it.actor < dot.actor).is_some() {}
            (dot, theirs.next_if(|it| it.actor == dot.actor).map_or(0, |it| it.counter))
        })
    }

    pub fn descends(&self, other: &Self) -> bool {
        other.beside(self).all(|(dot, ours)| dot.counter <= ours)
    }

    pub fn join(&mut self, other: &Self) {
        if !self.descends(other) {
            self.0.extend(&other.0);
            // A stable sort merges the two sorted runs in linear time.
            self.0.sort_by_key(|dot| (dot.actor, std::cmp::Reverse(dot.counter)));
            self.0.dedup_by_key(|dot| dot.actor);
        }
    }

    pub(crate) fn meet(&mut self, other: &Self) {
        let lower = |(dot, theirs): (Dot, u64)| Dot { counter: dot.counter.min(theirs), ..dot };
        self.0 = self.beside(other).map(lower).filter(|dot| dot.counter > 0).collect();
    }

    /// The latest dot of each actor.
    pub fn dots(&self) -> impl Iterator<Item = Dot> {
        self.0.iter().copied()
    }

    pub fn actors(&self) -> usize {
        self.0.len()
    }

    /// How many of its actors `other` lacks.
    pub fn actors_beyond(&self, other: &Self) -> usize {
        self.beside(other).filter(|&(_, theirs)| theirs == 0).count()
    }

    pub fn mint(&mut self, actor: u64) -> Dot {
        let dot = Dot { actor, counter: self.counter(actor) + 1 };
        match self.find(actor) {
            Ok(at) => self.0[at] = dot,
            Err(at) => self.0.insert(at, dot),
        }
        dot
    }

    pub(crate) fn may_be_claimed(&self) -> bool {
        self.is_well_formed() && self.0.iter().all(|dot| dot.counter < Self::CLAIMED_MAX)
    }

    pub(crate) fn is_well_formed(&self) -> bool {
        self.0.is_sorted_by(|a, b| a.actor < b.actor)
            && self.0.iter().all(|dot| (1..Self::COUNTER_MAX).contains(&dot.counter))
    }
}

/// Who a store writes one record as. It is stored beside the object and never sent, so it goes
/// when the record goes; and it is void in a later epoch, whose store may have lost writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Actor {
    pub epoch: u64,
    pub id: u64,
}

impl Actor {
    pub fn current(stored: Option<Self>, epoch: u64, random: impl FnOnce() -> u64) -> Self {
        stored.filter(|actor| actor.epoch == epoch).unwrap_or_else(|| Self { epoch, id: random() })
    }
}
