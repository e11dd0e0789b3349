//! `restore`, into a running cluster.

use anyhow::Result;
use kv_core::cluster::place::Place;
use proto::v1;

use super::places::{LedgerFlags, place, text};
use crate::client::Client;
use crate::commands::filter::FilterFlags;
use crate::commands::jobs::JobFlags;
use crate::exit::bad_input;
use crate::output;
use crate::parse::Bucket;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  ebb restore /backups/2030-01-31 crm/people --wait\n  \
    ebb restore s3://backups/ebb crm/people --key-prefix c4 --to crm/checked --wait")]
pub struct Restore {
    /// A backup, or a repository for its latest whole one, as the storage nodes see it
    #[arg(value_parser = place)]
    source: Place,
    #[command(flatten)]
    filter: FilterFlags,
    /// The bucket to restore into; with --all-buckets, a type [default: the same]
    #[arg(long, value_name = "TYPE/BUCKET")]
    to: Option<String>,
    #[command(flatten)]
    ledger: LedgerFlags,
    #[command(flatten)]
    job: JobFlags,
}

impl Restore {
    pub async fn run(self, client: &Client) -> Result<()> {
        let (filter, (rate_limit, reason, request_id)) =
            (self.filter.to_filter()?, self.job.fields());
        let to = match self.to {
            Some(to) if to.is_empty() => return Err(bad_input("--to is empty")),
            Some(bucket_type) if filter.all_buckets => Bucket { bucket_type, name: String::new() },
            Some(to) => to.parse().map_err(bad_input)?,
            None => Bucket::default(),
        };
        let request = v1::RestoreRequest {
            source: self.source.to_string(),
            filter: Some(filter),
            to_bucket_type: to.bucket_type,
            to_bucket: to.name,
            ledger: text(&self.ledger.ledger),
            without_ledger: self.ledger.without_ledger,
            rate_limit,
            reason,
            request_id,
        };
        let started = client.call(request).await?;
        eprintln!(
            "{}",
            output::plain(&format!(
                "Restoring from {}{}.",
                started.place,
                output::reach(&started.reaches)
            ))
        );
        self.job.follow.started(client, &started, &started.job_id, 0).await
    }
}
