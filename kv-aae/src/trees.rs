//! The trees over the stored heads. They are used in memory, and stored as the toggles that make them.
//!
//! 1. A batch that changes heads also stores their toggles, as one entry.
//! 2. When those have piled up, they are replaced by one toggle for each segment that is not zero.
//!
//! Invariant: the toggles are committed with their heads, so no crash leaves the two at odds.

use std::collections::BTreeMap;

use kv_core::layout::keys;
use kv_core::layout::tree::{CACHED_SIZE, Tree};
use kv_core::records::encoding::FORMAT;
use kv_core::{Reason, Result};
use kv_store::{Batch, Db, Family, Flow};

pub const TOGGLES: Family = "toggles";
/// Set once they make up the whole trees. Format 1 stored none.
const IS_STORED: &str = "trees are stored";
/// A byte of `n_val`, three of the segment, and four of the hash.
const TOGGLE_BYTES: usize = 8;
const ENTRY_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct Trees {
    by_n_val: BTreeMap<u32, Tree>,
    pub is_stored: bool,
    unsaved: Vec<u8>,
    next_entry: u64,
    stored_toggles: usize,
}

fn packed(n_val: u32, segment: u32, hash: u32) -> [u8; TOGGLE_BYTES] {
    (u64::from(n_val) << 56 | u64::from(segment) << 32 | u64::from(hash)).to_be_bytes()
}

impl Trees {
    pub fn load(db: &Db) -> Result<Self> {
        let mut trees =
            Self { is_stored: db.meta::<bool>(IS_STORED)?.is_some(), ..Self::default() };
        db.scan(&[TOGGLES], &keys::everything(), |key, entry| {
            let toggles = entry.strip_prefix(&[FORMAT]).map(<[u8]>::as_chunks::<TOGGLE_BYTES>);
            let (Ok(number), Some((toggles, []))) = (key.try_into(), toggles) else {
                return Err(Reason::Corrupt.because("a stored tree is garbled"));
            };
            for toggle in toggles.iter().copied().map(u64::from_be_bytes) {
                trees
                    .of((toggle >> 56) as u32)
                    .toggle((toggle >> 32) as u32 & 0xff_ffff, toggle as u32);
            }
            trees.next_entry = u64::from_be_bytes(number) + 1;
            trees.stored_toggles += toggles.len();
            Ok(Flow::Continue)
        })?;
        Ok(trees)
    }

    pub fn of(&mut self, n_val: u32) -> &mut Tree {
        self.by_n_val.entry(n_val).or_insert_with(|| Tree::new(CACHED_SIZE))
    }

    pub fn toggle(&mut self, n_val: u32, segment: u32, hash: u32) {
        self.of(n_val).toggle(segment, hash);
        if self.is_stored {
            self.unsaved.extend(packed(n_val, segment, hash));
        }
    }

    pub fn save(&mut self, batch: &mut Batch) {
        if self.stored_toggles > (self.by_n_val.len() + 2) * CACHED_SIZE as usize {
            self.condense(batch);
        }
        self.append(batch);
    }

    fn append(&mut self, batch: &mut Batch) {
        for toggles in std::mem::take(&mut self.unsaved).chunks(ENTRY_BYTES) {
            batch.put(TOGGLES, &self.next_entry.to_be_bytes(), &[&[FORMAT], toggles].concat());
            self.next_entry += 1;
            self.stored_toggles += toggles.len() / TOGGLE_BYTES;
        }
    }

    /// Step 2. What is left says nothing of the heads that have gone.
    pub fn condense(&mut self, batch: &mut Batch) {
        if self.stored_toggles > 0 {
            batch.delete_range(TOGGLES, &(Vec::new()..self.next_entry.to_be_bytes().to_vec()));
        }
        let each = self.by_n_val.iter().flat_map(|(&n_val, tree)| {
            tree.filled_segments().map(move |(segment, hash)| packed(n_val, segment, hash))
        });
        (self.unsaved, self.stored_toggles, self.is_stored) = (each.flatten().collect(), 0, true);
        self.append(batch);
        batch.set_meta(IS_STORED, &true);
    }

    pub fn clear(&mut self, batch: &mut Batch) {
        self.by_n_val.clear();
        self.condense(batch);
    }
}

#[cfg(test)]
mod tests {
    use kv_store::{FamilySpec, LocalDisk, LogDamage};

    use super::*;

    #[test]
    #[expect(clippy::disallowed_methods, reason = "it is about what RocksDB keeps")]
    fn what_is_stored_gives_the_same_trees_and_stays_bounded() {
        let (dir, disk) = (tempfile::TempDir::new().unwrap(), LocalDisk::shared(64 << 20, false));
        let specs = [FamilySpec::named(TOGGLES)];
        let mut db = Db::open(&disk, dir.path(), &specs, LogDamage::LosesTheRest).unwrap();
        let (mut trees, mut counts) = (Trees::load(&db).unwrap(), Vec::new());
        assert!(!trees.is_stored);
        for round in 0..7u32 {
            let mut batch = Batch::default();
            if round == 0 {
                trees.condense(&mut batch);
            }
            for number in (round << 20..).take(1 << 20) {
                let hash = number.wrapping_mul(2_654_435_761);
                trees.toggle(1 + number % 2 * 15, CACHED_SIZE - 1 - hash % 999, hash);
            }
            trees.save(&mut batch);
            db.prepare(&batch).unwrap();
            let loaded = Trees::load(&db).unwrap();
            assert!(loaded.is_stored && loaded.by_n_val == trees.by_n_val);
            counts.push(loaded.stored_toggles >> 20);
            trees = loaded;
        }
        assert_eq!(counts, [1, 2, 3, 4, 5, 0, 1]);
    }
}
