//! `type` and `bucket`.

use std::io::IsTerminal;

use anyhow::Result;
use proto::v1;

use super::filter::FilterFlags;
use super::jobs::Follow;
use super::props::{self, PropFlags};
use super::{holds, undo};
use crate::client::{Client, confirm};
use crate::output;
use crate::parse::{Bucket, Buckets};

#[derive(clap::Args)]
pub struct Update {
    /// A property to inherit again; may be repeated
    #[arg(long, value_name = "PROPERTY", value_delimiter = ',')]
    reset: Vec<String>,
    /// Show the result and what would expire, and change nothing
    #[arg(long, visible_alias = "dry-run")]
    validate_only: bool,
    /// The most objects that the change may expire at once
    #[arg(long, value_name = "COUNT")]
    confirm_expiry: Option<u64>,
    /// Go ahead however many objects expire
    #[arg(long, short, conflicts_with = "confirm_expiry")]
    yes: bool,
    /// Keep nothing for an undo
    #[arg(long)]
    no_undo: bool,
    /// Kept in the job's record and in the audit trail
    #[arg(long, default_value = "", hide_default_value = true)]
    reason: String,
    #[command(flatten)]
    follow: Follow,
    #[command(flatten)]
    props: PropFlags,
}

async fn send(
    client: &Client,
    request: v1::UpdateTypeRequest,
    bucket: &Bucket,
) -> Result<v1::UpdateBucketResponse> {
    Ok(match bucket.name.clone() {
        name if name.is_empty() => client.call(request).await?.into(),
        name => client.call(v1::UpdateBucketRequest::joined(request, name)).await?,
    })
}

async fn present(client: &Client, bucket: &Bucket) -> Result<v1::GetBucketResponse> {
    let Bucket { bucket_type, name } = bucket.clone();
    if !name.is_empty() {
        return Ok(client.call(v1::GetBucketRequest { bucket_type, bucket: name }).await?);
    }
    let v1::GetTypeResponse { props, sources, undo_windows } =
        client.call(v1::GetTypeRequest { bucket_type }).await?;
    Ok(v1::GetBucketResponse { props, sources, undo_windows })
}

impl Update {
    async fn run(self, client: &Client, bucket: Bucket) -> Result<()> {
        client.note_if_type(&bucket).await;
        let mut request = v1::UpdateTypeRequest {
            bucket_type: bucket.bucket_type.clone(),
            allow_short_ttl: self.props.allow_short_ttl,
            props: Some(self.props.into_props()),
            reset: self.reset.iter().map(|name| name.replace('-', "_")).collect(),
            validate_only: self.validate_only,
            confirm_expiry: self.confirm_expiry.or(self.yes.then_some(u64::MAX)),
            request_id: self.follow.request_id.clone(),
            reason: self.reason,
            no_undo: self.no_undo,
        };
        if !request.validate_only
            && request.confirm_expiry.is_none()
            && std::io::stdin().is_terminal()
        {
            let preview = v1::UpdateTypeRequest { validate_only: true, ..request.clone() };
            let preview = send(client, preview, &bucket).await?;
            let (count, reach) = (preview.would_expire, output::reach(&preview.reaches));
            if count > 0 {
                confirm(
                    &format!(
                        "expire {} of {bucket}{}{reach}",
                        output::count(count, "object"),
                        undo::finality(preview.undo_until)
                    ),
                    false,
                )?;
                // More come of age while the question is open.
                request.confirm_expiry = Some(count + count / 100 + 100);
            }
        }
        let before = present(client, &bucket).await?;
        let response = send(client, request, &bucket).await?;
        client.format.print(&response, |updated| {
            let expiring = output::count(updated.would_expire, "object");
            if self.validate_only {
                output::line(format_args!("This would expire {expiring}. Nothing was changed.\n"))?;
            }
            props::print_changes(&before, updated)?;
            if !updated.reaches.is_empty() {
                output::line(format_args!(
                    "\nThe change applies{}.",
                    &output::reach(&updated.reaches)[1..]
                ))?;
            }
            if !self.validate_only && updated.would_expire > 0 {
                let job = &updated.job_id;
                output::line(format_args!("\nExpired {expiring}; job {job} sees it through."))?;
            }
            holds::print_passed_over(updated.held)?;
            undo::offer(&updated.job_id, updated.undo_until, &updated.not_kept)
        })?;
        self.follow.wait_if_asked(client, &response.job_id, response.would_expire).await
    }
}

#[derive(clap::Subcommand)]
pub enum TypeCommand {
    /// Create a type
    #[command(
        after_help = "Example:\n  ebb type create sessions --backend-object-ttl 30m --allow-mult false"
    )]
    Create {
        /// The new type's name
        name: String,
        #[command(flatten)]
        props: PropFlags,
    },
    /// Change a type, and every bucket that inherits from it
    #[command(
        after_help = "Example:\n  ebb type update records --sweeper-object-ttl 2557d --validate-only"
    )]
    Update {
        /// The type
        #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
        name: String,
        #[command(flatten)]
        update: Update,
    },
    /// Show a type's properties, and where each comes from
    Get {
        /// The type
        name: String,
    },
    /// Remove a type that holds nothing, and free its name
    Delete {
        /// The type
        #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
        name: String,
    },
    /// List the types
    List,
}

