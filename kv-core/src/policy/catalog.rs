//! The types and buckets of a cluster, and the changes that can be made to them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::limits::{self, check_name};
use crate::policy::bucket_type::{BucketType, Level, TypeRecord};
use crate::policy::expiry::{Cut, Cuts};
use crate::policy::props::{Props, resolve};
use crate::policy::scope::Scope;
use crate::records::address::DEFAULT_TYPE;
use crate::{Address, Error, Reason, Result, Rules, Stamp, ensure};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Edit {
    Create(Props),
    Update { set: Props, reset: Vec<String> },
    Drop,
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
}

impl Default for Catalog {
    fn default() -> Self {
        let mut legacy = TypeRecord::default();
        legacy.own.props.allow_mult = Some(false);
        Self { types: BTreeMap::from([(DEFAULT_TYPE.to_owned(), Arc::new(legacy.into()))]) }
    }
}

fn unknown_type(name: &str) -> Error {
    Reason::UnknownType.because(format!(
        "there is no bucket type \"{name:.255}\"; create it with CreateType or `ebb type create`"
    ))
}

impl Catalog {
    pub fn types(&self) -> impl Iterator<Item = (&str, &BucketType)> {
        self.types.iter().map(|(name, bucket_type)| (name.as_str(), &**bucket_type))
    }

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
        self.types.values().map(|bucket_type| bucket_type.n_val()).collect()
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
        let name = &change.bucket_type;
        let mut new = match &change.edit {
            Edit::Create(props) => self.created(name, props, at)?.into(),
            Edit::Update { set, reset } => {
                updated(self.bucket_type(name)?, change.bucket.as_deref(), set, reset, at)?
            }
            Edit::Drop => dropped(self.bucket_type(name)?, change.bucket.as_deref(), at)?,
        };
        if self.types.get(name).is_some_and(|old| old.is_followed() && !old.shares_rules_with(&new))
        {
            new.record.follows = None;
        }
        let mut next = self.clone();
        next.types.insert(name.clone(), Arc::new(new));
        Ok(next)
    }

    fn created(&self, name: &str, props: &Props, at: Stamp) -> Result<TypeRecord> {
        check_name("bucket_type", name)?;
        ensure!(
            !self.types.contains_key(name),
            TypeExists,
            "the bucket type {name:?} exists; change it with UpdateType or `ebb type update`"
        );
        limits::at_most("the number of types", self.types.len() + 1, limits::TYPES)?;
        props.validate_as_type()?;
        let mut own = Level { props: props.clone(), ..Level::default() };
        own.date_changes(&Props::default(), at);
        Ok(TypeRecord { own, ..TypeRecord::default() })
    }

    /// Without anything that is dated after a time; see [`crate::cluster::rewind`].
    pub(crate) fn set_back(&self, to: Stamp) -> Self {
        let mut next = self.clone();
        for bucket_type in next.types.values_mut() {
            let record = bucket_type.record.with_each_level(|level| {
                level.cuts.forget_after(to);
                level.changed = level.changed.map(|changed| changed.min(to));
            });
            *bucket_type = Arc::new(record.into());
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

fn updated(
    old: &BucketType,
    bucket: Option<&str>,
    set: &Props,
    reset: &[String],
    at: Stamp,
) -> Result<BucketType> {
    let update = |level: &mut Level| {
        let before = level.props.clone();
        level.props.update(set, reset)?;
        level.date_changes(&before, at);
        match bucket {
            Some(_) => level.props.validate(old.n_val()),
            None => level.props.validate_as_type(),
        }
    };
    let check_n_val = |of_type: &Props, of_bucket: &Props| {
        let (n_val, (after, _)) = (old.n_val(), resolve(of_type, of_bucket));
        ensure!(after.n_val == n_val, InvalidProperty, "n_val was fixed at {n_val} with the type");
        Ok(())
    };
    let keep_dead = |name: Option<&str>, of_type: &Props, of_bucket: &Props, cuts: &mut Cuts| {
        if let Some(ttl) = old.rules(name).props.replaced_ttl(&resolve(of_type, of_bucket).0) {
            cuts.add(Cut::replacing(ttl, at));
        }
    };
    let (mut own, none) = (old.record.own.clone(), &Props::default());
    if let Some(name) = bucket {
        return old.with_bucket(name, |level| {
            update(level)?;
            keep_dead(bucket, &own.props, &level.props, &mut level.cuts);
            check_n_val(&own.props, &level.props)
        });
    }
    update(&mut own)?;
    check_n_val(&own.props, none)?;
    keep_dead(None, &own.props, none, &mut own.cuts);
    let of_bucket = |name: &str, level: &mut Level| {
        keep_dead(Some(name), &own.props, &level.props, &mut level.cuts);
    };
    Ok(old.record.remade(own.clone(), of_bucket).into())
}

fn dropped(old: &BucketType, bucket: Option<&str>, at: Stamp) -> Result<BucketType> {
    let cut = |level: &mut Level| level.cuts.add(Cut::dropping(at));
    let Some(name) = bucket else { return Ok(old.record.with_each_level(cut).into()) };
    old.with_bucket(name, |level| {
        cut(level);
        Ok(())
    })
}
