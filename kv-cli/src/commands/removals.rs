//! `fold erase` and `fold reap`, which count and ask first.

use anyhow::Result;
use proto::v1::{self, ChangeMethod};

use super::filter::{FilterFlags, Limits, ListedTerms};
use super::holds;
use super::jobs::JobFlags;
use crate::client::{Client, confirm};
use crate::output;
use crate::parse::{Bucket, Buckets};

#[derive(clap::Args)]
struct Removal {
    /// Count what matches, and change nothing
    #[arg(long, visible_alias = "dry-run")]
    count: bool,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    job: JobFlags,
}

#[derive(clap::Args)]
pub struct Erase {
    /// TYPE/BUCKET or BUCKET; with --all-buckets, a type
    #[arg(value_name = "BUCKET", required_unless_present = "all_types")]
    name: Option<String>,
    /// Every bucket of the type
    #[arg(long)]
    all_buckets: bool,
    /// Every bucket of every type; it needs an index or a limit on keys
    #[arg(long, conflicts_with = "name")]
    all_types: bool,
    #[command(flatten)]
    limits: Limits,
    #[command(flatten)]
    terms: ListedTerms,
    #[command(flatten)]
    removal: Removal,
    /// Reap the tombstones too, and be done only when no file of any node holds a trace
    #[arg(long)]
    purge: bool,
    /// Go ahead even if nothing in the buckets carries the index
    #[arg(long)]
    allow_unknown_index: bool,
}

#[derive(clap::Args)]
pub struct Reap {
    #[command(flatten)]
    filter: FilterFlags,
    #[command(flatten)]
    removal: Removal,
}

fn is_incomplete(error: &anyhow::Error) -> bool {
    let reason = error.downcast_ref().map(|status| proto::from_status(status).reason);
    reason == Some(kv_core::Reason::CoverageIncomplete)
}

/// A count, the keys that it leaves out as held, a job, and the clusters that this reaches.
type Answer<'a> = (u64, u64, &'a str, &'a [String]);

impl Removal {
    /// Counts, asks, and starts the job. No bucket means all types.
    async fn run<M: prost::Name>(
        &self,
        client: &Client,
        (verb, bucket): (&str, Option<Bucket>),
        call: impl AsyncFn(ChangeMethod) -> Result<M>,
        read: fn(&M) -> Answer,
    ) -> Result<()> {
        let counted = match call(ChangeMethod::Count).await {
            // The job itself waits for the replicas that a count cannot do without.
            Err(error) if self.yes && !self.count && is_incomplete(&error) => None,
            counted => Some(counted?),
        };
        if let Some(bucket) = &bucket {
            client.note_if_type(bucket).await;
        }
        let bucket = bucket.map_or_else(|| "all types".to_owned(), |bucket| bucket.to_string());
        let mut expected = 0;
        if let Some(counted) = &counted {
            let (count, held, _, reaches) = read(counted);
            if held > 0 {
                eprintln!("Note: {}", holds::passed_over(held));
            } else if count == 0 {
                let nothing = output::plain(&format!("nothing in {bucket} matches"));
                eprintln!(
                    "Note: {nothing}. Names and terms must be spelled exactly as they were stored."
                );
            }
            if self.count {
                if !reaches.is_empty() {
                    eprintln!(
                        "Note: the count is this cluster's. The job would act{}.",
                        &output::reach(reaches)[1..]
                    );
                }
                return client.format.print(counted, |_| output::line(count));
            }
            let (keys, reach) = (output::count(count, "key"), output::reach(reaches));
            confirm(&format!("{verb} {keys} of {bucket}{reach}"), self.yes)?;
            expected = count;
        }
        let started = call(ChangeMethod::Job).await?;
        let (.., job_id, reaches) = read(&started);
        if counted.is_none() {
            let reach = output::reach(reaches);
            confirm(&format!("{verb} the keys of {bucket} that match{reach}"), true)?;
        }
        self.job.follow.started(client, &started, job_id, expected).await
    }
}

impl Erase {
    pub async fn run(self, client: &Client) -> Result<()> {
        let buckets = self.name.map(|name| Buckets { name, all_buckets: self.all_buckets });
        let bucket = buckets.map(|buckets| buckets.resolve()).transpose()?;
        let mut filter = self.limits.over(bucket.clone().unwrap_or_default())?;
        filter.all_types = self.all_types;
        self.terms.narrow(&mut filter, &self.limits.names.saved)?;
        let call = async |method: ChangeMethod| {
            let (rate_limit, reason, request_id) = self.removal.job.fields();
            let request = v1::EraseKeysRequest {
                filter: Some(filter.clone()),
                change_method: method.into(),
                rate_limit,
                reason,
                purge: self.purge,
                request_id,
                allow_unknown_index: self.allow_unknown_index,
            };
            Ok(client.call(request).await?)
        };
        let deed = (if self.purge { "purge" } else { "erase" }, bucket);
        self.removal
            .run(client, deed, call, |it| (it.count, it.held, &it.job_id, &it.reaches))
            .await
    }
}

impl Reap {
    pub async fn run(self, client: &Client) -> Result<()> {
        let filter = self.filter.to_filter()?;
        let call = async |method: ChangeMethod| {
            let (rate_limit, reason, request_id) = self.removal.job.fields();
            let request = v1::ReapTombsRequest {
                filter: Some(filter.clone()),
                change_method: method.into(),
                rate_limit,
                reason,
                request_id,
            };
            Ok(client.call(request).await?)
        };
        let deed = ("reap the tombstones of", Some(self.filter.buckets.resolve()?));
        self.removal.run(client, deed, call, |it| (it.count, 0, &it.job_id, &it.reaches)).await
    }
}