impl TypeCommand {
    pub async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Create { name, props } => {
                let (allow_short_ttl, props) = (props.allow_short_ttl, Some(props.into_props()));
                let created = client
                    .call(v1::CreateTypeRequest { bucket_type: name, props, allow_short_ttl })
                    .await?;
                client
                    .format
                    .print(&created, |created| props::print(&created.props, &created.sources))
            }
            Self::Update { name, update } => {
                update.run(client, Bucket { bucket_type: name, name: String::new() }).await
            }
            Self::Get { name } => {
                let found = client.call(v1::GetTypeRequest { bucket_type: name }).await?;
                client.format.print(&found, |found| {
                    props::print(&found.props, &found.sources)?;
                    undo::print_windows(&found.undo_windows)
                })
            }
            Self::Delete { name } => {
                let request = v1::DeleteTypeRequest { bucket_type: name.clone() };
                let deleted = client.call(request).await?;
                client.format.print(&deleted, |deleted| {
                    let reach = output::reach(&deleted.reaches);
                    output::line(output::plain(&format!("Deleted the type {name}{reach}.")))
                })
            }
            Self::List => {
                let mut header = &["TYPE", "SETS"][..];
                let mut pages = client.pages(v1::ListTypesRequest::default());
                while let Some(page) = pages.next().await? {
                    let row = |listed: &v1::BucketType| {
                        [listed.bucket_type.clone(), props::summary(&listed.props, &listed.sources)]
                    };
                    client.format.print(&page, |page| {
                        output::table(std::mem::take(&mut header), page.types.iter().map(row))
                    })?;
                }
                Ok(())
            }
        }
    }
}

#[derive(clap::Subcommand)]
pub enum BucketCommand {
    /// Change one bucket's properties
    #[command(
        after_help = "Example:\n  ebb bucket update flights --sweeper-object-ttl 365d --wait"
    )]
    Update {
        /// TYPE/BUCKET or BUCKET
        bucket: Bucket,
        #[command(flatten)]
        update: Update,
    },
    /// Show a bucket's properties, and where each comes from
    Get {
        /// TYPE/BUCKET or BUCKET
        bucket: Bucket,
    },
    /// List the buckets of a type that hold a live object
    List {
        /// The type
        #[arg(default_value = kv_core::records::address::DEFAULT_TYPE, value_name = "TYPE")]
        bucket_type: String,
    },
    /// Count a bucket's objects, with a histogram of their ages
    Stats(FilterFlags),
    /// Remove everything that a bucket holds, at once; `ebb job undo` brings it back for a while
    Drop {
        #[command(flatten)]
        buckets: Buckets,
        /// Count what would be dropped, and change nothing
        #[arg(long, visible_alias = "dry-run")]
        validate_only: bool,
        /// Do not count or ask first
        #[arg(long, short)]
        yes: bool,
        /// Keep nothing for an undo
        #[arg(long)]
        no_undo: bool,
        /// Kept in the job's record and in the audit trail
        #[arg(long, default_value = "", hide_default_value = true)]
        reason: String,
        #[command(flatten)]
        follow: Follow,
    },
}

pub async fn list_buckets(client: &Client, bucket_type: String) -> Result<()> {
    let request = v1::ListBucketsRequest { bucket_type, ..Default::default() };
    let mut pages = client.pages(request);
    while let Some(page) = pages.next().await? {
        client.format.print(&page, |page| {
            output::table(&[], page.buckets.iter().map(|name| [name.clone()]))
        })?;
    }
    Ok(())
}

impl BucketCommand {
    pub async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Update { bucket, update } => update.run(client, bucket).await,
            Self::Get { bucket: Bucket { bucket_type, name } } => {
                let found = client.call(v1::GetBucketRequest { bucket_type, bucket: name }).await?;
                client.format.print(&found, |found| {
                    props::print(&found.props, &found.sources)?;
                    undo::print_windows(&found.undo_windows)
                })
            }
            Self::List { bucket_type } => list_buckets(client, bucket_type).await,
            Self::Stats(filter) => super::stats::run(client, &filter).await,
            Self::Drop { buckets, validate_only, yes, no_undo, reason, follow } => {
                let bucket = buckets.resolve()?;
                client.note_if_type(&bucket).await;
                let request = |validate_only| v1::DropBucketRequest {
                    bucket_type: bucket.bucket_type.clone(),
                    bucket: bucket.name.clone(),
                    all_buckets: buckets.all_buckets,
                    validate_only,
                    request_id: follow.request_id.clone(),
                    reason: reason.clone(),
                    no_undo,
                };
                if validate_only || !yes {
                    let preview = client.call(request(true)).await?;
                    let what = format!(
                        "drop the {} of {bucket}{}{}",
                        output::count(preview.would_drop, "object"),
                        undo::finality(preview.undo_until),
                        output::reach(&preview.reaches)
                    );
                    if validate_only {
                        return client.format.print(&preview, |_| {
                            output::line(output::plain(&format!("This would {what}.")))?;
                            holds::print_passed_over(preview.held)?;
                            undo::offer("", None, &preview.not_kept)
                        });
                    }
                    let for_good =
                        preview.not_kept.iter().map(|bucket| format!("; in {bucket} for good"));
                    confirm(&(what + &String::from_iter(for_good)), false)?;
                }
                let dropped = client.call(request(false)).await?;
                let reach = output::reach(&dropped.reaches);
                let told =
                    output::plain(&format!("Dropped {bucket}{reach} (job {}).", dropped.job_id));
                client.format.print(&dropped, |_| {
                    output::line(told)?;
                    holds::print_passed_over(dropped.held)?;
                    undo::offer(&dropped.job_id, dropped.undo_until, &dropped.not_kept)
                })?;
                follow.wait_if_asked(client, &dropped.job_id, 0).await
            }
        }
    }
}
