//! A feed's pages, and how far they have been written, acknowledged and dropped.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Stamp;
use crate::replication::departures::{Author, Cause, EventId};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    pub id: EventId,
    /// Joined.
    pub address: String,
    pub cause: Cause,
    pub at: Stamp,
    pub author: Author,
    pub metadata: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Page {
    pub events_before: u64,
    pub events: Vec<Event>,
}

/// The end of a page. They are numbered from 1, and each is written after the one before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    pub page: u64,
    /// In it and all before it.
    pub events: u64,
    pub written_at: Stamp,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standing {
    /// Set once the stores watch what they held when the feed was created.
    pub has_started: bool,
    /// A restore or a recovery may have lost events since the last acknowledgement.
    pub has_gap: bool,
    pub head: Mark,
    pub acked: Mark,
    /// The pages up to this one have been dropped.
    pub dropped: Mark,
    /// No page that waits for its reader is older.
    pub waiting_since: Stamp,
    pub acked_at: Stamp,
    pub trimmed_at: Stamp,
}

impl Standing {
    /// The last page that no longer waits.
    pub fn done(&self) -> Mark {
        if self.acked.page > self.dropped.page { self.acked } else { self.dropped }
    }

    pub fn waiting_events(&self) -> u64 {
        self.head.events.saturating_sub(self.done().events)
    }

    pub fn lag(&self, now: Stamp) -> Duration {
        if self.head.page > self.done().page {
            now.since(self.waiting_since)
        } else {
            Duration::ZERO
        }
    }
}
