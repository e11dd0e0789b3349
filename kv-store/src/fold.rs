//! Feeds a fold one page of heads, reading only the ranges in which something can match.

use std::collections::BTreeSet;

use kv_core::layout::keys::{self, KeyRange};
use kv_core::layout::ring::Partition;
use kv_core::policy::scope::Scope;
use kv_core::records::encoding::decode_head;
use kv_core::scans::fold::{Fold, Order, Output, Page, Position, Scanned};
use kv_core::scans::posting::{Posting, decode_posting};
use kv_core::{Address, Result, Rules, View};

use crate::db::Db;
use crate::engine::{Family, Flow};
use crate::page::clipped;

/// Keeps one call short even if the buckets have nothing in range.
const BUCKETS_PER_PAGE: usize = 256;

pub struct Scan<'a> {
    pub db: &'a Db,
    /// Laid out in the position's order.
    pub families: &'a [Family],
    pub view: &'a View,
    pub fold: &'a Fold,
    /// Ascending.
    pub partitions: &'a [Partition],
    pub position: &'a Position,
}

/// For each fold over an index by time, whether the store has anything at all in its ranges. Past
/// the first page it is taken to have.
pub fn glance(db: &Db, family: Family, view: &View, folds: Vec<Fold>) -> Result<Vec<bool>> {
    let (partitions, position) =
        (&Vec::from_iter(view.ring().partitions()), &Position::start(Order::Time));
    let has_any = |fold: Fold| {
        if db.first_key(&[family], &keys::starting_with(&fold.filter.scope.prefix()))?.is_none() {
            return Ok(false);
        }
        let fold = &Fold { output: Output::Heads(1), ..fold };
        let page = Scan { db, families: &[family], view, fold, partitions, position }.page()?;
        Ok(page.examined > 0 || page.next.is_some())
    };
    folds.into_iter().map(has_any).collect()
}

