//! The flags that say where backups and ledgers are.

use std::path::PathBuf;

use anyhow::Result;
use kv_core::cluster::backup::ledger_at;
use kv_core::cluster::place::{Place, WhichLedger};
use kv_repository::Access;

use crate::serve::load_settings;

/// A directory is taken from where the command runs.
pub fn place(text: &str) -> Result<Place, String> {
    let absolute = match text.contains("://") {
        true => text.into(),
        false => std::path::absolute(text).map_err(|error| error.to_string())?,
    };
    absolute
        .to_str()
        .ok_or("the directory's name is not UTF-8")?
        .parse()
        .map_err(|error: kv_core::Error| error.message)
}

pub fn text(place: &Option<Place>) -> String {
    place.as_ref().map(Place::to_string).unwrap_or_default()
}

#[derive(clap::Args)]
pub struct LedgerFlags {
    /// Where the backup's erasure ledger is now [default: where its manifest says]
    #[arg(long, value_name = "PLACE", value_parser = place)]
    pub ledger: Option<Place>,
    /// Go on without the erasure ledger, although purged data may come back
    #[arg(long, conflicts_with = "ledger")]
    pub without_ledger: bool,
}

impl LedgerFlags {
    pub fn which(&self) -> WhichLedger {
        match &self.ledger {
            Some(place) => WhichLedger::At(ledger_at(place)),
            None if self.without_ledger => WhichLedger::Without,
            None => WhichLedger::Own,
        }
    }
}

/// For a command that reads a repository itself, with no cluster.
#[derive(clap::Args)]
pub struct AccessFlags {
    /// A node's settings, for the sections backup and s3; EBB_ variables count too
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The key that the backup is encrypted with [default: backup.key_file]
    #[arg(long, value_name = "FILE")]
    key_file: Option<String>,
}

impl AccessFlags {
    pub fn storage(self) -> Result<Access> {
        let flags = self.key_file.map(|path| ("backup.key_file".to_owned(), path));
        Ok(load_settings(flags.into_iter().collect(), self.config)?.storage())
    }
}
