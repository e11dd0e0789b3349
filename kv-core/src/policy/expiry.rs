//! When a version is dead: its TTL has passed, or it lies under a cut.
//!
//! Hide by the clock, destroy by agreement. Reads ask [`Expiry::is_dead`] with the local clock;
//! whatever removes data asks [`Expiry::is_gone`] with the agreed time of the same view.
//!
//! Invariant: what is gone under one view is dead under every later view, unless a Touch that was
//! made in time turns up.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Stamp;
use crate::records::object::Stamps;

/// The times of one view that data is destroyed by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Agreed {
    pub time: Stamp,
    /// What was written before this has reached every replica; see [`crate::replication::spread`].
    pub spread: Stamp,
}

/// Kills, for good, whatever was both written and renewed before these times.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cut {
    pub written_before: Stamp,
    pub modified_before: Stamp,
}

impl Cut {
    pub fn dropping(at: Stamp) -> Self {
        Self { written_before: at, modified_before: Stamp::MAX }
    }

    /// Keeps dead what `ttl` had killed by `at`, when that TTL is replaced.
    pub fn replacing(ttl: Duration, at: Stamp) -> Self {
        Self { written_before: at, modified_before: at.minus(ttl) }
    }

    fn covers(self, stamps: Stamps) -> bool {
        stamps.written_at < self.written_before && stamps.renewed_at() < self.modified_before
    }

    fn includes(self, other: Self) -> bool {
        self.written_before >= other.written_before && self.modified_before >= other.modified_before
    }

    pub fn is_drop(self) -> bool {
        self.modified_before == Stamp::MAX
    }
}

/// A bucket's cuts, without those that another includes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cuts(pub Vec<Cut>);

impl Cuts {
    pub fn add(&mut self, new: Cut) {
        if !self.0.iter().any(|cut| cut.includes(new)) {
            self.0.retain(|&cut| !new.includes(cut));
            self.0.push(new);
            self.0.sort_by_key(|cut| cut.written_before);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = Cut> + '_ {
        self.0.iter().copied()
    }

    pub(crate) fn forget_after(&mut self, time: Stamp) {
        self.0.retain(|cut| cut.written_before <= time);
    }

    /// Everything written before this was dropped.
    pub fn dropped_before(&self) -> Stamp {
        self.iter().find(|cut| cut.is_drop()).map_or(Stamp::MIN, |cut| cut.written_before)
    }

    /// What was modified from this time on lies under no cut that a TTL left.
    pub fn expired_before(&self) -> Stamp {
        let of_ttls = self.iter().filter(|cut| !cut.is_drop());
        of_ttls.map(|cut| cut.modified_before).max().unwrap_or_default()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Expiry {
    pub ttl: Option<Duration>,
    pub cuts: Cuts,
}

impl Expiry {
    /// What was modified before this has outlived the TTL at `time`.
    pub fn horizon(&self, time: Stamp) -> Stamp {
        self.ttl.map_or(Stamp::MIN, |ttl| time.minus(ttl).next())
    }

    /// Its TTL, if that is shorter than the other's.
    pub fn shorter_than(&self, other: &Self) -> Option<Duration> {
        self.ttl.filter(|&ttl| other.ttl.is_none_or(|other| ttl < other))
    }

    pub fn is_dead(&self, stamps: Stamps, time: Stamp) -> bool {
        stamps.renewed_at() < self.horizon(time) || self.is_cut(stamps)
    }

    pub fn is_cut(&self, stamps: Stamps) -> bool {
        self.cuts.iter().any(|cut| cut.covers(stamps))
    }

    /// Whether the version may be destroyed. A view's TTL says nothing about what was written
    /// after its agreed time: the TTL may have been raised since, and old records imported.
    pub fn is_gone(&self, stamps: Stamps, agreed: Stamp) -> bool {
        self.is_dead(stamps, if stamps.written_at < agreed { agreed } else { Stamp::MIN })
    }

    pub fn is_dropped(&self, stamps: Stamps) -> bool {
        stamps.written_at < self.cuts.dropped_before()
    }
}
