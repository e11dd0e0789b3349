//! The types and buckets of a cluster, and the changes that can be made to them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::policy::bucket_type::{BucketType, TypeRecord};
use crate::policy::edits::Editing;
use crate::policy::feeds::{Feed, PAGES_TYPE};
use crate::policy::holds::HoldEdit;
use crate::policy::props::{OFF, Props};
use crate::policy::scope::Scope;
use crate::policy::window::{Decision, Ticket};
use crate::records::address::DEFAULT_TYPE;
use crate::{Address, Error, Reason, Result, Rules, Stamp};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Edit {
    Create(Props),
    Update { set: Props, reset: Vec<String> },
    Drop,
    Decide { ticket: Ticket, decision: Decision },
    Hold(HoldEdit),
    Delete,
}

/// An edit of one bucket or, with none, of a type.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    pub bucket_type: String,
    pub bucket: Option<String>,
    pub edit: Edit,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Catalog {
    pub types: BTreeMap<String, Arc<BucketType>>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub feeds: BTreeMap<String, Arc<Feed>>,
}

impl Default for Catalog {
    fn default() -> Self {
        let mut legacy = TypeRecord::default();
        legacy.own.props.allow_mult = Some(false);
        let types = BTreeMap::from([(DEFAULT_TYPE.to_owned(), Arc::new(legacy.into()))]);
        Self { types, feeds: BTreeMap::new() }
    }
}

pub(crate) fn unknown_type(name: &str) -> Error {
    Reason::UnknownType.because(format!(
        "there is no bucket type \"{name:.255}\"; create it with CreateType or `ebb type create`"
    ))
}

impl Catalog {
    /// Those that clients have made.
    pub fn types(&self) -> impl Iterator<Item = (&str, &BucketType)> {
        self.stored_types().filter(|(name, _)| *name != PAGES_TYPE)
    }

    /// Also that of the feeds' pages.
    pub fn stored_types(&self) -> impl Iterator<Item = (&str, &BucketType)> {
        self.types.iter().map(|(name, bucket_type)| (name.as_str(), &**bucket_type))
    }

    /// Deleted or not.
    pub fn bucket_type(&self, name: &str) -> Result<&BucketType> {
        self.types.get(name).map(Arc::as_ref).ok_or_else(|| unknown_type(name))
    }

    pub fn rules(&self, bucket_type: &str, bucket: Option<&str>) -> Result<&Arc<Rules>> {
        Ok(self.bucket_type(bucket_type)?.rules(bucket))
    }

    pub fn rules_at(&self, address: &Address) -> Result<&Arc<Rules>> {
        self.rules(address.bucket_type(), Some(address.bucket()))
    }

    /// The rules of one bucket of a part. They hold throughout it in what it was split by.
    pub fn rules_in(&self, part: &Scope) -> Result<&Arc<Rules>> {
        self.rules(&part.bucket_type, part.named().next())
    }

    pub fn n_vals(&self) -> BTreeSet<u32> {
        self.existing_types().map(|(_, bucket_type)| bucket_type.n_val()).collect()
    }

    pub fn widest_n_val(&self) -> u32 {
        self.n_vals().last().copied().unwrap_or_default()
    }

