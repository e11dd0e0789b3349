//! When a version is dead: its TTL has passed, or it lies under a cut.
//!
//! Hide by the clock, destroy by agreement. Reads ask [`Expiry::is_dead`] with the local clock;
//! whatever removes data asks [`Expiry::is_gone`] with the agreed time of the same view. What a
//! change that can still be undone has killed is dead and not gone.
//!
//! Invariant: what is gone under one view is dead under every later view, unless a Touch that was
//! made in time turns up.

use std::ops::Range;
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
    /// It spares earlier writes, which an undo may be about.
    #[serde(default, skip_serializing_if = "is_unset")]
    pub written_from: Stamp,
    pub written_before: Stamp,
    pub modified_before: Stamp,
}

fn is_unset(stamp: &Stamp) -> bool {
    stamp.known().is_none()
}

impl Cut {
    pub fn dropping(at: Stamp) -> Self {
        Self { written_from: Stamp::MIN, written_before: at, modified_before: Stamp::MAX }
    }

    /// Keeps dead what `ttl` had killed by `at`, when that TTL is replaced.
    pub fn replacing(ttl: Duration, at: Stamp) -> Self {
        Self { modified_before: at.minus(ttl), ..Self::dropping(at) }
    }

    pub(crate) fn covers(self, stamps: Stamps) -> bool {
        (self.written_from..self.written_before).contains(&stamps.written_at)
            && stamps.renewed_at() < self.modified_before
    }

    fn includes(self, other: Self) -> bool {
        self.written_from <= other.written_from
            && self.written_before >= other.written_before
            && self.modified_before >= other.modified_before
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
        let is_empty = new.written_from >= new.written_before || is_unset(&new.modified_before);
        if !is_empty && !self.includes(new) {
            self.0.retain(|&cut| !new.includes(cut));
            self.0.push(new);
            self.0.sort_by_key(|cut| (cut.written_before, cut.written_from));
        }
    }

    pub fn includes(&self, other: Cut) -> bool {
        self.iter().any(|cut| cut.includes(other))
    }

    pub fn iter(&self) -> impl Iterator<Item = Cut> + '_ {
        self.0.iter().copied()
    }

    pub(crate) fn forget_after(&mut self, time: Stamp) {
        self.0.retain(|cut| {
            cut.written_before <= time && (cut.is_drop() || cut.modified_before <= time)
        });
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

fn horizon_under(ttl: Option<Duration>, time: Stamp) -> Stamp {
    ttl.map_or(Stamp::MIN, |ttl| time.minus(ttl).next())
}

/// A shortening of the TTL that can still be undone. It keeps what was written before it, for as
/// long as the old TTL would have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reprieve {
    /// What it hides, whatever the TTL is now.
    pub cut: Cut,
    pub old_ttl: Option<Duration>,
    pub new_ttl: Duration,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Expiry {
    pub ttl: Option<Duration>,
    pub cuts: Cuts,
    /// Of the latest drop that can still be undone.
    pub hidden_before: Stamp,
    /// Oldest first.
    pub reprieves: Vec<Reprieve>,
}

impl Expiry {
    /// What was modified before this has outlived the TTL at `time`.
    pub fn horizon(&self, time: Stamp) -> Stamp {
        horizon_under(self.ttl, time)
    }

    /// The same for a write of this age, and every TTL that an undo could give it back.
    pub fn horizon_for(&self, written_at: Stamp, time: Stamp) -> Stamp {
        let later = self.reprieves.iter().filter(|it| written_at < it.cut.written_before);
        later.map(|it| horizon_under(it.old_ttl, time)).fold(self.horizon(time), Stamp::min)
    }

    /// Its TTL, if that is shorter than the other's.
    pub fn shorter_than(&self, other: &Self) -> Option<Duration> {
        self.ttl.filter(|&ttl| other.ttl.is_none_or(|other| ttl < other))
    }

    pub fn is_dead(&self, stamps: Stamps, time: Stamp) -> bool {
        stamps.renewed_at() < self.horizon(time) || self.all_cuts().any(|cut| cut.covers(stamps))
    }

    /// With those that an undo would take back.
    pub fn all_cuts(&self) -> impl Iterator<Item = Cut> {
        let pending = self.reprieves.iter().map(|reprieve| reprieve.cut);
        self.cuts.iter().chain(pending).chain(self.hidden_before.known().map(Cut::dropping))
    }

    pub fn is_cut(&self, stamps: Stamps) -> bool {
        self.cuts.iter().any(|cut| cut.covers(stamps))
    }

    /// Whether the version may be destroyed. A view's TTL says nothing about what was written
    /// after its agreed time: the TTL may have been raised since, and old records imported.
    pub fn is_gone(&self, stamps: Stamps, agreed: Stamp) -> bool {
        self.is_past_undo(stamps, if stamps.written_at < agreed { agreed } else { Stamp::MIN })
    }

    /// Whether it is dead, and would stay so if every change that can be undone were.
    pub fn is_past_undo(&self, stamps: Stamps, time: Stamp) -> bool {
        self.is_cut(stamps) || stamps.renewed_at() < self.past_undo_before(stamps.written_at, time)
    }

    /// A reprieve holds against its own TTL and all later ones, and not against an earlier one's cut.
    fn past_undo_before(&self, written_at: Stamp, time: Stamp) -> Stamp {
        let later = self.reprieves.iter().filter(|it| written_at < it.cut.written_before);
        later.rfold(self.horizon(time), |so_far, it| {
            so_far.max(it.cut.modified_before).min(horizon_under(it.old_ttl, time))
        })
    }

    /// What the TTL has put past any undo by `at`, of the writes before some time.
    pub(crate) fn gone_as_cuts(&self, until: Stamp, at: Stamp) -> impl Iterator<Item = Cut> {
        let ends = self.reprieves.iter().map(move |it| it.cut.written_before.min(until));
        let starts = std::iter::once(Stamp::MIN).chain(ends.clone());
        starts.zip(ends.chain([until])).map(move |(written_from, written_before)| {
            let modified_before = self.past_undo_before(written_from, at.previous());
            Cut { written_from, written_before, modified_before }
        })
    }

    pub fn is_dropped(&self, stamps: Stamps) -> bool {
        stamps.written_at < self.cuts.dropped_before()
    }

    /// A write from before this may outlive a later one, because of an undo, made or to come.
    pub fn spared_before(&self) -> Stamp {
        let pending = self.reprieves.iter().map(|reprieve| reprieve.cut.written_before);
        pending.chain(self.cuts.iter().map(|cut| cut.written_from)).max().unwrap_or_default()
    }

    /// Dates at which nothing is gone at `time`, however much has expired: each was hidden at once
    /// by a change that can be undone, and no import could have it since.
    pub fn kept_dates(&self, time: Stamp) -> impl Iterator<Item = Range<Stamp>> {
        let mut horizon = Stamp::MIN;
        self.reprieves.iter().map(move |&Reprieve { cut, old_ttl, new_ttl }| {
            horizon = horizon.max(horizon_under(old_ttl, time));
            let at = cut.written_before;
            let over_it = self.cuts.iter().filter(|cut| !cut.is_drop() && cut.written_from < at);
            let gone_before = over_it.map(|cut| cut.modified_before);
            let longest = self.ttl.map_or(new_ttl, |ttl| ttl.max(new_ttl));
            gone_before.fold(horizon, Stamp::max)..at.minus(longest)
        })
    }
}
