//! Which objects a fold, job or hold is about.

use std::collections::BTreeSet;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::base::limits;
use crate::layout::ring::{Partition, Ring};
use crate::layout::{keys, tree};
use crate::policy::scope::Scope;
use crate::records::index::{IndexEntry, Term};
use crate::{Address, Result, Stamp, ensure};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segments {
    pub tree_size: u32,
    pub ids: BTreeSet<u32>,
}

/// An object matches if it meets every field that is set.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filter {
    pub scope: Scope,
    /// Only the buckets that sort after this one.
    pub after_bucket: Option<String>,
    pub start_key: Option<String>,
    pub end_key: Option<String>,
    pub key_prefix: Option<String>,
    pub modified_from: Option<Stamp>,
    pub modified_before: Option<Stamp>,
    pub segments: Option<Segments>,
    pub index: Option<IndexEntry>,
    /// Further terms of that index, any of which will do.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub more_terms: BTreeSet<Term>,
    /// Unless it is empty, no other key.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub listed_keys: BTreeSet<String>,
    /// Unless it is empty, all the buckets of these types, of which `scope` has only the first.
    /// A fold is over one of [`Filter::scopes`].
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub types: BTreeSet<String>,
    /// Only what a purge has erased that began at this time or later.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub purged_since: Option<Stamp>,
    /// Only what a purge had to leave to holds, all of which have been released.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub left_by_holds: bool,
}

impl Filter {
    pub const SEGMENTS_MAX: usize = 65_536;

    pub fn over(scope: Scope) -> Self {
        Self { scope, ..Self::default() }
    }

    /// For a job that is about no type.
    pub fn whole_cluster() -> Self {
        Self::over(Scope::new("", None))
    }

    pub fn across(self, types: BTreeSet<String>) -> Self {
        let scope = Scope::new(types.first().map_or("", String::as_str), None);
        Self { scope, types, ..self }
    }

    pub fn within(&self, scope: Scope) -> Self {
        Self { scope, types: BTreeSet::new(), ..self.clone() }
    }

    /// The tombstones that a purge with this filter leaves. They have no terms, and new dates.
    pub fn left_by_a_purge(&self, start: Stamp) -> Self {
        let (types, since) = (self.types.clone(), Some(start));
        Self { types, modified_from: since, purged_since: since, ..Self::over(self.scope.clone()) }
    }

    pub fn bucket_types(&self) -> impl Iterator<Item = &str> {
        let own = self.types.is_empty().then_some(&self.scope.bucket_type);
        own.into_iter().chain(&self.types).map(String::as_str)
    }

    /// One for each of its types.
    pub fn scopes(&self) -> impl Iterator<Item = Scope> {
        self.bucket_types().map(|name| Scope { bucket_type: name.to_owned(), ..self.scope.clone() })
    }

    /// In order.
    pub fn terms(&self) -> impl Iterator<Item = &Term> {
        self.index.iter().map(|entry| &entry.term).chain(&self.more_terms)
    }

    /// What its lists take, beyond what any filter may.
    pub fn listed(&self) -> usize {
        self.more_terms.len() + self.listed_keys.len()
    }

    /// Whether it has a key or a term, either of which may name a person.
    pub fn has_names(&self) -> bool {
        self.limits_keys() || self.index.is_some()
    }

    pub fn names(&self) -> impl Iterator<Item = String> {
        self.named_keys().cloned().chain(self.terms().map(Term::to_string))
    }

    fn named_keys(&self) -> impl Iterator<Item = &String> {
        let bounds = [&self.start_key, &self.end_key, &self.key_prefix].into_iter().flatten();
        bounds.chain(&self.listed_keys)
    }

