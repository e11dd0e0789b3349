//! The data directory: whose it is, what format it has, and that one process uses it.

use std::any::Any;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use kv_core::Name;
use kv_core::cluster::backup::Seed;
use kv_core::records::encoding::{FORMAT, is_readable};
use kv_store::{Disk, files};
use serde::{Deserialize, Serialize};

use crate::settings::bad_input;

const LABEL: &str = "ebb.json";

#[derive(Serialize, Deserialize)]
struct Label {
    format: u64,
    #[serde(default)]
    name: Name,
    cluster_id: Option<String>,
    /// The backup that it was made from, until the new cluster has formed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    restored: Option<Seed>,
}

pub struct DataDir {
    path: PathBuf,
    label: Label,
    /// Whether its label is on disk, with this release's format.
    is_current: bool,
    /// Locked for as long as the process lives.
    _claim: Box<dyn Any + Send + Sync>,
    pub disk: Arc<dyn Disk>,
}

impl Label {
    fn new(name: &Name, restored: Option<Seed>) -> Self {
        Self { format: FORMAT.into(), name: name.clone(), cluster_id: None, restored }
    }
}

impl DataDir {
    pub fn check_is_new(path: &Path) -> Result<()> {
        if path.exists() && files::first_content(path)?.is_some() {
            return Err(bad_input(format!(
                "{} is not empty; restore into a new directory",
                path.display()
            )));
        }
        Ok(())
    }

    /// A directory that a backup is to be restored into. It gets its label from [`DataDir::make_current`],
    /// at the end, so no node starts on half a copy.
    pub fn to_restore(disk: Arc<dyn Disk>, path: &Path, name: &Name, seed: Seed) -> Result<Self> {
        let mut dir = Self::open(disk, path, name)?;
        ensure!(!dir.is_current, "{} is in use; restore into a new directory", path.display());
        dir.label.restored = Some(seed);
        Ok(dir)
    }

    pub fn restored(&self) -> Option<&Seed> {
        self.label.restored.as_ref()
    }

    pub fn open(disk: Arc<dyn Disk>, path: &Path, name: &Name) -> Result<Self> {
        Self::claim(disk, path, name)
            .with_context(|| format!("cannot use the data directory {}", path.display()))
    }

    /// The directory of a member that has run, and is stopped.
    pub fn of_a_member(disk: Arc<dyn Disk>, path: &Path) -> Result<(Self, Name)> {
        let unknown = || bad_input(format!("{} is no member's data directory", path.display()));
        let json = disk.read(path, LABEL)?.ok_or_else(unknown)?;
        let Label { name, .. } = serde_json::from_slice(&json).map_err(|_| unknown())?;
        Ok((Self::open(disk, path, &name)?, name))
    }

    fn claim(disk: Arc<dyn Disk>, path: &Path, name: &Name) -> Result<Self> {
        let _claim = match disk.claim(path) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                bail!("it is in use by another process; stop that, or choose another --data-dir")
            }
            claimed => claimed?,
        };
        let label = match disk.read(path, LABEL)? {
            Some(json) => serde_json::from_slice(&json)
                .with_context(|| format!("its {LABEL} is of an unknown format"))?,
            None => {
                if let Some(found) = disk.first_content(path)? {
                    bail!(
                        "it is of an unknown format: it holds {found} and no {LABEL}; choose an empty directory"
                    );
                }
                let label = Label::new(name, None);
                return Ok(Self { path: path.to_owned(), label, is_current: false, _claim, disk });
            }
        };
        let Label { format, name: owner, .. } = &label;
        ensure!(
            is_readable(*format),
            "it has format {format}, and this release reads formats up to {FORMAT}; run the release that wrote it"
        );
        ensure!(
            owner == name,
            "it belongs to the member {owner}, not {name}; start it with --name {owner}"
        );
        let is_current = *format == u64::from(FORMAT);
        Ok(Self { path: path.to_owned(), label, is_current, _claim, disk })
    }

    pub fn is_current(&self) -> bool {
        self.is_current
    }

    /// After this no earlier release opens it. Stored values name their own format, so this one
    /// atomic write is all that has to happen before the stores are opened.
    pub fn make_current(&mut self) -> Result<()> {
        (self.label.format, self.is_current) = (FORMAT.into(), true);
        self.save()
            .with_context(|| format!("cannot use the data directory {}", self.path.display()))
    }

    pub fn store(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    pub fn cluster_id(&self) -> Option<String> {
        self.label.cluster_id.clone()
    }

    pub fn bind_to_cluster(&mut self, id: Option<String>) -> Result<()> {
        if std::mem::replace(&mut self.label.cluster_id, id) == self.label.cluster_id {
            Ok(())
        } else {
            self.label.restored = None;
            self.save()
        }
    }

    fn save(&self) -> Result<()> {
        let json = serde_json::to_string(&self.label)? + "\n";
        Ok(self.disk.write(&self.path, LABEL, json.as_bytes())?)
    }
}
