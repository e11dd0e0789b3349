//! `backup`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kv_core::Name;
use kv_core::backup::{MANIFEST, Manifest};
use kv_core::encoding::FORMAT;
use proto::v1;

use super::jobs::Follow;
use crate::client::Client;
use crate::exit::bad_input;
use crate::output;
use crate::server::DataDir;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Have every storage node write a checkpoint into a directory
    #[command(after_help = "Example:\n  ebb backup create /backups/2030-01-31 --wait")]
    Create {
        /// A new or empty directory, as the storage nodes see it
        directory: PathBuf,
        /// Kept in the job's record
        #[arg(long, default_value = "", hide_default_value = true)]
        reason: String,
        #[command(flatten)]
        follow: Follow,
    },
    /// Make the data directories of a new cluster from a backup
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

fn read_manifest(backup: &Path) -> Result<Manifest> {
    let unusable =
        |problem: String| bad_input(format!("{} is no whole backup: {problem}", backup.display()));
    let json = std::fs::read(backup.join(MANIFEST))
        .map_err(|error| unusable(format!("its {MANIFEST} cannot be read ({error})")))?;
    let manifest: Manifest = serde_json::from_slice(&json)
        .map_err(|error| unusable(format!("its {MANIFEST} is garbled ({error})")))?;
    match manifest.format {
        FORMAT => Ok(manifest),
        other => {
            Err(unusable(format!("it has format {other}, and this release reads format {FORMAT}")))
        }
    }
}

fn restore(backup: &Path, data_dir: &Path, name: Option<Name>) -> Result<()> {
    let manifest = read_manifest(backup)?;
    let mut nodes = manifest.ring.nodes().to_vec();
    nodes.sort();
    let members: Vec<_> = match name {
        Some(name) => vec![(name, data_dir.to_owned())],
        None => nodes.iter().map(|name| (name.clone(), data_dir.join(&**name))).collect(),
    };
    let checkpoint = |name: &Name| nodes.contains(name).then(|| backup.join(&**name));
    for (name, into) in &members {
        DataDir::check_is_new(into)?;
        // Without this file RocksDB would open it as an empty store; any other loss fails the open.
        if checkpoint(name).is_some_and(|path| !path.join("CURRENT").is_file()) {
            let backup = backup.display();
            return Err(bad_input(format!(
                "{backup} lacks the checkpoint of {name}; copy it from that node"
            )));
        }
    }
    for (name, into) in &members {
        DataDir::restore(into, name, checkpoint(name).as_deref(), &manifest)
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
            Self::Restore { directory, data_dir, name } => {
                restore(&directory, &data_dir, name.map(Name::from))
            }
        }
    }
}
