//! What peer clusters share of a type: its lifecycle properties and its cuts.
//!
//! Properties that could contradict each other change as a group, and the later change wins.
//! Cuts only add up. So clusters that adopt each other's types end with the same rules. A cluster
//! that a type reaches only one way follows instead: it takes the properties as they are.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crate::base::limits;
use crate::policy::bucket_type::{BucketType, Level, TypeRecord};
use crate::policy::catalog::Catalog;
use crate::policy::expiry::Cut;
use crate::policy::lifecycle::{GROUPS, TTL_GROUP, only, swap};
use crate::policy::props::{Props, resolve};
use crate::records::encoding;
use crate::{Name, Result, Stamp};

impl Level {
    fn merge(&mut self, other: &Self) {
        let mut theirs = other.props.clone();
        for group in 0..GROUPS {
            let rank = |level: &Self| {
                (level.changed[group], encoding::digest(&only([group], &level.props)))
            };
            if rank(other) > rank(self) {
                swap(group, &mut self.props, &mut theirs);
                self.changed[group] = other.changed[group];
            }
        }
        other.cuts.iter().for_each(|cut| self.cuts.add(cut));
    }

    fn follow(&mut self, other: &Self) {
        let mut theirs = other.props.clone();
        (0..GROUPS).for_each(|group| swap(group, &mut self.props, &mut theirs));
        self.changed = other.changed;
        other.cuts.iter().for_each(|cut| self.cuts.add(cut));
    }
}

impl Catalog {
    pub fn digests(&self) -> BTreeMap<String, u64> {
        self.types().map(|(name, bucket_type)| (name.to_owned(), bucket_type.digest())).collect()
    }

    /// The catalog after merging a peer's type in at `at`.
    pub fn adopted(&self, name: &str, theirs: &BucketType, at: Stamp) -> Result<Self> {
        // What the old TTL went on expiring here must stay dead. What was written since the change
        // is spared: its writer was promised the new TTL.
        let cut = |ttl, changed| Some(Cut { written_before: changed, ..Cut::replacing(ttl, at) });
        self.with_type(name, theirs, None, |ours| combined(ours, &theirs.record, Level::merge, cut))
    }

    /// The catalog after taking over, at `at`, a type that arrives one way.
    pub fn following(&self, name: &str, theirs: &BucketType, at: Stamp) -> Result<Self> {
        self.with_type(name, theirs, Some(theirs.digest()), |ours| {
            // A TTL that was this cluster's own leaves a cut. Any other has left one upstream.
            let cut = |ttl, _| Some(Cut::replacing(ttl, at)).filter(|_| !ours.is_followed());
            combined(ours, &theirs.record, Level::follow, cut)
        })
    }

    /// A new type starts with the peer's `n_val`.
    fn with_type(
        &self,
        name: &str,
        theirs: &BucketType,
        follows: Option<u64>,
        combine: impl FnOnce(&BucketType) -> TypeRecord,
    ) -> Result<Self> {
        let record = match self.types.get(name) {
            Some(ours) => combine(ours),
            None => {
                limits::at_most("the number of types", self.types.len() + 1, limits::TYPES)?;
                let mut record = theirs.record.shared();
                record.own.props.n_val = theirs.record.own.props.n_val;
                record
            }
        };
        let mut next = self.clone();
        next.types.insert(name.to_owned(), Arc::new(TypeRecord { follows, ..record }.into()));
        Ok(next)
    }
}

/// `cut` gives what a replaced TTL leaves behind, from that TTL and the time of the change.
fn combined(
    ours: &BucketType,
    theirs: &TypeRecord,
    combine: fn(&mut Level, &Level),
    cut: impl Fn(Duration, Stamp) -> Option<Cut>,
) -> TypeRecord {
    let names: BTreeSet<_> = ours.record.buckets.keys().chain(theirs.buckets.keys()).collect();
    let mut own = ours.record.own.clone();
    combine(&mut own, &theirs.own);

    let (of_type, type_changed) = (own.props.clone(), own.changed[TTL_GROUP]);
    let keep_dead = |name: Option<&str>, of_bucket: &Props, changed: Stamp, level: &mut Level| {
        let replaced = ours.rules(name).props.replaced_ttl(&resolve(&of_type, of_bucket).0);
        if let Some(cut) = replaced.and_then(|ttl| cut(ttl, changed.max(type_changed))) {
            level.cuts.add(cut);
        }
    };
    keep_dead(None, &Props::default(), type_changed, &mut own);
    let bucket = |name: &Name| {
        let mut level = ours.record.level_of(name);
        combine(&mut level, &theirs.level_of(name));
        keep_dead(Some(name), &level.props.clone(), level.changed[TTL_GROUP], &mut level);
        (name.clone(), level)
    };
    TypeRecord::of(own, names.into_iter().map(bucket))
}
