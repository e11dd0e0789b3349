//! Backups of format 1: a RocksDB checkpoint of each storage node, and no ledger.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use kv_core::Name;
use kv_core::cluster::backup::{CLAIM, MANIFEST, Manifest, Seed};
use kv_repository::Backup;
use kv_server::DataDir;
use kv_store::{Disk, files};

use crate::exit::bad_input;

fn directory(backup: &Backup) -> &Path {
    Path::new(backup.folder.place.split().1)
}

/// Reads every checkpoint. Nodes may each have written to a disk of their own, so with `only`, those
/// of the others may be elsewhere.
pub fn verify(backup: &Backup, only: Option<&Name>) -> Result<()> {
    check(directory(backup), &backup.manifest, only).map_err(|error| {
        bad_input(format!("{} is no whole backup: {error:#}", backup.folder.place))
    })
}

fn check(backup: &Path, manifest: &Manifest, only: Option<&Name>) -> Result<()> {
    // A copy by `cp backup/*` leaves this file behind.
    if backup.join(CLAIM).exists() {
        let claim = std::fs::read(backup.join(CLAIM))
            .with_context(|| format!("its {CLAIM} cannot be read"))?;
        ensure!(claim == manifest.id.as_bytes(), "its {MANIFEST} is of another backup");
    }
    let mut stores = BTreeMap::new();
    for name in manifest.ring.nodes() {
        let part = backup.join(&**name);
        if !part.is_dir() {
            ensure!(
                only.is_some_and(|only| only != name),
                "it lacks the checkpoint of {name}; copy it from that node"
            );
            continue;
        }
        let id = kv_vnode::check_format_1(&part, name, manifest)
            .with_context(|| format!("in the checkpoint of {name}"))?;
        if let Some(other) = stores.insert(id, name) {
            bail!("the checkpoint of {name} is a copy of that of {other}");
        }
    }
    Ok(())
}

pub fn restore(backup: &Backup, (name, disk, path): &(Name, Arc<dyn Disk>, PathBuf)) -> Result<()> {
    let Manifest { id, ring, catalog, .. } = backup.manifest.clone();
    let has_data = ring.contains(name);
    let mut dir = DataDir::to_restore(
        disk.clone(),
        path,
        name,
        Seed { id, ring, catalog, ..Seed::default() },
    )?;
    if has_data {
        let store = dir.store("vnode");
        std::fs::create_dir(&store)?;
        for file in std::fs::read_dir(directory(backup).join(&**name))? {
            let file = file?;
            std::fs::copy(file.path(), store.join(file.file_name()))?;
            files::sync(&store.join(file.file_name()))?;
        }
        files::sync(&store)?;
    }
    dir.make_current()
}
