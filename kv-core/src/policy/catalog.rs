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

    /// The rules whose properties hold throughout one of [`Catalog::parts`].
    pub fn rules_in(&self, part: &Scope) -> Result<&Arc<Rules>> {
        self.rules(&part.bucket_type, part.bucket.as_deref())
    }

    pub fn n_vals(&self) -> BTreeSet<u32> {
        self.types.values().map(|bucket_type| bucket_type.n_val()).collect()
    }

    pub fn widest_n_val(&self) -> u32 {
        self.n_vals().last().copied().unwrap_or_default()
    }

    /// Splits a scope into parts that each have one set of properties: the buckets that only
    /// inherit, and then each of the others by name.
    pub fn parts(&self, scope: &Scope) -> Result<Vec<Scope>> {
        let buckets = &self.bucket_type(&scope.bucket_type)?.record.buckets;
        if scope.bucket.is_some() {
            return Ok(vec![scope.clone()]);
        }
        let configured = buckets.iter().filter(|(_, level)| level.props != Props::default());
        let own: Vec<_> = configured.map(|(name, _)| name).filter(|name| scope.has(name)).collect();
        let mut rest = scope.clone();
        rest.except.extend(own.iter().map(|&name| name.clone()));
        let each = own.into_iter().map(|name| Scope::new(&scope.bucket_type, Some(name)));
        Ok(std::iter::once(rest).chain(each).collect())
    }

    /// The catalog after a change that takes effect at `at`, which no correct clock has passed.
    pub fn changed(&self, change: &Change, at: Stamp) -> Result<Self> {
        let name = &change.bucket_type;
        let bucket = change.bucket.as_deref();
        let mut record = match &change.edit {
            Edit::Create(props) => self.created(name, props, at)?,
            Edit::Update { set, reset } => {
                updated(self.bucket_type(name)?, bucket, set, reset, at)?
            }
            Edit::Drop => dropped(self.bucket_type(name)?, bucket, at)?,
        };
        if self.types.get(name).is_some_and(|old| old.record.shared() != record.shared()) {
            record.follows = None;
        }
        let mut next = self.clone();
        next.types.insert(name.clone(), Arc::new(record.into()));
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
            let mut record = bucket_type.record.clone();
            for level in record.buckets.values_mut().chain([&mut record.own]) {
                level.cuts.forget_after(to);
                level.changed = level.changed.map(|changed| changed.min(to));
            }
            *bucket_type = Arc::new(record.forget_redundant_buckets().into());
        }
        next
    }

    /// Each type and bucket whose rules differ in `next`, with the old rules and the new.
    pub fn differences<'a>(&'a self, next: &'a Self) -> Vec<(Scope, &'a Rules, &'a Rules)> {
        let mut differences = Vec::new();
        for (name, new) in next.types() {
            let Ok(old) = self.bucket_type(name) else { continue };
            let special: BTreeSet<_> = old.special_buckets().chain(new.special_buckets()).collect();
            for bucket in std::iter::once(None).chain(special.into_iter().map(Some)) {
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
        for part in next.parts(scope)? {
            let old = self.rules_in(&part)?.expiry.ttl;
            let new = next.rules_in(&part)?.expiry.ttl;
            if let Some(new) = new.filter(|&new| old.is_none_or(|old| new < old)) {
                shortened.push((part, new));
            }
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
) -> Result<TypeRecord> {
    let mut record = old.record.clone();
    let level = record.level(bucket)?;
    let before = level.props.clone();
    level.props.update(set, reset)?;
    level.date_changes(&before, at);
    match bucket {
        Some(_) => level.props.validate(old.n_val())?,
        None => level.props.validate_as_type()?,
    }

    let of_type = record.own.props.clone();
    let keep_dead = |name: Option<&str>, of_bucket: &Props, cuts: &mut Cuts| {
        let (before, (after, _)) = (&old.rules(name).props, resolve(&of_type, of_bucket));
        let n_val = before.n_val;
        ensure!(after.n_val == n_val, InvalidProperty, "n_val was fixed at {n_val} with the type");
        if let Some(ttl) = before.replaced_ttl(&after) {
            cuts.add(Cut::replacing(ttl, at));
        }
        Ok::<_, Error>(())
    };
    keep_dead(None, &Props::default(), &mut record.own.cuts)?;
    for (name, level) in &mut record.buckets {
        keep_dead(Some(name), &level.props, &mut level.cuts)?;
    }
    Ok(record.forget_redundant_buckets())
}

fn dropped(old: &BucketType, bucket: Option<&str>, at: Stamp) -> Result<TypeRecord> {
    let mut record = old.record.clone();
    record.level(bucket)?.cuts.add(Cut::dropping(at));
    if bucket.is_none() {
        record.buckets.values_mut().for_each(|level| level.cuts.add(Cut::dropping(at)));
    }
    Ok(record.forget_redundant_buckets())
}
