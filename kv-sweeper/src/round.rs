//! One round of a job: every primary is scanned, and each page is acted on at all primaries.
//!
//! The first primaries find nearly everything. The later ranks find only what those had missed,
//! since the rest is gone by then. All stores are [scanned](crate::scans) at once. A cursor moves
//! only when its page is done.

use std::sync::atomic::Ordering;

use futures::future::join_all;
use kv_core::cluster::job::{Cursor, Task};
use kv_core::cluster::member::Role;
use kv_core::layout::ring::Partition;
use kv_core::policy::filter::Filter;
use kv_core::policy::scope::Scope;
use kv_core::records::encoding;
use kv_core::scans::fold::{Fold, Output, Position, Select};
use kv_core::{Error, Name, Reason, Result, Stamp, View};
use kv_replicas::HasReplicas;
use kv_rpc::unlimited;
use proto::Wire;
use proto::internal::sweeper_client::SweeperClient;
use proto::internal::{FoldRequest, WorkRequest, WorkResponse, work_response};

use crate::run::{LONG_CALL, Run};

const PAGE_KEYS: usize = 1024;
/// A reap costs an fsync on each primary and a Raft entry, however many tombstones it takes.
const REAP_PAGE_KEYS: usize = 4096;

impl Run {
    /// Returns whether the round left nothing out. It cannot have, unless `may_be_last`.
    pub async fn round(&self, task: Task, may_be_last: bool) -> Result<bool> {
        let view = self.node.view();
        let parts = self.spec.filter.scopes().map(|scope| view.catalog.parts(&scope));
        let parts = parts.collect::<Result<Vec<_>>>()?.concat();
        let layout = encoding::subject(&(view.topology.changed_at, task, &parts));
        let resumed = self.progress.lock().cursor.take().filter(|cursor| cursor.layout == layout);
        let mut cursor = resumed.unwrap_or(Cursor { layout, ..Cursor::default() });
        cursor.partial |= !may_be_last;
        self.progress.lock().cursor = Some(cursor.clone());

        let selections = self.selections(task);
        let scans = selections.iter().flat_map(|it| parts.iter().map(move |scope| (it, scope)));
        for (part, (selection, scope)) in Vec::from_iter(scans.enumerate().skip(cursor.part)) {
            let fold = self.fold(&view, selection, scope).await;
            let rules = view.catalog.rules_in(scope)?;
            // What is sent to a peer is read from all primaries anyway, and is still there afterwards.
            let ranks =
                if task == Task::Replicate { 1 } else { view.ring().replicas(rules.props.n_val) };
            for rank in (if part == cursor.part { cursor.rank } else { 0 })..ranks {
                self.edit_cursor(|cursor| {
                    if (cursor.part, cursor.rank) != (part, rank) {
                        (cursor.part, cursor.rank, cursor.lanes) = (part, rank, Default::default());
                    }
                });
                let lane = |(name, partitions)| self.lane(name, partitions, &fold, rank);
                let lanes: Vec<_> = view.ring().rank(rank).into_iter().map(lane).collect();
                join_all(lanes).await;
            }
        }
        if !self.spec.task.is_sweep() {
            self.make_durable(&view).await;
        }
        let undisturbed = self.node.view().topology.changed_at == view.topology.changed_at;
        let mut progress = self.progress.lock();
        progress.rounds += 1;
        Ok(progress.cursor.take().is_some_and(|cursor| !cursor.partial) && undisturbed)
    }

    /// What a round scans each part of the scope for, in order.
    fn selections(&self, task: Task) -> Vec<(Filter, Select)> {
        let (start, filter) = (self.spec.start, self.spec.filter.clone());
        let older = Filter {
            modified_before: Some(filter.times().end.min(start.next())),
            ..filter.clone()
        };
        let is_purge = task.is_purge();
        kv_cluster::planted!("restored-as-new", let is_purge = false);
        let only = |select| vec![(filter.clone(), select)];
        match task {
            // The second scan finds the terms that only hidden siblings carry.
            Task::Erase { purge: true } if filter.index.is_some() => [false, true]
                .map(|hidden_too| only(Select::Erasable { start, hidden_too, is_purge }))
                .concat(),
            Task::Erase { purge } => only(Select::Erasable { start, hidden_too: purge, is_purge }),
            Task::Pin(hold) if self.has_peers() => {
                [Select::Unpinned(hold), Select::Overdue { without: None }].map(only).concat()
            }
            Task::Pin(hold) => only(Select::Unpinned(hold)),
            Task::Unpin(hold) => only(Select::Pinned(hold)),
            Task::Repair => only(Select::StoredOrKept),
            Task::Transfer | Task::Backup | Task::Prune | Task::Restore => Vec::new(),
            Task::Replicate => [Select::StoredOrKept, Select::ALL_TOMBSTONES].map(only).concat(),
            Task::SweepExpired => only(Select::Expired { cuts: false }),
            Task::Apply { .. } | Task::Drop => only(Select::Expired { cuts: true }),
            Task::Reap if self.spec.task.is_purge() => {
                let given = filter.index.is_none().then_some(older);
                let both = given.into_iter().chain([filter.left_by_a_purge(start)]);
                both.map(|filter| (filter, Select::ALL_TOMBSTONES)).collect()
            }
            Task::Reap | Task::SweepTombstones => {
                vec![(older, Select::Reapable { settled: Stamp::MIN })]
            }
        }
    }

