//! What is recorded of one type and its buckets, and the rules that follow from it.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};

use crate::base::limits::{self, check_name};
use crate::policy::expiry::Cuts;
use crate::policy::hold_index::Holds;
use crate::policy::holds::HoldSet;
use crate::policy::lifecycle::{GROUPS, lifecycle, only};
use crate::policy::props::{OFF, Props};
use crate::policy::window::{Window, WindowLog};
use crate::records::encoding::digest;
use crate::{Name, Result, Rules, Stamp};

/// A copy shares its entries with the original, so a change costs the same in a type of any size.
pub type ByBucket<T> = rpds::RedBlackTreeMapSync<Name, T>;

/// What is recorded of a type or a bucket. A bucket's cuts and windows are complete: it starts
/// with its type's, and from then on gets one whenever its own effective TTL changes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Level {
    pub props: Props,
    pub cuts: Cuts,
    /// When each group of the properties that peers share was last changed.
    #[serde(deserialize_with = "with_new_groups")]
    pub changed: [Stamp; GROUPS],
    /// The changes that can still be undone, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub windows: Vec<Window>,
}

/// Format 1 had fewer.
fn with_new_groups<'a, D: serde::Deserializer<'a>>(from: D) -> Result<[Stamp; GROUPS], D::Error> {
    let stored = Vec::<Stamp>::deserialize(from)?;
    Ok(std::array::from_fn(|group| stored.get(group).copied().unwrap_or_default()))
}

impl Level {
    /// A bucket of this type that has nothing of its own.
    pub(crate) fn inheriting(&self) -> Self {
        Self { cuts: self.cuts.clone(), windows: self.windows.clone(), ..Self::default() }
    }

    fn rules_under(&self, of_type: &Props, holds: &Arc<Holds>) -> Arc<Rules> {
        let rules = Rules::new(of_type, &self.props, self.cuts.clone()).keeping(&self.windows);
        Arc::new(Rules { holds: holds.clone(), ..rules })
    }

    /// Dates each group that differs from `before`.
    pub(crate) fn date_changes(&mut self, before: &Props, at: Stamp) {
        for (group, changed) in self.changed.iter_mut().enumerate() {
            if only([group], &self.props) != only([group], before) {
                *changed = at.max(changed.next());
            }
        }
    }