    pub fn validate(&self) -> Result<()> {
        let listed = self.listed_keys.len() + self.terms().count();
        limits::at_most("the number of listed keys and terms", listed, limits::LISTED)?;
        let bytes = self.listed_keys.iter().map(String::len).chain(self.terms().map(Term::bytes));
        limits::at_most("the lists' size in bytes", bytes.sum(), limits::LISTED_BYTES)?;
        self.more_terms.iter().try_for_each(Term::validate)?;
        let is_number = |term: &Term| matches!(term, Term::Number(_));
        ensure!(
            self.terms().all(is_number) || !self.terms().any(is_number),
            InvalidArgument,
            "any_of has both numbers and text, which are two indexes"
        );
        ensure!(!self.listed_keys.contains(""), InvalidArgument, "a listed key is empty");
        for key in self.named_keys() {
            limits::at_most("a key's length in bytes", key.len(), limits::KEY_BYTES)?;
        }
        if let (Some(start), Some(end)) = (&self.start_key, &self.end_key) {
            ensure!(start <= end, InvalidArgument, "start_key is after end_key; swap them");
        }
        let Range { start, end } = self.times();
        ensure!(start <= end, InvalidArgument, "modified_from is after the end of the time range");
        if let Some(Segments { tree_size, ids }) = &self.segments {
            tree::check_size(*tree_size, tree::CACHED_SIZE)?;
            limits::at_most("the number of segments", ids.len(), Self::SEGMENTS_MAX)?;
            let fit = ids.last().is_none_or(|last| last < tree_size);
            ensure!(fit, InvalidArgument, "segments must be below the tree_size of {tree_size}");
        }
        self.index.as_ref().map_or(Ok(()), IndexEntry::validate)
    }

    /// An unset shell variable gives an empty text, which must not widen what is destroyed.
    pub fn check_for_removal(&self) -> Result<()> {
        for (name, key) in [
            ("key_prefix", &self.key_prefix),
            ("start_key", &self.start_key),
            ("end_key", &self.end_key),
        ] {
            ensure!(
                key.as_deref() != Some(""),
                InvalidArgument,
                "{name} is empty; give it a value, or leave it out if no such limit is meant"
            );
        }
        Ok(())
    }

    pub fn times(&self) -> Range<Stamp> {
        self.modified_from.unwrap_or(Stamp::MIN)..self.modified_before.unwrap_or(Stamp::MAX)
    }

    pub fn limits_keys(&self) -> bool {
        let is_bounded = self.start_key.is_some() || self.end_key.is_some();
        is_bounded || self.key_prefix.is_some() || !self.listed_keys.is_empty()
    }

    /// The user's keys that can match, as bytes.
    pub fn keys(&self) -> keys::KeyRange {
        let prefix = self.key_prefix.as_deref().filter(|prefix| !prefix.is_empty());
        let mut range = prefix.map_or_else(keys::everything, |p| keys::starting_with(p.as_bytes()));
        if let Some(start) = &self.start_key {
            range.start = range.start.max(start.as_bytes().to_vec());
        }
        if let Some(end) = &self.end_key {
            range.end = range.end.min(keys::after(end.as_bytes()));
        }
        range
    }

    pub fn has_key(&self, key: &str) -> bool {
        self.start_key.as_deref().is_none_or(|start| start <= key)
            && self.end_key.as_deref().is_none_or(|end| key <= end)
            && self.key_prefix.as_deref().is_none_or(|prefix| key.starts_with(prefix))
            && (self.listed_keys.is_empty() || self.listed_keys.contains(key))
    }

    /// Whether one of these entries will do, if it asks for any.
    pub fn has_any_of<'a>(&self, entries: impl IntoIterator<Item = &'a IndexEntry>) -> bool {
        self.index.as_ref().is_none_or(|own| {
            let is_listed = |term: &Term| *term == own.term || self.more_terms.contains(term);
            entries.into_iter().any(|it| it.name == own.name && is_listed(&it.term))
        })
    }

    pub fn has_segment_of(&self, address: &Address) -> bool {
        self.segments.as_ref().is_none_or(|s| s.ids.contains(&tree::segment(address, s.tree_size)))
    }

    /// Whether anything in the partition can match.
    pub fn touches(&self, partition: Partition, ring: &Ring) -> bool {
        self.segments.as_ref().is_none_or(|Segments { tree_size, ids }| {
            let each = tree_size / u32::from(ring.size());
            let first = u32::from(partition) * each;
            ids.range(first..first + each).next().is_some()
        })
    }
}
