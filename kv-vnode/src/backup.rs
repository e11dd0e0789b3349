//! A store's part of a backup. Nodes may share the directory, or each have one of that path.

use std::io::ErrorKind;
use std::path::Path;

use kv_core::backup::{MANIFEST, Request};
use kv_core::{Reason, Result, ensure};
use kv_store::{files, remove_dir};

use crate::store::Store;

/// Names the backup that the directory belongs to, so that no other is mixed into it.
const CLAIM: &str = ".backup-id";

/// Whether the directory is, or has now become, this backup's.
fn claim(directory: &Path, id: &str) -> std::io::Result<bool> {
    files::create_dir(directory)?;
    match std::fs::read(directory.join(CLAIM)) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            if files::first_content(directory)?.is_some() {
                return Ok(false);
            }
            files::write(directory, CLAIM, id.as_bytes()).map(|()| true)
        }
        owner => Ok(owner? == id.as_bytes()),
    }
}

impl Store {
    pub fn back_up(&self, request: &Request) -> Result<()> {
        let (directory, name) = (Path::new(&request.directory), &*self.node.name);
        let _turn = self.backing_up.lock();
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
            return files::write(directory, MANIFEST, &json).map_err(unusable);
        }
        self.check_filled(&self.node.view())?;
        // An earlier attempt's. Its manifest goes first, as that says that the backup is whole.
        files::remove(directory, MANIFEST).map_err(unusable)?;
        remove_dir(&directory.join(name))?;
        self.db.checkpoint(&directory.join(name))
    }
}
