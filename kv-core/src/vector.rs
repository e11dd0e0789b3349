//! Dots and version vectors.

use serde::{Deserialize, Serialize};

/// Names one write. No dot is ever used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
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

    fn find(&self, actor: u64) -> Result<usize, usize> {
        self.0.binary_search_by_key(&actor, |dot| dot.actor)
    }

    fn counter(&self, actor: u64) -> u64 {
        self.find(actor).map_or(0, |at| self.0[at].counter)
    }

    pub fn covers(&self, dot: Dot) -> bool {
        dot.counter <= self.counter(dot.actor)
    }

    pub fn descends(&self, other: &Self) -> bool {
        other.0.iter().all(|&dot| self.covers(dot))
    }

    pub fn join(&mut self, other: &Self) {
        for &dot in &other.0 {
            self.include(dot);
        }
    }

    pub fn mint(&mut self, actor: u64) -> Dot {
        let dot = Dot { actor, counter: self.counter(actor) + 1 };
        self.include(dot);
        dot
    }

    fn include(&mut self, dot: Dot) {
        match self.find(dot.actor) {
            Ok(at) => self.0[at] = self.0[at].max(dot),
            Err(at) => self.0.insert(at, dot),
        }
    }

    pub(crate) fn is_well_formed(&self) -> bool {
        self.0.is_sorted_by(|a, b| a.actor < b.actor)
            && self.0.iter().all(|dot| (1..Self::COUNTER_MAX).contains(&dot.counter))
    }
}
