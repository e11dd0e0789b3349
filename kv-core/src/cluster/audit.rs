//! The events of the audit trail, and the chain that they form.
//!
//! Invariant: an event's hash covers all of it and the hash of the one before. So none can be
//! changed, added or taken out unless every later hash changes too.

use std::collections::BTreeMap;

use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use crate::records::address::type_or_default;
use crate::{Reason, Result, Stamp, ensure};

/// Each kind of event, with the calls that are of it.
pub const KINDS: &[(&str, &[&str])] = &[
    ("properties", &["CreateType", "DeleteType", "UpdateType", "UpdateBucket"]),
    ("drop", &["DropBucket"]),
    ("undo", &["UndoJob", "FinalizeJob"]),
    ("hold", &["PlaceHold", "ReleaseHold"]),
    ("feed", &["CreateFeed", "DeleteFeed"]),
    ("erase", &["EraseKeys"]),
    ("reap", &["ReapTombs"]),
    ("repair", &["RepairKeysRange"]),
    ("job", &["PauseJob", "ResumeJob", "CancelJob"]),
    ("members", &["Plan", "Commit"]),
    ("peers", &["AddPeer", "PausePeer", "ResumePeer", "RemovePeer", "FullSync", "ReplKeysRange"]),
    ("backup", &["Backup", "VerifyBackup", "PruneBackups", "ForgetBackups", "Restore"]),
    ("cluster", &["Rewind"]),
    ("sweep", &[]),
];

/// The detail in which a trim names the last event that it removed.
pub const TRIMMED_THROUGH: &str = "trimmed_through";

pub type Texts = BTreeMap<String, String>;

/// `ebb.v1.AuditEvent` explains the fields. It is all text, so that its hash outlives any type.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Event {
    pub sequence: u64,
    pub at: Stamp,
    pub actor: String,
    pub kind: String,
    pub call: String,
    pub outcome: String,
    pub bucket_type: String,
    pub bucket: String,
    pub job_id: String,
    pub reason: String,
    pub details: Texts,
    pub before: Texts,
    pub after: Texts,
    pub counts: BTreeMap<String, u64>,
    pub previous_hash: String,
    pub hash: String,
}

impl Event {
    /// `None` unless the call is administrative.
    pub fn of_call(call: &str, outcome: &str) -> Option<Self> {
        let (kind, _) = KINDS.iter().find(|(_, calls)| calls.contains(&call))?;
        Some(Self { call: call.to_owned(), ..Self::new(kind, outcome) })
    }

    pub fn new(kind: &str, outcome: &str) -> Self {
        Self { kind: kind.to_owned(), outcome: outcome.to_owned(), ..Self::default() }
    }

    pub fn link(&self) -> Link {
        Link { sequence: self.sequence, hash: self.hash.clone() }
    }

    pub fn is_trim(&self) -> bool {
        self.details.contains_key(TRIMMED_THROUGH)
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("an event has only string keys")
    }

    pub fn from_json(line: &str) -> Result<Self> {
        serde_json::from_str(line).map_err(|error| broken(format!("an event is garbled ({error})")))
    }

    fn computed_hash(&self) -> String {
        let json = Self { hash: String::new(), ..self.clone() }.to_json();
        hex::encode(digest(&SHA256, json.as_bytes()))
    }
}

/// A place in the chain. The default comes before the first event.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    pub sequence: u64,
    pub hash: String,
}

/// The events that are kept: those after `start`, up to and with `end`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub start: Link,
    pub end: Link,
}

impl Span {
    pub fn count(&self) -> u64 {
        self.end.sequence.saturating_sub(self.start.sequence)
    }

    /// Gives an event its place at the end.
    pub fn append(&mut self, event: Event) -> Event {
        let Link { sequence, hash: previous_hash } = std::mem::take(&mut self.end);
        let mut event = Event { sequence: sequence + 1, previous_hash, ..event };
        event.hash = event.computed_hash();
        self.end = event.link();
        event
    }
}

fn broken(how: String) -> crate::Error {
    Reason::Corrupt.because(format!("the audit trail is broken: {how}"))
}

/// Checks a chain, event by event.
#[derive(Debug)]
pub struct Check {
    pub seen: Span,
    /// Whether the chain starts with the first event, or a trim in it has named its start.
    is_start_explained: bool,
}

impl Check {
    pub fn from(start: Link) -> Self {
        let is_start_explained = start == Link::default();
        Self { seen: Span { end: start.clone(), start }, is_start_explained }
    }

    pub fn take(&mut self, event: &Event) -> Result<()> {
        let Span { start, end } = &self.seen;
        let expected = end.sequence.saturating_add(1);
        if event.sequence != expected {
            return Err(broken(format!("event {expected} is missing")));
        }
        if event.hash != event.computed_hash() {
            return Err(broken(format!("event {expected} has been changed")));
        }
        if event.previous_hash != end.hash {
            return Err(broken(format!("event {expected} does not follow from the one before")));
        }
        self.is_start_explained |= event.details.get(TRIMMED_THROUGH) == Some(&start.hash);
        self.seen.end = event.link();
        Ok(())
    }

    pub fn finish(&self, end: &Link) -> Result<()> {
        if self.seen.end != *end {
            return Err(broken(format!("it does not end with event {} as written", end.sequence)));
        }
        if !self.is_start_explained {
            let last = self.seen.start.sequence;
            return Err(broken(format!("the events up to {last} are gone, and no trim says so")));
        }
        Ok(())
    }
}

/// Which events to list. One is listed if it meets every field that is set.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Query {
    /// A sequence number.
    pub after: u64,
    pub limit: usize,
    pub from: Option<Stamp>,
    pub before: Option<Stamp>,
    pub actor: String,
    pub kind: String,
    pub bucket_type: String,
    pub bucket: String,
}

impl Query {
    pub fn validate(&self) -> Result<()> {
        let kinds = Vec::from_iter(KINDS.iter().map(|(kind, _)| *kind));
        ensure!(
            self.kind.is_empty() || kinds.contains(&&*self.kind),
            InvalidArgument,
            "\"{:.40}\" is no kind of event; the kinds are {}",
            self.kind,
            kinds.join(", ")
        );
        let is_in_order = self.from.zip(self.before).is_none_or(|(from, before)| from <= before);
        ensure!(is_in_order, InvalidArgument, "from is after before; swap them");
        Ok(())
    }

    /// What is done to a whole type is done to each of its buckets.
    pub fn has(&self, event: &Event) -> bool {
        let meets = |asked: &str, found: &str| asked.is_empty() || asked == found;
        let names_data = !self.bucket_type.is_empty() || !self.bucket.is_empty();
        self.from.is_none_or(|from| from <= event.at)
            && self.before.is_none_or(|before| event.at < before)
            && meets(&self.actor, &event.actor)
            && meets(&self.kind, &event.kind)
            && (!names_data || type_or_default(&self.bucket_type) == event.bucket_type)
            && (event.bucket.is_empty() || meets(&self.bucket, &event.bucket))
    }
}

#[derive(Clone, Debug, Default)]
pub struct Page {
    pub span: Span,
    pub events: Vec<Event>,
    /// The `after` of the next page, if there is one.
    pub next: Option<u64>,
}
