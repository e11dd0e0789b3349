//! `get`, `put`, `touch`, `delete` and `query`.

use std::io::{IsTerminal, Read};
use std::path::PathBuf;

use anyhow::{Context, Result};
use bytes::Bytes;
use kv_core::base::limits;
use proto::v1;

use crate::client::Client;
use crate::exit::{Failure, bad_input};
use crate::output;
use crate::parse::{self, Bucket, Index};

#[derive(clap::Args)]
pub struct Key {
    /// TYPE/BUCKET or BUCKET
    pub bucket: Bucket,
    /// The key
    pub key: String,
}

impl Key {
    pub fn address(&self) -> (String, String, String) {
        (self.bucket.bucket_type.clone(), self.bucket.name.clone(), self.key.clone())
    }

    fn get_request(&self) -> v1::GetRequest {
        let (bucket_type, bucket, key) = self.address();
        v1::GetRequest { bucket_type, bucket, key, ..Default::default() }
    }

    fn require(&self, found: bool) -> Result<()> {
        if found {
            Ok(())
        } else {
            Err(Failure::NotFound(format!("{} has no key {:?}", self.bucket, self.key)).into())
        }
    }

    pub async fn touch(self, client: &Client) -> Result<()> {
        let (bucket_type, bucket, key) = self.address();
        let response = client.call(v1::TouchRequest { bucket_type, bucket, key }).await?;
        client.format.print(&response, |touched| {
            output::fields([("expires at", output::time(touched.expires_at))])
        })?;
        self.require(response.found)
    }
}

#[derive(clap::Args)]
pub struct Get {
    #[command(flatten)]
    key: Key,
    /// Show the dates, metadata, indexes and context instead of the value
    #[arg(long)]
    head: bool,
    /// Also restart the key's TTL
    #[arg(long)]
    touch: bool,
    /// Replicas that must answer: one, quorum, all or a number
    #[arg(long, short)]
    r: Option<String>,
    /// How many of them must be primaries
    #[arg(long)]
    pr: Option<String>,
    /// Whether a replica that has nothing counts
    #[arg(long, value_name = "BOOL")]
    notfound_ok: Option<bool>,
}

fn print_heads(response: &v1::GetResponse) -> Result<()> {
    let row = |sibling: &v1::Sibling| {
        let metadata = sibling.metadata.iter().map(|(name, text)| format!("{name}={text}"));
        let indexes = sibling
            .indexes
            .iter()
            .map(|entry| format!("{}={}", entry.name, output::term(entry.term.as_ref())));
        [
            output::time(sibling.last_modified),
            output::time(sibling.expires_at),
            sibling.content_type.clone(),
            metadata.collect::<Vec<_>>().join(" "),
            indexes.collect::<Vec<_>>().join(" "),
            sibling.holds.join(" "),
        ]
    };
    if response.found {
        output::table(
            &["MODIFIED", "EXPIRES", "CONTENT TYPE", "METADATA", "INDEXES", "HOLDS"],
            response.siblings.iter().map(row),
        )?;
    }
    output::fields([("context", output::base64(&response.context))])
}

/// One value goes into a pipe or file byte for byte; several get a line each.
fn print_values(siblings: &[v1::Sibling]) -> Result<()> {
    if siblings.len() > 1 {
        eprintln!(
            "The key has {} siblings; `ebb put --replace` replaces them all.",
            siblings.len()
        );
    }
    let is_terminal = std::io::stdout().is_terminal();
    siblings.iter().try_for_each(|sibling| {
        if is_terminal {
            return String::from_utf8_lossy(&sibling.value)
                .lines()
                .try_for_each(|line| output::line(output::plain(line)));
        }
        output::bytes(&sibling.value)?;
        output::bytes(if siblings.len() > 1 { b"\n" } else { b"" })
    })
}

impl Get {
    pub async fn run(self, client: &Client) -> Result<()> {
        let Self { key, head, touch, r, pr, notfound_ok } = self;
        let request = v1::GetRequest { head, touch, r, pr, notfound_ok, ..key.get_request() };
        let response = client.call(request).await?;
        client.format.print(&response, |got| {
            if head { print_heads(got) } else { print_values(&got.siblings) }
        })?;
        key.require(response.found)
    }
}

#[derive(clap::Args)]
struct Write {
    /// What the write supersedes, from `ebb get --head`
    #[arg(long, value_parser = parse::context)]
    context: Option<Bytes>,
    /// Replicas that must store it: one, quorum, all or a number
    #[arg(long, short)]
    w: Option<String>,
    /// How many of them must be primaries
    #[arg(long)]
    pw: Option<String>,
}

#[derive(clap::Args)]
pub struct Put {
    #[command(flatten)]
    key: Key,
    /// The value; read from --file or standard input if left out
    value: Option<String>,
    /// Read the value from this file
    #[arg(long, conflicts_with = "value")]
    file: Option<PathBuf>,
    /// Read the key first, and supersede all that it holds
    #[arg(long, conflicts_with = "context")]
    replace: bool,
    /// Stored with the value
    #[arg(long)]
    content_type: Option<String>,
    /// Stored with the value; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse::pair)]
    metadata: Vec<(String, String)>,
    /// An index entry, as NAME=TEXT or NAME:number=NUMBER; may be repeated
    #[arg(long, value_name = "NAME=TERM", value_parser = parse::index_entry)]
    index: Vec<v1::IndexEntry>,
    /// Expire it after this long, which may not be longer than the bucket's TTL
    #[arg(long, value_parser = parse::span)]
    ttl: Option<prost_types::Duration>,
    /// Expire it at this time
    #[arg(long, value_name = "TIME", value_parser = parse::time, conflicts_with = "ttl")]
    expires_at: Option<prost_types::Timestamp>,
    /// Count the TTL from this earlier time
    #[arg(long, value_name = "TIME", value_parser = parse::time)]
    last_modified: Option<prost_types::Timestamp>,
    /// Write only if the key has no value
    #[arg(long)]
    if_none_match: bool,
    /// Write only if nothing was written since the context was read
    #[arg(long)]
    if_not_modified: bool,
    /// Whether to fsync before acknowledging [default: the bucket's]
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    sync: Option<bool>,
    #[command(flatten)]
    write: Write,
}

