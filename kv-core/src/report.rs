//! What members tell each other about themselves in every ping.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::clock_guard::Verdict;
use crate::peer::{Backlog, ClusterId, LinkReport};
use crate::reap::Marks;
use crate::view::Member;
use crate::{Name, Stamp};

/// Something that holds work up, and what to do about it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blocker {
    pub holder: Name,
    pub reason: String,
    pub since: Stamp,
    pub remedy: String,
}

impl Blocker {
    pub fn new(
        holder: &Name,
        since: Stamp,
        reason: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self { holder: holder.clone(), since, reason: reason.into(), remedy: remedy.into() }
    }

    /// A peer cluster's own blocker, as it is shown here.
    pub fn at_peer(self, peer: &Name) -> Self {
        Self {
            reason: format!("it is held up by {}: {}", self.holder, self.reason),
            remedy: format!("at {peer}: {}", self.remedy),
            holder: peer.clone(),
            ..self
        }
    }

    /// A blocker that was there before keeps its date.
    pub fn keep_dates(blockers: &mut [Self], before: &[Self]) {
        for blocker in blockers {
            let same = before
                .iter()
                .find(|old| old.holder == blocker.holder && old.remedy == blocker.remedy);
            blocker.since = same.map_or(blocker.since, |old| old.since);
        }
    }

    pub fn notes(holder: &Name, target: &str, oldest: Stamp) -> Self {
        let reason = format!("it owes {target} writes that {target} has missed");
        let remedy = format!("keep {target} up and reachable from {holder}, with room on its disk");
        Self::new(holder, oldest, reason, remedy)
    }

    pub fn hints(holder: &Name, target: &str, oldest: Stamp) -> Self {
        let reason = format!("it holds writes for {target} that have not been handed over");
        Self::new(holder, oldest, reason, format!("keep {target} up and reachable from {holder}"))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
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

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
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

    /// The links to peer clusters that it watches.
    pub links: BTreeMap<ClusterId, LinkReport>,
    /// What it knows to be wrong with itself, by topic.
    pub troubles: BTreeMap<String, Blocker>,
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
            && self.store.as_ref().is_none_or(|store| store.is_open)
    }

    pub fn is_storing(&self) -> bool {
        self.is_serving() && self.store.as_ref().is_some_and(|store| store.is_open)
    }
}
