//! Reads the records of a batch of writes before it takes the write lock, so that no other batch
//! waits for its disk reads.
//!
//! 1. Note the count of commits to the key's stripe, and then read the record.
//! 2. A commit raises the counts of its keys' stripes before it lets the lock go.
//! 3. Under the lock, use the record only if the count is still the same.
//!
//! Invariant: a preloaded record that is used is what a read under the lock would have given.

use std::sync::atomic::{AtomicU64, Ordering};

use kv_core::Result;
use kv_rpc::BATCH_BYTES;
use proto::internal::Write;

use crate::store::{Record, Slot, Store};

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

    fn preload(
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

pub struct Preloaded {
    commits: u64,
    pub record: Option<Record>,
}

impl Store {
    /// Each write's slot, with its record if that fits in memory and could be read. The others are
    /// read under the lock, which reports any error.
    pub fn preload(&self, writes: &[Write]) -> Vec<Result<(Slot, Option<Preloaded>)>> {
        let (view, mut bytes) = (self.node.view(), 0);
        let preload = |write: &Write| {
            let slot = Slot::parse(&write.address, write.hint_for.as_deref())?;
            if bytes >= BATCH_BYTES {
                return Ok((slot, None));
            }
            let preloaded = self.stripes.preload(&slot, || self.load(&slot, &view)).ok();
            let record = preloaded.as_ref().and_then(|preloaded| preloaded.record.as_ref());
            bytes += record.map_or(0, |record| record.object.body_bytes());
            Ok((slot, preloaded))
        };
        writes.iter().map(preload).collect()
    }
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