    async fn fold(&self, view: &View, (filter, select): &(Filter, Select), scope: &Scope) -> Fold {
        let mut select = select.clone();
        if let Select::Reapable { settled: settled @ Stamp::MIN } = &mut select {
            *settled = self.node.settled_with_peers(view, &scope.bucket_type);
        }
        let reaps = select.is_of_tombstones() && self.spec.task != Task::Replicate;
        let page_keys = self.pace.page_keys(if reaps { REAP_PAGE_KEYS } else { PAGE_KEYS });
        let now = match select {
            Select::Overdue { .. } => self.time_ahead_of_all().await,
            _ => self.spec.start,
        };
        let filter = filter.within(scope.clone());
        Fold { filter, select, output: Output::Heads(page_keys), now }
    }

    /// Where a node's scan goes on: `None` if it has not begun, and `Some(None)` if it has ended.
    pub fn lane_position(&self, name: &Name) -> Option<Option<Position>> {
        self.progress.lock().cursor.as_ref()?.lanes.get(name).cloned()
    }

    pub fn edit_cursor(&self, edit: impl FnOnce(&mut Cursor)) {
        if let Some(cursor) = &mut self.progress.lock().cursor {
            edit(cursor);
        }
    }

    /// Notes that the round has left something out at a node.
    pub fn missed(&self, name: &Name, error: Error) {
        self.edit_cursor(|cursor| cursor.partial = true);
        let mut failures = self.failures.lock();
        if failures.iter().all(|(known, _)| known != name) {
            tracing::debug!(job = self.id, node = &**name, %error, "a round left something out");
            failures.push((name.clone(), error));
        }
    }

    async fn lane(&self, name: Name, mut partitions: Vec<Partition>, fold: &Fold, rank: usize) {
        let view = self.node.view();
        partitions.retain(|&partition| fold.filter.touches(partition, view.ring()));
        let saved = self.lane_position(&name);
        if saved != Some(None)
            && let Err(error) = self.scan(&name, &partitions, fold, saved.flatten(), rank).await
        {
            self.missed(&name, error);
        }
    }

    async fn scan(
        &self,
        name: &Name,
        partitions: &[Partition],
        fold: &Fold,
        mut from: Option<Position>,
        rank: usize,
    ) -> Result<()> {
        let is_first = rank == 0 && self.progress.lock().rounds == 0;
        let mut page = None::<work_response::Page>;
        loop {
            let keys = page.map_or(0, |page| page.keys as usize);
            let _turn = self.pace.admit(keys).await?;
            let _in_hand = self.pages.read().await;
            let scan = FoldRequest::new(fold, partitions, from.as_ref(), self.node.view().version);
            let (job, store, scan) = (self.id, name.to_string(), Some(scan));
            let request =
                WorkRequest { job, store, scan, is_first, page: page.map(|page| page.id) };
            let work =
                |link| async move { unlimited!(SweeperClient::new(link)).work(request).await };
            let answer = self.node.call(&self.sweeper_of(name), LONG_CALL, work).await;
            // The page may have been acted on all the same.
            let answer = answer.inspect_err(|_| _ = self.found.fetch_add(keys, Ordering::Relaxed));
            let WorkResponse { done, found, failures, moved_to, next, clock } = answer?;
            if keys > 0 && matches!(fold.select, Select::Erasable { .. }) {
                let mut reaps_until = self.reaps_until.lock();
                *reaps_until = Stamp(clock).max(*reaps_until);
            }
            self.found.fetch_add(found as usize, Ordering::Relaxed);
            self.progress.lock().add(Wire::from_wire(done)?);
            failures
                .into_iter()
                .for_each(|(member, error)| self.missed(&member.into(), error.into()));
            if let Some(lane) = moved_to {
                from = Wire::from_wire(lane)?;
                self.edit_cursor(|cursor| drop(cursor.lanes.insert(name.clone(), from.clone())));
            }
            if next.is_none() {
                return Ok(());
            }
            page = next;
        }
    }

    /// The sweeper in a store's own process or, if there is none, one of the others.
    fn sweeper_of(&self, store: &Name) -> Name {
        let (node, view) = (&self.node, self.node.view());
        let sweepers = || view.topology.with_role(Role::Sweeper);
        let beside = sweepers().find(|name| *name == store && node.is_serving(name));
        let any = || node.responsible(sweepers(), encoding::subject(store));
        beside.or_else(any).unwrap_or(&node.name).clone()
    }

    /// A job is not done while a loss of power could undo it.
    async fn make_durable(&self, view: &View) {
        for name in view.topology.storage_nodes() {
            let epoch = view.topology.stores.get(name).map(|store| store.epoch);
            match self.node.replicas().attest(name, view).await {
                Ok(answer) if Some(answer.epoch) == epoch => {}
                Ok(_) => {
                    self.missed(name, Reason::Conflict.because("it restarted during the round"))
                }
                Err(error) => self.missed(name, error),
            }
        }
    }
}
