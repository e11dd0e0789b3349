//! What the leader does unprompted: it forms the cluster, ticks, and keeps the voters in step
//! with the members.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use kv_core::clock_guard::{Verdict, agreed_time};
use kv_core::control::{Command, Founding, Proposal, Tick};
use kv_core::{Name, Reason, Result, View};
use kv_rpc::Worker;
use openraft::async_runtime::WatchReceiver;
use openraft::{BasicNode, ChangeMembers};

use crate::{Control, Raft, raft_failed};

const TICK: Duration = Duration::from_secs(1);
const VOTERS_MAX: usize = 5;
const CHANGE_LIMIT: Duration = Duration::from_secs(10);

/// Every Raft node's id, with its member's name and whether it votes.
fn raft_nodes(raft: &Raft) -> BTreeMap<u64, (Name, bool)> {
    let config = raft.metrics().borrow_watched().membership_config.clone();
    let voters: BTreeSet<_> = config.voter_ids().collect();
    config
        .nodes()
        .map(|(id, node)| (*id, (node.addr.as_str().into(), voters.contains(id))))
        .collect()
}

pub(crate) struct Ticker(pub Arc<Control>);

impl Worker for Ticker {
    const NAME: &'static str = "tick";

    async fn step(&mut self) -> Result<Duration> {
        let (raft, view) = (&self.0.running()?.raft, self.0.node.view());
        let formed = view.topology.cluster_id.is_some();
        if !raft.is_leader() {
            return Ok(if formed { TICK / 2 } else { TICK / 40 });
        }
        let command = if formed { self.tick(raft, &view) } else { self.founding()? };
        let written = raft.client_write(Proposal { id: rand::random(), command }).await;
        match written.map_err(raft_failed)?.data {
            Err(error) if !formed => self.0.node.fail(error),
            applied => drop(applied?),
        }
        if !formed {
            self.0.node.ping_all();
        }
        Ok(TICK)
    }
}

impl Ticker {
    fn founding(&self) -> Result<Command> {
        let waiting = || Reason::NotReady.because("not every initial member is up");
        let founders = self.0.founders().ok_or_else(waiting)?;
        let stores =
            founders.iter().filter_map(|(name, r)| Some((name.clone(), r.store.as_ref()?.id)));
        Ok(Command::Form(Founding {
            cluster_id: format!("{:016x}", rand::random::<u64>()),
            ring_size: self.0.settings.ring_size,
            max_clock_offset: self.0.settings.max_clock_offset,
            store_ids: stores.collect(),
            members: founders.into_iter().map(|(name, report)| (name, report.member)).collect(),
        }))
    }

    fn tick(&self, raft: &Raft, view: &View) -> Command {
        let voters: BTreeSet<_> = raft_nodes(raft)
            .into_values()
            .filter_map(|(name, votes)| votes.then_some(name))
            .collect();
        let (mut tick, mut clocks) = (Tick::default(), Vec::new());
        for name in view.topology.members.keys() {
            let contact = self.0.node.contact(name);
            let Some(report) = contact.current() else { continue };
            tick.applied.extend(report.member.raft_id.map(|id| (id, report.applied)));
            if report.clock_verdict != Verdict::Trusted {
                continue;
            }
            clocks.extend(voters.contains(name).then_some(report.clock));
            if let Some(store) = report.store.as_ref().filter(|_| report.is_storing()) {
                tick.marks.insert(name.clone(), (store.epoch, store.marks));
            }
        }
        tick.agreed = agreed_time(clocks, voters.len()).unwrap_or_default();
        Command::Tick(tick)
    }
}

pub(crate) struct Voters(pub Arc<Control>);

impl Worker for Voters {
    const NAME: &'static str = "voters";

    async fn step(&mut self) -> Result<Duration> {
        let (raft, view) = (&self.0.running()?.raft, self.0.node.view());
        if raft.is_leader() && view.topology.cluster_id.is_some() {
            let changed =
                tokio::time::timeout(CHANGE_LIMIT, self.follow_members(raft, &view)).await;
            changed.map_err(raft_failed)??;
        }
        Ok(TICK / 2)
    }
}

impl Voters {
    /// Every control member has the log, and an odd number of them vote.
    async fn follow_members(&self, raft: &Raft, view: &View) -> Result<()> {
        let members = view.topology.members.iter();
        let wanted: BTreeMap<_, _> =
            members.filter_map(|(name, m)| Some((m.raft_id?, name))).collect();
        let present = raft_nodes(raft);
        for (&id, name) in wanted.iter().filter(|(id, _)| !present.contains_key(id)) {
            raft.add_learner(id, BasicNode::new(name), false).await.map_err(raft_failed)?;
        }

        let votes = |id: &u64| present.get(id).is_some_and(|(_, votes)| *votes);
        let has_caught_up = |name| {
            let contact = self.0.node.contact(name);
            contact.current().is_some_and(|report| report.applied >= view.topology.changed_at)
        };
        let name_votes =
            |name: &Name| present.values().any(|(known, votes)| *votes && known == name);
        if wanted.iter().any(|(id, name)| !votes(id) && name_votes(name) && !has_caught_up(name)) {
            // A voter's replacement is still learning.
            return Ok(());
        }
        let mut candidates: Vec<_> =
            wanted.iter().filter(|(id, name)| votes(id) || has_caught_up(name)).collect();
        candidates.sort_by_key(|(_, name)| (!name_votes(name), Name::clone(name)));
        let count = (candidates.len().clamp(1, VOTERS_MAX) - 1) | 1;
        let voters: BTreeSet<_> = candidates.into_iter().take(count).map(|(id, _)| *id).collect();
        if !voters.is_empty() && !voters.iter().eq(present.keys().filter(|id| votes(id))) {
            raft.change_membership(voters, true).await.map_err(raft_failed)?;
        }
        let gone: BTreeSet<_> =
            present.keys().copied().filter(|id| !wanted.contains_key(id)).collect();
        if !gone.is_empty() {
            raft.change_membership(ChangeMembers::RemoveNodes(gone), false)
                .await
                .map_err(raft_failed)?;
        }
        Ok(())
    }
}
