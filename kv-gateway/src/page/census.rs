//! Counts a few buckets for the status page, at a cost that does not grow with the cluster.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use kv_core::layout::tree;
use kv_core::policy::filter::{Filter, Segments};
use kv_core::policy::scope::Scope;
use kv_core::scans::fold::Select;
use kv_core::scans::stats::Stats;
use kv_core::{Reason, Result, Rules, View};
use proto::page::Tokens;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

use crate::Gateway;

const BUCKETS_SHOWN: usize = 12;
/// No further bucket is begun after this, and none may take longer.
const PATIENCE: Duration = Duration::from_secs(3);
/// A larger bucket is estimated from one partition.
const COUNTED_MAX: u64 = 500_000;

/// The page goes on in this type, after this bucket if there is one.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Cursor(String, Option<String>);

impl Cursor {
    fn tokens() -> Tokens {
        Tokens::of(&"status page")
    }

    pub fn read(token: &str) -> Result<Self> {
        Ok(Self::tokens().read(token)?.unwrap_or_default())
    }
}

pub struct Counted {
    pub stats: Stats,
    /// What each count is to be multiplied by; 1 if they are exact.
    pub scale: u64,
}

pub struct Bucket {
    pub scope: Scope,
    pub rules: Arc<Rules>,
    pub counted: Result<Counted>,
}

#[derive(Default)]
pub struct Census {
    pub buckets: Vec<Bucket>,
    /// Empty on the last page.
    pub next: String,
}

async fn in_time<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let late =
        |_| Reason::NotReady.because("it takes too long to count here; use `ebb bucket stats`");
    timeout(PATIENCE, work).await.map_err(late)?
}

impl Gateway {
    pub(super) async fn census(&self, Cursor(first_type, mut after): Cursor) -> Census {
        let (view, deadline, mut buckets) =
            (self.node.view(), Instant::now() + PATIENCE, Vec::new());
        let rest =
            |name: &str, after| Cursor::tokens().issue(Some(&Cursor(name.to_owned(), after)));
        for (name, bucket_type) in
            view.catalog.existing_types().filter(|(name, _)| *name >= &*first_type)
        {
            let mut after = after.take();
            if Instant::now() > deadline {
                return Census { buckets, next: rest(name, after) };
            }
            let filter =
                Filter { after_bucket: after.clone(), ..Filter::over(Scope::new(name, None)) };
            let names = in_time(self.stored_buckets(filter)).await.unwrap_or_else(|error| {
                let (scope, rules) = (Scope::new(name, None), bucket_type.rules(None).clone());
                buckets.push(Bucket { scope, rules, counted: Err(error) });
                BTreeSet::new()
            });
            for bucket in names {
                if buckets.len() >= BUCKETS_SHOWN
                    || (Instant::now() > deadline && !buckets.is_empty())
                {
                    return Census { buckets, next: rest(name, after) };
                }
                let (scope, rules) =
                    (Scope::new(name, Some(&bucket)), bucket_type.rules(Some(&bucket)).clone());
                buckets.push(Bucket {
                    counted: in_time(self.count_bucket(&view, &scope)).await,
                    scope,
                    rules,
                });
                after = Some(bucket);
            }
        }
        Census { buckets, next: String::new() }
    }

    /// Unlike ListBuckets, this names a bucket that holds only what is expired or deleted.
    async fn stored_buckets(&self, filter: Filter) -> Result<BTreeSet<String>> {
        let (mut names, _) =
            self.first_buckets(filter.clone(), Select::Stored, BUCKETS_SHOWN + 1).await?;
        names.extend(self.first_buckets(filter, Select::Tombstones, BUCKETS_SHOWN + 1).await?.0);
        Ok(names)
    }

    async fn count_bucket(&self, view: &View, scope: &Scope) -> Result<Counted> {
        let (whole, partitions) = (Filter::over(scope.clone()), u32::from(view.ring().size()));
        let first = Segments {
            tree_size: tree::SMALLEST_SIZE,
            ids: (0..tree::SMALLEST_SIZE / partitions).collect(),
        };
        let (stats, examined) =
            self.stats_of(Filter { segments: Some(first), ..whole.clone() }).await?;
        if examined * u64::from(partitions) > COUNTED_MAX {
            return Ok(Counted { stats, scale: partitions.into() });
        }
        Ok(Counted { stats: self.stats_of(whole).await?.0, scale: 1 })
    }
}
