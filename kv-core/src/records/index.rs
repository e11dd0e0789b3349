//! The entries of secondary indexes.

use serde::{Deserialize, Serialize};

use crate::base::limits;
use crate::{Result, ensure};

/// The built-in index whose term is the key.
pub const KEY_INDEX: &str = "$key";

/// Numbers sort before text.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Term {
    Number(i64),
    Text(String),
}

impl std::fmt::Display for Term {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Text(text) => text.fmt(f),
        }
    }
}

impl Term {
    pub fn validate(&self) -> Result<()> {
        limits::at_most("an index term's length in bytes", self.bytes(), limits::TERM_BYTES)
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::Number(_) => size_of::<i64>(),
            Self::Text(text) => text.len(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct IndexEntry {
    pub name: String,
    pub term: Term,
}

impl IndexEntry {
    pub fn validate(&self) -> Result<()> {
        limits::check_name("an index name", &self.name)?;
        ensure!(
            !self.name.starts_with('$'),
            InvalidArgument,
            "index names that start with $ are reserved; {:?} does",
            self.name
        );
        self.term.validate()
    }
}

/// An index, as the command line writes it: `NAME`, or `NAME:number`. Text and numbers under one
/// name never match each other, so they count as two.
pub fn label(name: &str, term: &Term) -> String {
    match term {
        Term::Number(_) => format!("{name}:number"),
        Term::Text(_) => name.to_owned(),
    }
}

/// One result of a query. The order is the order of results.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Match {
    pub term: Term,
    pub key: String,
}
