//! The record of a drop, or of a shorter TTL, for as long as it can be undone.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::limits;
use crate::policy::expiry::{Cut, Reprieve};
use crate::policy::props::Props;
use crate::{Rules, Stamp};

/// Names a change in every cluster.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ticket {
    /// The id of the cluster that it was made in.
    pub origin: String,
    /// Its job there.
    pub job: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Decision {
    Undo,
    Finalize,
    /// Finalizes it in the buckets whose windows are over.
    Lapse,
}

/// One change, in one type or bucket.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    pub ticket: Ticket,
    /// Whether the change was made to the whole type.
    pub is_of_type: bool,
    pub until: Stamp,
    /// What it hides. This joins the cuts when the change becomes final.
    pub cut: Cut,
    /// A drop has none.
    pub shortening: Option<Shortening>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shortening {
    pub old_ttl: Option<Duration>,
    pub new_ttl: Duration,
    /// What the type or bucket that was changed had set for its TTL.
    pub old_props: Box<Props>,
}

impl Window {
    pub fn opened_at(&self) -> Stamp {
        self.cut.written_before
    }

    pub(crate) fn hide_until(&mut self, modified_before: Stamp) {
        self.cut.modified_before = self.cut.modified_before.max(modified_before);
    }

    /// Has an undo give back at least this TTL.
    pub(crate) fn lengthen(&mut self, ttl: Option<Duration>) {
        if let Some(Shortening { old_ttl, .. }) = &mut self.shortening {
            *old_ttl = old_ttl.zip(ttl).map(|(own, other)| own.max(other));
        }
    }

    fn ending(&self) -> (Stamp, Ticket) {
        (self.until, self.ticket.clone())
    }
}

/// What a type remembers of its windows, so that a peer can tell one that has closed from one
/// that has yet to arrive.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowLog {
    /// The last job of each cluster that opened one.
    pub opened: BTreeMap<String, u64>,
    /// The latest shortenings that became final, by their windows' ends. One that is forgotten
    /// passes for undone, which loses nothing: its cut arrives all the same.
    pub finals: BTreeSet<(Stamp, Ticket)>,
}

impl WindowLog {
    pub fn is_empty(&self) -> bool {
        self.opened.is_empty()
    }

    pub(crate) fn has_met(&self, window: &Window) -> bool {
        self.opened.get(&window.ticket.origin).is_some_and(|last| *last >= window.ticket.job)
    }

    pub(crate) fn is_final(&self, window: &Window) -> bool {
        self.finals.contains(&window.ending())
    }

    pub(crate) fn note_opened(&mut self, origin: &str, job: u64) {
        let last = self.opened.entry(origin.to_owned()).or_default();
        *last = job.max(*last);
    }

    pub(crate) fn note_final(&mut self, window: &Window) {
        self.add_finals(window.shortening.as_ref().map(|_| window.ending()));
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        other.opened.iter().for_each(|(origin, job)| self.note_opened(origin, *job));
        self.add_finals(other.finals.iter().cloned());
    }

    fn add_finals(&mut self, finals: impl IntoIterator<Item = (Stamp, Ticket)>) {
        self.finals.extend(finals);
        while self.finals.len() > limits::WINDOWS {
            self.finals.pop_first();
        }
    }
}

impl Rules {
    pub(crate) fn keeping(mut self, windows: &[Window]) -> Self {
        for Window { cut, shortening, .. } in windows {
            match shortening {
                Some(Shortening { old_ttl, new_ttl, .. }) => {
                    let reprieve = Reprieve { cut: *cut, old_ttl: *old_ttl, new_ttl: *new_ttl };
                    self.expiry.reprieves.push(reprieve);
                }
                None => self.expiry.hidden_before = cut.written_before,
            }
        }
        self
    }
}
