//! The rows that `ebb export` writes, one for each sibling, and that `ebb import` recognises.

use std::collections::BTreeMap;

use base64::Engine;
use proto::v1;
use serde::{Deserialize, Serialize};

use crate::import::dates::Dates;
use crate::{output, parse};

/// The field that tells an exported row from a user's.
pub const MARKER: &str = "$ebb";
const VERSION: u32 = 1;
/// Escapes could take a longer text past the limit of a line.
const TEXT_BYTES_MAX: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
#[serde(untagged, expecting = "a term must be a text or a whole number")]
enum Term {
    Number(i64),
    Text(String),
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Row {
    #[serde(rename = "$ebb")]
    version: u32,
    /// Only in an export of a whole type.
    #[serde(skip_serializing_if = "String::is_empty")]
    bucket: String,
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
    last_modified: Option<String>,
    /// Whether the value's own TTL set it, or its bucket's.
    #[serde(skip_serializing_if = "Option::is_none")]
    expires_at: Option<String>,
    #[serde(skip_serializing)]
    ttl: Option<String>,
}

impl Row {
    pub fn of(bucket: &str, key: &str, sibling: v1::Sibling) -> Self {
        let text = str::from_utf8(&sibling.value).ok().filter(|text| text.len() <= TEXT_BYTES_MAX);
        let entry = |entry: v1::IndexEntry| match entry.term?.kind? {
            v1::term::Kind::Number(number) => Some((entry.name, Term::Number(number))),
            v1::term::Kind::Text(text) => Some((entry.name, Term::Text(text))),
        };
        Self {
            version: VERSION,
            bucket: bucket.to_owned(),
            key: key.to_owned(),
            value: text.map(str::to_owned),
            value_base64: text.is_none().then(|| output::base64(&sibling.value)),
            content_type: sibling.content_type,
            metadata: sibling.metadata,
            indexes: sibling.indexes.into_iter().filter_map(entry).collect(),
            last_modified: sibling.last_modified.map(|time| time.to_string()),
            expires_at: sibling.expires_at.map(|time| time.to_string()),
            ttl: None,
        }
    }

    /// The Put that stores a row's sibling again.
    pub fn request(json: &str, dates: &Dates) -> Result<v1::PutRequest, String> {
        let row: Self = serde_json::from_str(json)
            .map_err(|error| format!("it is not as exported: {error:.200}"))?;
        if row.version != VERSION {
            return Err(format!(
                "it is of export format {}, and this release reads {VERSION}",
                row.version
            ));
        }
        let value = match (row.value, row.value_base64) {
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
        let time = |name, text: Option<String>| {
            text.map(|text| dates.parse(&text).map_err(|error| format!("{name}: {error}")))
                .transpose()
        };
        Ok(v1::PutRequest {
            bucket: row.bucket,
            key: row.key,
            value: value.into(),
            content_type: row.content_type,
            metadata: row.metadata,
            indexes: row.indexes.into_iter().map(entry).collect(),
            last_modified: time("last_modified", row.last_modified)?,
            expires_at: time("expires_at", row.expires_at)?,
            ttl: row.ttl.as_deref().map(parse::span).transpose()?,
            unless_purged: true,
            ..Default::default()
        })
    }
}
