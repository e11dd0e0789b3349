//! The fsyncs that P1 and P3 rest on.
//!
//! Most protect against a second fault, and a store's heartbeat covers for a missing one within a
//! second, so clients would seldom notice. The step that relies on one therefore says so, and the
//! simulator checks that against what the disk has really done.

use kv_core::cluster::member::Role;
use tokio::time::Instant;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fsync {
    /// A replica's, before a client's write is acknowledged.
    Write,
    /// A store's, before it publishes its marks.
    Marks,
    /// A store's, before a reap, a phase of a transfer or a job's round counts.
    Attest,
    /// A primary's, before a hint for it is removed.
    Handoff,
    /// A primary's, before a note for it is removed.
    Note,
    /// A store's, before it is listed as filled.
    Refill,
    /// A new owner's, before a page of a transfer counts as sent.
    Transfer,
    /// A former owner's, before a page of a transfer counts as removed.
    Drain,
    /// A primary's, before a peer is told that its changes have arrived.
    Delivery,
    /// A control member's, before it counts as having an entry.
    RaftLog,
    /// A control member's, before its vote counts.
    RaftVote,
}

impl Fsync {
    /// The target of the events that [`Fsync::relied_on`] makes.
    pub const TARGET: &str = "ebb::fsync";

    pub const ALL: [Self; 11] = [
        Self::Write,
        Self::Marks,
        Self::Attest,
        Self::Handoff,
        Self::Note,
        Self::Refill,
        Self::Transfer,
        Self::Drain,
        Self::Delivery,
        Self::RaftLog,
        Self::RaftVote,
    ];

    /// The name of the planted bug that takes it out.
    pub fn bug(self) -> String {
        format!("no-fsync-{self:?}").to_lowercase()
    }

    /// True, unless that bug is switched on.
    pub fn is_made(self) -> bool {
        #[cfg(feature = "planted-bugs")]
        if crate::planted::CHOSEN.get().is_some_and(|chosen| *chosen == self.bug()) {
            return false;
        }
        true
    }

    /// Says that the caller goes on only because a member's store has fsynced since it `asked`.
    pub fn relied_on(self, member: &str, asked: Instant) {
        let store = if matches!(self, Self::RaftLog | Self::RaftVote) {
            Role::Control
        } else {
            Role::Vnode
        };
        tracing::trace!(target: Fsync::TARGET, fsync = ?self, member, store = store.name(), micros_ago = asked.elapsed().as_micros() as u64);
    }
}
