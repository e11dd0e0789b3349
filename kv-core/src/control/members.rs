//! The control plane's record of members: who joins, who goes, and the steps of a transfer.

use super::state::State;
use crate::cluster::job::{JobId, JobSpec, JobState};
use crate::cluster::member::{Member, Role};
use crate::cluster::plan::Plan;
use crate::cluster::topology::{Phase, Transfer};
use crate::layout::ring::Ring;
use crate::replication::reap::{self, Answer};
use crate::{Name, Reason, Result, View, ensure};

const VOTERS_MAX: usize = 5;

/// How many of the control members that are able to should vote: an odd number, except that a
/// cluster which is waiting for its third voter does not put its metadata on a single disk.
pub fn voter_count(members: usize, able: usize) -> usize {
    if members >= 3 && able == 2 { 2 } else { (able.clamp(1, VOTERS_MAX) - 1) | 1 }
}

/// Whether the next control member that is able to vote will be given a vote.
pub fn needs_another_voter(members: usize, voters: usize) -> bool {
    voter_count(members, voters + 1) > voters
}

impl View {
    /// Whether a member's Raft log of this length is an old copy. A view from before the log's end,
    /// such as the member's own snapshot, may name the id that this log has replaced.
    pub fn outdates_log(&self, name: &str, raft_id: u64, length: u64) -> bool {
        let registered = self.topology.members.get(name).and_then(|member| member.raft_id);
        let was_replaced = registered.is_some_and(|id| id != raft_id) && self.version >= length;
        was_replaced || self.times.applied.get(&raft_id).is_some_and(|&applied| applied >= length)
    }
}

impl State {
    pub(super) fn register(&mut self, name: Name, member: Member) -> Result<()> {
        let topology = &self.view.topology;
        ensure!(
            topology.members.contains_key(&name) || !topology.is_in_rings(&name),
            Conflict,
            "{name} was evicted, and can join again when its partitions have moved"
        );
        ensure!(
            member.roles.contains(&Role::Vnode) || !topology.is_storage_node(&name),
            InvalidArgument,
            "{name} owns partitions, so it must keep the vnode role"
        );
        if let Some(other) = member.aae_of.as_ref().and_then(|node| topology.aae_of(node)) {
            ensure!(*other == name, InvalidArgument, "{other} already runs AAE for that vnode");
        }

        if topology.members.get(&name) != Some(&member) {
            self.topology().recovery.lost.remove(&name);
            self.topology().members.insert(name, member);
        }
        Ok(())
    }

    /// Forgets a member that keeps no data. If it is running after all, it registers again.
    pub(super) fn forget(&mut self, name: &Name) {
        if self.view.topology.members.get(name).is_some_and(|member| !member.has_state()) {
            self.remove_member(name);
        }
    }

    /// With its store goes the proof that its disk is current, so it can come back only empty.
    fn remove_member(&mut self, name: &Name) {
        self.topology().members.remove(name);
        self.topology().stores.remove(name);
        self.topology().recovery.lost.remove(name);
        self.view.times.marks.remove(name);
    }

    /// Starts a transfer, in place of any that is under way. `None` stands for an outdated plan.
    pub(super) fn commit_plan(&mut self, plan: Option<Plan>, spec: JobSpec) -> Result<JobId> {
        if let Some(id) = self.repeated_job(&spec)? {
            return Ok(id);
        }
        let (topology, agreed) = (&self.view.topology, self.view.times.agreed);
        let outdated = || {
            Reason::Conflict.because("the members have changed since the plan was made; plan again")
        };
        let plan = plan.filter(|plan| plan.base == topology.layout).ok_or_else(outdated)?;
        let replaced = topology.transfer.as_ref().map(|old| (old.job, old.lasts_until));
        let mut lasts_until = replaced.map(|(_, until)| until).unwrap_or_default();
        if !plan.evicted.is_empty() {
            lasts_until = agreed.plus(reap::PROOF_LEASE + 2 * topology.max_clock_offset);
        }
        let job = self.start_job(spec)?;
        if let Some((old, _)) = replaced {
            self.end_job(old, JobState::Cancelled);
        }
        plan.evicted.iter().for_each(|name| self.remove_member(name));
        self.mark_orphans();
        let (other, leaving) = (plan.ring, plan.leaving);
        let phase = Phase::Copy;
        self.set_transfer(Some(Transfer {
            job,
            phase,
            since: agreed,
            other,
            leaving,
            lasts_until,
        }));
        Ok(job)
    }

    /// Ends a phase, on the word of every store that it has fsynced its part.
    pub(super) fn advance_transfer(&mut self, topology: u64, answers: &[Answer]) -> Result<()> {
        let none = || Reason::Conflict.because("no partitions are moving");
        let mut transfer = self.view.topology.transfer.clone().ok_or_else(none)?;
        let agreed = self.view.times.agreed;
        ensure!(
            transfer.phase != Phase::Drain || agreed > transfer.lasts_until,
            Conflict,
            "an evicted store could still pass for a current one"
        );
        self.commit_answers(topology, answers)?;
        transfer.since = agreed;
        match transfer.phase {
            Phase::Copy => {
                std::mem::swap(&mut self.topology().ring, &mut transfer.other);
                self.set_transfer(Some(Transfer { phase: Phase::Switch, ..transfer }));
            }
            Phase::Switch => {
                let other = Ring::default();
                self.set_transfer(Some(Transfer { phase: Phase::Drain, other, ..transfer }));
            }
            Phase::Drain => {
                transfer.leaving.iter().for_each(|name| self.remove_member(name));
                self.set_transfer(None);
                self.end_job(transfer.job, JobState::Done);
            }
        }
        Ok(())
    }

    fn set_transfer(&mut self, transfer: Option<Transfer>) {
        let version = self.view.version;
        let topology = self.topology();
        (topology.transfer, topology.layout) = (transfer, version);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_is_not_outdated_by_the_id_that_it_replaced() {
        let mut view = View { version: 500, ..View::default() };
        let member = Member { raft_id: Some(1), ..Member::default() };
        view.topology.edit(1).members.insert("n1".into(), member);
        view.times.applied.insert(1, 490);
        let outdates = |(raft_id, length)| view.outdates_log("n1", raft_id, length);
        assert_eq!([(2, 600), (1, 491)].map(outdates), [false; 2]);
        assert_eq!([(2, 400), (1, 490)].map(outdates), [true; 2]);
    }
}
