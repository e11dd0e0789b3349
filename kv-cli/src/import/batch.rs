//! A batch of rows, and what keeps the rows of one key in the order of the file.
//!
//! Within a batch, only the row that would be left is sent. A batch that shares a key with one that
//! may still be on its way waits for that.

use std::collections::{HashMap, HashSet, VecDeque};
use std::hash::{BuildHasher, RandomState};

use kv_core::Stamp;
use kv_core::base::limits;
use prost::Message;
use serde::Serialize;

use super::destination::Item;

pub const AT_ONCE: usize = 3;
const ROWS: usize = 500;
const BYTES: usize = 2 * limits::MIB;

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Totals {
    pub stored: u64,
    /// There already, or replaced by something later.
    pub present: u64,
    pub expired: u64,
    pub purged: u64,
    pub bad: u64,
    /// Of those stored, the ones whose key has another value too.
    pub siblings: u64,
    /// Of those present, the ones that only a row of this file replaced.
    #[serde(skip)]
    pub replaced: u64,
}

impl Totals {
    pub fn add(&mut self, other: Self) {
        self.stored += other.stored;
        self.present += other.present;
        self.expired += other.expired;
        self.purged += other.purged;
        self.siblings += other.siblings;
        self.replaced += other.replaced;
    }
}

#[derive(Default)]
pub struct Batch {
    pub items: Vec<Item>,
    bytes: usize,
    pub bad_rows: Vec<(u64, String)>,
    pub totals: Totals,
    pub last_line: u64,
    pub follows_earlier: bool,
}

/// The keys of the last few batches.
#[derive(Default)]
pub struct Recent {
    hasher: RandomState,
    batches: VecDeque<HashSet<u64>>,
}

impl Batch {
    pub fn push(&mut self, line: u64, row: Result<Item, String>) {
        self.last_line = line;
        match row {
            Ok(item) => {
                self.bytes += item.put.encoded_len();
                self.items.push(item);
            }
            Err(problem) => self.bad_rows.push((line, problem)),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.last_line == 0
    }

    pub fn is_full(&self) -> bool {
        self.items.len() + self.bad_rows.len() >= ROWS || self.bytes >= BYTES
    }

    pub fn ordered(mut self, recent: &mut Recent) -> Self {
        let mut last = HashMap::new();
        for item in self.items.iter().filter(|item| item.replaces()) {
            let rank = (item.lifetime.last_modified.unwrap_or(Stamp::MAX), item.line);
            let best = last.entry((&item.put.bucket, &item.put.key)).or_insert(rank);
            *best = rank.max(*best);
        }
        let keys: HashSet<_> = last.keys().map(|key| recent.hasher.hash_one(key)).collect();
        let (winners, before): (HashSet<_>, _) =
            (last.into_values().map(|(_, line)| line).collect(), self.items.len());
        self.items.retain(|item| !item.replaces() || winners.contains(&item.line));
        self.totals.replaced = (before - self.items.len()) as u64;
        self.totals.present = self.totals.replaced;

        self.follows_earlier = recent.batches.iter().any(|earlier| !earlier.is_disjoint(&keys));
        recent.batches.push_front(keys);
        recent.batches.truncate(AT_ONCE);
        self
    }
}
