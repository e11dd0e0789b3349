//! What stores owe each other: the writes that a replica may lack.
//!
//! 1. A store that takes a client's, a job's or a peer's write notes the key for its other holders.
//! 2. The sender tells it which of them have the write too, which strikes their notes out.
//! 3. The store itself brings each of the rest up to its own record, and then strikes it out.
//!
//! A note holds no value, so it revives nothing, and it has no time limit. A hint counts as a debt
//! as well. Invariant: while a replica lacks an acknowledged write, each store that has it says so.

use std::collections::{BTreeMap, BTreeSet};

use crate::base::quorum::Quorum;
use crate::layout::ring::{Partition, Ring};
use crate::layout::tree;
use crate::{Address, Name, Result, Stamp, ensure};

/// As many as the largest ring has partitions, so a slice lies in one partition of any.
const SLICES: u32 = 1024;

/// A set of equal slices of the key space.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Slices(pub [u64; SLICES as usize / 64]);

impl Slices {
    pub const NONE: Self = Self([0; SLICES as usize / 64]);
    pub fn add(&mut self, address: &Address) {
        let slice = tree::segment(address, SLICES) as usize;
        self.0[slice / 64] |= 1 << (slice % 64);
    }

    pub fn join(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(ours, theirs)| *ours |= theirs);
    }

    fn of(partition: Partition, ring: &Ring) -> std::ops::Range<usize> {
        let each = SLICES as usize / usize::from(ring.size());
        usize::from(partition) * each..(usize::from(partition) + 1) * each
    }

    pub fn add_partition(&mut self, partition: Partition, ring: &Ring) {
        Self::of(partition, ring).for_each(|slice| self.0[slice / 64] |= 1 << (slice % 64));
    }

    pub fn touch(&self, partition: Partition, ring: &Ring) -> bool {
        Self::of(partition, ring).any(|slice| self.0[slice / 64] >> (slice % 64) & 1 == 1)
    }
}

/// Where each store may lack writes.
#[derive(Clone, Debug, Default)]
pub struct Debts {
    /// The latest clock of those who told. Whatever they note from now on is dated after it.
    pub clock: Stamp,
    pub owed: BTreeMap<Name, Slices>,
}

impl Debts {
    pub fn join(&mut self, other: &Self) {
        self.clock = self.clock.max(other.clock);
        for (store, slices) in &other.owed {
            self.owed.entry(store.clone()).or_default().join(slices);
        }
    }

    pub fn is_current(&self, store: &str, partition: Partition, ring: &Ring) -> bool {
        self.owed.get(store).is_none_or(|slices| !slices.touch(partition, ring))
    }
}

/// Fails if a write that a majority acknowledged may be on none of the stores that told their
/// debts. Fallbacks count in a quorum, so any stores will do, and so will one that has lost its copy.
pub fn check_heard(
    silent: &BTreeSet<Name>,
    is_filled: impl Fn(&Name) -> bool,
    ring: &Ring,
    n_val: u32,
) -> Result<()> {
    let unfilled = ring.nodes().iter().filter(|name| !is_filled(name));
    let unheard: BTreeSet<_> = silent.iter().chain(unfilled).map(|name| &**name).collect();
    // A lone replica is read itself, so it need not tell.
    let majority = Quorum::Majority.of(ring.replicas(n_val)).max(2);
    ensure!(
        silent.is_empty() || unheard.len() < majority,
        CoverageIncomplete,
        "a write may be known only to {}, which cannot be asked or are being refilled; \
         bring them back, or evict those that are lost",
        Vec::from_iter(unheard).join(", ")
    );
    Ok(())
}
