//! Which buckets something is about.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::base::limits;
use crate::layout::keys;
use crate::{Result, ensure};

/// One bucket, or the buckets of a type.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Scope {
    pub bucket_type: String,
    pub bucket: Option<String>,
    pub except: BTreeSet<String>,
    /// Unless it is empty, no other bucket of the type is meant.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub only: BTreeSet<String>,
}

impl Scope {
    pub fn new(bucket_type: &str, bucket: Option<&str>) -> Self {
        let bucket_type = crate::records::address::type_or_default(bucket_type).to_owned();
        Self { bucket_type, bucket: bucket.map(str::to_owned), ..Self::default() }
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

    /// These buckets of a type, of which there is at least one.
    pub fn of_each(bucket_type: &str, mut only: BTreeSet<String>) -> Self {
        let bucket = if only.len() == 1 { only.pop_first() } else { None };
        Self { bucket, only, ..Self::new(bucket_type, None) }
    }

    /// The buckets that it is limited to, if it is.
    pub fn named(&self) -> impl Iterator<Item = &str> {
        self.bucket.iter().chain(&self.only).map(String::as_str)
    }

    pub fn has(&self, bucket: &str) -> bool {
        match &self.bucket {
            Some(own) => own == bucket,
            None if self.only.is_empty() => !self.except.contains(bucket),
            None => self.only.contains(bucket),
        }
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let shares = |a: &Self, b: &Self| {
            a.named().next().is_none() || a.named().any(|bucket| b.has(bucket))
        };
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
        write!(f, "{}/{}", self.bucket_type, self.named().next().unwrap_or("*"))?;
        match self.only.len() {
            0 | 1 => Ok(()),
            count => write!(f, " and {} more", count - 1),
        }
    }
}
