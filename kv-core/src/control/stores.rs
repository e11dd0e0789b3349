//! The control plane's record of time and of stores: ticks, fences, and the restore check.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::command::{IfRestored, Opening, StoreVerdict, Tick};

use super::state::State;
use crate::base::limits;
use crate::cluster::job::JobState;
use crate::cluster::old_copies::SharedReaps;
use crate::cluster::peer::ClusterId;
use crate::cluster::topology::{Rewind, Store};
use crate::replication::reap::{Answer, Fence, Marks};
use crate::{Name, Reason, Result, Stamp, View, ensure};

impl State {
    pub(super) fn tick(&mut self, tick: Tick) {
        if tick.rewind_version != self.view.rewind_version() {
            return;
        }
        let (topology, times) = (&self.view.topology, &mut self.view.times);
        times.spread.raise(tick.spread);
        times.agreed = times.agreed.max(tick.agreed);
        for (node, (epoch, heard)) in tick.marks {
            if topology.stores.get(&node).is_some_and(|store| store.epoch == epoch) {
                times.marks.entry(node).or_default().raise(heard);
            }
        }
        let closed = |node| times.marks.get(node).map_or(Stamp::MIN, |marks| marks.closed);
        let least = topology.ring.nodes().iter().map(closed).min().unwrap_or_default();
        // During a transfer, nodes outside the ring hold hints too.
        if topology.transfer.is_none() {
            times.settled = times.settled.max(least);
        }
        times.voters = tick.voters;
        times.applied.extend(tick.applied);
        times.applied.retain(|id, _| topology.members.values().any(|m| m.raft_id == Some(*id)));
        if let Some(deadline) = self.view.deadline() {
            self.forget_names_until(self.view.times.agreed.minus(deadline.names_kept()));
        }
    }

    /// Step 1 of [`crate::cluster::rewind`]. The active jobs began at times that now mean something else.
    pub(super) fn rewind(&mut self, to: Stamp) -> Result<()> {
        self.view.check_rewind(to)?;
        let (version, catalog) = (self.view.version, (*self.view.catalog).clone());
        *self.view.catalog.edit(version) = catalog.set_back(to);
        self.topology().rewind =
            Some(Arc::new(Rewind { version, to, catalog: catalog.without_holds() }));

        let times = &mut self.view.times;
        times.marks.values_mut().for_each(|marks| marks.set_back(to));
        let (Fence { clock, settled }, spread) = (&mut times.fence, &mut times.spread);
        for time in [&mut times.agreed, &mut times.settled, &mut times.last_backup, clock, settled]
        {
            *time = to.min(*time);
        }
        *spread = Fence::default();
        self.rewind_backups(to);
        self.rewind_feeds(to);
        for id in Vec::from_iter(self.view.jobs.keys().copied()) {
            self.end_job(id, JobState::Cancelled);
        }
        Ok(())
    }

    pub(super) fn open_store(&mut self, opening: Opening) -> StoreVerdict {
        let Opening { node, id, epoch, durable, if_restored } = opening;
        let known = self.view.topology.stores.get(&node);
        let committed = self.view.times.marks.get(&node).copied().unwrap_or_default();
        let is_current =
            known.is_some_and(|store| store.id == Some(id)) && durable >= committed.durable;
        let was_unfilled = known.and_then(|store| store.unfilled_since);
        let is_orphan = known.is_some_and(|store| store.is_orphan);
        let now_unfilled = was_unfilled
            .or(Some(self.view.times.agreed))
            .filter(|_| self.view.topology.is_storage_node(&node));

        let (verdict, id, unfilled_since) = if is_current {
            (StoreVerdict::Serve, Some(id), was_unfilled)
        } else if durable.known().is_none() {
            (StoreVerdict::Serve, Some(id), now_unfilled)
        } else if (self.view.others_can_refill(&node) && !is_orphan)
            || if_restored == IfRestored::Discard
        {
            (StoreVerdict::SetAside, None, now_unfilled)
        } else if if_restored == IfRestored::Keep {
            (StoreVerdict::Serve, Some(id), was_unfilled)
        } else {
            return StoreVerdict::Stranded;
        };
        if !is_current {
            self.view.times.marks.insert(node.clone(), Marks { durable, ..committed });
        }
        self.topology().stores.insert(node, Store { id, epoch, unfilled_since, is_orphan });
        self.mark_orphans();
        verdict
    }

