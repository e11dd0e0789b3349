//! Where in a column family garbage may lie, in bounded memory. It only narrows a scrub's search:
//! what is rewritten is decided by reading.

use std::collections::BTreeSet;

use crate::layout::keys::{self, KeyRange};

const PREFIXES_MAX: usize = 4096;
const PREFIX_BYTES_MAX: usize = 128;

/// Prefixes of keys. The more there are, the shorter they get.
#[derive(Clone, Debug)]
pub struct Suspects {
    prefixes: BTreeSet<Vec<u8>>,
    depth: usize,
}

impl Default for Suspects {
    fn default() -> Self {
        Self { prefixes: BTreeSet::new(), depth: PREFIX_BYTES_MAX }
    }
}

impl Suspects {
    pub fn add(&mut self, prefix: &[u8]) {
        let prefix = &prefix[..prefix.len().min(self.depth)];
        if !self.prefixes.contains(prefix) {
            self.prefixes.insert(prefix.to_vec());
        }
        while self.prefixes.len() > PREFIXES_MAX {
            self.depth = self.prefixes.iter().map(Vec::len).max().unwrap_or_default() * 3 / 4;
            let shorten = |mut prefix: Vec<u8>| {
                prefix.truncate(self.depth);
                prefix
            };
            self.prefixes = std::mem::take(&mut self.prefixes).into_iter().map(shorten).collect();
        }
    }

    pub fn join(&mut self, other: &Self) {
        other.prefixes.iter().for_each(|prefix| self.add(prefix));
    }

    /// The suspect keys that start with one of `scopes`, as ranges in order that do not overlap.
    pub fn within(&self, scopes: &BTreeSet<Vec<u8>>) -> Vec<KeyRange> {
        let under = |prefixes: &BTreeSet<Vec<u8>>, key: &[u8]| {
            (0..=key.len()).any(|length| prefixes.contains(&key[..length]))
        };
        let narrower = self.prefixes.iter().filter(|prefix| under(scopes, prefix));
        let wider = scopes.iter().filter(|scope| under(&self.prefixes, scope));
        let mut ranges = Vec::<KeyRange>::new();
        for prefix in BTreeSet::from_iter(narrower.chain(wider)) {
            if ranges.last().is_none_or(|last| last.end <= *prefix) {
                ranges.push(keys::starting_with(prefix));
            }
        }
        ranges
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_key_is_lost_sight_of_and_a_quiet_bucket_stays_apart() {
        let key = |number: u32| format!("t\0busy\0{}", number.wrapping_mul(2_654_435_761));
        let (mut suspects, all) = (Suspects::default(), BTreeSet::from([Vec::new()]));
        (0..50_000).for_each(|number| suspects.add(key(number).as_bytes()));
        let ranges = suspects.within(&all);
        let has = |key: &[u8]| {
            let at = ranges.partition_point(|range| *range.end <= *key);
            ranges.get(at).is_some_and(|range| *range.start <= *key)
        };
        assert!(ranges.len() <= PREFIXES_MAX && ranges.is_sorted_by(|a, b| a.end <= b.start));
        assert!((0..50_000).all(|number| has(key(number).as_bytes())));
        assert!(!has(b"t\0quiet\0k"));

        let quiet = BTreeSet::from([b"t\0quiet\0".to_vec()]);
        assert_eq!(suspects.within(&quiet), []);
        suspects.add(b"");
        assert_eq!(suspects.within(&quiet), [keys::starting_with(b"t\0quiet\0")]);
        assert_eq!(suspects.within(&all), [keys::everything()]);
    }
}
