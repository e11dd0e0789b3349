//! One round of a job: every primary is scanned, and each page is acted on at all primaries.
//!
//! The first primaries find nearly everything. The later ranks find only what those had missed,
//! since the rest is gone by then. A scan runs one page ahead of the work, so memory does not
//! depend on the size of the job, and a cursor moves only when its page is done.

use std::collections::HashSet;

use futures::future::join;
use futures::stream::{self, StreamExt};
use kv_core::cluster::job::{Cursor, Task};
use kv_core::layout::ring::Partition;
use kv_core::policy::scope::Scope;
use kv_core::records::encoding;
use kv_core::scans::filter::Filter;
use kv_core::scans::fold::{Fold, Output, Position, Select};
use kv_core::{Error, Name, Reason, Result, View};
use kv_replicas::HasReplicas;

use crate::run::Run;

const PAGE_KEYS: usize = 512;
/// A reap costs an fsync on each primary and a Raft entry, however many tombstones it takes.
pub const REAP_PAGE_KEYS: usize = 4096;
const LANES_AT_ONCE: usize = 4;
/// A Touch moves a key on in the order of time, so a scan can meet it again before its erasure
/// shows. A scan remembers this many versions, to count each once.
const MET_MAX: usize = 16_384;

impl Run {
    /// Returns whether the round left nothing out. It cannot have, unless `may_be_last`.
    pub async fn round(&self, may_be_last: bool) -> Result<bool> {
        let view = self.node.view();
        let scope = &self.spec.filter.scope;
        let parts = view.catalog.parts(scope)?;
        let replicas = view.ring().replicas(view.catalog.bucket_type(&scope.bucket_type)?.n_val());
        // What is sent to a peer is read from all primaries anyway, and is still there afterwards.
        let ranks = if self.spec.task == Task::Replicate { 1 } else { replicas };
        let layout = encoding::subject(&(view.topology.changed_at, &parts));
        let resumed = self.progress.lock().cursor.take().filter(|cursor| cursor.layout == layout);
        let mut cursor = resumed.unwrap_or(Cursor { layout, ..Cursor::default() });
        cursor.partial |= !may_be_last;
        self.progress.lock().cursor = Some(cursor.clone());

        for (part, fold) in self.folds(&view, &parts).into_iter().enumerate().skip(cursor.part) {
            for rank in (if part == cursor.part { cursor.rank } else { 0 })..ranks {
                self.edit_cursor(|cursor| {
                    if (cursor.part, cursor.rank) != (part, rank) {
                        (cursor.part, cursor.rank, cursor.lanes) = (part, rank, Default::default());
                    }
                });
                let lane = |(name, partitions)| self.lane(name, partitions, &fold, rank);
                let lanes: Vec<_> = view.ring().rank(rank).into_iter().map(lane).collect();
                stream::iter(lanes).buffer_unordered(LANES_AT_ONCE).collect::<()>().await;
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

    /// What a round scans for, in order: each selection over each part of the scope.
    fn folds(&self, view: &View, parts: &[Scope]) -> Vec<Fold> {
        let (spec, mut filter) = (&self.spec, self.spec.filter.clone());
        let (selects, page_keys) = match spec.task {
            Task::Erase { purge } => {
                (vec![Select::Erasable { start: spec.start, hidden_too: purge }], PAGE_KEYS)
            }
            Task::Repair => (vec![Select::Stored], PAGE_KEYS),
            Task::Transfer | Task::Backup => (Vec::new(), PAGE_KEYS),
            Task::Replicate => (vec![Select::Stored, Select::Tombstones], PAGE_KEYS),
            Task::SweepExpired => (vec![Select::Expired { cuts: false }], PAGE_KEYS),
            Task::Apply { .. } | Task::Drop => (vec![Select::Expired { cuts: true }], PAGE_KEYS),
            Task::Reap | Task::SweepTombstones => {
                filter.modified_before = Some(filter.times().end.min(spec.start.next()));
                let settled = self.node.settled_with_peers(view, &filter.scope.bucket_type);
                (vec![Select::Reapable { settled }], REAP_PAGE_KEYS)
            }
        };
        let (output, now) = (Output::Heads(self.pace.page_keys(page_keys)), spec.start);
        let fold = |select: &Select, part: &Scope| {
            let filter = Filter { scope: part.clone(), ..filter.clone() };
            Fold { filter, select: select.clone(), output: output.clone(), now }
        };
        selects.iter().flat_map(|select| parts.iter().map(move |part| fold(select, part))).collect()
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
        from: Option<Position>,
        rank: usize,
    ) -> Result<()> {
        let mut page =
            self.node.replicas().fold_page(name, fold, partitions, from.as_ref()).await?;
        let mut met = HashSet::new();
        loop {
            if met.len() > MET_MAX {
                met.clear();
            }
            page.heads.retain(|(address, head)| {
                met.insert(encoding::subject(&(address.joined(), &head.vector)))
            });
            let ahead = async {
                let next = page.next.as_ref()?;
                Some(self.node.replicas().fold_page(name, fold, partitions, Some(next)).await)
            };
            let (ahead, worked) = join(ahead, self.work_on(&page, rank)).await;
            worked?;
            self.edit_cursor(|cursor| drop(cursor.lanes.insert(name.clone(), page.next.clone())));
            let Some(next) = ahead else { return Ok(()) };
            page = next?;
        }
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
