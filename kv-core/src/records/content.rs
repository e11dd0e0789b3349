//! What a client stores in a sibling.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::base::limits;
use crate::records::encoding;
use crate::records::index::IndexEntry;
use crate::records::vector::Dot;
use crate::{Object, Result};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Content {
    pub content_type: String,
    pub metadata: BTreeMap<String, String>,
    pub indexes: BTreeSet<IndexEntry>,
    /// Follows the other fields as it is, so that decoding does not copy it.
    #[serde(skip)]
    pub value: Bytes,
}

impl Content {
    pub fn validate(&self) -> Result<()> {
        limits::at_most("the value's size in bytes", self.value.len(), limits::VALUE_BYTES)?;
        let content_type = self.content_type.len();
        limits::at_most("content_type's length in bytes", content_type, limits::NAME_BYTES)?;
        let metadata = self.metadata.iter().map(|(name, text)| name.len() + text.len()).sum();
        limits::at_most("the metadata's size in bytes", metadata, limits::METADATA_BYTES)?;
        limits::at_most("the number of index entries", self.indexes.len(), limits::INDEX_ENTRIES)?;
        self.indexes.iter().try_for_each(IndexEntry::validate)
    }

    pub fn encode(&self) -> Bytes {
        let mut bytes = encoding::append(Vec::with_capacity(64 + self.value.len()), self);
        bytes.extend_from_slice(&self.value);
        bytes.into()
    }

    pub fn decode(body: &Bytes) -> Result<Self> {
        let (content, value) = encoding::take::<Self>(body)?;
        Ok(Self { value: body.slice(body.len() - value.len()..), ..content })
    }
}

impl crate::records::object::Sibling {
    pub fn content(&self) -> Result<Content> {
        let missing = || crate::Reason::Internal.because("a sibling was read without its value");
        Content::decode(self.body.as_ref().ok_or_else(missing)?)
    }
}

/// Each index entry of an object, with the siblings that carry it.
pub fn carriers(object: &Object) -> Result<BTreeMap<IndexEntry, Vec<Dot>>> {
    let mut entries = BTreeMap::<_, Vec<_>>::new();
    for sibling in &object.siblings {
        for entry in sibling.content()?.indexes {
            entries.entry(entry).or_default().push(sibling.dot);
        }
    }
    Ok(entries)
}
