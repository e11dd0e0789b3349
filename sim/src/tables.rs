//! What one store has on a simulated disk, and how much of that a loss of power can take.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included};

use bytes::Bytes;
use kv_core::layout::keys::KeyRange;
use kv_store::{Batch, Change, Family};

use crate::remains::Remains;

/// A key with the value that it had before a change.
type Undo = (Family, Bytes, Option<Bytes>);

#[derive(Clone, Default)]
pub struct Tables {
    families: BTreeMap<Family, BTreeMap<Bytes, Bytes>>,
    /// For each batch since the last sync, how to take it back.
    unsynced: Vec<Vec<Undo>>,
    /// How many reads succeed before one finds damage, if there is any.
    pub damage_after: Option<u32>,
    pub remains: Remains,
}

impl Tables {
    pub fn get(&self, family: Family, key: &[u8]) -> Option<&Bytes> {
        self.families.get(family)?.get(key)
    }

    pub fn range(
        &self,
        family: Family,
        range: &KeyRange,
    ) -> impl DoubleEndedIterator<Item = (&Bytes, &Bytes)> + use<'_> {
        let entries = self.families.get(family).filter(|_| range.start < range.end);
        let bounds = (Included(&*range.start), Excluded(&*range.end));
        entries.map(|entries| entries.range::<[u8], _>(bounds)).unwrap_or_default()
    }

    fn set(&mut self, family: Family, key: Bytes, value: Option<Bytes>) -> Undo {
        let entries = self.families.entry(family).or_default();
        let before = match &value {
            Some(value) => entries.insert(key.clone(), value.clone()),
            None => entries.remove(&key),
        };
        before.iter().for_each(|old| self.remains.add(family, &key, old, value.as_ref()));
        (family, key, before)
    }

    pub fn write(&mut self, batch: &Batch) {
        let (mut undo, own) = (Vec::new(), Bytes::copy_from_slice);
        for (family, change) in batch.changes() {
            match change {
                Change::Put { key, value } => {
                    undo.push(self.set(family, own(key), Some(own(value))))
                }
                Change::Delete { key } => undo.push(self.set(family, own(key), None)),
                Change::DeleteRange { start, end } => {
                    let range = start.to_vec()..end.to_vec();
                    let keys =
                        Vec::from_iter(self.range(family, &range).map(|(key, _)| key.clone()));
                    // Such a range is a log's, whose entries are not dead for having been read.
                    let remains = std::mem::take(&mut self.remains);
                    undo.extend(keys.into_iter().map(|key| self.set(family, key, None)));
                    self.remains = remains;
                }
            }
        }
        self.unsynced.push(undo);
        self.remains.unsynced_batches = self.unsynced.len();
    }

    pub fn sync(&mut self) {
        self.unsynced.clear();
        self.remains.sync();
    }

    pub fn unsynced_batches(&self) -> usize {
        self.unsynced.len()
    }

    /// Loses all but the first few of the batches since the last sync.
    pub fn lose_power(&mut self, kept: usize) {
        let mut remains = std::mem::take(&mut self.remains);
        for (family, key, before) in self.unsynced.split_off(kept).into_iter().flatten().rev() {
            self.set(family, key, before);
        }
        remains.lose_batches_after(kept);
        self.remains = remains;
        self.sync();
    }

    /// A compaction sees only files, so it spares whatever has changed since the last sync.
    pub fn compact(
        &mut self,
        family: Family,
        range: &KeyRange,
        removes: &dyn Fn(&[u8], &[u8]) -> bool,
    ) {
        let is_recent = |key: &Bytes| {
            self.unsynced.iter().flatten().any(|(of, changed, _)| *of == family && changed == key)
        };
        let removed =
            self.range(family, range).filter(|(key, value)| removes(key, value) && !is_recent(key));
        for key in Vec::from_iter(removed.map(|(key, _)| key.clone())) {
            self.families.entry(family).or_default().remove(&key);
        }
    }
}
