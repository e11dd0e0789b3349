//! When a tombstone may be forgotten.
//!
//! 1. Each store publishes a closed time, below every sibling that it holds as a hint. The least
//!    of them is the settled time; only tombstones written before it are reaped.
//! 2. Every primary merges the tombstones, fsyncs, and answers with its clock.
//! 3. The control plane commits the fence and the answers, unless a store restarted meanwhile.
//! 4. Each primary waits for the view with that fence, and removes what the tombstones cover.
//!
//! Invariant: after step 2 the deleted values exist only in flight and in old copies of disks.
//! The fence refuses the first; the committed answers expose the second.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Name, Object, Stamp};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fence {
    /// A copy read after this has seen every reaped tombstone.
    pub clock: Stamp,
    /// A sibling written from this time on lies under no reaped tombstone.
    pub settled: Stamp,
}

impl Fence {
    pub fn new<'a>(answers: impl Iterator<Item = &'a Answer>, settled: Stamp) -> Self {
        Self { clock: answers.map(|answer| answer.clock).max().unwrap_or_default(), settled }
    }

    pub fn raise(&mut self, other: Self) {
        self.clock = self.clock.max(other.clock);
        self.settled = self.settled.max(other.settled);
    }

    pub fn includes(self, other: Self) -> bool {
        self.clock >= other.clock && self.settled >= other.settled
    }

    pub fn refuses(self, read_at: Stamp, written_at: Stamp) -> bool {
        read_at <= self.clock && written_at < self.settled
    }
}

/// How far beyond its view's agreed time a store can vouch for what it reads.
pub const PROOF_LEASE: Duration = Duration::from_secs(5);

/// The time that a copy may claim to have been read at. A store that is cut off may have been
/// evicted, and then misses reaps; so its word goes no further than its view.
pub fn proof(clock: Stamp, agreed: Stamp, fence: Fence) -> Stamp {
    clock.min(agreed.plus(PROOF_LEASE).max(fence.clock.next()))
}

/// A primary's word that it has a batch of tombstones on disk.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Answer {
    pub node: Name,
    pub epoch: u64,
    pub clock: Stamp,
}

/// What a store has fsynced, and may therefore publish.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Marks {
    /// Its clock at the last fsync. A store found below its committed one is an old copy.
    pub durable: Stamp,
    pub closed: Stamp,
    /// It owes no other store anything that was written before this.
    #[serde(default)]
    pub shared: Stamp,
}

impl Marks {
    pub fn raise(&mut self, other: Self) {
        self.durable = self.durable.max(other.durable);
        self.closed = self.closed.max(other.closed);
        self.shared = self.shared.max(other.shared);
    }

    /// Advances the shared time, given when the store took the oldest write that it owes. No write
    /// that it takes is dated more than `trail` before then.
    pub fn share(&mut self, owed_since: Stamp, trail: Duration) {
        self.shared = self.shared.max(owed_since.minus(trail).min(self.closed));
    }

    pub fn set_back(&mut self, to: Stamp) {
        for mark in [&mut self.durable, &mut self.closed, &mut self.shared] {
            *mark = to.min(*mark);
        }
    }
}

/// A store's next closed time: `wanted`, unless a hint holds it back. It never falls.
pub fn close(closed: Stamp, oldest_hint: Option<Stamp>, wanted: Stamp) -> Stamp {
    closed.max(oldest_hint.map_or(wanted, |oldest| wanted.min(oldest.previous())))
}

/// The age of a hint. A tombstone has none: delivered late, it brings nothing back.
pub fn oldest_sibling(object: &Object) -> Option<Stamp> {
    object.siblings.iter().map(|sibling| sibling.stamps.written_at).min()
}

pub fn is_settled(tombstone: &Object, settled: Stamp) -> bool {
    tombstone.reach().written_at < settled
}

/// Whether step 4 removes a record: it holds nothing, and knows nothing that was not inspected.
pub fn removes(stored: &Object, inspected: &Object) -> bool {
    stored.is_tombstone()
        && inspected.vector.descends(&stored.vector)
        && inspected.deleted_before >= stored.deleted_before
        && inspected.hollows.iter().all(|hollow| !stored.removes(hollow.sibling.dot))
}

/// Whether a primary that the tombstone may not reach has anything that it would remove.
pub fn would_remove(tombstone: &Object, stored: &Object) -> bool {
    stored.siblings.iter().any(|sibling| tombstone.takes_away(sibling))
}
