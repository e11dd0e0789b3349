//! The writes to the control store.

use std::ops::{Bound, RangeBounds};

use kv_cluster::Fsync;
use kv_core::Result;
use kv_core::cluster::audit::Event;
use kv_core::control::State;
use kv_core::layout::keys::KeyRange;
use kv_store::{Batch, Command, Family};
use openraft::type_config::alias::{EntryOf, LogIdOf, SnapshotMetaOf, VoteOf};

use crate::types::Types;

pub const LOG: Family = "log";
pub const AUDIT: Family = "audit";

pub type Stored = (SnapshotMetaOf<Types>, State);

pub fn indexes(range: impl RangeBounds<u64>) -> KeyRange {
    let start = match range.start_bound() {
        Bound::Included(&index) => index,
        Bound::Excluded(&index) => index.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&index) => index.saturating_add(1),
        Bound::Excluded(&index) => index,
        Bound::Unbounded => u64::MAX,
    };
    start.to_be_bytes().to_vec()..end.to_be_bytes().to_vec()
}

pub fn put_events(batch: &mut Batch, events: &[Event]) {
    events.iter().for_each(|event| batch.put_json(AUDIT, &event.sequence.to_be_bytes(), event));
}

/// The last entry of the stored snapshot.
pub struct Snapshotted(pub Option<LogIdOf<Types>>);

impl kv_store::State for Snapshotted {}

pub enum Write {
    Vote(VoteOf<Types>),
    Committed(Option<LogIdOf<Types>>),
    Append(Vec<EntryOf<Types>>),
    /// Keeps this many entries.
    Truncate(u64),
    Purge(LogIdOf<Types>),
    /// Does nothing if a later one was stored meanwhile.
    Snapshot(Box<Stored>),
    /// What an entry or a snapshot has done besides changing the state.
    Applied {
        events: Vec<Event>,
        /// The last event that it has removed.
        trimmed: Option<u64>,
        /// Whether it may have left keys or terms in the files that the state no longer needs.
        leaves_names: bool,
    },
    /// Events from the leader.
    Stock(Vec<Event>),
}

impl Command<Snapshotted> for Write {
    type Reply = ();

    fn must_sync(&self) -> bool {
        match self {
            Self::Vote(_) => Fsync::RaftVote.is_made(),
            Self::Append(_) => Fsync::RaftLog.is_made(),
            Self::Truncate(_) | Self::Snapshot(_) | Self::Stock(_) => true,
            Self::Committed(_) | Self::Purge(_) | Self::Applied { .. } => false,
        }
    }

    fn apply(self, Snapshotted(snapshotted): &mut Snapshotted, batch: &mut Batch) -> Result<()> {
        match self {
            Self::Vote(vote) => batch.set_meta("vote", &vote),
            Self::Committed(committed) => batch.set_meta("committed", &committed),
            Self::Append(entries) => {
                entries.iter().for_each(|entry| {
                    batch.put_json(LOG, &entry.log_id.index.to_be_bytes(), entry)
                });
            }
            Self::Truncate(kept) => {
                batch.delete_range(LOG, &indexes(kept..));
                batch.suspect(LOG, &[]);
            }
            Self::Purge(up_to) => {
                batch.set_meta("purged", &up_to);
                batch.delete_range(LOG, &indexes(..=up_to.index));
            }
            Self::Applied { events, trimmed, leaves_names } => {
                leaves_names.then(|| batch.suspect(LOG, &[]));
                put_events(batch, &events);
                trimmed.inspect(|last| batch.delete_range(AUDIT, &indexes(..=last)));
            }
            Self::Stock(events) => put_events(batch, &events),
            Self::Snapshot(snapshot) if *snapshotted > snapshot.0.last_log_id => {}
            Self::Snapshot(snapshot) => {
                *snapshotted = snapshot.0.last_log_id;
                batch.set_meta("snapshot id", snapshotted);
                batch.set_meta("snapshot", &snapshot);
            }
        }
        Ok(())
    }
}
