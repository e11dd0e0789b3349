//! `audit`.

use anyhow::Result;
use kv_core::cluster::audit::{Check, Event, Link, Span};
use prost_types::Timestamp;
use proto::v1;

use crate::client::Client;
use crate::exit::{Failure, bad_input};
use crate::parse::Bucket;
use crate::{output, parse};

#[derive(clap::Args)]
pub struct Selection {
    /// Only events at or after this time
    #[arg(long, value_name = "TIME", value_parser = parse::time)]
    from: Option<Timestamp>,
    /// Only events before this time
    #[arg(long, value_name = "TIME", value_parser = parse::time)]
    before: Option<Timestamp>,
    /// Only those of the token with this name
    #[arg(long, value_name = "NAME")]
    actor: Option<String>,
    /// properties, drop, undo, hold, feed, erase, reap, repair, job, members, peers, backup, sweep or cluster
    #[arg(long)]
    kind: Option<String>,
    /// Only those about TYPE/BUCKET or BUCKET, or about the whole of its type
    #[arg(long)]
    bucket: Option<Bucket>,
    /// Only those about this type, or any of its buckets
    #[arg(long, value_name = "TYPE", conflicts_with = "bucket")]
    bucket_type: Option<String>,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// List events, oldest first
    #[command(after_help = "Example:\n  ebb audit list --kind drop --from 2030-01-01")]
    List(Selection),
    /// Check that no event has been changed, added or taken out
    #[command(after_help = "Exit codes: 5 if the chain is broken, or lacks the hash.")]
    Verify {
        /// Also fail unless the chain has this hash, noted from an earlier run
        #[arg(long, value_name = "HASH")]
        through: Option<String>,
    },
}

fn row(event: &v1::AuditEvent) -> [String; 8] {
    let scope = match event.bucket_type.as_str() {
        "" => String::new(),
        name => proto::words::scope(name, &event.bucket),
    };
    [
        event.sequence.to_string(),
        output::time(event.at),
        event.actor.clone(),
        if event.call.is_empty() { &event.kind } else { &event.call }.clone(),
        event.outcome.clone(),
        scope,
        event.job_id.clone(),
        event.particulars(),
    ]
}

async fn list(client: &Client, selection: Selection) -> Result<()> {
    let Selection { from, before, actor, kind, bucket, bucket_type } = selection;
    if let Some(bucket) = &bucket {
        client.note_if_type(bucket).await;
    }
    let (of_bucket, bucket) = bucket.map(|it| (it.bucket_type, it.name)).unzip();
    let request = v1::ListEventsRequest {
        from,
        before,
        actor: actor.unwrap_or_default(),
        kind: kind.unwrap_or_default(),
        bucket_type: of_bucket.or(bucket_type).unwrap_or_default(),
        bucket: bucket.unwrap_or_default(),
        ..Default::default()
    };
    let mut header = &["EVENT", "TIME", "ACTOR", "WHAT", "OUTCOME", "BUCKET", "JOB", "DETAILS"][..];
    let mut pages = client.pages(request);
    while let Some(page) = pages.next().await? {
        if !page.events.is_empty() || page.next_page_token.is_empty() {
            client.format.print(&page, |page| {
                output::table(std::mem::take(&mut header), page.events.iter().map(row))
            })?;
        }
    }
    Ok(())
}

/// The hashes are computed here, so the cluster's word is not taken for them.
async fn verify(client: &Client, through: Option<String>) -> Result<()> {
    let mut missing = through.map(|hash| hash.trim().to_lowercase());
    if missing.as_ref().is_some_and(|hash| hash.len() != 64) {
        return Err(bad_input("--through takes a hash of 64 hexadecimal digits"));
    }
    let refused = |error: kv_core::Error| Failure::Refused(error.message);
    let mut pages = client.pages(v1::ListEventsRequest::default());
    let (mut check, mut latest) = (Check::from(Link::default()), Link::default());
    while let Some(page) = pages.next().await? {
        let trimmed = Link::from(page.trimmed.unwrap_or_default());
        if trimmed.sequence > check.seen.end.sequence {
            missing.take_if(|hash| *hash == trimmed.hash);
            check = Check::from(trimmed);
        }
        for event in page.events {
            missing.take_if(|hash| *hash == event.hash);
            check.take(&Event::try_from(event)?).map_err(refused)?;
        }
        latest = page.latest.unwrap_or_default().into();
    }
    check.finish(&latest).map_err(refused)?;
    if missing.is_some() {
        let verdict = "no event has that hash: the audit trail has been rewritten, is another \
                       cluster's, or has dropped that event for its age";
        return Err(Failure::Refused(verdict.to_owned()).into());
    }
    let (count, Span { start, end }) = (check.seen.count(), check.seen);
    let ends = v1::ListEventsResponse {
        trimmed: Some(start.into()),
        latest: Some(end.into()),
        ..Default::default()
    };
    client.format.print(&ends, |_| {
        output::fields([
            ("intact", output::count(count, "event")),
            ("latest", latest.sequence.to_string()),
            ("hash", latest.hash),
        ])
    })
}

impl Command {
    pub async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::List(selection) => list(client, selection).await,
            Self::Verify { through } => verify(client, through).await,
        }
    }
}
