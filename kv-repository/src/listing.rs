//! How a backup holds one partition.
//!
//! Its records are cut, in order, into spans. A span is made of packs, less those of their records
//! that are not in this backup. Beside each pack lie the digests of its records, by which the next
//! backup sees what it need not send.

use std::collections::BTreeSet;

use bytes::Bytes;
use kv_core::cluster::backup::Stored;
use kv_core::records::encoding::decode_object;
use kv_core::{Address, Object, Reason, Result, Stamp};
use serde::{Deserialize, Serialize};

use crate::folder::Folder;

pub(crate) type Digest = [u8; 16];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// Joined.
    pub address: String,
    /// In kv-core's record encoding.
    pub object: Bytes,
}

impl Record {
    pub fn decode(&self) -> Result<(Address, Object)> {
        let object = Some(decode_object(&self.object)?).filter(Object::has_bodies);
        Ok((
            Address::from_joined(&self.address)?,
            object.ok_or_else(|| unreadable("a record lacks a value"))?,
        ))
    }

    pub(crate) fn bytes(&self) -> usize {
        self.address.len() + self.object.len()
    }

    pub(crate) fn digest(&self) -> Digest {
        let seed = xxhash_rust::xxh3::xxh3_64(self.address.as_bytes());
        xxhash_rust::xxh3::xxh3_128_with_seed(&self.object, seed).to_be_bytes()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Pack {
    pub records: Stored,
    pub digests: Stored,
    /// The places of the records that are not meant.
    pub unused: BTreeSet<usize>,
    /// When the first backup began that had any.
    pub unused_since: Option<Stamp>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Span {
    pub(crate) first: String,
    pub(crate) last: String,
    pub(crate) packs: Vec<Pack>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Listing {
    pub spans: Vec<Span>,
    pub(crate) objects: u64,
    pub(crate) bytes: u64,
    pub(crate) bytes_sent: u64,
}

pub(crate) fn unreadable(error: impl std::fmt::Display) -> kv_core::Error {
    Reason::InvalidArgument.because(format!("a file of the backup has an unknown form: {error}"))
}

impl Pack {
    /// The unused ones too.
    pub(crate) async fn load(&self, homes: &Folder) -> Result<Vec<Record>> {
        let bytes = homes.load(&self.records).await?;
        homes.compute(move || postcard::from_bytes(&bytes).map_err(unreadable)).await
    }
}

impl Span {
    /// Whether it may have an address that starts with this.
    pub fn may_have(&self, prefix: &[u8]) -> bool {
        let (first, last) = (self.first.as_bytes(), self.last.as_bytes());
        prefix <= last && (first <= prefix || first.starts_with(prefix))
    }
}

impl Listing {
    pub(crate) async fn load(backup: &Folder, file: &Stored) -> Result<Self> {
        serde_json::from_slice(&backup.load(file).await?).map_err(unreadable)
    }

    pub(crate) fn files(&self) -> impl Iterator<Item = &Stored> {
        let packs = self.spans.iter().flat_map(|span| &span.packs);
        packs.flat_map(|pack| [&pack.records, &pack.digests])
    }
}
