//! Values, as a bucket takes and gives them.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use proto::v1;

pub use kv_core::records::index::Term;

use crate::error::Result;
use crate::marks;

/// In the metadata of a value that was given `expires_at`. The cluster keeps only a TTL.
const FIXED: &str = "ebb-fixed-end";

/// A value, with what is stored beside it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Value {
    pub bytes: Bytes,
    pub content_type: String,
    pub metadata: BTreeMap<String, String>,
    pub indexes: Vec<v1::IndexEntry>,
    /// Its own TTL.
    pub ttl: Option<Duration>,
    /// In place of `ttl`: an end that an update does not move.
    pub expires_at: Option<SystemTime>,
}

impl Value {
    pub fn new(bytes: impl Into<Bytes>) -> Self {
        Self { bytes: bytes.into(), ..Self::default() }
    }

    pub fn with_index(mut self, name: impl Into<String>, term: Term) -> Self {
        self.indexes.push(v1::IndexEntry { name: name.into(), term: Some(term.into()) });
        self
    }

    pub(crate) fn of(sibling: &v1::Sibling) -> Result<Self> {
        let v1::Sibling { value, content_type, mut metadata, indexes, ttl, .. } = sibling.clone();
        metadata.remove(marks::KEY);
        let expires_at =
            metadata.remove(FIXED).and(sibling.expires_at).and_then(|at| at.try_into().ok());
        let ttl = proto::time::duration("ttl", ttl)?;
        Ok(Self { bytes: value, content_type, metadata, indexes, ttl, expires_at })
    }

    pub(crate) fn into_request(self) -> v1::PutRequest {
        let Self { bytes, content_type, mut metadata, indexes, ttl, expires_at } = self;
        metadata.extend(expires_at.map(|_| (FIXED.to_owned(), String::new())));
        v1::PutRequest {
            value: bytes,
            content_type,
            metadata,
            indexes,
            ttl: ttl.filter(|_| expires_at.is_none()).map(proto::time::from_duration),
            expires_at: expires_at.map(Into::into),
            ..Default::default()
        }
    }
}

/// A live key.
#[derive(Clone, Debug)]
pub struct Object {
    pub key: String,
    /// The latest sibling, or all of them resolved.
    pub value: Value,
    /// The cluster's answer, with the siblings, their times and the context.
    pub response: v1::GetResponse,
}
