//! Which indexes the records of a scope carry.

use std::collections::BTreeSet;

use bytes::Bytes;
use kv_core::Result;
use kv_core::layout::keys;
use kv_core::records::index::{self, Term};

use crate::schema::INDEX;
use crate::store::Store;

const LABELS_MAX: usize = 100;

impl Store {
    /// The labels of the first few; and `wanted`, if it is among any of them.
    pub fn indexes(&self, prefixes: &[Bytes], wanted: &str) -> Result<BTreeSet<String>> {
        let mut labels = BTreeSet::new();
        prefixes.iter().try_for_each(|prefix| self.add_labels(prefix, wanted, &mut labels))?;
        Ok(labels)
    }

    fn add_labels(&self, prefix: &[u8], wanted: &str, labels: &mut BTreeSet<String>) -> Result<()> {
        let mut rest = keys::starting_with(prefix);
        while !labels.contains(wanted)
            && let Some(key) = self.db.first_key(&[INDEX], &rest)?
        {
            let (name, entry) = keys::split_name(keys::split_bucket(&key)?.2)?;
            let term = keys::parse_match(entry)?.term;
            let label = index::label(name, &term);
            if labels.len() < LABELS_MAX || label == wanted {
                labels.insert(label);
            }
            let prefix = &key[..key.len() - entry.len()];
            rest.start = keys::kind_range(prefix, matches!(term, Term::Number(_))).end;
        }
        Ok(())
    }
}
