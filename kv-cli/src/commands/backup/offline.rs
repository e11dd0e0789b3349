//! `backup verify` and `backup restore`, which need no cluster.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use kv_core::Name;
use kv_core::base::limits;
use kv_core::cluster::place::Place;
use kv_core::layout::ring::Ring;
use kv_repository::{Access, Backup};
use kv_server::{DataDir, Restore};
use kv_store::{Disk, LocalDisk, files};

use super::format1;
use super::places::{AccessFlags, LedgerFlags, place};
use crate::exit::{Failure, bad_input};
use crate::output;
use crate::serve::surroundings;

const MEMORY: usize = 128 << 20;

type Member = (Name, Arc<dyn Disk>, PathBuf);

#[derive(clap::Args)]
pub struct Source {
    /// A backup, or a repository for its latest whole one
    #[arg(value_parser = place)]
    source: Place,
    #[command(flatten)]
    ledger: LedgerFlags,
    #[command(flatten)]
    access: AccessFlags,
}

#[derive(clap::Args)]
pub struct Whole {
    #[command(flatten)]
    source: Source,
    /// Where to restore to; without --name, each storage node gets a directory in it
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
    /// Restore this member only: a storage node, or a control member
    #[arg(long)]
    name: Option<String>,
    /// The new cluster's storage nodes [default: those of the backup]
    #[arg(long, value_name = "NAME[=ZONE],...", value_delimiter = ',', value_parser = node)]
    nodes: Vec<(Name, String)>,
}

fn node(text: &str) -> Result<(Name, String), String> {
    let (name, zone) = text.split_once('=').unwrap_or((text, ""));
    limits::check_member_name(name.trim()).map_err(|error| error.message)?;
    Ok((name.trim().into(), zone.trim().to_owned()))
}

fn began(backup: &Backup) -> String {
    output::time(proto::time::timestamp(backup.manifest.began))
}

impl Source {
    async fn open(self) -> Result<(Access, Backup, LedgerFlags)> {
        let storage = self.access.storage()?;
        let backup = Backup::open(&storage, &self.source).await?;
        Ok((storage, backup, self.ledger))
    }

    pub async fn verify(self) -> Result<()> {
        let (storage, backup, ledger) = self.open().await?;
        let manifest = &backup.manifest;
        let mut fields = vec![
            ("backup", manifest.id.clone()),
            ("place", backup.folder.place.to_string()),
            ("began", began(&backup)),
            ("format", manifest.format.to_string()),
        ];
        let Some(contents) = &manifest.contents else {
            format1::verify(&backup, None)?;
            fields.push(("intact", manifest.ring.nodes().join(", ")));
            return output::fields(fields);
        };
        let verified = backup.verify().await?;
        let (place, purges) =
            (backup.ledger_place(&ledger.which()), backup.purges(&storage, &ledger.which()).await);
        let read = place.zip(purges.as_ref().ok());
        fields.extend([
            (
                "intact",
                format!(
                    "{}, {}",
                    output::count(verified.objects, "record"),
                    ByteSize(verified.bytes)
                ),
            ),
            ("encrypted", if contents.key.is_some() { "yes" } else { "no" }.to_owned()),
            ("audit", output::count(contents.trail.span.count(), "event")),
            (
                "ledger",
                read.map(|(at, all)| {
                    format!("{at}, with {}", output::count(all.len() as u64, "purge"))
                })
                .unwrap_or_default(),
            ),
        ]);
        output::fields(fields)?;
        purges?;
        let broken = |error| format!("the backup can be restored, but when it was taken, {error}");
        Ok(verified.chain.map_err(|error| Failure::Refused(broken(error)))?)
    }
}

/// Takes back what a restore that failed has written.
fn clean_up(members: &[Member], first_new: Option<&Path>) -> kv_core::Result<()> {
    let stores =
        members.iter().flat_map(|(_, _, path)| ["vnode", "control"].map(|it| path.join(it)));
    stores.chain(first_new.map(Path::to_owned)).try_for_each(|path| files::remove_dir(&path))
}

impl Whole {
    pub async fn restore(self) -> Result<()> {
        let Self { source, data_dir, name, nodes } = self;
        let (zones, name) = (BTreeMap::from_iter(nodes.iter().cloned()), name.map(Name::from));
        if zones.len() < nodes.len() {
            return Err(bad_input("--nodes has a name twice"));
        }
        let (storage, backup, ledger) = source.open().await?;
        let (disk, time) = (LocalDisk::shared(MEMORY, false), began(&backup));
        let members_in = |ring: &Ring| -> Result<Vec<Member>> {
            let members = match &name {
                Some(name) => vec![(name.clone(), disk.clone(), data_dir.clone())],
                None => sorted(ring)
                    .into_iter()
                    .map(|it| (it.clone(), disk.clone(), data_dir.join(&*it)))
                    .collect(),
            };
            members
                .iter()
                .try_for_each(|(_, _, path)| DataDir::check_is_new(path))
                .map(|()| members)
        };
        let (ring, members) = if backup.manifest.contents.is_none() {
            if !nodes.is_empty() {
                return Err(bad_input(
                    "a backup of format 1 keeps its nodes; change them afterwards, with a plan",
                ));
            }
            let members = members_in(&backup.manifest.ring)?;
            format1::verify(&backup, name.as_ref())?;
            members
                .iter()
                .try_for_each(|member| format1::restore(&backup, member))
                .context("cannot restore")?;
            (backup.manifest.ring, members)
        } else {
            let restore = Restore::prepare(&storage, backup, &ledger.which(), &zones).await?;
            let members = members_in(&restore.seed.ring)?;
            fill(&restore, &members, &data_dir).await?;
            (restore.seed.ring, members)
        };
        for (name, _, into) in &members {
            let what =
                if ring.contains(name) { "with its data" } else { "as a member without data" };
            output::line(output::plain(&format!(
                "Restored {name}, {what}, into {}.",
                into.display()
            )))?;
        }
        output::line(output::plain(&format!(
            "The backup began at {time}. Start a new cluster whose storage nodes are {}.",
            sorted(&ring).join(", ")
        )))
    }
}

fn sorted(ring: &Ring) -> Vec<Name> {
    let mut nodes = ring.nodes().to_vec();
    nodes.sort();
    nodes
}

async fn fill(restore: &Restore, members: &[Member], data_dir: &Path) -> Result<()> {
    if let Err(error) = restore.backup.check_trail().await? {
        eprintln!("Note: {}; it is restored as it was.", output::plain(&error.message));
    }
    let is_new = !data_dir.exists();
    match restore.make(members, surroundings).await {
        Ok(done) => output::line(format_args!(
            "Kept {}; the erasure ledger took values from {}.",
            output::count(done.records, "record"),
            output::count(done.purged, "key")
        )),
        Err(error) => {
            clean_up(members, is_new.then_some(data_dir)).with_context(|| format!("{error:#}"))?;
            Err(error)
        }
    }
}
