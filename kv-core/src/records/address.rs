//! Where an object lives: type, bucket and key, and the hash that places it.

use std::fmt;
use std::sync::Arc;

use crate::base::limits::{self, check_name};
use crate::{Reason, Result, ensure};

pub const DEFAULT_TYPE: &str = "default";

/// The type that a request means: an empty name is the default type.
pub fn type_or_default(name: &str) -> &str {
    if name.is_empty() { DEFAULT_TYPE } else { name }
}

/// A validated address. It is held joined, as `type NUL bucket NUL key`, which is how it is
/// hashed and how it travels between nodes.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    joined: Arc<str>,
    bucket_at: u16,
    key_at: u16,
    hash: u64,
}

impl Address {
    pub fn new(bucket_type: &str, bucket: &str, key: &str) -> Result<Self> {
        let bucket_type = type_or_default(bucket_type);
        Self::check(bucket_type, bucket, key)?;
        Ok(Self::of_checked(&[bucket_type, bucket, key].join("\0"), bucket_type, key))
    }

    pub fn from_joined(joined: &str) -> Result<Self> {
        let mut parts = joined.splitn(3, '\0');
        let (Some(bucket_type), Some(bucket), Some(key)) =
            (parts.next(), parts.next(), parts.next())
        else {
            return Err(Reason::Corrupt.because("an address lacks its bucket or key"));
        };
        Self::check(bucket_type, bucket, key).map(|()| Self::of_checked(joined, bucket_type, key))
    }

    fn check(bucket_type: &str, bucket: &str, key: &str) -> Result<()> {
        check_name("bucket_type", bucket_type)?;
        check_name("bucket", bucket)?;
        ensure!(!key.is_empty(), InvalidArgument, "key is empty; every object needs one");
        limits::at_most("the key's length in bytes", key.len(), limits::KEY_BYTES)
    }

    fn of_checked(joined: &str, bucket_type: &str, key: &str) -> Self {
        Self {
            hash: xxhash_rust::xxh3::xxh3_64(joined.as_bytes()),
            bucket_at: (bucket_type.len() + 1) as u16,
            key_at: (joined.len() - key.len()) as u16,
            joined: joined.into(),
        }
    }

    pub fn joined(&self) -> &str {
        &self.joined
    }

    pub fn bucket_type(&self) -> &str {
        &self.joined[..usize::from(self.bucket_at) - 1]
    }

    pub fn bucket(&self) -> &str {
        &self.joined[usize::from(self.bucket_at)..usize::from(self.key_at) - 1]
    }

    pub fn key(&self) -> &str {
        &self.joined[usize::from(self.key_at)..]
    }

    /// `type NUL bucket NUL`: what every stored key of the bucket starts with.
    pub fn bucket_prefix(&self) -> &[u8] {
        &self.joined.as_bytes()[..usize::from(self.key_at)]
    }

    /// Its top bits are the partition and the tree segment, so it can never change.
    pub fn placement_hash(&self) -> u64 {
        self.hash
    }
}

impl std::hash::Hash for Address {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}/{:?}/{:?}", self.bucket_type(), self.bucket(), self.key())
    }
}
