//! Secondary index entries, and the postings that a vnode stores for them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::filter::Filter;
use crate::keys;
use crate::vector::Dot;
use crate::{Object, Result, Rules, Sibling, Stamp, ensure, limits};

/// The built-in index whose term is the key.
pub const KEY_INDEX: &str = "$key";

/// Numbers sort before text.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Term {
    Number(i64),
    Text(String),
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

/// The value of a stored index entry. It holds the whole head and is rewritten with the object,
/// so the entry is visible exactly when a read would show one of its carriers.
#[derive(Clone, Debug, Serialize)]
pub struct Posting {
    pub head: Object,
    /// The siblings that have the entry.
    pub carriers: Vec<Dot>,
}

impl Posting {
    pub fn is_visible(&self, rules: &Rules, now: Stamp) -> bool {
        rules.visible(&self.head, now).any(|sibling| self.is_carried_by(sibling))
    }

    pub fn is_carried_by(&self, sibling: &Sibling) -> bool {
        self.carriers.contains(&sibling.dot)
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

/// One result of a query. The order is the order of results.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Match {
    pub term: Term,
    pub key: String,
}

/// A range of one index of one bucket; both ends are included.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Query {
    pub bucket_type: String,
    pub bucket: String,
    pub index: String,
    pub from: Option<Term>,
    pub to: Option<Term>,
}

impl Query {
    pub fn is_by_key(&self) -> bool {
        self.index == KEY_INDEX
    }

    pub fn validate(&self) -> Result<()> {
        limits::check_name("bucket", &self.bucket)?;
        limits::check_name("index", &self.index)?;
        let ends = || self.from.iter().chain(&self.to);
        ends().try_for_each(Term::validate)?;
        let numbers = ends().filter(|term| matches!(term, Term::Number(_))).count();
        if self.is_by_key() {
            ensure!(numbers == 0, InvalidArgument, "the terms of $key are text, not numbers");
        } else {
            let reserved = self.index.starts_with('$');
            ensure!(!reserved, InvalidArgument, "the only built-in index is $key");
            ensure!(ends().count() > 0, InvalidArgument, "a query needs equals, from or to");
        }
        if let (Some(from), Some(to)) = (&self.from, &self.to) {
            ensure!(numbers != 1, InvalidArgument, "from and to must both be text or both numbers");
            ensure!(from <= to, InvalidArgument, "from is greater than to; swap them");
        }
        Ok(())
    }

    /// For `$key`: the keys in range that follow a match.
    pub fn keys(&self, after: Option<&Match>) -> keys::KeyRange {
        let text = |term: &Option<Term>| match term {
            Some(Term::Text(text)) => Some(text.clone()),
            _ => None,
        };
        let mut range =
            Filter { start_key: text(&self.from), end_key: text(&self.to), ..Filter::default() }
                .keys();
        range.start =
            range.start.max(after.map(|last| keys::after(last.key.as_bytes())).unwrap_or_default());
        range
    }

    /// Whether a read of the whole object bears a match out.
    pub fn confirms(
        &self,
        found: &Match,
        object: &Object,
        rules: &Rules,
        now: Stamp,
    ) -> Result<bool> {
        let entry = IndexEntry { name: self.index.clone(), term: found.term.clone() };
        for sibling in rules.visible(object, now) {
            if self.is_by_key() || sibling.content()?.indexes.contains(&entry) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// What one replica knows of a stretch of an index.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct QueryPage {
    pub matches: Vec<Match>,
    /// The last entry that it looked at, unless it reached the end of the range.
    pub reached: Option<Match>,
}
