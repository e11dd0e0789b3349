//! Keeps the janitor's ledgers: one for each bucket, and one for each type's overflow.

use std::collections::{BTreeMap, BTreeSet};

use kv_core::layout::keys;
use kv_core::policy::garbage::Ledger;
use kv_core::{Address, Result, View};
use kv_store::{Batch, Db, Flow};

use crate::schema::LEDGERS;

/// Beyond this many, new buckets share the ledger of their type, and are compacted with it.
const BUCKETS_MAX: usize = 4096;

/// By the prefix of the keys that each accounts for.
#[derive(Default)]
pub struct Ledgers {
    all: BTreeMap<Vec<u8>, Ledger>,
    unsaved: BTreeSet<Vec<u8>>,
}

impl Ledgers {
    pub fn load(db: &Db) -> Result<Self> {
        let mut ledgers = Self::default();
        db.scan(&[LEDGERS], &keys::everything(), |prefix, value| {
            ledgers.all.insert(prefix.to_vec(), Db::parse_json(value)?);
            Ok(Flow::Continue)
        })?;
        Ok(ledgers)
    }

    pub fn of(&mut self, address: &Address) -> &mut Ledger {
        let bucket = address.bucket_prefix();
        let has_own = self.all.len() < BUCKETS_MAX || self.all.contains_key(bucket);
        self.edit(if has_own { bucket } else { &bucket[..=address.bucket_type().len()] })
    }

    pub fn edit(&mut self, prefix: &[u8]) -> &mut Ledger {
        if !self.unsaved.contains(prefix) {
            self.unsaved.insert(prefix.to_vec());
        }
        self.all.entry(prefix.to_vec()).or_default()
    }

    pub fn remove(&mut self, prefix: &[u8]) {
        self.all.remove(prefix);
        self.unsaved.insert(prefix.to_vec());
    }

    pub fn set_back(&mut self, to: kv_core::Stamp) {
        self.all.values_mut().for_each(|ledger| ledger.set_back(to));
        self.unsaved.extend(self.all.keys().cloned());
    }

    pub fn has(&self, prefix: &[u8]) -> bool {
        self.all.contains_key(prefix)
    }

    /// A bucket with rules of its own needs its own ledger, even if it had to share one so far.
    pub fn split_off_special_buckets(&mut self, view: &View) {
        for (name, bucket_type) in view.catalog.types() {
            let Some(shared) = self.all.get(&keys::name_prefix(name)).cloned() else { continue };
            for bucket in bucket_type.special_buckets() {
                self.all.entry(keys::bucket_prefix(name, bucket)).or_insert_with(|| shared.clone());
            }
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Vec<u8>, &Ledger)> {
        self.all.iter()
    }

    pub fn save(&mut self, batch: &mut Batch) {
        for prefix in std::mem::take(&mut self.unsaved) {
            match self.all.get_mut(&prefix) {
                Some(ledger) => {
                    ledger.close_intake();
                    batch.put_json(LEDGERS, &prefix, ledger);
                }
                None => batch.delete(LEDGERS, &prefix),
            }
        }
    }
}
