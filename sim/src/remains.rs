//! The dead entries that a real engine's files would still hold. They go only by a whole scrub
//! of their keys, and by nothing that the store says of them.

use std::collections::BTreeMap;

use bytes::Bytes;
use kv_core::Stamp;
use kv_core::layout::keys::KeyRange;
use kv_core::records::encoding::decode_head;
use kv_store::{Family, META};

pub const RECORDS: [Family; 3] = ["main", "expiring", "hints"];

/// Each with the time at which it died.
type Dead = BTreeMap<(Family, Bytes), Stamp>;

#[derive(Clone, Default)]
pub struct Remains {
    pub unsynced_batches: usize,
    /// With the number of the batch that a loss of power would have to keep.
    unsynced: Vec<(usize, Family, Bytes)>,
    in_logs: Dead,
    in_tables: Dead,
    in_the_manifest: Dead,
}

fn pour(from: impl IntoIterator<Item = ((Family, Bytes), Stamp)>, into: &mut Dead) {
    for (entry, died) in from {
        into.entry(entry).and_modify(|first| *first = died.min(*first)).or_insert(died);
    }
}

impl Remains {
    /// Keeps an entry that was deleted, or a record that has lost a value.
    pub fn add(&mut self, family: Family, key: &Bytes, old: &[u8], new: Option<&Bytes>) {
        let loses_a_value = |new: &Bytes| {
            let heads = decode_head(old).ok().zip(decode_head(new).ok());
            heads.is_some_and(|(old, new)| old.beyond(&new).next().is_some())
        };
        if family != META && new.is_none_or(|new| RECORDS.contains(&family) && loses_a_value(new)) {
            self.unsynced.push((self.unsynced_batches, family, key.clone()));
        }
    }

    pub fn sync(&mut self) {
        let now = crate::trace::now();
        pour(
            self.unsynced.drain(..).map(|(_, family, key)| ((family, key), now)),
            &mut self.in_logs,
        );
        self.unsynced_batches = 0;
    }

    pub fn lose_batches_after(&mut self, kept: usize) {
        self.unsynced.retain(|(batch, ..)| *batch < kept);
    }

    pub fn begin_scrub(&mut self) {
        pour(std::mem::take(&mut self.in_logs), &mut self.in_tables);
    }

    pub fn scrub(&mut self, family: Family, range: &KeyRange) {
        let bound = |key: &[u8]| (family, Bytes::copy_from_slice(key));
        let found = self.in_tables.extract_if(bound(&range.start)..bound(&range.end), |_, _| true);
        pour(found, &mut self.in_the_manifest);
    }

    pub fn end_scrub(&mut self) {
        self.in_the_manifest.clear();
    }

    pub fn oldest(&self) -> Option<(&(Family, Bytes), &Stamp)> {
        let all = self.in_logs.iter().chain(&self.in_tables).chain(&self.in_the_manifest);
        all.min_by_key(|(_, died)| **died)
    }
}
