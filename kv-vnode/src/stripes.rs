//! Lets a write's record be read before the write reaches the owner, which then waits for no disk.
//!
//! 1. Note the count of commits to the key's stripe, and then read the record.
//! 2. A commit raises the counts of its keys' stripes before the owner takes its next step.
//! 3. The owner uses the record only if the count is still the same.
//!
//! Invariant: a preloaded record that is used is what a read by the owner would have given.

use std::sync::atomic::{AtomicU64, Ordering};

use kv_core::Result;

use crate::slot::{Record, Slot};

const STRIPES: usize = 4096;

pub struct Stripes(Box<[AtomicU64]>);

impl Default for Stripes {
    fn default() -> Self {
        Self((0..STRIPES).map(|_| AtomicU64::new(0)).collect())
    }
}

impl Stripes {
    fn of(&self, slot: &Slot) -> &AtomicU64 {
        &self.0[slot.address.placement_hash() as usize % STRIPES]
    }

    pub fn note_commit(&self, slot: &Slot) {
        self.of(slot).fetch_add(1, Ordering::Release);
    }

    pub fn preload(
        &self,
        slot: &Slot,
        read: impl FnOnce() -> Result<Option<Record>>,
    ) -> Result<Preloaded> {
        let commits = self.of(slot).load(Ordering::Acquire);
        Ok(Preloaded { commits, record: read()? })
    }

    pub fn is_current(&self, slot: &Slot, preloaded: &Preloaded) -> bool {
        self.of(slot).load(Ordering::Acquire) == preloaded.commits
    }
}

#[derive(Clone)]
pub struct Preloaded {
    commits: u64,
    pub record: Option<Record>,
}

#[cfg(test)]
mod tests {
    use kv_core::Address;

    use super::*;

    #[test]
    fn a_commit_during_or_after_the_read_voids_it() {
        let slot = Slot { address: Address::new("t", "b", "k").unwrap(), hint_for: None };
        let stripes = Stripes::default();
        let overtaken = stripes.preload(&slot, || {
            stripes.note_commit(&slot);
            Ok(None)
        });
        assert!(!stripes.is_current(&slot, &overtaken.unwrap()));

        let undisturbed = stripes.preload(&slot, || Ok(None)).unwrap();
        assert!(stripes.is_current(&slot, &undisturbed));
        stripes.note_commit(&slot);
        assert!(!stripes.is_current(&slot, &undisturbed));
    }
}