impl Put {
    fn read_value(&self) -> Result<Bytes> {
        let source: Box<dyn Read> = match (&self.value, &self.file) {
            (Some(value), _) => return Ok(value.clone().into()),
            (None, Some(path)) => Box::new(
                std::fs::File::open(path)
                    .with_context(|| format!("cannot open {}", path.display()))?,
            ),
            (None, None) => Box::new(std::io::stdin()),
        };
        let mut value = Vec::new();
        source.take(limits::VALUE_BYTES as u64 + 1).read_to_end(&mut value)?;
        if value.len() > limits::VALUE_BYTES {
            return Err(bad_input("the value is over the limit of 16 MiB"));
        }
        Ok(value.into())
    }

    pub async fn run(self, client: &Client) -> Result<()> {
        let (value, (bucket_type, bucket, key)) = (self.read_value()?, self.key.address());
        client.note_if_type(&self.key.bucket).await;
        let mut context = self.write.context.unwrap_or_default();
        if self.replace {
            let head = v1::GetRequest { head: true, ..self.key.get_request() };
            context = client.call(head).await?.context;
        }
        let request = v1::PutRequest {
            bucket_type,
            bucket,
            key,
            value,
            content_type: self.content_type.unwrap_or_default(),
            metadata: self.metadata.into_iter().collect(),
            indexes: self.index,
            context: context.clone(),
            w: self.write.w,
            pw: self.write.pw,
            sync: self.sync,
            ttl: self.ttl,
            expires_at: self.expires_at,
            last_modified: self.last_modified,
            if_none_match: self.if_none_match,
            if_not_modified: self.if_not_modified,
            ..Default::default()
        };
        let response = client.call(request).await?;
        client.format.print(&response, |put| {
            if put.outcome() == v1::PutOutcome::Stored && put.context == context {
                eprintln!("The key has other values too; `ebb put --replace` replaces them all.");
            }
            output::line(output::word(put.outcome().as_str_name(), "PUT_OUTCOME_"))
        })
    }
}

#[derive(clap::Args)]
pub struct Delete {
    #[command(flatten)]
    key: Key,
    #[command(flatten)]
    write: Write,
}

impl Delete {
    pub async fn run(self, client: &Client) -> Result<()> {
        let ((bucket_type, bucket, key), Write { context, w, pw }) =
            (self.key.address(), self.write);
        let request = v1::DeleteRequest {
            bucket_type,
            bucket,
            key,
            context: context.unwrap_or_default(),
            w,
            pw,
            write_before: None,
        };
        client.format.print(&client.call(request).await?, |_| output::line("deleted"))
    }
}

#[derive(clap::Args)]
pub struct Query {
    /// TYPE/BUCKET or BUCKET
    bucket: Bucket,
    /// NAME, or NAME:number for an index of numbers; the keys themselves if left out
    #[arg(default_value = kv_core::records::index::KEY_INDEX, value_parser = |text: &str| Ok::<_, String>(Index::from(text)))]
    index: Index,
    /// Match this term only
    #[arg(long, allow_hyphen_values = true, value_name = "TERM")]
    equals: Option<String>,
    /// The least term to match
    #[arg(long, allow_hyphen_values = true, value_name = "TERM")]
    from: Option<String>,
    /// The greatest term to match
    #[arg(long, allow_hyphen_values = true, value_name = "TERM")]
    to: Option<String>,
    /// Matches fetched in each call
    #[arg(long, default_value_t = 1000)]
    page_size: u32,
    /// Stop after this many matches
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    limit: Option<u32>,
}

impl Query {
    /// Prints a key a line, followed by its term in a range of an index.
    pub async fn run(self, client: &Client) -> Result<()> {
        let term = |text: &Option<String>| {
            text.as_deref().map(|text| self.index.term(text)).transpose().map_err(bad_input)
        };
        let request = v1::QueryRequest {
            bucket_type: self.bucket.bucket_type.clone(),
            bucket: self.bucket.name.clone(),
            index: self.index.name.clone(),
            equals: term(&self.equals)?,
            from: term(&self.from)?,
            to: term(&self.to)?,
            ..Default::default()
        };
        let shows_terms =
            self.equals.is_none() && self.index.name != kv_core::records::index::KEY_INDEX;
        let mut left = self.limit.unwrap_or(u32::MAX);
        let page_size = self.page_size.clamp(1, left);
        let mut pages = client.pages(v1::QueryRequest { page_size, ..request });
        while let Some(page) = pages.next().await? {
            let row = |found: &v1::Match| {
                [found.key.clone(), output::term(found.term.as_ref().filter(|_| shows_terms))]
            };
            client.format.print(&page, |page| output::table(&[], page.matches.iter().map(row)))?;
            left = left.saturating_sub(self.limit.map_or(0, |_| page.matches.len() as u32));
            if left == 0 {
                break;
            }
            pages.request.page_size = page_size.min(left);
        }
        Ok(())
    }
}
