//! What is kept of a filter whose keys or term may name a person.

use ring::digest::{SHA256, digest};

use crate::policy::filter::Filter;
use crate::records::index::{IndexEntry, Term};

fn hash(salt: &str, kind: &str, value: impl std::fmt::Display) -> String {
    format!("sha256:{}", hex::encode(digest(&SHA256, format!("{salt}:{kind}:{value}").as_bytes())))
}

impl Filter {
    /// With a hash in place of each key and of the term. Receipts keep this form for years.
    pub fn hashed(&self, salt: &str) -> Self {
        let of_key = |key: &Option<String>| key.as_ref().map(|key| hash(salt, "key", key));
        let of_term = |term: &Term| {
            let kind = if let Term::Number(_) = term { "number" } else { "text" };
            Term::Text(hash(salt, kind, term))
        };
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
            listed_keys: self.listed_keys.iter().map(|key| hash(salt, "key", key)).collect(),
            ..self.clone()
        }
    }
}
