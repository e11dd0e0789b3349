//! A store's part of a backup. Nodes may share the directory, or each have one of that path.

use std::io::{ErrorKind, Write};
use std::path::Path;

use kv_core::backup::{MANIFEST, Request};
use kv_core::{Reason, Result, ensure};

use crate::store::Store;
use kv_store::remove_dir;

/// Names the backup that the directory belongs to, so that no other is mixed into it.
const CLAIM: &str = ".backup-id";

fn write_durably(directory: &Path, name: &str, bytes: &[u8]) -> std::io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(directory.join(name))?;
    std::fs::File::open(directory)?.sync_all()
}

/// Whether the directory is, or has now become, this backup's.
fn claim(directory: &Path, id: &str) -> std::io::Result<bool> {
    std::fs::create_dir_all(directory)?;
    match std::fs::read(directory.join(CLAIM)) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            for entry in std::fs::read_dir(directory)? {
                if entry?.file_name() != "lost+found" {
                    return Ok(false);
                }
            }
            write_durably(directory, CLAIM, id.as_bytes()).map(|()| true)
        }
        owner => Ok(owner? == id.as_bytes()),
    }
}

impl Store {
    pub fn back_up(&self, request: &Request) -> Result<()> {
        let (directory, name) = (Path::new(&request.directory), &*self.node.name);
        let unusable = |error| {
            Reason::InvalidArgument
                .because(format!("{name} cannot write to {}: {error}", directory.display()))
        };
        ensure!(
            claim(directory, &request.id).map_err(unusable)?,
            InvalidArgument,
            "{} is not empty on {name}; choose a new directory",
            directory.display()
        );
        if let Some(manifest) = &request.manifest {
            let json = proto::internal::Document::of(manifest).json;
            return write_durably(directory, MANIFEST, &json).map_err(unusable);
        }
        self.check_filled(&self.node.view())?;
        // An earlier attempt's.
        remove_dir(&directory.join(name))?;
        self.db.checkpoint(&directory.join(name))
    }
}
