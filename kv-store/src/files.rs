//! Files and directories beside a store, changed so that a loss of power cannot undo the change.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use kv_core::{Error, Reason, Result};

pub(crate) fn failed(path: &Path, error: &io::Error) -> Error {
    Reason::Internal.because(format!("cannot use {}: {error}", path.display()))
}

/// Removes a directory with all that it holds, if it is there.
pub fn remove_dir(path: &Path) -> Result<()> {
    let removed = match std::fs::remove_dir_all(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.and_then(|()| sync_parent(path)),
    };
    removed.map_err(|error| failed(path, &error))
}

pub(crate) fn sync_parent(path: &Path) -> io::Result<()> {
    std::path::absolute(path)?.parent().map_or(Ok(()), sync)
}

pub fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

pub fn create_dir(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let missing = path.ancestors().take_while(|ancestor| !ancestor.exists()).count();
    std::fs::create_dir_all(&path)?;
    path.ancestors().skip(1).take(missing).try_for_each(sync)
}

/// Replaces a file whole or not at all.
pub fn write(directory: &Path, name: &str, bytes: &[u8]) -> io::Result<()> {
    let mut draft = tempfile::NamedTempFile::new_in(directory)?;
    draft.write_all(bytes)?;
    draft.as_file().sync_all()?;
    draft.persist(directory.join(name))?;
    sync(directory)
}

/// Removes a file, if it is there.
pub fn remove(directory: &Path, name: &str) -> io::Result<()> {
    match std::fs::remove_file(directory.join(name)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.and_then(|()| sync(directory)),
    }
}

/// The first thing in a directory that is neither part of an empty volume nor left by a [`write`]
/// that was cut short.
pub fn first_content(directory: &Path) -> io::Result<Option<String>> {
    for entry in std::fs::read_dir(directory)? {
        let found = entry?.file_name().to_string_lossy().into_owned();
        if found != "lost+found" && !found.starts_with('.') {
            return Ok(Some(found));
        }
    }
    Ok(None)
}
