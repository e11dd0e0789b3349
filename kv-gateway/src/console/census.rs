//! Lists and counts buckets, at a cost that does not grow with their size.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use kv_core::cluster::job::{Job, JobQuery};
use kv_core::layout::tree;
use kv_core::policy::filter::{Filter, Segments};
use kv_core::policy::scope::Scope;
use kv_core::scans::fold::{Output, Select};
use kv_core::scans::stats::Stats;
use kv_core::{Reason, Result};
use kv_replicas::HasReplicas;
use tokio::time::{Instant, timeout_at};

use super::page::{BucketName, Listing, Page, Sampled};

const PATIENCE: Duration = Duration::from_secs(3);
/// More than this are estimated from one partition.
const COUNTED_MAX: u64 = 500_000;
const LISTED_MAX: usize = 10_000;
const JOBS_SEARCHED: usize = 250;
pub const AT_ONCE: usize = 4;

pub fn scope_of((bucket_type, bucket): &BucketName) -> Scope {
    Scope::new(bucket_type, Some(&**bucket).filter(|name| !name.is_empty()))
}

/// The buckets that a job has removed something from.
fn emptied_by(job: &Job) -> impl Iterator<Item = BucketName> {
    let of_type = |name: &str| {
        Vec::from_iter(job.progress.by_bucket.keys().map(|it| (name.to_owned(), it.clone())))
    };
    job.spec.bucket_type().map(of_type).into_iter().flatten()
}

impl Page<'_> {
    /// All that a page reads has one deadline.
    async fn read<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let left = PATIENCE.saturating_sub(self.gateway.node.clock.unchecked().since(self.now));
        let (_room, deadline) = (self.gateway.rooms.enter_fold()?, Instant::now() + left);
        timeout_at(deadline, work)
            .await
            .map_err(|_| Reason::NotReady.because("it takes too long"))?
    }

    /// Each type, and its buckets that hold something, have properties, or held something lately.
    pub async fn listing(&self) -> Arc<Listing> {
        self.shared.listing.get((), async { Arc::new(self.list().await) }).await
    }

    async fn list(&self) -> Listing {
        let (mut listing, catalog) = (Listing::default(), &self.view.catalog);
        let types = Vec::from_iter(catalog.existing_types().map(|(name, _)| name.to_owned()));
        let of_type =
            |name: String| async move { (self.read(self.stored_buckets(&name)).await, name) };
        let mut lists = stream::iter(types).map(of_type).buffered(AT_ONCE);
        while let Some((names, bucket_type)) = lists.next().await {
            match names {
                Ok(names) => {
                    listing.names.extend(names.into_iter().map(|it| (bucket_type.clone(), it)))
                }
                Err(error) => listing.problem = Some(error.message),
            }
            if listing.names.len() >= LISTED_MAX {
                listing.problem = Some(format!("only the first {LISTED_MAX} are listed"));
                break;
            }
        }
        let query = JobQuery { limit: JOBS_SEARCHED, ..JobQuery::default() };
        let jobs = self.ask_control(self.gateway.node.find_jobs(&query)).await.unwrap_or_default();
        listing.names.extend(jobs.iter().flat_map(emptied_by));

        let mut seen = self.shared.seen.lock();
        seen.retain(|(bucket_type, _)| catalog.existing(bucket_type).is_ok());
        listing.names.retain(|(bucket_type, _)| catalog.existing(bucket_type).is_ok());
        if seen.len() > LISTED_MAX {
            seen.clear();
        }
        seen.append(&mut listing.names);
        listing.names.clone_from(&seen);
        for (name, of_type) in catalog.existing_types() {
            let buckets = of_type.special_buckets().chain([""]);
            listing.names.extend(buckets.map(|bucket| (name.to_owned(), bucket.to_owned())));
        }
        listing
    }

    async fn stored_buckets(&self, bucket_type: &str) -> Result<BTreeSet<String>> {
        let (filter, mut names) = (Filter::over(Scope::new(bucket_type, None)), BTreeSet::new());
        for select in [Select::StoredOrKept, Select::Tombstones] {
            names.extend(self.gateway.first_buckets(filter.clone(), select, LISTED_MAX).await?.0);
        }
        Ok(names)
    }

    fn sample_of(&self, filter: &Filter) -> Filter {
        let ids = (0..tree::SMALLEST_SIZE / u32::from(self.view.ring().size())).collect();
        Filter {
            segments: Some(Segments { tree_size: tree::SMALLEST_SIZE, ids }),
            ..filter.clone()
        }
    }

    /// `count` also gives the entries that it examined.
    async fn sampled<T, F>(&self, filter: Filter, count: impl Fn(Filter) -> F) -> Result<Sampled<T>>
    where
        F: Future<Output = Result<(T, u64)>>,
    {
        let scale = u64::from(self.view.ring().size());
        if filter.segments.is_none() && filter.index.is_none() {
            let (found, examined) = count(self.sample_of(&filter)).await?;
            if examined * scale > COUNTED_MAX {
                return Ok(Sampled { found, scale });
            }
        }
        Ok(Sampled { found: count(filter).await?.0, scale: 1 })
    }

    pub async fn stats(&self, name: BucketName) -> Result<Sampled<Stats>> {
        let filter = Filter::over(scope_of(&name));
        let work = self.read(self.sampled(filter, |filter| self.gateway.stats_of(filter)));
        self.shared.stats.get(name, work).await
    }

    pub async fn ages(&self, name: BucketName, width: Duration, scale: u64) -> Result<Vec<u64>> {
        let whole = Filter::over(scope_of(&name));
        let work = self.read(async {
            let (filter, mut stats) =
                (if scale > 1 { self.sample_of(&whole) } else { whole }, Stats::default());
            let add = |page: &kv_core::scans::fold::Page| {
                stats.add(&page.stats);
                true
            };
            self.gateway.fold(filter, Select::Live, Output::Ages(width), add).await?;
            Ok(stats)
        });
        Ok(self.shared.ages.get((name, width), work).await?.ages.map(|count| count * scale).into())
    }

    /// What a job had matched at some moment, and what it then had left to do.
    pub async fn keys_left(
        &self,
        job: &Job,
        filter: Filter,
        select: Select,
    ) -> Result<(u64, Sampled<u64>)> {
        let count = |filter| self.gateway.node.replicas().count(filter, select.clone());
        let work = self
            .read(async { Ok((job.progress.counts.matched, self.sampled(filter, count).await?)) });
        self.shared.keys_left.get(job.id, work).await
    }
}
