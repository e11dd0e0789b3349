//! Keeps the janitor's ledgers: one for each bucket, and one for each type's overflow.

use std::collections::{BTreeMap, BTreeSet};

use kv_core::layout::keys;
use kv_core::policy::garbage::Ledger;
use kv_core::{Address, Object, Result, View};
use kv_store::{Batch, Db, Flow};

use crate::schema::LEDGERS;

/// Beyond this many, new buckets share the ledger of their type, and are compacted with it.
const BUCKETS_MAX: usize = 4096;

/// By the prefix of the keys that each accounts for.
#[derive(Default)]
pub struct Ledgers {
    all: BTreeMap<Vec<u8>, Ledger>,
    unsaved: BTreeSet<Vec<u8>>,
    is_save_due: bool,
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

    /// Accounts for a record that is being stored.
    pub fn take(&mut self, address: &Address, record: &Object) {
        self.is_save_due |= self.of(address).takes(record);
    }

    pub fn edit(&mut self, prefix: &[u8]) -> &mut Ledger {
        if !self.unsaved.contains(prefix) {
            self.unsaved.insert(prefix.to_vec());
        }
        if !self.all.contains_key(prefix) {
            let of_type = prefix.split_inclusive(|&byte| byte == 0).next().unwrap_or_default();
            // The bucket may have older records, which its type's ledger has accounted for.
            let has_shared = self.all.contains_key(of_type);
            let new = if has_shared { Ledger::default() } else { Ledger::of_an_empty_bucket() };
            self.all.insert(prefix.to_vec(), new);
        }
        self.all.get_mut(prefix).expect("it has just been made")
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
        for (name, bucket_type) in view.catalog.stored_types() {
            let Some(shared) = self.all.get(&keys::name_prefix(name)).cloned() else { continue };
            for bucket in bucket_type.special_buckets() {
                self.all.entry(keys::bucket_prefix(name, bucket)).or_insert_with(|| shared.clone());
            }
        }
    }

    /// For what is not stored of them.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&Vec<u8>, &mut Ledger)> {
        self.all.iter_mut()
    }

    pub fn save_if_due(&mut self, batch: &mut Batch) {
        if self.is_save_due {
            self.save(batch);
        }
    }

    pub fn save(&mut self, batch: &mut Batch) {
        self.is_save_due = false;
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
