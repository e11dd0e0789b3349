//! Carries out a transfer; [`kv_core::cluster::transfer`] has the protocol.
//!
//! In each phase every store sends what it must, a page at a time. Then all of them fsync
//! and answer, and the control plane moves on.
//!
//! The stores work side by side: one that began later would also go through all that clients had
//! written meanwhile. In a copy each keeps behind the one before it, or both would send the same values.
//!
//! Invariant: a phase ends only if no store was lost since its first page.

use kv_core::cluster::blocker::Blocker;
use kv_core::cluster::job::Cursor;
use kv_core::cluster::member::Role;
use kv_core::cluster::topology::{Phase, Transfer};
use kv_core::control::Command;
use kv_core::records::encoding;
use kv_core::scans::fold::{Order, Position};
use kv_core::{Name, Result, Stamp, View};
use kv_replicas::HasReplicas;
use proto::internal::TransferRequest;
use tokio::sync::watch;

use crate::run::{POLL, Run};

const PAGE_KEYS: usize = 1024;

/// A restart keeps a store's id, and so the progress.
fn layout(view: &View) -> u64 {
    let store = |name| view.topology.stores.get(name).map(|store| store.id);
    encoding::subject(&(
        view.topology.layout,
        Vec::from_iter(view.topology.storage_nodes().map(store)),
    ))
}

impl Run {
    /// The last phase ends the job in the control plane.
    pub async fn transfer(&self) -> Result<()> {
        loop {
            let view = self.node.view();
            let Some(transfer) = view.topology.transfer.as_ref().filter(|t| t.job == self.id)
            else {
                return Ok(());
            };
            let blockers = self.work_on_phase(&view, transfer).await.err().unwrap_or_default();
            self.block(blockers);
            if self.node.layout() == view.topology.layout {
                tokio::time::sleep(POLL).await;
            }
        }
    }

    async fn work_on_phase(&self, view: &View, transfer: &Transfer) -> Result<(), Vec<Blocker>> {
        let mut blockers = self.node.store_blockers(view);
        let stores: Vec<_> = view.topology.storage_nodes().collect();
        if transfer.phase != Phase::Switch {
            let layout = layout(view);
            let saved =
                self.progress.lock().cursor.clone().filter(|cursor| cursor.layout == layout);
            self.progress.lock().cursor =
                Some(saved.unwrap_or(Cursor { layout, ..Cursor::default() }));
            let readable =
                Vec::from_iter(stores.iter().filter(|name| self.node.is_readable(name, view)));
            let (mut sends, mut last) = (Vec::new(), None);
            for name in &readable {
                let (reached, trail) = watch::channel(Vec::new());
                let leader = last.replace(trail).filter(|_| transfer.phase == Phase::Copy);
                sends.push(self.send_from(name, view, leader, reached));
            }
            for (name, sent) in readable.iter().zip(futures::future::join_all(sends).await) {
                let failure = sent.err().filter(|_| blockers.is_empty());
                blockers.extend(failure.map(|error| self.failure_blocker(name, &error)));
            }
        }
        for name in &stores {
            if transfer.phase == Phase::Copy && blockers.is_empty() {
                let failure = self.node.replicas().bequeath(name, None, false).await.err();
                blockers.extend(failure.map(|error| self.failure_blocker(name, &error)));
            }
        }
        if transfer.phase == Phase::Drain && blockers.is_empty() {
            blockers = self.release_leavers(view, transfer).await;
        }
        // Stores that have restarted meanwhile answer under their new epochs.
        let now = self.node.view();
        let is_unfinished = |name: &&Name| {
            transfer.phase != Phase::Switch && self.lane_position(name) != Some(None)
        };
        let is_early = transfer.phase == Phase::Drain && now.times.agreed <= transfer.lasts_until;
        if !blockers.is_empty()
            || layout(&now) != layout(view)
            || stores.iter().any(is_unfinished)
            || is_early
        {
            return Err(blockers);
        }
        let advanced = async {
            let answers = self.node.replicas().attest_all(&now).await?;
            self.save(kv_core::cluster::job::JobState::Running).await?;
            self.node
                .propose(Command::AdvanceTransfer { topology: now.topology.changed_at, answers })
                .await
        };
        advanced.await.map_err(|error| vec![self.failure_blocker(&self.node.name, &error)])?;
        self.node.spread_view().await;
        Ok(())
    }

    /// Sends no key that the leader has yet to reach, unless that has finished or failed.
    async fn send_from(
        &self,
        name: &Name,
        view: &View,
        mut leader: Option<watch::Receiver<Vec<u8>>>,
        reached: watch::Sender<Vec<u8>>,
    ) -> Result<()> {
        let limit = self.pace.page_keys(PAGE_KEYS);
        let mut position = self.lane_position(name).unwrap_or(Some(Position::start(Order::Key)));
        let mut owed = 0;
        while let Some(Position { from, .. }) = position {
            reached.send_replace(from.clone());
            let until = match &mut leader {
                Some(leader) => leader.wait_for(|at| *at > from).await.ok().map(|at| at.clone()),
                None => None,
            };
            let _turn = self.pace.admit(owed).await?;
            let request = TransferRequest {
                from: from.into(),
                until: until.map(Into::into),
                limit: limit as u32,
                layout: view.topology.layout,
            };
            let page = self
                .node
                .replicas()
                .vnode(name, |mut vnode| async move { vnode.transfer(request).await })
                .await?;
            position =
                page.next.map(|from| Position { from: from.into(), ..Position::start(Order::Key) });
            self.edit_cursor(|cursor| drop(cursor.lanes.insert(name.clone(), position.clone())));
            {
                let progress = &mut *self.progress.lock();
                progress.blockers.retain(|blocker| !self.node.is_readable(&blocker.holder, view));
                progress.counts.examined += page.examined;
                progress.counts.matched += page.moved;
                progress.counts.changed += page.moved;
            }
            owed = page.moved as usize;
        }
        Ok(())
    }

    /// A member that leaves takes no write with it, no event, no vote, and no value in its files.
    async fn release_leavers(&self, view: &View, transfer: &Transfer) -> Vec<Blocker> {
        let leaving = &transfer.leaving;
        let votes = |name| {
            Blocker::new(name, transfer.since, "it still has a vote", "keep the control members up")
        };
        let mut blockers: Vec<_> = leaving.intersection(&view.times.voters).map(votes).collect();
        let hints = self.hints_before(view, Stamp::MAX).await;
        blockers.extend(hints.into_iter().filter(|blocker| leaving.contains(&blocker.holder)));
        for name in view.topology.storage_nodes().filter(|name| leaving.contains(*name)) {
            if blockers.is_empty() {
                let failure = self.node.replicas().bequeath(name, None, true).await.err();
                blockers.extend(failure.map(|error| self.failure_blocker(name, &error)));
            }
            if blockers.is_empty() && !self.progress.lock().clean.contains_key(name) {
                let has_aae = view.topology.members.get(name).is_some_and(|it| it.aae_of.is_some());
                let stores = if has_aae { &[Role::Vnode, Role::Aae][..] } else { &[Role::Vnode] };
                blockers.extend(self.scrub_stores(name, stores, &[Vec::new()], view).await);
            }
        }
        blockers
    }
}
