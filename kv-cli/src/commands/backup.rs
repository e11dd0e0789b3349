//! `backup`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kv_core::Name;

use kv_server::DataDir;
use proto::v1;

use super::jobs::Follow;
use crate::client::Client;
use crate::exit::{Failure, bad_input};
use crate::output;
use crate::verify::{Verified, events, verify};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Have every storage node write a checkpoint into a directory
    #[command(after_help = "Example:\n  ebb backup create /backups/2030-01-31 --wait")]
    Create {
        /// A new or empty directory, as the storage nodes see it
        directory: PathBuf,
        /// Kept in the job's record and in the audit trail
        #[arg(long, default_value = "", hide_default_value = true)]
        reason: String,
        #[command(flatten)]
        follow: Follow,
    },
    /// Check that every part of a backup is present, intact and of this very backup
    #[command(after_help = "Example:\n  ebb backup verify /backups/2030-01-31")]
    Verify {
        /// The backup
        directory: PathBuf,
        /// The directory is this storage node's own, and may lack the other nodes' parts
        #[arg(long)]
        name: Option<String>,
    },
    /// Verify a backup, and make the data directories of a new cluster from it
    #[command(
        after_help = "Examples:\n  ebb backup restore /backups/2030-01-31 --data-dir restored\n  \
        ebb backup restore /backups/2030-01-31 --name n1 --data-dir /var/lib/ebb"
    )]
    Restore {
        /// The backup
        directory: PathBuf,
        /// Where to restore to; without --name, each storage node gets a directory in it
        #[arg(long, value_name = "DIR")]
        data_dir: PathBuf,
        /// Restore this member only: a storage node of the backup, or a control member
        #[arg(long)]
        name: Option<String>,
    },
}

fn report(backup: &Path, name: Option<Name>) -> Result<()> {
    let Verified { manifest, parts, chain } = verify(backup, name.as_ref())?;
    if let Some(name) = name.filter(|name| !parts.contains_key(name)) {
        let nodes = manifest.ring.nodes().join(", ");
        return Err(bad_input(format!(
            "the backup has no part of {name}; its storage nodes are {nodes}"
        )));
    }
    let elsewhere = manifest.ring.nodes().iter().filter(|name| !parts.contains_key(*name));
    let how = match manifest.files.is_empty() {
        true => "by reading every record; format 1 lists no files to compare with",
        false => "against the size and checksum of every file",
    };
    output::fields([
        ("backup", manifest.id.clone()),
        ("began", output::time(proto::time::timestamp(manifest.began))),
        ("format", manifest.format.to_string()),
        ("intact", Vec::from_iter(parts.keys().cloned()).join(", ")),
        ("not here", Vec::from_iter(elsewhere.cloned()).join(", ")),
        ("checked", how.to_owned()),
        ("audit", output::count(manifest.audit.count(), "event")),
    ])?;
    let broken = |error| format!("the backup can be restored, but when it was taken, {error}");
    Ok(chain.map_err(|error| Failure::Refused(broken(error)))?)
}

fn restore(backup: &Path, data_dir: &Path, name: Option<Name>) -> Result<()> {
    let Verified { manifest, parts, chain } = verify(backup, name.as_ref())?;
    let mut nodes = manifest.ring.nodes().to_vec();
    nodes.sort();
    let members: Vec<_> = match name {
        Some(name) => vec![(name, data_dir.to_owned())],
        None => nodes.iter().map(|name| (name.clone(), data_dir.join(&**name))).collect(),
    };
    members.iter().try_for_each(|(_, into)| DataDir::check_is_new(into))?;
    if let Err(error) = chain {
        eprintln!("Note: {}; it is restored as it was.", output::plain(&error.message));
    }
    for (name, into) in &members {
        let checkpoint = parts.get(name).map_or(&[][..], Vec::as_slice);
        DataDir::restore(into, name, checkpoint, &manifest, events(backup, &manifest)?)
            .with_context(|| format!("cannot restore {name} into {}", into.display()))?;
        let what = if nodes.contains(name) { "with its data" } else { "as a member without data" };
        output::line(output::plain(&format!("Restored {name}, {what}, into {}.", into.display())))?;
    }
    output::line(output::plain(&format!(
        "The backup began at {}. Start a new cluster whose storage nodes are {}.",
        output::time(proto::time::timestamp(manifest.began)),
        nodes.join(", ")
    )))
}

impl Command {
    pub async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Create { directory, reason, follow } => {
                let directory = std::path::absolute(directory)?.into_os_string().into_string();
                let directory =
                    directory.map_err(|_| bad_input("the directory's name is not UTF-8"))?;
                let request =
                    v1::BackupRequest { directory, reason, request_id: follow.request_id.clone() };
                let started = client.cluster().backup(request).await?.into_inner();
                follow.started(client, &started, &started.job_id, 0).await
            }
            Self::Verify { directory, name } => report(&directory, name.map(Name::from)),
            Self::Restore { directory, data_dir, name } => {
                restore(&directory, &data_dir, name.map(Name::from))
            }
        }
    }
}
