//! The flags that say which objects a command is about.

use std::path::PathBuf;

use anyhow::Result;
use kv_core::records::index::Term;
use prost_types::Timestamp;
use proto::v1;

use crate::import::layout::SavedAs;
use crate::import::list;
use crate::import::records::FieldFlags;
use crate::parse::{self, Bucket, Buckets, Index};

#[derive(clap::Args)]
pub struct FilterFlags {
    #[command(flatten)]
    pub buckets: Buckets,
    #[command(flatten)]
    limits: Limits,
}

#[derive(clap::Args)]
pub struct Limits {
    /// Only what was last modified longer ago than this, such as 30d
    #[arg(long, value_name = "DURATION", value_parser = parse::span)]
    older_than: Option<prost_types::Duration>,
    /// Only what was last modified before this time
    #[arg(long, value_name = "TIME", value_parser = parse::time)]
    modified_before: Option<Timestamp>,
    /// Only what was last modified at or after this time
    #[arg(long, value_name = "TIME", value_parser = parse::time)]
    modified_from: Option<Timestamp>,
    #[command(flatten)]
    pub names: Names,
    /// Only keys in these segments of a tree of --tree-size
    #[arg(long, value_delimiter = ',', requires = "tree_size")]
    segments: Vec<u32>,
    /// The number of segments in the tree: a power of two from 4096
    #[arg(long)]
    tree_size: Option<u32>,
}

impl FilterFlags {
    pub fn to_filter(&self) -> Result<v1::Filter> {
        self.limits.over(self.buckets.resolve()?)
    }

    pub fn tree_size(&self) -> Option<u32> {
        self.limits.tree_size
    }
}

impl Limits {
    pub fn over(&self, bucket: Bucket) -> Result<v1::Filter> {
        Ok(v1::Filter {
            modified_from: self.modified_from,
            modified_before: self.modified_before,
            older_than: self.older_than,
            segments: self.segments.clone(),
            tree_size: self.tree_size.filter(|_| !self.segments.is_empty()),
            ..self.names.over(bucket)?
        })
    }
}

/// The limits on keys and terms.
#[derive(clap::Args)]
pub struct Names {
    /// Only keys that start with this
    #[arg(long, value_name = "PREFIX")]
    key_prefix: Option<String>,
    /// Only keys from this one on
    #[arg(long, value_name = "KEY")]
    start_key: Option<String>,
    /// Only keys up to and including this one
    #[arg(long, value_name = "KEY")]
    end_key: Option<String>,
    /// Only the keys in a file: one on each line, or in a column named key, id or _id
    #[arg(long, value_name = "FILE")]
    keys_from: Option<PathBuf>,
    #[command(flatten)]
    pub saved: SavedAs,
    /// Only objects with this index entry: NAME=TEXT or NAME:number=NUMBER
    #[arg(long, value_name = "NAME=TERM", value_parser = parse::index_entry)]
    index: Option<v1::IndexEntry>,
}

impl Names {
    pub fn over(&self, bucket: Bucket) -> Result<v1::Filter> {
        let listed =
            |path: &PathBuf| list::read(path, &self.saved, &FieldFlags::default().key_fields(), Ok);
        let keys = self.keys_from.as_ref().map(listed).transpose()?;
        Ok(v1::Filter {
            key_list: keys.map(|keys| v1::KeyList { any_of: keys.into_iter().collect() }),
            bucket_type: bucket.bucket_type,
            all_buckets: bucket.name.is_empty(),
            bucket: bucket.name,
            start_key: self.start_key.clone(),
            end_key: self.end_key.clone(),
            key_prefix: self.key_prefix.clone(),
            index: self.index.clone().map(|entry| v1::IndexFilter {
                name: entry.name,
                equals: entry.term,
                any_of: Vec::new(),
            }),
            ..v1::Filter::default()
        })
    }
}

#[derive(clap::Args)]
pub struct ListedTerms {
    /// Only objects with one of a file's terms: one on each line, or in a column named as the
    /// index. For numbers, NAME:number=FILE
    #[arg(long, value_name = "NAME=FILE", value_parser = index_and_file, conflicts_with = "index")]
    index_from: Option<(String, String)>,
}

fn index_and_file(text: &str) -> Result<(String, String), &'static str> {
    parse::pair(text).map_err(|_| "write it as NAME=FILE")
}

impl ListedTerms {
    pub fn narrow(&self, filter: &mut v1::Filter, saved: &SavedAs) -> Result<()> {
        let Some((index, path)) = &self.index_from else { return Ok(()) };
        let index = Index::from(index.as_str());
        let term = |text: String| Term::try_from(index.term(&text)?).map_err(|it| it.to_string());
        let terms = list::read(path.as_ref(), saved, &[&index.name], term)?;
        let any_of = terms.into_iter().map(Into::into).collect();
        filter.index = Some(v1::IndexFilter { name: index.name, equals: None, any_of });
        Ok(())
    }
}
