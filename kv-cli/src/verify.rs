//! Opens a backup, and checks that it is whole.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use kv_core::cluster::audit::{Check, Event};
use kv_core::cluster::backup::{CLAIM, Files, MANIFEST, Manifest, TRAIL};
use kv_core::{Name, Reason};
use kv_store::files;

use crate::exit::bad_input;

pub struct Verified {
    pub manifest: Manifest,
    /// The files of each part that was checked.
    pub parts: BTreeMap<Name, Vec<PathBuf>>,
    /// Whether the audit trail was unbroken when it was backed up.
    pub chain: kv_core::Result<()>,
}

/// Checks every part. Nodes may each have written to a disk of their own, so with `only`, the
/// other nodes' parts may be elsewhere.
pub fn verify(backup: &Path, only: Option<&Name>) -> Result<Verified> {
    check(backup, only)
        .map_err(|error| bad_input(format!("{} is no whole backup: {error:#}", backup.display())))
}

fn check(backup: &Path, only: Option<&Name>) -> Result<Verified> {
    let json = std::fs::read(backup.join(MANIFEST))
        .with_context(|| format!("its {MANIFEST} cannot be read"))?;
    let manifest = Manifest::from_json(&json)?;
    // A copy by `cp backup/*` leaves this file behind.
    if backup.join(CLAIM).exists() {
        let claim = std::fs::read(backup.join(CLAIM))
            .with_context(|| format!("its {CLAIM} cannot be read"))?;
        ensure!(claim == manifest.id.as_bytes(), "its {MANIFEST} is of another backup");
    }

    let (mut parts, mut stores) = (BTreeMap::new(), BTreeMap::new());
    for name in manifest.ring.nodes() {
        let part = backup.join(&**name);
        if !part.is_dir() {
            ensure!(
                only.is_some_and(|only| only != name),
                "it lacks the checkpoint of {name}; copy it from that node"
            );
            continue;
        }
        let files = match manifest.files.get(name) {
            Some(listed) => check_listed(&part, listed),
            None => kv_vnode::check_format_1(&part, name, &manifest).map_err(Into::into).and_then(
                |id| match stores.insert(id, name) {
                    Some(other) => bail!("it is a copy of that of {other}"),
                    None => std::fs::read_dir(&part)?.map(|entry| Ok(entry?.path())).collect(),
                },
            ),
        };
        parts.insert(name.clone(), files.with_context(|| format!("in the checkpoint of {name}"))?);
    }
    let trail = manifest.audit_file.iter().map(|sum| (TRAIL.to_owned(), sum.clone()));
    check_listed(backup, &trail.collect())?;
    let mut chain = Check::from(manifest.audit.start.clone());
    let taken = events(backup, &manifest)?.try_for_each(|event| chain.take(&event?));
    let chain = taken.and_then(|()| chain.finish(&manifest.audit.end));
    Ok(Verified { manifest, parts, chain })
}

/// The backup's audit trail.
pub fn events(
    backup: &Path,
    manifest: &Manifest,
) -> Result<impl Iterator<Item = kv_core::Result<Event>> + use<>> {
    let unread = |error| Reason::Corrupt.because(format!("its {TRAIL} cannot be read: {error}"));
    let file = manifest.audit_file.as_ref().map(|_| std::fs::File::open(backup.join(TRAIL)));
    let lines =
        file.transpose().map_err(unread)?.into_iter().flat_map(|it| BufReader::new(it).lines());
    Ok(lines.map(move |line| Event::from_json(&line.map_err(unread)?)))
}

fn check_listed(part: &Path, listed: &Files) -> Result<Vec<PathBuf>> {
    let check = |(name, expected): (&String, &kv_core::cluster::backup::FileSum)| {
        let path = part.join(name);
        let found = files::sum(&path).with_context(|| format!("{name} cannot be read"))?;
        let (has, had) = (found.bytes, expected.bytes);
        ensure!(has == had, "{name} has {has} bytes, and was written with {had}");
        ensure!(found == *expected, "{name} is damaged, or of another backup");
        Ok(path)
    };
    listed.iter().map(check).collect()
}
