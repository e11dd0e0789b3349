//! Keeps the listings of [`kv_core::policy::deadlines`], and the time of each bucket's first, so
//! that a store with nothing due reads nothing.

use std::collections::BTreeMap;

use kv_core::layout::keys;
use kv_core::policy::deadlines::{self, Listing};
use kv_core::records::encoding::encode;
use kv_core::{Address, Object, Stamp};
use kv_store::Batch;

use crate::schema::DEADLINES;

/// Beyond this many, the further buckets are found by looking through them all.
const BUCKETS_MAX: usize = 32_768;

/// The prefix of a bucket's keys, and one of its two lists.
pub type List = (Vec<u8>, Listing);

#[derive(Default)]
pub struct Dues {
    /// No listing in a list is earlier.
    pub firsts: BTreeMap<List, Stamp>,
    pub has_overflowed: bool,
}

impl Dues {
    pub fn note(&mut self, list: List, time: Stamp) {
        if self.firsts.len() < BUCKETS_MAX || self.firsts.contains_key(&list) {
            self.firsts.entry(list).and_modify(|first| *first = time.min(*first)).or_insert(time);
        } else {
            self.has_overflowed = true;
        }
    }

    pub fn relist(&mut self, batch: &mut Batch, address: &Address, old: &Object, new: &Object) {
        for listing in Listing::ALL {
            let key =
                |time| keys::deadline(address.bucket_prefix(), listing as u8, time, address.key());
            let (before, after) = (listing.time_of(old), listing.time_of(new));
            if let Some(time) = before.filter(|_| before != after) {
                batch.delete(DEADLINES, &key(time));
            }
            if let Some(time) = after {
                batch.put(DEADLINES, &key(time), &encode(&deadlines::summary(new)));
                self.note((address.bucket_prefix().to_vec(), listing), time);
            }
        }
    }
}
