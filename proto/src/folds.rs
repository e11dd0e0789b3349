//! Filters, and the pages that folds return.

use kv_core::layout::ring::Partition;
use kv_core::policy::scope::Scope;
use kv_core::records::index::IndexEntry;
use kv_core::replication::context;
use kv_core::scans::filter::{Filter, Segments};
use kv_core::scans::fold::{Fold, Page, Position};
use kv_core::scans::stats::{self, Measure, Stats};
use kv_core::{Address, Error, Object, Reason, Result, Rules, Stamp, ensure};

use crate::Wire;
use crate::internal::{Entry, FoldRequest, FoldResponse};
use crate::time::{duration, stamp, timestamp};
use crate::v1;

impl v1::Filter {
    /// Validates a request's filter. An age counts back from `now`.
    pub fn resolve(filter: Option<Self>, now: Stamp) -> Result<Filter> {
        let missing =
            || Reason::InvalidArgument.because("a fold needs a filter that names a bucket");
        let filter = filter.ok_or_else(missing)?;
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
        let entry =
            |index: v1::IndexFilter| v1::IndexEntry { name: index.name, term: index.equals };
        let resolved = Filter {
            scope: Scope::requested(&filter.bucket_type, &filter.bucket, filter.all_buckets)?,
            after_bucket: None,
            start_key: filter.start_key,
            end_key: filter.end_key,
            key_prefix: filter.key_prefix,
            modified_from: stamp("modified_from", filter.modified_from)?,
            modified_before: before.or(age.map(|age| now.minus(age))),
            segments,
            index: filter.index.map(|index| IndexEntry::try_from(entry(index))).transpose()?,
        };
        resolved.validate()?;
        Ok(resolved)
    }
}

impl From<Filter> for v1::Filter {
    fn from(filter: Filter) -> Self {
        let index = |IndexEntry { name, term }| v1::IndexFilter { name, equals: Some(term.into()) };
        Self {
            bucket_type: filter.scope.bucket_type,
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
