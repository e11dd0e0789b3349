//! `ebb export`, and the lines that it writes: one for each sibling, which `ebb import` recognises.

use std::collections::BTreeMap;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use base64::Engine;
use indicatif::{ProgressBar, ProgressStyle};
use proto::v1::{self, batch_get_result};
use serde::{Deserialize, Serialize};

use crate::client::Client;
use crate::output;
use crate::parse::{self, Bucket};

/// The field that tells an exported line from a user's row.
pub const MARKER: &str = "$ebb";
const VERSION: u32 = 1;
const PAGE_KEYS: u32 = 500;
/// Escapes could take a longer text past the limit of a line.
const TEXT_BYTES_MAX: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Term {
    Number(i64),
    Text(String),
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Line {
    #[serde(rename = "$ebb")]
    version: u32,
    key: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    value_base64: Option<String>,
    #[serde(skip_serializing_if = "String::is_empty")]
    content_type: String,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    metadata: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    indexes: Vec<(String, Term)>,
    last_modified: String,
    /// The write's own, if it is shorter than the bucket's.
    #[serde(skip_serializing_if = "Option::is_none")]
    ttl: Option<String>,
}

impl Line {
    fn of(key: &str, sibling: v1::Sibling, bucket_ttl: std::time::Duration) -> Result<Self> {
        let modified =
            proto::time::stamp("last_modified", sibling.last_modified)?.unwrap_or_default();
        let ttl =
            proto::time::stamp("expires_at", sibling.expires_at)?.map(|at| at.since(modified));
        let text = str::from_utf8(&sibling.value).ok().filter(|text| text.len() <= TEXT_BYTES_MAX);
        let entry = |entry: v1::IndexEntry| match entry.term?.kind? {
            v1::term::Kind::Number(number) => Some((entry.name, Term::Number(number))),
            v1::term::Kind::Text(text) => Some((entry.name, Term::Text(text))),
        };
        Ok(Self {
            version: VERSION,
            key: key.to_owned(),
            value: text.map(str::to_owned),
            value_base64: text.is_none().then(|| output::base64(&sibling.value)),
            content_type: sibling.content_type,
            metadata: sibling.metadata,
            indexes: sibling.indexes.into_iter().filter_map(entry).collect(),
            last_modified: jiff::Timestamp::from_microsecond(modified.0)?.to_string(),
            ttl: ttl.filter(|ttl| *ttl < bucket_ttl).map(kv_core::stamp::span_text),
        })
    }

    /// The Put that stores a line's sibling again.
    pub fn request(json: &str, bucket: &Bucket) -> Result<v1::PutRequest, String> {
        let line: Self = serde_json::from_str(json)
            .map_err(|error| format!("it is not as exported: {error:.200}"))?;
        if line.version != VERSION {
            return Err(format!(
                "it is of export format {}, and this release reads {VERSION}",
                line.version
            ));
        }
        let value = match (line.value, line.value_base64) {
            (Some(text), None) => text.into_bytes(),
            (None, Some(encoded)) => base64::engine::general_purpose::STANDARD
                .decode(encoded)
                .map_err(|_| "value_base64 is not base64")?,
            _ => return Err("it needs either value or value_base64".to_owned()),
        };
        let entry = |(name, term)| {
            let kind = match term {
                Term::Number(number) => v1::term::Kind::Number(number),
                Term::Text(text) => v1::term::Kind::Text(text),
            };
            v1::IndexEntry { name, term: Some(v1::Term { kind: Some(kind) }) }
        };
        Ok(v1::PutRequest {
            bucket_type: bucket.bucket_type.clone(),
            bucket: bucket.name.clone(),
            key: line.key,
            value: value.into(),
            content_type: line.content_type,
            metadata: line.metadata,
            indexes: line.indexes.into_iter().map(entry).collect(),
            last_modified: Some(
                parse::time(&line.last_modified)
                    .map_err(|error| format!("last_modified: {error}"))?,
            ),
            ttl: line.ttl.as_deref().map(parse::span).transpose()?,
            ..Default::default()
        })
    }
}

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  ebb export crm/people people.jsonl\n  ebb import crm/copy people.jsonl"
)]
pub struct Args {
    /// TYPE/BUCKET or BUCKET
    bucket: Bucket,
    /// A new file; standard output if left out
    file: Option<PathBuf>,
}

impl Args {
    pub async fn run(self, client: &Client) -> Result<()> {
        let Some(path) = self.file.as_deref().filter(|path| path.as_os_str() != "-") else {
            return self.write(client, std::io::stdout(), ProgressBar::hidden()).await;
        };
        let cannot = || format!("cannot create {}", path.display());
        ensure!(!path.exists(), "{}: it exists", cannot());
        // It gets its name when it is whole, as half an export looks like a whole one.
        let directory = path.parent().unwrap_or(Path::new("."));
        let file = tempfile::NamedTempFile::new_in(directory).with_context(cannot)?;
        self.write(client, file.as_file(), ProgressBar::no_length()).await?;
        file.as_file().sync_all()?;
        file.persist_noclobber(path).map(drop).with_context(cannot)
    }

    async fn write(&self, client: &Client, sink: impl Write, bar: ProgressBar) -> Result<()> {
        let Bucket { bucket_type, name: bucket } = self.bucket.clone();
        let request =
            v1::GetBucketRequest { bucket_type: bucket_type.clone(), bucket: bucket.clone() };
        let props =
            client.buckets().get_bucket(request).await?.into_inner().props.unwrap_or_default();
        let ttls = [props.sweeper_object_ttl, props.backend_object_ttl].into_iter().flatten();
        let bucket_ttl = ttls.filter_map(|ttl| ttl.try_into().ok()).max().unwrap_or_default();
        let bar = bar.with_style(ProgressStyle::with_template("{spinner} {human_pos} objects")?);
        let mut sink = BufWriter::new(sink);
        let index = kv_core::index::KEY_INDEX.to_owned();
        let mut query = v1::QueryRequest {
            bucket_type,
            bucket,
            index,
            page_size: PAGE_KEYS,
            ..Default::default()
        };
        loop {
            let page = client.key_value().query(query.clone()).await?.into_inner();
            let get = |found: &v1::Match| v1::GetRequest {
                bucket_type: query.bucket_type.clone(),
                bucket: query.bucket.clone(),
                key: found.key.clone(),
                ..Default::default()
            };
            let batch = v1::BatchGetRequest { requests: page.matches.iter().map(get).collect() };
            let results = client.key_value().batch_get(batch).await?.into_inner().results;
            for (found, result) in page.matches.iter().zip(results) {
                let object = match result.result {
                    Some(batch_get_result::Result::Response(object)) => object,
                    // Also when the values are too large for one batch.
                    _ => client.key_value().get(get(found)).await?.into_inner(),
                };
                bar.inc(object.found.into());
                for sibling in object.siblings {
                    writeln!(
                        sink,
                        "{}",
                        serde_json::to_string(&Line::of(&found.key, sibling, bucket_ttl)?)?
                    )?;
                }
            }
            query.page_token = page.next_page_token;
            if query.page_token.is_empty() {
                break;
            }
        }
        sink.flush()?;
        bar.finish_and_clear();
        eprintln!("Exported {}.", output::count(bar.position(), "object"));
        Ok(())
    }
}
