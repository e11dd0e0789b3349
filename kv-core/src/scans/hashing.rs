//! What is kept of a filter whose keys or term may name a person.

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use ring::digest::{Digest, SHA256, digest};

use crate::policy::filter::Filter;
use crate::records::index::{IndexEntry, Term};

pub(crate) const KEY: &str = "key";
pub(crate) const PREFIX: &str = "prefix";
const SHORT_BYTES: usize = 16;

fn hash(salt: &str, kind: &str, value: &str) -> Digest {
    digest(&SHA256, format!("{salt}:{kind}:{value}").as_bytes())
}

pub(crate) fn short_hash(salt: &str, kind: &str, value: &str) -> String {
    BASE64_STANDARD_NO_PAD.encode(&hash(salt, kind, value).as_ref()[..SHORT_BYTES])
}

/// Its own inverse, for whoever knows the secret.
pub(crate) fn masked(salt: &str, kind: &str, secret: &str, bytes: &[u8]) -> Vec<u8> {
    let mask = (0..)
        .flat_map(|block: u32| hash(salt, &format!("{kind} {block}"), secret).as_ref().to_vec());
    bytes.iter().zip(mask).map(|(byte, mask)| byte ^ mask).collect()
}

pub(crate) fn kind_of(term: &Term) -> &'static str {
    if let Term::Number(_) = term { "number" } else { "text" }
}

impl Filter {
    /// With a hash in place of each key and of the term. Receipts keep this form for years.
    pub fn hashed(&self, salt: &str) -> Self {
        self.with_names(|kind, name| format!("sha256:{}", hex::encode(hash(salt, kind, name))))
    }

    /// `replace` is given the kind of each key and term, and its text.
    pub(crate) fn with_names(&self, replace: impl Fn(&str, &str) -> String) -> Self {
        let of_key = |key: &Option<String>| key.as_ref().map(|key| replace(KEY, key));
        let of_term = |term: &Term| Term::Text(replace(kind_of(term), &term.to_string()));
        let of_entry = |IndexEntry { name, term }: &IndexEntry| IndexEntry {
            name: name.clone(),
            term: of_term(term),
        };
        Self {
            start_key: of_key(&self.start_key),
            end_key: of_key(&self.end_key),
            key_prefix: of_key(&self.key_prefix),
            index: self.index.as_ref().map(of_entry),
            more_terms: self.more_terms.iter().map(of_term).collect(),
            listed_keys: self.listed_keys.iter().map(|key| replace(KEY, key)).collect(),
            ..self.clone()
        }
    }
}
