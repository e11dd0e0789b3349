//! Queries of secondary indexes.

use serde::{Deserialize, Serialize};

use crate::base::limits;
use crate::layout::keys::{self, KeyRange, kind_range, starting_with, with_term};
use crate::policy::filter::Filter;
use crate::records::index::{IndexEntry, KEY_INDEX, Match, Term};
use crate::{Object, Result, Rules, Stamp, ensure};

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
#[derive(Clone, Debug, Default)]
pub struct QueryPage {
    pub matches: Vec<Match>,
    /// The last entry that it looked at, unless it reached the end of the range.
    pub reached: Option<Match>,
}

/// The stored entries that a query spans. An open end stops at the other end's kind of term.
pub fn query_range(index_prefix: &[u8], query: &Query) -> KeyRange {
    let numeric = matches!(query.from.as_ref().or(query.to.as_ref()), Some(Term::Number(_)));
    let kind = kind_range(index_prefix, numeric);
    let entries = |term| starting_with(&with_term(index_prefix, term, ""));
    let start = query.from.as_ref().map_or(kind.start, |term| entries(term).start);
    start..query.to.as_ref().map_or(kind.end, |term| entries(term).end)
}
