//! What members tell each other about themselves in every ping.

use std::collections::{BTreeMap, BTreeSet};

use crate::cluster::blocker::Blocker;
use crate::cluster::clock_guard::Verdict;
use crate::cluster::member::{Member, Role};
use crate::cluster::peer::{Backlog, ClusterId, LinkReport};
use crate::replication::reap::Marks;
use crate::{Name, Stamp};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StoreReport {
    pub id: u64,
    pub epoch: u64,
    /// Whether the control plane has confirmed the store; until then it does not serve.
    pub is_open: bool,
    pub marks: Marks,
    /// The members that it holds hints for, each with its oldest sibling's time.
    pub hints: BTreeMap<Name, Stamp>,
    /// The members that it holds notes for, each with the oldest one's time.
    pub notes: BTreeMap<Name, Stamp>,
    /// The last rewind that its records and marks follow.
    pub rewind_version: u64,
    pub types_with_tombstones: BTreeSet<String>,
    pub backlogs: BTreeMap<ClusterId, Backlog>,
}

/// What a member has done in its last period of measuring.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Vitals {
    pub requests: u64,
    pub p99_micros: u64,
    /// Keys erased, and tombstones reaped.
    pub removals: u64,
    /// Of a storage node.
    pub free_bytes: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    pub name: Name,
    pub member: Member,
    pub cluster_id: Option<String>,
    /// Whether it has a Raft log.
    pub has_log: bool,
    /// The backup that its data directory was made from, until the new cluster has formed.
    pub restored_from: Option<String>,
    /// The last entry of its Raft log that it has applied.
    pub applied: u64,
    /// Whether it is a control member that has yet to take its place in the Raft group. Stopping
    /// another meanwhile could cost the quorum, so it does not count as ready.
    pub awaits_seat: bool,
    /// Whether it has registered since it started, and so has a current view.
    pub joined: bool,
    pub view_version: u64,
    pub clock: Stamp,
    pub clock_verdict: Verdict,
    pub store: Option<StoreReport>,

    /// The services whose stores are overdue, and which the others are to go round.
    pub stalled: BTreeSet<Role>,
    /// The links to peer clusters that it watches.
    pub links: BTreeMap<ClusterId, LinkReport>,
    /// What it knows to be wrong with itself, by topic.
    pub troubles: BTreeMap<String, Blocker>,
    pub vitals: Vitals,
}

impl Report {
    pub fn is_blank(&self) -> bool {
        self.cluster_id.is_none() && !self.has_log
    }

    pub fn is_serving(&self) -> bool {
        self.joined && self.clock_verdict == Verdict::Trusted
    }

    /// Whether all of its services can answer.
    pub fn is_ready(&self) -> bool {
        self.is_serving()
            && !self.awaits_seat
            && !self.stalled.contains(&Role::Vnode)
            && self.store.as_ref().is_none_or(|store| store.is_open)
    }

    pub fn is_storing(&self) -> bool {
        self.is_serving()
            && !self.stalled.contains(&Role::Vnode)
            && self.store.as_ref().is_some_and(|store| store.is_open)
    }
}
