//! `hold`.

use anyhow::Result;
use proto::v1;

use super::filter::{ListedTerms, Names};
use super::jobs::Follow;
use crate::client::{Client, confirm};
use crate::output;
use crate::parse::Buckets;

pub fn passed_over(held: u64) -> String {
    format!(
        "It passes over {}; `ebb hold list` shows the holds.",
        output::count(held, "held object")
    )
}

pub fn print_passed_over(held: u64) -> Result<()> {
    if held > 0 { output::line(passed_over(held)) } else { Ok(()) }
}

#[derive(clap::Args)]
pub struct Call {
    /// The hold's name
    #[arg(id = "hold", value_name = "NAME")]
    name: String,
    /// Kept in the job's record and in the audit trail
    #[arg(long, default_value = "", hide_default_value = true)]
    reason: String,
    /// Count the objects, and change nothing
    #[arg(long, visible_alias = "dry-run")]
    validate_only: bool,
    /// Wait until every member and linked cluster has it
    #[arg(long)]
    wait: bool,
}

#[derive(clap::Args)]
pub struct Place {
    #[command(flatten)]
    call: Call,
    #[command(flatten)]
    buckets: Buckets,
    /// Only this key; may be repeated
    #[arg(long, conflicts_with = "keys_from")]
    key: Vec<String>,
    #[command(flatten)]
    names: Names,
    #[command(flatten)]
    terms: ListedTerms,
    /// Go ahead even if nothing in the buckets carries the index
    #[arg(long)]
    allow_unknown_index: bool,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Hold what matches, now and later
    #[command(
        after_help = "Example:\n  ebb hold place case-17 records --all-buckets --index customer=4711 --wait"
    )]
    Place(Box<Place>),
    /// End a hold; what is overdue and under no other then goes
    Release {
        #[command(flatten)]
        call: Call,
        /// Needed only if a linked cluster has placed a hold of the same name on another type
        #[arg(long, value_name = "TYPE")]
        bucket_type: Option<String>,
        /// Do not count or ask first
        #[arg(long, short)]
        yes: bool,
    },
    /// List the holds
    List,
    /// Show a hold, and count its objects
    Show {
        /// The hold's name
        #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
        name: String,
    },
}

impl Place {
    async fn run(self, client: &Client) -> Result<()> {
        let (Call { name, reason, validate_only, wait }, bucket) =
            (self.call, self.buckets.resolve()?);
        client.note_if_type(&bucket).await;
        let mut filter = self.names.over(bucket.clone())?;
        self.terms.narrow(&mut filter, &self.names.saved)?;
        if !self.key.is_empty() {
            filter.key_list = Some(v1::KeyList { any_of: self.key });
        }
        let (filter, allow_unknown_index) = (Some(filter), self.allow_unknown_index);
        let request =
            v1::PlaceHoldRequest { name, filter, reason, validate_only, allow_unknown_index };
        let placed = client.call(request).await?;
        if !placed.job_id.is_empty() {
            return Follow::new(wait).started(client, &placed, &placed.job_id, 0).await;
        }
        client.format.print(&placed, |placed| {
            let (objects, reach) =
                (output::count(placed.would_hold, "object"), output::reach(&placed.reaches));
            output::line(match validate_only {
                true => output::plain(&format!("This would hold {objects} of {bucket}{reach}.")),
                false => "That hold is in force already.".to_owned(),
            })
        })
    }
}

async fn release(
    client: &Client,
    call: Call,
    bucket_type: Option<String>,
    yes: bool,
) -> Result<()> {
    let Call { name, reason, validate_only, wait } = call;
    let ask = async |validate_only| {
        let (name, reason, bucket_type) = (name.clone(), reason.clone(), bucket_type.clone());
        client.call(v1::ReleaseHoldRequest { name, reason, validate_only, bucket_type }).await
    };
    if validate_only || !yes {
        let preview = ask(true).await?;
        let overdue = output::count(preview.would_expire, "overdue object");
        let reach = output::reach(&preview.reaches);
        let what = format!("release {name}, and remove {overdue}{reach}");
        if validate_only {
            let told = output::plain(&format!("This would {what}."));
            return client.format.print(&preview, |_| output::line(told));
        }
        confirm(&what, false)?;
    }
    let released = ask(false).await?;
    if released.job_id.is_empty() {
        return client.format.print(&released, |_| output::line("That hold has been released."));
    }
    Follow::new(wait).started(client, &released, &released.job_id, 0).await
}

fn state(hold: &v1::Hold) -> String {
    output::word(hold.state().as_str_name(), "HOLD_STATE_")
}

fn scope(hold: &v1::Hold) -> String {
    let of = |filter: &v1::Filter| proto::words::scope(&filter.bucket_type, &filter.bucket);
    hold.filter.as_ref().map(of).unwrap_or_default()
}

fn row(hold: &v1::Hold) -> [String; 6] {
    let limits =
        hold.filter.iter().flat_map(v1::Filter::names).filter(|(_, text)| !text.is_empty());
    let limits = Vec::from_iter(limits.map(|(label, text)| format!("{label} {text}"))).join(", ");
    let (name, reason) = (hold.name.clone(), hold.reason.clone());
    [name, scope(hold), limits, state(hold), output::time(hold.placed_at), reason]
}

fn print(hold: &v1::Hold) -> Result<()> {
    let count = |count: Option<u64>| count.map(|count| count.to_string()).unwrap_or_default();
    let first = [("hold", hold.name.clone()), ("state", state(hold)), ("bucket", scope(hold))];
    let last = [
        ("job", hold.job_id.clone()),
        ("placed", output::time(hold.placed_at)),
        ("placed by", hold.placed_by.clone()),
        ("reason", hold.reason.clone()),
        ("objects", count(hold.objects)),
        ("overdue", count(hold.overdue)),
    ];
    output::fields(
        first.into_iter().chain(hold.filter.iter().flat_map(v1::Filter::names)).chain(last),
    )
}

async fn show(client: &Client, name: String) -> Result<()> {
    let ask = async |count| {
        let request = v1::ListHoldsRequest { name: name.clone(), count, ..Default::default() };
        client.call(request).await
    };
    let found = match ask(true).await {
        Err(status) if status.code() == tonic::Code::Unavailable => {
            let found = ask(false).await?;
            eprintln!("Note: its objects cannot be counted: {}", output::plain(&status.message));
            found
        }
        found => found?,
    };
    client.format.print(&found, |found| found.holds.iter().try_for_each(print))
}

impl Command {
    pub async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Place(place) => place.run(client).await,
            Self::Release { call, bucket_type, yes } => {
                release(client, call, bucket_type, yes).await
            }
            Self::Show { name } => show(client, name).await,
            Self::List => {
                let mut header = &["HOLD", "BUCKET", "LIMITS", "STATE", "PLACED", "REASON"][..];
                let mut pages = client.pages(v1::ListHoldsRequest::default());
                while let Some(page) = pages.next().await? {
                    client.format.print(&page, |page| {
                        output::table(std::mem::take(&mut header), page.holds.iter().map(row))
                    })?;
                }
                Ok(())
            }
        }
    }
}
