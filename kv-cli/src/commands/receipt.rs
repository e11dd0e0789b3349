//! `receipt`.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kv_core::base::signing::PublicKey;
use kv_core::cluster::receipt::Receipt;
use kv_core::policy::filter::Filter;
use proto::v1;

use crate::exit::{Failure, bad_input};
use crate::{output, parse};

/// Several times the largest receipt, which lists every segment that a filter may have.
const FILE_BYTES_MAX: u64 = 16 << 20;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Check a receipt's signature, and whether it is about a given term or key
    #[command(after_help = "Example:\n  \
        ebb receipt verify receipt.json --key \"$(cat cluster.pub)\" --index email=jo@example.com\n\n\
        Exit codes: 2 no receipt, 3 about something else or only a part, 5 changed or signed with another key.")]
    Verify {
        /// From `ebb job receipt`
        file: PathBuf,
        /// From `ebb cluster signing-key`
        #[arg(long, value_name = "PUBLIC_KEY")]
        key: PublicKey,
        /// Fail unless the purge was given this entry: NAME=TEXT or NAME:number=NUMBER
        #[arg(long, value_name = "NAME=TERM", value_parser = parse::index_entry)]
        index: Option<v1::IndexEntry>,
        /// Fail unless this key was in the purge's list
        #[arg(long, value_name = "KEY")]
        listed_key: Option<String>,
        /// Fail unless the purge was given this prefix
        #[arg(long, value_name = "PREFIX")]
        key_prefix: Option<String>,
        /// Fail unless the purge was given this first key
        #[arg(long, value_name = "KEY")]
        start_key: Option<String>,
        /// Fail unless the purge was given this last key
        #[arg(long, value_name = "KEY")]
        end_key: Option<String>,
    },
}

fn read(file: &Path) -> std::io::Result<String> {
    let (bytes, mut text) = (std::fs::File::open(file)?.take(FILE_BYTES_MAX), String::new());
    encoding_rs_io::DecodeReaderBytes::new(bytes).read_to_string(&mut text).map(|_| text)
}

fn print(receipt: Receipt) -> Result<()> {
    let filter = receipt.filter;
    let count = |items: &BTreeSet<String>, noun| output::count(items.len() as u64, noun);
    let bucket = filter.bucket.unwrap_or_default();
    let scopes = filter.bucket_types.iter().map(|name| proto::words::scope(name, &bucket));
    let limits = [
        filter.index.map(|name| format!("{} of the index {name}", count(&filter.terms, "term"))),
        (!filter.keys.is_empty()).then(|| count(&filter.keys, "listed key")),
        filter.key_prefix.map(|_| "a key prefix".to_owned()),
        filter.start_key.map(|_| "a start key".to_owned()),
        filter.end_key.map(|_| "an end key".to_owned()),
        filter.modified_from.map(|time| format!("modified from {time}")),
        filter.modified_before.map(|time| format!("modified before {time}")),
        filter.tree_size.map(|_| "segments".to_owned()),
        filter.left_by_holds.then(|| "what holds had kept from earlier purges".to_owned()),
    ];
    let fields = [
        ("signature", "valid".to_owned()),
        ("cluster", receipt.cluster),
        ("job", receipt.job),
        ("bucket", Vec::from_iter(scopes).join(", ")),
        ("limited by", Vec::from_iter(limits.into_iter().flatten()).join(", ")),
        ("requested by", receipt.requested_by),
        ("reason", receipt.reason),
        ("requested", receipt.requested_at),
        ("done", receipt.done_at),
        ("erased", receipt.erased.to_string()),
        ("written since", receipt.written_since.to_string()),
        ("held", if receipt.holds.is_empty() { String::new() } else { receipt.held.to_string() }),
        ("holds", Vec::from_iter(receipt.holds).join(", ")),
    ];
    let holders = receipt.holders.into_iter();
    let clean = holders.map(|holder| ("clean", format!("{} at {}", holder.name, holder.clean_at)));
    let backups = receipt.backups.into_iter().map(|backup| {
        let until = backup.expires_at.unwrap_or_else(|| "it is removed".to_owned());
        ("still in", format!("the backup {}, until {until}", backup.place))
    });
    output::fields(fields.into_iter().chain(clean).chain(backups))
}

impl Command {
    pub fn run(self) -> Result<()> {
        let Self::Verify { file, key, index, listed_key, key_prefix, start_key, end_key } = self;
        let index = index.map(TryInto::try_into).transpose()?;
        let asked = Filter {
            index,
            listed_keys: listed_key.into_iter().collect(),
            key_prefix,
            start_key,
            end_key,
            ..Filter::default()
        };
        let name = file.display();
        let document =
            read(&file).map_err(|error| bad_input(format!("cannot read {name}: {error}")))?;
        let receipt = Receipt::verify(&document, &key)
            .with_context(|| name.to_string())?
            .map_err(|forgery| Failure::Refused(format!("{name} is not valid: {forgery}")))?;
        if !receipt.filter.has(&asked) {
            let verdict = format!("{name} is valid, but its purge was given another term or key");
            return Err(Failure::NotFound(verdict).into());
        }
        let is_narrower = receipt.filter.is_narrower_than(&asked) || receipt.held > 0;
        print(receipt)?;
        match (asked == Filter::default(), is_narrower) {
            (true, _) => Ok(()),
            (false, false) => output::line(
                "\nIt is about what you named, in those buckets and up to the request.",
            ),
            (false, true) => {
                let verdict = "its purge had further limits or met holds, and covers only part of what you named";
                Err(Failure::NotFound(format!("{name} is valid, but {verdict}")).into())
            }
        }
    }
}
