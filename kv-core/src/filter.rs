//! Which objects a fold or job is about.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::index::IndexEntry;
use crate::ring::{Partition, Ring};
use crate::{Address, Result, Stamp, ensure, keys, limits, tree};

/// One bucket, or the buckets of a type.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Scope {
    pub bucket_type: String,
    pub bucket: Option<String>,
    pub except: BTreeSet<String>,
}

impl Scope {
    pub fn new(bucket_type: &str, bucket: Option<&str>) -> Self {
        let bucket_type = crate::address::type_or_default(bucket_type).to_owned();
        Self { bucket_type, bucket: bucket.map(str::to_owned), except: BTreeSet::new() }
    }

    /// The scope of a request. An empty bucket never means all of them.
    pub fn requested(bucket_type: &str, bucket: &str, all_buckets: bool) -> Result<Self> {
        ensure!(
            bucket.is_empty() == all_buckets,
            InvalidArgument,
            "give either a bucket or all_buckets, which means the whole type"
        );
        if !all_buckets {
            limits::check_name("bucket", bucket)?;
        }
        Ok(Self::new(bucket_type, (!all_buckets).then_some(bucket)))
    }

    /// An empty name stands for the default type, but an unset variable must not destroy all of it.
    pub fn check_named(bucket_type: &str, all_buckets: bool) -> Result<()> {
        ensure!(
            !all_buckets || !bucket_type.is_empty(),
            InvalidArgument,
            "bucket_type is empty; for all buckets of the default type, name it \"default\""
        );
        Ok(())
    }

    pub fn has(&self, bucket: &str) -> bool {
        self.bucket.as_deref().map_or_else(|| !self.except.contains(bucket), |own| own == bucket)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let shares = |a: &Self, b: &Self| a.bucket.as_deref().is_none_or(|bucket| b.has(bucket));
        self.bucket_type == other.bucket_type && shares(self, other) && shares(other, self)
    }

    /// What the stored keys of the scope start with.
    pub fn prefix(&self) -> Vec<u8> {
        match &self.bucket {
            Some(bucket) => keys::bucket_prefix(&self.bucket_type, bucket),
            None => keys::name_prefix(&self.bucket_type),
        }
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.bucket_type, self.bucket.as_deref().unwrap_or("*"))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segments {
    pub tree_size: u32,
    pub ids: BTreeSet<u32>,
}

/// An object matches if it meets every field that is set.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filter {
    pub scope: Scope,
    /// Only the buckets that sort after this one.
    pub after_bucket: Option<String>,
    pub start_key: Option<String>,
    pub end_key: Option<String>,
    pub key_prefix: Option<String>,
    pub modified_from: Option<Stamp>,
    pub modified_before: Option<Stamp>,
    pub segments: Option<Segments>,
    pub index: Option<IndexEntry>,
}

impl Filter {
    pub const SEGMENTS_MAX: usize = 65_536;

    pub fn over(scope: Scope) -> Self {
        Self { scope, ..Self::default() }
    }

    pub fn validate(&self) -> Result<()> {
        for key in [&self.start_key, &self.end_key, &self.key_prefix].into_iter().flatten() {
            limits::at_most("a key's length in bytes", key.len(), limits::KEY_BYTES)?;
        }
        if let (Some(start), Some(end)) = (&self.start_key, &self.end_key) {
            ensure!(start <= end, InvalidArgument, "start_key is after end_key; swap them");
        }
        let Range { start, end } = self.times();
        ensure!(start <= end, InvalidArgument, "modified_from is after the end of the time range");
        if let Some(Segments { tree_size, ids }) = &self.segments {
            tree::check_size(*tree_size, tree::CACHED_SIZE)?;
            limits::at_most("the number of segments", ids.len(), Self::SEGMENTS_MAX)?;
            let fit = ids.last().is_none_or(|last| last < tree_size);
            ensure!(fit, InvalidArgument, "segments must be below the tree_size of {tree_size}");
        }
        self.index.as_ref().map_or(Ok(()), IndexEntry::validate)
    }

    /// An unset shell variable gives an empty text, which must not widen what is destroyed.
    pub fn check_for_removal(&self) -> Result<()> {
        for (name, key) in [
            ("key_prefix", &self.key_prefix),
            ("start_key", &self.start_key),
            ("end_key", &self.end_key),
        ] {
            ensure!(
                key.as_deref() != Some(""),
                InvalidArgument,
                "{name} is empty; give it a value, or leave it out if no such limit is meant"
            );
        }
        Ok(())
    }

    pub fn times(&self) -> Range<Stamp> {
        self.modified_from.unwrap_or(Stamp::MIN)..self.modified_before.unwrap_or(Stamp::MAX)
    }

    pub fn limits_keys(&self) -> bool {
        self.start_key.is_some() || self.end_key.is_some() || self.key_prefix.is_some()
    }

    /// The user's keys that can match, as bytes.
    pub fn keys(&self) -> keys::KeyRange {
        let prefix = self.key_prefix.as_deref().filter(|prefix| !prefix.is_empty());
        let mut range = prefix.map_or_else(keys::everything, |p| keys::starting_with(p.as_bytes()));
        if let Some(start) = &self.start_key {
            range.start = range.start.max(start.as_bytes().to_vec());
        }
        if let Some(end) = &self.end_key {
            range.end = range.end.min(keys::after(end.as_bytes()));
        }
        range
    }

    pub fn has_key(&self, key: &str) -> bool {
        self.start_key.as_deref().is_none_or(|start| start <= key)
            && self.end_key.as_deref().is_none_or(|end| key <= end)
            && self.key_prefix.as_deref().is_none_or(|prefix| key.starts_with(prefix))
    }

    pub fn has_segment_of(&self, address: &Address) -> bool {
        self.segments.as_ref().is_none_or(|s| s.ids.contains(&tree::segment(address, s.tree_size)))
    }

    /// Whether anything in the partition can match.
    pub fn touches(&self, partition: Partition, ring: &Ring) -> bool {
        self.segments.as_ref().is_none_or(|Segments { tree_size, ids }| {
            let each = tree_size / u32::from(ring.size());
            let first = u32::from(partition) * each;
            ids.range(first..first + each).next().is_some()
        })
    }
}
