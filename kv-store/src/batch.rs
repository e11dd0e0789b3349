//! Writes that are committed together or not at all.

use std::ops::Range;

use kv_core::layout::keys::KeyRange;
use kv_core::records::encoding::FORMAT;
use serde::Serialize;

/// The name of a column family.
pub type Family = &'static str;

/// Where each store keeps its few settings, as JSON.
pub const META: Family = "default";

/// `T` is a key or a value.
#[derive(Clone, Copy, Debug)]
pub enum Change<T> {
    Put { key: T, value: T },
    Delete { key: T },
    DeleteRange { start: T, end: T },
}

#[derive(Default)]
pub struct Batch {
    /// Each names its places in `buffer`.
    changes: Vec<(Family, Change<Range<usize>>)>,
    suspects: Vec<(Family, Range<usize>)>,
    buffer: Vec<u8>,
}

impl Batch {
    fn keep(&mut self, bytes: &[u8]) -> Range<usize> {
        self.buffer.extend_from_slice(bytes);
        self.buffer.len() - bytes.len()..self.buffer.len()
    }

    pub fn put(&mut self, family: Family, key: &[u8], value: &[u8]) {
        let change = Change::Put { key: self.keep(key), value: self.keep(value) };
        self.changes.push((family, change));
    }

    /// `append` adds the value to the bytes that it is given, which spares a copy.
    pub fn put_with(
        &mut self,
        family: Family,
        key: &[u8],
        append: impl FnOnce(Vec<u8>) -> Vec<u8>,
    ) {
        let key = self.keep(key);
        self.buffer = append(std::mem::take(&mut self.buffer));
        let value = key.end..self.buffer.len();
        self.changes.push((family, Change::Put { key, value }));
    }

    pub fn reserve(&mut self, bytes: usize) {
        self.buffer.reserve(bytes);
    }

    pub fn put_json(&mut self, family: Family, key: &[u8], value: &impl Serialize) {
        let mut bytes = vec![FORMAT];
        serde_json::to_writer(&mut bytes, value).expect("documents have only string keys");
        self.put(family, key, &bytes);
    }

    pub fn set_meta(&mut self, name: &str, value: &impl Serialize) {
        self.put_json(META, name.as_bytes(), value);
    }

    pub fn delete(&mut self, family: Family, key: &[u8]) {
        let key = self.keep(key);
        self.suspects.push((family, key.clone()));
        self.changes.push((family, Change::Delete { key }));
    }

    /// Has the keys with this prefix scrubbed by the deadline. A delete does that by itself.
    pub fn suspect(&mut self, family: Family, prefix: &[u8]) {
        let prefix = self.keep(prefix);
        self.suspects.push((family, prefix));
    }

    pub(crate) fn suspects(&self) -> impl Iterator<Item = (Family, &[u8])> {
        self.suspects.iter().map(|(family, place)| (*family, &self.buffer[place.clone()]))
    }

    /// The next scrub takes the range out of the files, but this alone brings none about.
    pub fn delete_range(&mut self, family: Family, range: &KeyRange) {
        let change =
            Change::DeleteRange { start: self.keep(&range.start), end: self.keep(&range.end) };
        self.changes.push((family, change));
    }

    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.buffer.len()
    }

    /// In the order in which they apply.
    pub fn changes(&self) -> impl ExactSizeIterator<Item = (Family, Change<&[u8]>)> {
        let at = |place: &Range<usize>| &self.buffer[place.clone()];
        self.changes.iter().map(move |(family, change)| {
            let change = match change {
                Change::Put { key, value } => Change::Put { key: at(key), value: at(value) },
                Change::Delete { key } => Change::Delete { key: at(key) },
                Change::DeleteRange { start, end } => {
                    Change::DeleteRange { start: at(start), end: at(end) }
                }
            };
            (*family, change)
        })
    }
}
