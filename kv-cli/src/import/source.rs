//! The file, which is read twice: first only as far as it takes to find each field that is named.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::path::Path;

use anyhow::Result;

use super::fields::Fields;
use super::layout::Layout;
use super::records::listed;
use super::rows;
use crate::exit::bad_input;

/// What a pipe gave in the first reading goes to a temporary file beyond this.
const SPOOL_BYTES: usize = 16 << 20;
const NAMES_MAX: usize = 100;

pub struct Source {
    pub input: Box<dyn Read + Send>,
    /// `None` for a pipe.
    pub bytes: Option<u64>,
}

/// Keeps what it reads.
struct Tee<R, W>(R, W);

impl<R: Read, W: Write> Read for Tee<R, W> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.write_all(&buffer[..count]).map(|()| count)
    }
}

impl Source {
    /// Fails, before anything is stored, unless some row has each of the `wanted` fields.
    pub fn open(path: &Path, layout: &Layout, wanted: &[&str]) -> Result<Self> {
        let mut pipe: Box<dyn Read + Send> = if path.as_os_str() == "-" {
            Box::new(std::io::stdin())
        } else {
            let mut file = File::open(path)
                .map_err(|error| bad_input(format!("cannot open {}: {error}", path.display())))?;
            if let Some(regular) = Some(file.metadata()?).filter(std::fs::Metadata::is_file) {
                find_fields(&file, layout, wanted)?;
                file.rewind()?;
                return Ok(Self { input: Box::new(file), bytes: Some(regular.len()) });
            }
            Box::new(file)
        };
        let mut spool = tempfile::spooled_tempfile(SPOOL_BYTES);
        find_fields(Tee(&mut pipe, &mut spool), layout, wanted)?;
        spool.rewind()?;
        Ok(Self { input: Box::new(spool.chain(pipe)), bytes: None })
    }
}

fn find_fields(input: impl Read, layout: &Layout, wanted: &[&str]) -> Result<()> {
    if wanted.is_empty() {
        return Ok(());
    }
    let (mut missing, mut known) = (wanted.to_vec(), BTreeSet::new());
    rows::read(input, layout, |_, row| {
        // A bad row is reported by the second reading.
        if let Some(fields) = row.as_deref().ok().and_then(|json| Fields::parse(json).ok()) {
            missing.retain(|name| fields.find(name).is_ok_and(|found| found.is_empty()));
            known.extend(fields.names().take(NAMES_MAX.saturating_sub(known.len())));
        }
        !missing.is_empty()
    })?;
    match missing.join(" or ") {
        names if names.is_empty() || known.is_empty() => Ok(()),
        names => Err(bad_input(format!(
            "no row has a field named {names}; the fields are {}",
            listed(known)
        ))),
    }
}
