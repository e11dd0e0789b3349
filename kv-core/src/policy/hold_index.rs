//! Finds the holds on a value without going through them all.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use crate::policy::filter::Filter;
use crate::policy::holds::{Hold, HoldSet, Phase};
use crate::records::index::IndexEntry;
use crate::{Address, Result, Sibling, Stamp};

type Filed<K> = BTreeMap<K, Vec<Arc<Hold>>>;

/// The holds on one bucket, or on the whole type. Each is filed by its narrowest limit.
#[derive(Debug, Default)]
struct Shelf {
    by_key: Filed<String>,
    by_entry: Filed<IndexEntry>,
    by_prefix: Filed<Vec<u8>>,
    prefix_lengths: BTreeSet<usize>,
    placing: Vec<Arc<Hold>>,
    last_pinned: Option<Stamp>,
}

/// What all the keys that can match start with.
fn common_prefix(filter: &Filter) -> Vec<u8> {
    let [prefix, start, end] = [&filter.key_prefix, &filter.start_key, &filter.end_key]
        .map(|key| key.as_deref().unwrap_or_default().as_bytes());
    let shared = start.iter().zip(end).take_while(|(a, b)| a == b).count();
    if shared > prefix.len() { &start[..shared] } else { prefix }.to_vec()
}

impl Shelf {
    fn file(&mut self, hold: &Arc<Hold>) {
        let (filter, add) = (&hold.filter, |list: &mut Vec<_>| list.push(hold.clone()));
        match &filter.index {
            _ if !filter.listed_keys.is_empty() => {
                let keys = filter.listed_keys.iter().cloned();
                keys.for_each(|key| add(self.by_key.entry(key).or_default()));
            }
            Some(entry) => {
                let entry = |term| IndexEntry { name: entry.name.clone(), term };
                let entries = filter.terms().cloned().map(entry);
                entries.for_each(|entry| add(self.by_entry.entry(entry).or_default()));
            }
            None => {
                let prefix = common_prefix(filter);
                self.prefix_lengths.insert(prefix.len());
                add(self.by_prefix.entry(prefix).or_default());
            }
        }
        match hold.phase {
            Phase::Pinned(at) => self.last_pinned = self.last_pinned.max(Some(at)),
            _ => add(&mut self.placing),
        }
    }

    fn on_key<'a>(&'a self, key: &'a str) -> impl Iterator<Item = &'a Arc<Hold>> {
        let prefixes = self.prefix_lengths.iter().map_while(|&length| key.as_bytes().get(..length));
        let lists = prefixes.filter_map(|prefix| self.by_prefix.get(prefix));
        lists.chain(self.by_key.get(key)).flatten().filter(move |hold| hold.filter.has_key(key))
    }
}

/// The holds of a type, which all of its buckets' rules share.
#[derive(Debug, Default)]
pub struct Holds {
    set: Arc<HoldSet>,
    /// By bucket; the empty name stands for all of them.
    shelves: OnceLock<BTreeMap<String, Shelf>>,
}

impl PartialEq for Holds {
    fn eq(&self, other: &Self) -> bool {
        self.set == other.set
    }
}

impl Eq for Holds {}

impl Deref for Holds {
    type Target = HoldSet;

    fn deref(&self) -> &HoldSet {
        &self.set
    }
}

impl Holds {
    pub(crate) fn new(set: Arc<HoldSet>) -> Self {
        Self { set, shelves: OnceLock::new() }
    }

    fn shelves(&self, bucket: &str) -> impl Iterator<Item = &Shelf> {
        let shelves = self.shelves.get_or_init(|| {
            let mut shelves = BTreeMap::<_, Shelf>::new();
            for hold in self.standing() {
                let bucket = hold.filter.scope.bucket.clone().unwrap_or_default();
                shelves.entry(bucket).or_default().file(hold);
            }
            shelves
        });
        shelves.get("").into_iter().chain(shelves.get(bucket))
    }

    pub fn being_placed_on(&self, bucket: &str) -> impl Iterator<Item = &Arc<Hold>> {
        self.shelves(bucket).flat_map(|shelf| &shelf.placing)
    }

    pub(crate) fn last_pinned(&self, bucket: &str) -> Option<Stamp> {
        self.shelves(bucket).filter_map(|shelf| shelf.last_pinned).max()
    }

    /// Whether some value at the address would be covered.
    pub fn may_cover(&self, address: &Address) -> bool {
        self.shelves(address.bucket())
            .any(|shelf| !shelf.by_entry.is_empty() || shelf.on_key(address.key()).next().is_some())
    }

    /// The holds whose filters a value matches. One may come twice.
    pub fn covering<'a>(
        &'a self,
        address: &'a Address,
        sibling: &Sibling,
    ) -> Result<Vec<&'a Arc<Hold>>> {
        let (key, entries, mut found) = (address.key(), sibling.content()?.indexes, Vec::new());
        for shelf in self.shelves(address.bucket()) {
            let on_entries = entries.iter().filter_map(|entry| shelf.by_entry.get(entry)).flatten();
            found.extend(on_entries.filter(|hold| hold.filter.has_key(key)));
            found.extend(shelf.on_key(key).filter(|hold| hold.filter.has_any_of(&entries)));
        }
        Ok(found)
    }
}