impl Scan<'_> {
    pub fn page(&self) -> Result<Page> {
        let scope = &self.fold.filter.scope;
        let mut page = Page::default();
        let past = |bucket: &str| {
            keys::starting_with(&keys::bucket_prefix(&scope.bucket_type, bucket)).end
        };
        let first = self.fold.filter.after_bucket.as_deref().map(past).unwrap_or_default();
        let mut from = first.max(self.position.from.clone());
        for _ in 0..BUCKETS_PER_PAGE {
            let Some(bucket) = self.bucket_from(scope, &from)? else { return Ok(page) };
            let prefix = keys::bucket_prefix(&scope.bucket_type, &bucket);
            let stopped_at = if scope.has(&bucket) {
                self.scan_bucket(&bucket, &prefix, &from, &mut page)?
            } else {
                None
            };
            from = stopped_at.unwrap_or_else(|| past(&bucket));
            if !scope.only.is_empty() && !scope.has(&bucket) {
                let Some(next) = scope.only.range(bucket..).next() else { return Ok(page) };
                from = keys::bucket_prefix(&scope.bucket_type, next);
            }
            if page.is_full(self.fold) {
                break;
            }
        }
        page.next = Some(Position { from, ..Position::start(self.position.order) });
        Ok(page)
    }

    /// The first bucket that has keys from `from` on.
    fn bucket_from(&self, scope: &Scope, from: &[u8]) -> Result<Option<String>> {
        let rest = clipped(keys::starting_with(&scope.prefix()), from);
        if scope.bucket.is_some() {
            return Ok(scope.bucket.clone().filter(|_| rest.start < rest.end));
        }
        let first = self.db.first_key(self.families, &rest)?;
        first.map(|key| Ok(keys::split_bucket(&key)?.1.to_owned())).transpose()
    }

    /// Returns where to go on, if the page filled up inside the bucket.
    fn scan_bucket(
        &self,
        bucket: &str,
        prefix: &[u8],
        from: &[u8],
        page: &mut Page,
    ) -> Result<Option<Vec<u8>>> {
        let rules = self.view.catalog.rules(&self.fold.filter.scope.bucket_type, Some(bucket))?;
        let (mut stopped_at, ranges) = (None, self.ranges(bucket, prefix, rules)?);
        let Some(end) = ranges.last().map(|(last, _)| last.end.clone()) else { return Ok(None) };
        // Nothing is stored between the ranges so far and this key.
        let mut stored_from = from.to_vec();
        for (range, key_at) in ranges {
            let range = clipped(range, &stored_from);
            // A small bucket has nothing in most partitions, and one seek passes them all.
            if !range.is_empty() && range.end < end {
                // A list has a range for each of its items, found or not.
                page.examined += u64::from(self.fold.filter.listed() > 0);
                if page.is_full(self.fold) {
                    return Ok(Some(range.start));
                }
                let rest = range.start.clone()..end.clone();
                let Some(first) = self.db.first_key(self.families, &rest)? else { break };
                stored_from = first;
            }
            let range = clipped(range, &stored_from);
            if range.is_empty() {
                continue;
            }
            let flow = self.db.scan(self.families, &range, |stored, value| {
                self.db.disk().give_way();
                let taken =
                    self.offer(page, bucket, keys::key_after(stored, key_at)?, value, rules)?;
                if taken && matches!(self.fold.output, Output::Buckets(_)) {
                    return Ok(Flow::Stop);
                }
                stopped_at = page.is_full(self.fold).then(|| keys::after(stored));
                Ok(if stopped_at.is_some() { Flow::Stop } else { Flow::Continue })
            })?;
            if flow == Flow::Stop {
                break;
            }
        }
        Ok(stopped_at)
    }

    /// The bucket's ranges in order, each with the offset of the user's key in its stored keys.
    fn ranges(&self, bucket: &str, prefix: &[u8], rules: &Rules) -> Result<Vec<(KeyRange, usize)>> {
        let filter = &self.fold.filter;
        let (user, partitions) = (filter.keys(), self.partitions.iter());
        let at = |partition, key: &[u8]| keys::by_key(prefix, partition, key);
        let key_at = prefix.len() + keys::OBJECT_INFIX;
        Ok(match (self.position.order, &filter.index) {
            (Order::Time, _) => {
                let times = self.fold.times(rules, self.view.times.agreed);
                let at = |partition, time| keys::by_time(prefix, partition, time, "");
                let key_at = prefix.len() + keys::TIME_INFIX;
                let each = partitions.flat_map(|&p| times.iter().map(move |times| (p, times)));
                each.map(|(p, times)| (at(p, times.start)..at(p, times.end), key_at)).collect()
            }
            (Order::Index, Some(entry)) => {
                let index = keys::index_prefix(prefix, &entry.name);
                let of_term = |term| {
                    let term = keys::with_term(&index, term, "");
                    let at = |key: &[u8]| [&term, key].concat();
                    (at(&user.start)..at(&user.end), term.len())
                };
                filter.terms().map(of_term).collect()
            }
            _ if filter.listed_keys.is_empty() => {
                partitions.map(|&p| (at(p, &user.start)..at(p, &user.end), key_at)).collect()
            }
            _ => {
                let mut stored = BTreeSet::new();
                for key in &filter.listed_keys {
                    let address = Address::new(&filter.scope.bucket_type, bucket, key)?;
                    let partition = self.view.ring().partition(&address);
                    let is_wanted = self.partitions.binary_search(&partition).is_ok();
                    stored.extend(is_wanted.then(|| at(partition, key.as_bytes())));
                }
                stored.into_iter().map(|key| (key.clone()..keys::after(&key), key_at)).collect()
            }
        })
    }

    fn offer(
        &self,
        page: &mut Page,
        bucket: &str,
        key: &str,
        value: &[u8],
        rules: &Rules,
    ) -> Result<bool> {
        let agreed = self.view.agreed();
        if self.position.order != Order::Index {
            let entry = Scanned { bucket, key, head: decode_head(value)?, carriers: None };
            return page.offer(self.fold, entry, rules, agreed);
        }
        // An index is not split by partition.
        let address = Address::new(&self.fold.filter.scope.bucket_type, bucket, key)?;
        if self.partitions.binary_search(&self.view.ring().partition(&address)).is_err() {
            page.examined += 1;
            return Ok(false);
        }
        let Posting { head, carriers } = decode_posting(value)?;
        page.offer(
            self.fold,
            Scanned { bucket, key, head, carriers: Some(&carriers) },
            rules,
            agreed,
        )
    }
}