    /// Splits a scope into parts whose buckets have the same `kind`. The buckets that are like
    /// their type, which is `None`, come first.
    pub fn parts_by<'a, K: Ord>(
        &'a self,
        scope: &Scope,
        kind: impl Fn(&'a BucketType, Option<&'a str>) -> K,
    ) -> Result<Vec<Scope>> {
        let bucket_type = self.bucket_type(&scope.bucket_type)?;
        if scope.bucket.is_some() {
            return Ok(vec![scope.clone()]);
        }
        let (usual, mut rest) = (kind(bucket_type, None), scope.clone());
        let mut others = BTreeMap::<K, BTreeSet<String>>::new();
        for name in bucket_type.special_buckets().filter(|name| scope.has(name)) {
            let own = kind(bucket_type, Some(name));
            if own != usual {
                others.entry(own).or_default().insert(name.to_owned());
                if !rest.only.remove(name) {
                    rest.except.insert(name.to_owned());
                }
            }
        }
        let rest = (scope.only.is_empty() || !rest.only.is_empty()).then_some(rest);
        let others = others.into_values().map(|names| Scope::of_each(&scope.bucket_type, names));
        Ok(rest.into_iter().chain(others).collect())
    }

    /// The parts that a fold reads apart: what the AAE store has, and what it has not.
    pub fn parts(&self, scope: &Scope) -> Result<Vec<Scope>> {
        self.parts_by(scope, |of, bucket| of.rules(bucket).props.aae_tree_exclude)
    }

    /// The catalog after a change that takes effect at `at`, which no correct clock has passed.
    pub fn changed(&self, change: &Change, at: Stamp) -> Result<Self> {
        self.changed_under(None, change, at)
    }

    /// The same. With a ticket, what the change hides is kept for an undo.
    pub fn changed_under(
        &self,
        ticket: Option<&Ticket>,
        change: &Change,
        at: Stamp,
    ) -> Result<Self> {
        let (name, bucket) = (&change.bucket_type, change.bucket.as_deref());
        let editing = || self.existing(name).map(|old| Editing { old, bucket, at, ticket });
        let mut new = match &change.edit {
            Edit::Create(props) => self.created(name, props, at)?.into(),
            Edit::Update { set, reset } => editing()?.updated(|props| props.update(set, reset))?,
            Edit::Delete => self.deleted(name, at)?.into(),
            Edit::Drop => editing()?.dropped()?,
            Edit::Decide { ticket, decision } => editing()?.decided(ticket, *decision)?,
            Edit::Hold(edit) => self.with_holds(name, edit, at)?,
        };
        if let Edit::Update { .. } | Edit::Decide { .. } = change.edit {
            new = new.following_revivals(self.bucket_type(name)?, at);
        }
        let is_ending =
            matches!(change.edit, Edit::Decide { decision, .. } if decision != Decision::Undo);
        let departs = |old: &Arc<BucketType>| old.is_followed() && !old.shares_rules_with(&new);
        if !is_ending && self.types.get(name).is_some_and(departs) {
            new.record.follows = None;
        }
        let mut next = self.clone();
        next.types.insert(name.clone(), Arc::new(new));
        self.check_no_hold_is_blurred(name, &next).map(|()| next)
    }

    /// Without anything that is dated after a time; see [`crate::cluster::rewind`].
    pub(crate) fn set_back(&self, to: Stamp) -> Self {
        let mut next = self.clone();
        for bucket_type in next.types.values_mut() {
            let mut record = bucket_type.record.with_each_level(|level| {
                level.cuts.forget_after(to);
                level.changed = level.changed.map(|changed| changed.min(to));
            });
            Arc::make_mut(&mut record.holds).set_back(to);
            *bucket_type = Arc::new(record.into());
        }
        next
    }

    /// For a store that keeps a copy, and must not keep the names in the holds' filters.
    pub fn without_holds(&self) -> Self {
        let mut next = self.clone();
        for used in next.types.values_mut().filter(|it| !it.record.holds.is_unused()) {
            *used = Arc::new(TypeRecord { holds: Arc::default(), ..used.record.clone() }.into());
        }
        next
    }

    /// Each type and bucket whose rules differ in `next`, with the old rules and the new.
    pub fn differences<'a>(&'a self, next: &'a Self) -> Vec<(Scope, &'a Rules, &'a Rules)> {
        let mut differences = Vec::new();
        for (name, new) in next.types() {
            let old = self.types.get(name).filter(|old| !std::ptr::eq(&***old, new));
            let Some(old) = old else { continue };
            for bucket in std::iter::once(None).chain(old.buckets_apart(new).into_iter().map(Some))
            {
                let (old, new) = (&**old.rules(bucket), &**new.rules(bucket));
                if old != new {
                    differences.push((Scope::new(name, bucket), old, new));
                }
            }
        }
        differences
    }

    /// Whether going on to `next` leaves dead objects that no compaction will take.
    pub fn leaves_sweeping(&self, next: &Self) -> bool {
        self.differences(next).into_iter().any(|(_, old, new)| {
            let is_new_sweeper = old.props.sweeper_object_ttl != new.props.sweeper_object_ttl;
            (old.expiry != new.expiry || is_new_sweeper) && new.props.backend_object_ttl == OFF
        })
    }

    /// The parts of a scope whose TTL is shorter in `next`, each with its new TTL.
    pub fn shortened(&self, next: &Self, scope: &Scope) -> Result<Vec<(Scope, Duration)>> {
        let mut shortened = Vec::new();
        // Stored commands name these parts, so every release must split alike.
        let parts = next.parts_by(scope, |of, bucket| {
            bucket.filter(|&name| of.record.buckets[name].props != Props::default())
        });
        for part in parts? {
            let ttl = next.rules_in(&part)?.expiry.shorter_than(&self.rules_in(&part)?.expiry);
            shortened.extend(ttl.map(|ttl| (part, ttl)));
        }
        Ok(shortened)
    }
}
