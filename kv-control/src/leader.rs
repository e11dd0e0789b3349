//! What the leader does unprompted: it forms the cluster, makes its signing key, ticks, and keeps
//! the voters in step with the members.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use kv_cluster::Worker;
use kv_core::base::signing::SigningKey;
use kv_core::cluster::clock_guard::{Verdict, agreed_time};
use kv_core::cluster::member::Role;
use kv_core::control::{Command, Founding, Proposal, Tick, voter_count};
use kv_core::{Name, Reason, Result, View};
use openraft::async_runtime::WatchReceiver;
use openraft::{BasicNode, ChangeMembers};

use crate::control::{Control, Raft};
use crate::types::raft_failed;

const TICK: Duration = Duration::from_secs(1);
/// A member that keeps no data is forgotten after this long down; pods get new names.
const FORGET_AFTER: Duration = Duration::from_secs(30);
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
        if let Some(fault) = self.0.log.lock().as_ref().and_then(|log| log.db.fault()) {
            self.0.node.fail(fault);
        }
        let formed = view.topology.cluster_id.is_some();
        if !raft.is_leader() {
            return Ok(if formed { TICK / 2 } else { TICK / 40 });
        }
        let has_key = self.0.running()?.machine.read(|state| state.signing_key.is_some());
        let command = match formed {
            true if !has_key => {
                let seed = std::array::from_fn(|_| self.0.node.random.number());
                Command::AdoptKey(SigningKey { seed })
            }
            true => self.gone(&view).map_or_else(|| self.tick(raft, &view), Command::Forget),
            false => self.founding().await?,
        };
        let is_tick = matches!(command, Command::Tick(_));
        let asked = matches!(command, Command::Form(_) | Command::AdoptKey(_))
            .then(|| self.0.node.asked_by(String::new()));
        let written =
            raft.client_write(Proposal { id: self.0.node.random.number(), command, asked }).await;
        match written.map_err(raft_failed)?.data {
            Err(error) if !formed => self.0.node.fail(error),
            applied => drop(applied?),
        }
        if !formed {
            self.0.node.ping_all();
        }
        Ok(if is_tick { TICK } else { TICK / 40 })
    }
}

impl Ticker {
    fn gone(&self, view: &View) -> Option<Name> {
        let is_gone = |name: &Name| {
            let contact = self.0.node.contact(name);
            !contact.up && self.0.node.clock.unchecked().since(contact.since) > FORGET_AFTER
        };
        let stateless = view.topology.members.iter().filter(|(_, member)| !member.has_state());
        stateless.map(|(name, _)| name).find(|name| is_gone(name)).cloned()
    }

    async fn founding(&self) -> Result<Command> {
        let waiting = || Reason::NotReady.because("not every initial member is up");
        let founders = self.0.founders().ok_or_else(waiting)?;
        let restored = self.0.settings.restored.clone().map(Box::new);
        let backup = restored.as_ref().map(|seed| seed.mark());
        let stateful =
            founders.iter().filter(|(_, r)| r.store.is_some() || r.member.raft_id.is_some());
        if let Some((name, _)) = stateful.into_iter().find(|(_, r)| r.restored_from != backup) {
            let reason =
                format!("it and {name} were not restored from the same backup, nodes and ledger");
            let remedy =
                "run `ebb backup restore` alike for every storage and control member, or for none";
            self.0.node.report_trouble("restore", reason, remedy);
            return Err(waiting());
        }
        let needs_trail = restored.as_ref().is_some_and(|seed| seed.audit.count() > 0);
        if needs_trail && !self.0.running()?.log.has_restored_trail().await? {
            let reason = "its control store has lost the backup's audit trail".to_owned();
            let remedy = "restore every member again, into empty directories";
            self.0.node.report_trouble("restore", reason, remedy);
            return Err(waiting());
        }
        self.0.node.clear_trouble("restore");
        let stores =
            founders.iter().filter_map(|(name, r)| Some((name.clone(), r.store.as_ref()?.id)));
        Ok(Command::Form(Founding {
            cluster_id: format!("{:016x}", self.0.node.random.number()),
            ring_size: self.0.settings.ring_size,
            max_clock_offset: self.0.settings.max_clock_offset,
            store_ids: stores.collect(),
            restored,
            members: founders.into_iter().map(|(name, report)| (name, report.member)).collect(),
        }))
    }

    fn tick(&self, raft: &Raft, view: &View) -> Command {
        let voters: BTreeSet<_> = raft_nodes(raft)
            .into_values()
            .filter_map(|(name, votes)| votes.then_some(name))
            .collect();
        let (rewind_version, (spread_under, spread)) =
            (view.rewind_version(), *self.0.spread.lock());
        let spread = if spread_under == rewind_version { spread } else { Default::default() };
        let (mut tick, mut clocks) =
            (Tick { spread, rewind_version, ..Tick::default() }, Vec::new());
        for name in view.topology.members.keys() {
            let contact = self.0.node.contact(name);
            let Some(report) = contact.current() else { continue };
            tick.applied.extend(report.member.raft_id.map(|id| (id, report.applied)));
            if report.clock_verdict != Verdict::Trusted {
                continue;
            }
            clocks.extend(voters.contains(name).then_some(report.clock));
            let store = report.store.as_ref().filter(|_| report.is_storing());
            if let Some(store) = store.filter(|store| store.rewind_version == rewind_version) {
                tick.marks.insert(name.clone(), (store.epoch, store.marks));
            }
        }
        tick.agreed = agreed_time(clocks, voters.len()).unwrap_or_default();
        kv_cluster::planted!("destruction-by-one-clock", let tick = {
            let clocks = view.topology.members.keys().filter_map(|name| self.0.node.contact(name).report);
            Tick { agreed: clocks.map(|report| report.clock).max().unwrap_or_default(), ..tick.clone() }
        });
        Command::Tick(Tick { voters, ..tick })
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
    /// Every control member has the log, and up to five of them vote.
    async fn follow_members(&self, raft: &Raft, view: &View) -> Result<()> {
        let stays = |name: &&Name| !view.topology.is_leaving(name);
        let members = view.topology.members.iter().filter(|(name, _)| stays(name));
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
        let count = voter_count(
            view.topology.with_role(Role::Control).filter(stays).count(),
            candidates.len(),
        );
        let voters: BTreeSet<_> = candidates.into_iter().take(count).map(|(id, _)| *id).collect();
        // A change has two steps, and whoever began it may not have lived to take the second.
        let is_joint =
            raft.metrics().borrow_watched().membership_config.get_joint_config().len() > 1;
        if !voters.is_empty()
            && (is_joint || !voters.iter().eq(present.keys().filter(|id| votes(id))))
        {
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