    pub(crate) fn shared(&self) -> Self {
        Self { props: lifecycle(&self.props), ..self.clone() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TypeRecord {
    pub own: Level,
    pub buckets: ByBucket<Level>,
    /// The digest of the rules upstream that this is a copy of. It may have older cuts of its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub follows: Option<u64>,
    #[serde(default, skip_serializing_if = "WindowLog::is_empty")]
    pub log: WindowLog,
    #[serde(default, skip_serializing_if = "HoldSet::is_unused")]
    pub holds: Arc<HoldSet>,
    /// How often a type of this name has been deleted, or created again.
    #[serde(default, skip_serializing_if = "is_first")]
    pub life: u64,
}

fn is_first(life: &u64) -> bool {
    *life == 0
}

impl TypeRecord {
    /// With another level for the type, and each bucket edited. Those that then only inherit go.
    pub(crate) fn remade(&self, own: Level, mut edit: impl FnMut(&str, &mut Level)) -> Self {
        let edited = |(name, level): (&Name, &Level)| {
            let mut level = level.clone();
            edit(name, &mut level);
            (name.clone(), level)
        };
        self.with_levels(own, self.buckets.iter().map(edited))
    }

    pub(crate) fn with_each_level(&self, edit: impl Fn(&mut Level)) -> Self {
        let mut own = self.own.clone();
        edit(&mut own);
        self.remade(own, |_, level| edit(level))
    }

    pub(crate) fn with_levels(
        &self,
        own: Level,
        buckets: impl Iterator<Item = (Name, Level)>,
    ) -> Self {
        let inheriting = own.inheriting();
        let buckets = buckets.filter(|(_, level)| *level != inheriting).collect();
        Self { own, buckets, ..self.clone() }
    }

    pub(crate) fn level_of(&self, bucket: &str) -> Level {
        self.buckets.get(bucket).cloned().unwrap_or_else(|| self.own.inheriting())
    }

    pub(crate) fn shared(&self) -> Self {
        let buckets = self.buckets.iter().map(|(name, level)| (name.clone(), level.shared()));
        let holds = Arc::new(self.holds.shared());
        Self { follows: None, holds, ..self.with_levels(self.own.shared(), buckets) }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(from = "TypeRecord", into = "TypeRecord")]
pub struct BucketType {
    pub record: TypeRecord,
    digest: OnceLock<u64>,
    rules: Arc<Rules>,
    bucket_rules: ByBucket<Arc<Rules>>,
    /// The buckets that were edited last, latest first. Its tail is that of the type it was made from.
    edited: rpds::ListSync<Name>,
}

impl PartialEq for BucketType {
    fn eq(&self, other: &Self) -> bool {
        self.record == other.record
    }
}

impl Eq for BucketType {}

impl From<TypeRecord> for BucketType {
    fn from(record: TypeRecord) -> Self {
        let holds = Arc::new(Holds::new(record.holds.clone()));
        let rules = |level: &Level| level.rules_under(&record.own.props, &holds);
        let of_buckets = record.buckets.iter();
        Self {
            digest: OnceLock::new(),
            rules: rules(&record.own.inheriting()),
            bucket_rules: of_buckets.map(|(name, b)| (name.clone(), rules(b))).collect(),
            edited: rpds::List::new_sync(),
            record,
        }
    }
}

impl From<BucketType> for TypeRecord {
    fn from(bucket_type: BucketType) -> Self {
        bucket_type.record
    }
}

impl BucketType {
    /// Equal in two clusters exactly when they have the same lifecycle rules for the type.
    pub fn digest(&self) -> u64 {
        let own = || *self.digest.get_or_init(|| digest(&self.record.shared()));
        self.record.follows.unwrap_or_else(own)
    }

    /// With one bucket edited. The others are shared with this one, and not looked at.
    pub(crate) fn with_bucket(&self, bucket: &str, edit: impl FnOnce(&mut Level)) -> Result<Self> {
        check_name("bucket", bucket)?;
        let (own, buckets) = (&self.record.own, &self.record.buckets);
        let count = buckets.size() + usize::from(!buckets.contains_key(bucket));
        let what = "the number of configured or dropped buckets in the type";
        limits::at_most(what, count, limits::CONFIGURED_BUCKETS)?;
        let mut level = self.record.level_of(bucket);
        edit(&mut level);
        let mut next = Self { digest: OnceLock::new(), ..self.clone() };
        if next.edited.len() > 2 * count {
            next.edited = rpds::List::new_sync();
        }
        next.edited.push_front_mut(bucket.into());
        if level == own.inheriting() {
            next.bucket_rules.remove_mut(bucket);
            next.record.buckets.remove_mut(bucket);
        } else {
            let rules = level.rules_under(&own.props, &self.rules.holds);
            next.bucket_rules.insert_mut(bucket.into(), rules);
            next.record.buckets.insert_mut(bucket.into(), level);
        }
        Ok(next)
    }

    /// The buckets in which two can differ: those edited since they parted, or every special one.
    pub(crate) fn buckets_apart<'a>(&'a self, other: &'a Self) -> BTreeSet<&'a str> {
        let (mut ours, mut theirs) = (self.edited.iter(), other.edited.iter());
        let (depth, mut apart) = (ours.len().min(theirs.len()), BTreeSet::new());
        for edits in [&mut ours, &mut theirs] {
            let beyond = edits.len() - depth;
            apart.extend(edits.take(beyond).map(|name| &**name));
        }
        for (ours, theirs) in ours.zip(theirs) {
            if std::ptr::eq(ours, theirs) {
                return apart;
            }
            apart.extend([&**ours, &**theirs]);
        }
        self.special_buckets().chain(other.special_buckets()).collect()
    }

    /// Whether the other has the same lifecycle rules.
    pub fn shares_rules_with(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.record, &other.record);
        let is_alike = |name| ours.level_of(name).shared() == theirs.level_of(name).shared();
        ours.own.shared() == theirs.own.shared()
            && (ours.life, &ours.log) == (theirs.life, &theirs.log)
            && (ours.holds == theirs.holds || ours.holds.shared() == theirs.holds.shared())
            && self.buckets_apart(other).into_iter().all(is_alike)
    }

    /// The rules of one bucket or, with none, of the type itself.
    pub fn rules(&self, bucket: Option<&str>) -> &Arc<Rules> {
        bucket.and_then(|bucket| self.bucket_rules.get(bucket)).unwrap_or(&self.rules)
    }

    /// The buckets whose rules are not simply the type's.
    pub fn special_buckets(&self) -> impl Iterator<Item = &str> {
        self.bucket_rules.keys().map(|name| &**name)
    }

    /// The windows of one bucket or, with none, of the type and all its buckets; each with the
    /// special bucket that has it.
    pub fn windows(&self, bucket: Option<&str>) -> Vec<(Option<&str>, &Window)> {
        let TypeRecord { own, buckets, .. } = &self.record;
        let levels = match bucket.map(|name| buckets.get_key_value(name)) {
            Some(Some((name, level))) => vec![(Some(&**name), level)],
            Some(None) => vec![(None, own)],
            None => {
                let special = buckets.iter().map(|(name, level)| (Some(&**name), level));
                std::iter::once((None, own)).chain(special).collect()
            }
        };
        let each = levels.into_iter();
        each.flat_map(|(name, level)| level.windows.iter().map(move |open| (name, open))).collect()
    }

    pub fn n_val(&self) -> u32 {
        self.rules.props.n_val
    }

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

#[cfg(test)]
mod tests {
    use super::*;

    fn dropping(from: &BucketType, buckets: impl Iterator<Item = i64>) -> BucketType {
        buckets.fold(from.clone(), |so_far, at| {
            let cut = |level: &mut Level| {
                level.cuts.add(crate::policy::expiry::Cut::dropping(Stamp(at + 1)));
            };
            so_far.with_bucket(&at.to_string(), cut).unwrap()
        })
    }

    #[test]
    fn a_comparison_looks_only_at_the_buckets_that_were_edited() {
        let old = dropping(&TypeRecord::default().into(), 0..1000);
        let new = dropping(&old, [7, 2000, 7].into_iter());
        assert_eq!(old.buckets_apart(&new), ["2000", "7"].into());
        assert_eq!(new.buckets_apart(&dropping(&old, 8..9)), ["2000", "7", "8"].into());
    }

    #[test]
    fn what_is_kept_of_edits_does_not_outgrow_the_buckets() {
        let edited = dropping(&TypeRecord::default().into(), (0..1000).map(|at| at % 10));
        assert!(edited.edited.len() <= 21, "{}", edited.edited.len());
    }
}
