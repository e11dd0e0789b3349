//! Filters, and the pages that folds return.

use std::collections::BTreeSet;

use kv_core::layout::ring::Partition;
use kv_core::policy::filter::{Filter, Segments};
use kv_core::policy::scope::Scope;
use kv_core::records::index::{IndexEntry, Term};
use kv_core::replication::context;
use kv_core::scans::fold::{Fold, Page, Position};
use kv_core::scans::stats::{self, Measure, Stats};
use kv_core::{Address, Error, Object, Reason, Result, Rules, Stamp, ensure};

use crate::Wire;
use crate::internal::{Entry, FoldRequest, FoldResponse};
use crate::time::{duration, stamp, timestamp};
use crate::v1;

impl v1::Filter {
    /// Its type, unless it is about them all.
    pub fn only_type(&self) -> Option<&str> {
        (!self.all_types).then_some(&self.bucket_type)
    }

    /// Validates a request's filter. An age counts back from `now`.
    pub fn resolve(filter: Option<Self>, now: Stamp) -> Result<Filter> {
        let is_for_erasing =
            |it: &Self| it.all_types || it.index.iter().any(|index| !index.any_of.is_empty());
        ensure!(
            !filter.iter().any(is_for_erasing),
            InvalidArgument,
            "all_types is for EraseKeys only, and a list of terms for that and PlaceHold"
        );
        Self::resolve_for_erasing(filter, now, BTreeSet::new)
    }

    /// The same, with `all_types` and lists of terms.
    pub fn resolve_for_erasing(
        filter: Option<Self>,
        now: Stamp,
        all_types: impl FnOnce() -> BTreeSet<String>,
    ) -> Result<Filter> {
        let missing =
            || Reason::InvalidArgument.because("a fold needs a filter that names a bucket");
        let filter = filter.ok_or_else(missing)?;
        ensure!(
            !filter.all_types || (filter.bucket_type.is_empty() && filter.bucket.is_empty()),
            InvalidArgument,
            "give either all_types, or a type and a bucket"
        );
        ensure!(
            filter.key_list.as_ref().is_none_or(|list| !list.any_of.is_empty()),
            InvalidArgument,
            "the list of keys is empty; leave it out if no such limit is meant"
        );
        let before = stamp("modified_before", filter.modified_before)?;
        let age = duration("older_than", filter.older_than)?;
        let both = before.is_some() && age.is_some();
        ensure!(!both, InvalidArgument, "give modified_before or older_than, not both");
        let segments = match (filter.tree_size, filter.segments) {
            (None, ids) if ids.is_empty() => None,
            (Some(tree_size), ids) if !ids.is_empty() => {
                Some(Segments { tree_size, ids: ids.into_iter().collect() })
            }
            _ => return Err(Reason::InvalidArgument.because("segments and tree_size go together")),
        };
        let (index, more_terms) = filter.index.map(v1::IndexFilter::resolve).transpose()?.unzip();
        let all_buckets = filter.all_buckets || filter.all_types;
        let resolved = Filter {
            scope: Scope::requested(&filter.bucket_type, &filter.bucket, all_buckets)?,
            after_bucket: None,
            start_key: filter.start_key,
            end_key: filter.end_key,
            key_prefix: filter.key_prefix,
            modified_from: stamp("modified_from", filter.modified_from)?,
            modified_before: before.or(age.map(|age| now.minus(age))),
            segments,
            index,
            more_terms: more_terms.unwrap_or_default(),
            listed_keys: filter.key_list.into_iter().flat_map(|list| list.any_of).collect(),
            types: BTreeSet::new(),
            purged_since: None,
            left_by_holds: false,
        };
        resolved.validate()?;
        ensure!(
            !filter.all_types || resolved.has_names(),
            InvalidArgument,
            "all_types needs an index or a limit on keys; to empty a type, drop its buckets"
        );
        Ok(if filter.all_types { resolved.across(all_types()) } else { resolved })
    }
}

impl v1::IndexFilter {
    /// The least of its entries, and the terms of the others.
    fn resolve(self) -> Result<(IndexEntry, BTreeSet<Term>)> {
        let Self { name, equals, any_of } = self;
        let both = equals.is_some() && !any_of.is_empty();
        ensure!(!both, InvalidArgument, "give equals or any_of, not both");
        let mut terms = any_of.into_iter().map(Term::try_from).collect::<Result<BTreeSet<_>>>()?;
        let term = equals.or_else(|| terms.pop_first().map(Into::into));
        Ok((v1::IndexEntry { name, term }.try_into()?, terms))
    }
}

