//! `backup` and `restore`.

mod format1;
mod live;
mod offline;
mod places;

use anyhow::Result;
use kv_core::cluster::place::Place;
use kv_repository::{Storage, survey};
use proto::v1;

pub use self::live::Restore;
use self::places::{AccessFlags, place, text};
use super::jobs::Follow;
use crate::client::{Client, confirm};
use crate::{output, parse};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Take a backup. It sends only what the one before it in the same repository lacks
    #[command(after_help = "Examples:\n  ebb backup create /backups/2030-01-31 --wait\n  \
        ebb backup create s3://backups/ebb --wait")]
    Create {
        /// A new or empty directory, as the storage nodes see it, or a repository in S3
        /// [default: backup.repository]
        #[arg(value_parser = place)]
        place: Option<Place>,
        /// Where its erasure ledger is to be [default: beside the backup]
        #[arg(long, value_name = "PLACE", value_parser = place)]
        ledger: Option<Place>,
        /// Kept in the job's record and in the audit trail
        #[arg(long, default_value = "", hide_default_value = true)]
        reason: String,
        #[command(flatten)]
        follow: Follow,
    },
    /// List the cluster's backups and ledgers or, with no cluster, the backups in a repository
    List {
        /// The directory or the place in S3 that the backups are in
        #[arg(value_parser = place)]
        repository: Option<Place>,
        #[command(flatten)]
        access: AccessFlags,
    },
    /// Read all of a backup and its erasure ledger, with no cluster
    #[command(after_help = "Example:\n  ebb backup verify /backups/2030-01-31")]
    Verify(offline::Source),
    /// Remove old and abandoned backups, but never the latest whole one
    #[command(after_help = "Example:\n  ebb backup prune /backups --keep 30d --wait")]
    Prune {
        /// The directory or the place in S3 that the backups are in [default: backup.repository]
        #[arg(value_parser = place)]
        repository: Option<Place>,
        /// Remove those that began longer ago than this [default: backup.keep]
        #[arg(long, value_name = "DURATION", value_parser = parse::span)]
        keep: Option<prost_types::Duration>,
        /// Kept in the job's record and in the audit trail
        #[arg(long, default_value = "", hide_default_value = true)]
        reason: String,
        #[command(flatten)]
        follow: Follow,
    },
    /// Stop recording purges in an erasure ledger whose backups are gone
    Forget {
        /// The ledger's place, or a backup that has this ledger
        #[arg(value_parser = place)]
        place: Place,
        /// Kept in the audit trail
        #[arg(long, default_value = "", hide_default_value = true)]
        reason: String,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
    /// Make the data directories of a new cluster, of any size, from a backup
    #[command(
        after_help = "Examples:\n  ebb backup restore /backups/2030-01-31 --data-dir restored\n  \
        ebb backup restore s3://backups/ebb --config ebb.toml --nodes a,b,c --name a --data-dir /var/lib/ebb"
    )]
    Restore(offline::Whole),
}

fn print(page: &v1::ListBackupsResponse, header: &[&str]) -> Result<()> {
    let row = |it: &v1::Backup| {
        let state = if it.whole { "whole" } else { "unfinished" }.to_owned();
        [
            it.place.clone(),
            output::time(it.began_at),
            state,
            output::time(it.expires_at),
            it.ledger.clone(),
        ]
    };
    output::table(header, page.backups.iter().map(row))?;
    output::fields(page.ledgers.iter().map(|ledger| ("purges are recorded in", ledger.clone())))
}

async fn list(client: &Client, repository: Option<Place>, access: AccessFlags) -> Result<()> {
    let mut header = &["PLACE", "BEGAN", "STATE", "EXPIRES", "LEDGER"][..];
    if let Some(repository) = repository {
        let found = survey::backups_in(&access.storage()?.open(&repository)?).await?;
        let backups = found.iter().map(|it| v1::Backup::new(it, None)).collect();
        return client
            .format
            .print(&v1::ListBackupsResponse { backups, ..Default::default() }, |page| {
                print(page, header)
            });
    }
    let mut pages = client.pages(v1::ListBackupsRequest::default());
    while let Some(page) = pages.next().await? {
        client.format.print(&page, |page| print(page, std::mem::take(&mut header)))?;
    }
    Ok(())
}

async fn forget(client: &Client, place: Place, reason: String, yes: bool) -> Result<()> {
    let request =
        v1::ForgetBackupsRequest { place: place.to_string(), reason, validate_only: false };
    let preview = v1::ForgetBackupsRequest { validate_only: true, ..request.clone() };
    let v1::ForgetBackupsResponse { ledger, backups } = client.call(preview).await?;
    let backups = output::count(backups, "backup");
    confirm(
        &format!(
            "record no more purges at {ledger}, so that restoring any of its {backups} would undo them"
        ),
        yes,
    )?;
    let forgotten = client.call(request).await?;
    client.format.print(&forgotten, |_| {
        output::line(output::plain(&format!(
            "Forgot the ledger at {ledger} and its {backups}; no file was removed."
        )))
    })
}

impl Command {
    pub async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Create { place, ledger, reason, follow } => {
                let (directory, ledger, request_id) =
                    (text(&place), text(&ledger), follow.request_id.clone());
                let started = client
                    .call(v1::BackupRequest { directory, reason, request_id, ledger })
                    .await?;
                follow.started(client, &started, &started.job_id, 0).await
            }
            Self::Prune { repository, keep, reason, follow } => {
                let (repository, request_id) = (text(&repository), follow.request_id.clone());
                let request = v1::PruneBackupsRequest { repository, keep, reason, request_id };
                let started = client.call(request).await?;
                follow.started(client, &started, &started.job_id, 0).await
            }
            Self::List { repository, access } => list(client, repository, access).await,
            Self::Forget { place, reason, yes } => forget(client, place, reason, yes).await,
            Self::Verify(source) => source.verify().await,
            Self::Restore(whole) => whole.restore().await,
        }
    }
}
