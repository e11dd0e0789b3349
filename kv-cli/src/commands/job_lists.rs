//! `job list` and `job sweeps`.

use anyhow::Result;
use prost_types::Timestamp;
use proto::v1;

use crate::client::Client;
use crate::output;
use crate::parse::{self, Bucket};

#[derive(clap::Args)]
pub struct Selection {
    /// Leave out those that have ended
    #[arg(long)]
    active: bool,
    /// Also list the scheduled sweeps
    #[arg(long)]
    sweeps: bool,
    /// Such as erase, purge, reap, drop, transfer or backup
    #[arg(long, value_parser = v1::JobKind::named)]
    kind: Option<(v1::JobKind, bool)>,
    /// running, blocked, paused, done, cancelled or failed
    #[arg(long, value_parser = v1::JobState::named)]
    state: Option<v1::JobState>,
    /// Only those about TYPE/BUCKET or BUCKET, or about the whole of its type
    #[arg(long)]
    bucket: Option<Bucket>,
    /// Only those about this type, or any of its buckets
    #[arg(long, value_name = "TYPE", conflicts_with = "bucket")]
    bucket_type: Option<String>,
    /// Only those that started at this time or later
    #[arg(long, value_name = "TIME", value_parser = parse::time)]
    from: Option<Timestamp>,
    /// Only those that started before this time
    #[arg(long, value_name = "TIME", value_parser = parse::time)]
    before: Option<Timestamp>,
    /// At most this many
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..))]
    limit: u32,
}

fn row(job: &v1::Job) -> [String; 9] {
    [
        job.job_id.clone(),
        job.kind_text(),
        job.scope(),
        job.state().word(),
        output::time(job.started_at),
        job.changed.to_string(),
        output::time(job.undo_until),
        job.author(),
        job.reason.clone(),
    ]
}

impl Selection {
    pub async fn run(self, client: &Client) -> Result<()> {
        if let Some(bucket) = &self.bucket {
            client.note_if_type(bucket).await;
        }
        let (of_bucket, bucket) = self.bucket.map(|it| (it.bucket_type, it.name)).unzip();
        let (kind, purges_only) = self.kind.unwrap_or_default();
        let mut pages = client.pages(v1::ListJobsRequest {
            page_size: self.limit,
            page_token: String::new(),
            active_only: self.active,
            without_sweeps: !self.sweeps,
            kind: kind.into(),
            purges_only,
            state: self.state.unwrap_or_default().into(),
            bucket_type: of_bucket.or(self.bucket_type).unwrap_or_default(),
            bucket: bucket.unwrap_or_default(),
            started_from: self.from,
            started_before: self.before,
        });
        let mut header =
            &["JOB", "KIND", "BUCKET", "STATE", "STARTED", "CHANGED", "UNDO UNTIL", "BY", "REASON"]
                [..];
        while pages.request.page_size > 0
            && let Some(page) = pages.next().await?
        {
            client.format.print(&page, |page| {
                output::table(std::mem::take(&mut header), page.jobs.iter().map(row))
            })?;
            pages.request.page_size =
                pages.request.page_size.saturating_sub(page.jobs.len() as u32);
        }
        Ok(())
    }
}

pub async fn sweeps(client: &Client) -> Result<()> {
    let row = |sweep: &v1::Sweep| {
        [
            proto::words::scope(&sweep.bucket_type, &sweep.bucket),
            sweep.kind().word(),
            output::span(sweep.period),
            output::time(sweep.last),
            output::time(sweep.next),
            sweep.backlog.to_string(),
            sweep.blocked.map_or("not known".to_owned(), |count| count.to_string()),
        ]
    };
    let mut header = &["BUCKET", "KIND", "PERIOD", "LAST", "NEXT", "BACKLOG", "BLOCKED"][..];
    let mut pages = client.pages(v1::ListSweepsRequest::default());
    while let Some(page) = pages.next().await? {
        client.format.print(&page, |page| {
            output::table(std::mem::take(&mut header), page.sweeps.iter().map(row))
        })?;
    }
    Ok(())
}