impl From<Filter> for v1::Filter {
    fn from(filter: Filter) -> Self {
        let mut any_of = Vec::from_iter(filter.terms().cloned().map(Into::into));
        let equals = any_of.pop_if(|_| filter.more_terms.is_empty());
        let index = |IndexEntry { name, .. }| v1::IndexFilter { name, equals, any_of };
        let (all_types, keys) = (!filter.types.is_empty(), Vec::from_iter(filter.listed_keys));
        Self {
            all_types,
            key_list: (!keys.is_empty()).then_some(v1::KeyList { any_of: keys }),
            bucket_type: if all_types { String::new() } else { filter.scope.bucket_type },
            all_buckets: filter.scope.bucket.is_none(),
            bucket: filter.scope.bucket.unwrap_or_default(),
            start_key: filter.start_key,
            end_key: filter.end_key,
            key_prefix: filter.key_prefix,
            modified_from: filter.modified_from.and_then(timestamp),
            modified_before: filter.modified_before.and_then(timestamp),
            older_than: None,
            tree_size: filter.segments.as_ref().map(|segments| segments.tree_size),
            segments: filter.segments.into_iter().flat_map(|segments| segments.ids).collect(),
            index: filter.index.map(index),
        }
    }
}

impl v1::KeyInfo {
    pub fn of(address: &Address, head: &Object, rules: &Rules, now: Stamp) -> Self {
        let measure = Measure::of(head, rules, now);
        Self {
            bucket_type: address.bucket_type().to_owned(),
            bucket: address.bucket().to_owned(),
            key: address.key().to_owned(),
            last_modified: timestamp(head.fold_time()),
            sibling_count: measure.siblings as u32,
            size: measure.value_bytes,
            tombstone: head.is_tombstone(),
            context: context::encode(address, head, rules, now),
        }
    }
}

fn histogram(starts: &[u64], counts: &[u64]) -> Vec<v1::Bin> {
    let bin =
        |(at, &count)| v1::Bin { from: starts[at], below: starts.get(at + 1).copied(), count };
    counts.iter().enumerate().map(bin).filter(|bin| bin.count > 0).collect()
}

impl v1::ObjectStatsResponse {
    pub fn of(found: &Stats, examined: u64) -> Self {
        Self {
            total_count: found.live,
            total_size: found.live_bytes,
            tombstone_count: found.tombstones,
            expired_count: found.expired,
            sizes: histogram(&stats::SIZE_BINS, &found.sizes),
            siblings: histogram(&stats::SIBLING_BINS, &found.siblings),
            ages: histogram(&stats::AGE_BINS, &found.ages),
            examined,
        }
    }
}

impl FoldRequest {
    pub fn new(
        fold: &Fold,
        partitions: &[Partition],
        from: Option<&Position>,
        view_version: u64,
    ) -> Self {
        let partitions = partitions.iter().copied().map(u32::from).collect();
        Self { fold: fold.to_wire(), partitions, position: from.map(Wire::to_wire), view_version }
    }

    pub fn parts(self) -> Result<(Fold, Vec<Partition>, Position)> {
        let partitions = self.partitions.iter().filter_map(|&p| p.try_into().ok()).collect();
        Ok((Wire::from_wire(self.fold)?, partitions, Wire::from_wire(self.position)?))
    }
}

impl From<Page> for FoldResponse {
    fn from(page: Page) -> Self {
        let (segments, hashes) = page.hashes.iter().copied().unzip();
        Self {
            examined: page.examined,
            matched: page.matched,
            stats: (page.stats != Stats::default()).then(|| page.stats.to_wire()),
            heads: page.heads.iter().map(|(address, head)| Entry::head(address, head)).collect(),
            segments,
            hashes,
            next: page.next.to_wire(),
        }
    }
}

impl TryFrom<FoldResponse> for Page {
    type Error = Error;

    fn try_from(response: FoldResponse) -> Result<Self> {
        let mut page = Self::default();
        page.examined = response.examined;
        page.matched = response.matched;
        page.stats = Option::from_wire(response.stats)?.unwrap_or_default();
        page.heads = response.heads.iter().map(Entry::to_head).collect::<Result<_>>()?;
        page.hashes = response.segments.into_iter().zip(response.hashes).collect();
        page.next = Wire::from_wire(response.next)?;
        Ok(page)
    }
}
