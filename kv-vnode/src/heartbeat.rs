//! The store's heartbeat: once a second it advances its closed and shared times, fsyncs them with
//! its clock, and only then publishes them. A crash is therefore never taken for a restore.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;
use std::time::Duration;

use kv_cluster::{Fsync, Worker};
use kv_core::Result;
use kv_core::cluster::report::StoreReport;
use kv_core::replication::reap;
use kv_store::{Batch, Command, Queue};
use tokio::time::Instant;

use crate::handle::Handle;
use crate::state::{State, types_with_tombstones};
use crate::store::IN_FLIGHT;

const INTERVAL: Duration = Duration::from_secs(1);
/// Looking for tombstones is slow just after a reap, so it is done on every few beats only.
const BEATS_PER_LOOK: u32 = 5;

pub struct Heartbeat {
    handle: Handle,
    beats: u32,
}

impl Worker for Heartbeat {
    const NAME: &'static str = "heartbeat";

    async fn step(&mut self) -> Result<Duration> {
        self.beat().await.map(|()| INTERVAL)
    }
}

impl Heartbeat {
    pub fn new(handle: Handle) -> Self {
        Self { handle, beats: 0 }
    }

    pub async fn beat(&mut self) -> Result<()> {
        self.beats = self.beats.wrapping_add(1);
        let (handle, node) = (&self.handle, &self.handle.store.node);
        handle.read(|store| store.check_faults().and_then(|()| store.check_disk())).await?;
        handle.follow_rewind().await?;
        if self.beats.is_multiple_of(BEATS_PER_LOOK) {
            self.forget_reaped_types().await?;
        }
        let asked = Instant::now();
        // Among the clients', as no amount of background work may hold the cluster's times up.
        let marked = handle.owner.submit(Queue::Clients, AdvanceMarks).await?;
        Fsync::Marks.relied_on(&node.name, asked);
        node.edit_report(|report| {
            let is_open = report.store.as_ref().is_some_and(|store| store.is_open);
            report.store = Some(StoreReport { is_open, ..marked });
        });
        Ok(())
    }

    /// A type that gets a tombstone during the look adds itself again.
    async fn forget_reaped_types(&self) -> Result<()> {
        if !self.handle.owner.submit(Queue::Clients, DoubtTypes).await? {
            return Ok(());
        }
        let found = self.handle.read(|store| types_with_tombstones(&store.db)).await?;
        self.handle.owner.submit(Queue::Clients, ListTypes(found)).await
    }
}

/// Says whether there is any to look for.
struct DoubtTypes;

impl Command<State> for DoubtTypes {
    type Reply = bool;

    fn apply(self, state: &mut State, _: &mut Batch) -> Result<bool> {
        state.doubted_types.append(&mut state.types_with_tombstones);
        Ok(!state.doubted_types.is_empty())
    }
}

struct ListTypes(BTreeSet<String>);

impl Command<State> for ListTypes {
    type Reply = ();

    fn apply(self, state: &mut State, _: &mut Batch) -> Result<()> {
        state.types_with_tombstones.extend(self.0);
        state.doubted_types.clear();
        Ok(())
    }
}

/// Also trims the log, and saves whatever is otherwise kept in memory.
struct AdvanceMarks;

impl Command<State> for AdvanceMarks {
    type Reply = StoreReport;

    fn must_sync(&self) -> bool {
        Fsync::Marks.is_made()
    }

    fn apply(self, state: &mut State, batch: &mut Batch) -> Result<StoreReport> {
        let store = state.store.clone();
        let (node, now, hints) = (&store.node, store.node.clock.now()?, state.hints.oldest());
        let State { marks, notes, .. } = state;
        marks.closed =
            reap::close(marks.closed, hints.values().copied().min(), now.minus(store.trail()));
        debug_assert!(
            hints.values().all(|oldest| marks.closed < *oldest)
                || node.view().topology.rewind.is_some(),
            "the closed time lies below every hint"
        );
        marks.share(state.hints.since().min(notes.since()), store.trail());
        let marks = state.mark(batch)?;

        let State { outboxes, log, notes, ledgers, .. } = state;
        let (bytes_max, noted_from) = (store.settings.log_bytes_max, notes.offset(log.end()));
        outboxes.trim(&node.view(), log, batch, bytes_max, noted_from, marks.durable);
        let overdue = marks.durable.minus(IN_FLIGHT);
        notes.write_down_while(batch, |note| note.noted_at < overdue || note.offset < log.start());
        notes.save(batch, log.end());
        ledgers.save(batch);

        let notes = notes.owed(now.minus(node.clock.uptime()));
        node.metrics.log_bytes.set(log.bytes() as i64);
        node.metrics.hinted_members.set(hints.len() as i64);
        node.metrics.owed_members.set(notes.len() as i64);
        Ok(StoreReport {
            id: store.id,
            epoch: store.epoch,
            is_open: false,
            marks,
            hints,
            notes,
            rewind_version: store.rewind_version.load(Ordering::Acquire),
            backlogs: outboxes.backlogs(log),
            types_with_tombstones: &state.types_with_tombstones | &state.doubted_types,
        })
    }
}
