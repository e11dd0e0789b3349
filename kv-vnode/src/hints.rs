//! How old the hints for each member are, which is what holds the closed time back.

use std::collections::BTreeMap;

use kv_core::encoding::decode_head;
use kv_core::{Name, Result, Stamp, keys, reap};
use kv_store::{Db, Flow};

use crate::schema::HINTS;

/// [`Stamp::MAX`] stands for hints that are all tombstones.
#[derive(Clone, Copy)]
struct Ages {
    oldest: Stamp,
    /// Among those stored since the current handoff pass began.
    oldest_new: Option<Stamp>,
}

#[derive(Default)]
pub struct HintAges(BTreeMap<Name, Ages>);

impl HintAges {
    pub fn load(db: &Db) -> Result<Self> {
        let mut ages = Self::default();
        db.scan(&[HINTS], &keys::everything(), |key, value| {
            ages.stored(
                &keys::split_name(key)?.0.into(),
                reap::oldest_sibling(&decode_head(value)?),
            );
            Ok(Flow::Continue)
        })?;
        Ok(ages)
    }

    pub fn stored(&mut self, member: &Name, oldest_sibling: Option<Stamp>) {
        let age = oldest_sibling.unwrap_or(Stamp::MAX);
        let ages = self.0.entry(member.clone()).or_insert(Ages { oldest: age, oldest_new: None });
        ages.oldest = ages.oldest.min(age);
        ages.oldest_new = Some(ages.oldest_new.map_or(age, |new| new.min(age)));
    }

    pub fn begin_pass(&mut self, member: &Name) {
        self.0.entry(member.clone()).and_modify(|ages| ages.oldest_new = None);
    }

    /// Every hint from before the pass has been delivered, or stored again since.
    pub fn end_pass(&mut self, member: &Name) {
        if let Some(Ages { oldest_new: Some(oldest), .. }) = self.0.remove(member) {
            self.0.insert(member.clone(), Ages { oldest, oldest_new: None });
        }
    }

    pub fn oldest(&self) -> BTreeMap<Name, Stamp> {
        self.0.iter().map(|(member, ages)| (member.clone(), ages.oldest)).collect()
    }
}
