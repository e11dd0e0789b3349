//! What peer clusters share of a type: its lifecycle properties and its cuts.
//!
//! Properties that could contradict each other change as a group, and the later change wins.
//! Cuts only add up. So clusters that adopt each other's types end with the same rules. A cluster
//! that a type reaches only one way follows instead: it takes the properties as they are.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::{BucketType, Catalog, Level, TypeRecord};
use crate::expiry::Cut;
use crate::props::{OFF, Props, resolve};
use crate::{Result, Stamp, encoding, limits};

pub const GROUPS: usize = 5;
const TTL_GROUP: usize = 0;

/// Swaps one group of properties between two sets.
fn swap(group: usize, a: &mut Props, b: &mut Props) {
    macro_rules! swap {
        ($($name:ident),*) => {{ $(std::mem::swap(&mut a.$name, &mut b.$name);)* }};
    }
    match group {
        TTL_GROUP => swap!(sweeper_object_ttl, backend_object_ttl, aae_tree_exclude),
        1 => swap!(allow_mult, last_write_wins),
        2 => swap!(delete_mode),
        3 => swap!(delete_delay),
        _ => swap!(sweeper_tomb_ttl),
    }
}

/// Only these groups of the properties.
fn only(groups: impl IntoIterator<Item = usize>, props: &Props) -> Props {
    let (mut kept, mut all) = (Props::default(), props.clone());
    groups.into_iter().for_each(|group| swap(group, &mut kept, &mut all));
    kept
}

/// The properties that peers share. The rest, `n_val` and the quorums among them, stay local.
pub fn lifecycle(props: &Props) -> Props {
    only(0..GROUPS, props)
}

impl Level {
    /// Dates each group that differs from `before`.
    pub(super) fn date_changes(&mut self, before: &Props, at: Stamp) {
        for (group, changed) in self.changed.iter_mut().enumerate() {
            if only([group], &self.props) != only([group], before) {
                *changed = at.max(changed.next());
            }
        }
    }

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

    fn shared(&self) -> Self {
        Self { props: lifecycle(&self.props), ..self.clone() }
    }
}

impl TypeRecord {
    fn level_of(&self, bucket: &str) -> Level {
        self.buckets.get(bucket).cloned().unwrap_or_else(|| self.own.inheriting())
    }

    pub(super) fn shared(&self) -> Self {
        let buckets =
            self.buckets.iter().map(|(name, level)| (name.clone(), level.shared())).collect();
        Self { own: self.own.shared(), buckets, follows: None }.forget_redundant_buckets()
    }
}

impl BucketType {
    /// Whether its rules are a copy of those in a cluster upstream.
    pub fn is_followed(&self) -> bool {
        self.record.follows.is_some()
    }

    /// Whether the type or one of its buckets has a sweeper TTL.
    pub fn needs_aae(&self) -> bool {
        self.bucket_rules
            .values()
            .chain([&self.rules])
            .any(|rules| rules.props.sweeper_object_ttl != OFF)
    }

    /// Whether anybody has set a lifecycle property on the type or this bucket.
    pub fn sets_lifecycle(&self, bucket: Option<&str>) -> bool {
        let level = bucket.map_or(Some(&self.record.own), |bucket| self.record.buckets.get(bucket));
        level.is_some_and(|level| level.changed.iter().any(|changed| changed.known().is_some()))
    }
}

impl Catalog {
    pub fn digests(&self) -> BTreeMap<String, u64> {
        self.types().map(|(name, bucket_type)| (name.to_owned(), bucket_type.digest)).collect()
    }

    /// Whether a type has the same lifecycle rules in another catalog.
    pub fn shares_rules_with(&self, other: &Self, name: &str) -> Result<bool> {
        Ok(self.bucket_type(name)?.record.shared() == other.bucket_type(name)?.record.shared())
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
        self.with_type(name, theirs, Some(theirs.digest), |ours| {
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
    let bucket = |name: &String| {
        let mut level = ours.record.level_of(name);
        combine(&mut level, &theirs.level_of(name));
        keep_dead(Some(name), &level.props.clone(), level.changed[TTL_GROUP], &mut level);
        (name.clone(), level)
    };
    let buckets = names.into_iter().map(bucket).collect();
    TypeRecord { own, buckets, follows: None }.forget_redundant_buckets()
}