    pub(super) fn mark_orphans(&mut self) {
        for node in Vec::from_iter(self.view.topology.storage_nodes().cloned()) {
            if !self.view.topology.is_filled(&node) && !self.view.others_can_refill(&node) {
                self.topology().stores.entry(node).and_modify(|store| store.is_orphan = true);
            }
        }
    }

    fn check_epoch(&self, node: &str, epoch: u64) -> Result<()> {
        let current = self.view.topology.stores.get(node).is_some_and(|store| store.epoch == epoch);
        ensure!(current, Conflict, "{node} has restarted since it answered");
        Ok(())
    }

    pub(super) fn store_filled(&mut self, node: &str, epoch: u64) -> Result<()> {
        self.check_epoch(node, epoch)?;
        if let Some(store) = self.topology().stores.get_mut(node) {
            (store.unfilled_since, store.is_orphan) = (None, false);
        }
        Ok(())
    }

    pub(super) fn commit_fence(
        &mut self,
        topology: u64,
        fence: Fence,
        answers: &[Answer],
    ) -> Result<()> {
        if let Some(job) = self.view.job_that_stops_reaping() {
            return Err(Reason::Conflict.because(format!("reaping waits for job {}", job.id)));
        }
        self.commit_answers(topology, answers)?;
        self.view.times.fence.raise(fence);
        Ok(())
    }

    /// Steps 1 and 2 of [`crate::cluster::old_copies`].
    pub(super) fn share_reap(
        &mut self,
        among: BTreeSet<ClusterId>,
        edit: impl Fn(&mut SharedReaps),
    ) {
        let (topology, shared) = (&self.view.topology, &mut self.view.times.shared_reaps);
        for id in among.into_iter().filter(|id| id != topology.own_id()) {
            if shared.len() < limits::CONNECTED_CLUSTERS
                || topology.peers.contains_key(&id)
                || shared.contains_key(&id)
            {
                edit(shared.entry(id).or_default());
            }
        }
        shared.retain(|id, _| !topology.removed_peers.contains(id));
    }

    /// From now on, a copy of a store from before its answer is known for an old one.
    pub(super) fn commit_answers(&mut self, topology: u64, answers: &[Answer]) -> Result<()> {
        let unchanged = self.view.topology.changed_at == topology;
        ensure!(unchanged, Conflict, "members or stores changed after they had answered");
        answers.iter().try_for_each(|answer| self.check_epoch(&answer.node, answer.epoch))?;
        let times = &mut self.view.times;
        for answer in answers {
            let marks = times.marks.entry(answer.node.clone()).or_default();
            marks.durable = marks.durable.max(answer.clock);
        }
        Ok(())
    }
}

impl View {
    /// No store owes another anything from before this. A store that is being refilled, or a
    /// partition's new owner, lacks what nobody has noted.
    pub fn shared(&self) -> Stamp {
        let (topology, marks) = (&self.topology, &self.times.marks);
        let shared = |node: &Name| marks.get(node).filter(|_| topology.is_filled(node));
        let each = self.ring().nodes().iter().map(|node| shared(node).map(|marks| marks.shared));
        each.min().flatten().filter(|_| topology.transfer.is_none()).unwrap_or_default()
    }

    /// Whether everything that a store owns has another current replica.
    pub fn others_can_refill(&self, node: &str) -> bool {
        self.can_refill_from(node, |_| true)
    }

    /// The same, of only some of them.
    pub fn can_refill_from(&self, node: &str, counts: impl Fn(&Name) -> bool) -> bool {
        let (topology, ring) = (&self.topology, self.ring());
        self.catalog.n_vals().into_iter().all(|n_val| {
            ring.owned_by(node, n_val).into_iter().all(|partition| {
                let mut primaries = ring.primaries(partition, n_val).iter();
                primaries
                    .any(|other| **other != *node && topology.is_filled(other) && counts(other))
            })
        })
    }
}
