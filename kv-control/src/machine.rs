//! The state machine as openraft drives it. It lives in memory: a restart loads the last
//! snapshot and replays the log.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::future::OptionFuture;
use futures::{Stream, TryStreamExt};
use kv_core::cluster::audit::Event;
use kv_core::control::{Applied, State};
use kv_core::{Result, View};
use kv_store::{Db, Flow};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias::{
    EntryOf, LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf,
};
use openraft::{EntryPayload, OptionalSend, RaftSnapshotBuilder, Snapshot, StoredMembership};
use parking_lot::Mutex;

use crate::commands::{LOG, Stored, Write, indexes};
use crate::log_store::LogStore;
use crate::types::Types;

#[derive(Clone)]
pub(crate) struct Machine {
    log: LogStore,
    current: Arc<Mutex<Stored>>,
    /// The version of the state in the latest snapshot.
    snapshotted: u64,
    /// Whether a scrub waits for a snapshot.
    pub is_wanted: Arc<AtomicBool>,
    publish: Arc<dyn Fn(View) + Send + Sync>,
}

/// The state that a store's whole log leads to, committed or not, and the events since its snapshot.
pub(crate) fn replay(db: &Db) -> Result<(State, Vec<Event>)> {
    let ((meta, mut state), mut events): (Stored, _) =
        (db.meta("snapshot")?.unwrap_or_default(), Vec::new());
    db.scan(&[LOG], &indexes(meta.last_log_id.map_or(0, |id| id.index + 1)..), |_, entry| {
        let entry: EntryOf<Types> = Db::parse_json(entry)?;
        if let EntryPayload::Normal(proposal) = entry.payload {
            // A command that fails changes nothing, and its proposer was told at the time.
            state.apply_recording(entry.log_id.index, proposal, &mut events).ok();
        }
        Ok(Flow::Continue)
    })?;
    Ok((state, events))
}

impl Machine {
    pub fn open(log: LogStore, publish: Arc<dyn Fn(View) + Send + Sync>) -> Result<Self> {
        let current: Stored = log.db.meta("snapshot")?.unwrap_or_default();
        publish(current.1.view.clone());
        let snapshotted = current.1.view.version;
        Ok(Self {
            log,
            current: Arc::new(Mutex::new(current)),
            snapshotted,
            is_wanted: Arc::default(),
            publish,
        })
    }

    pub fn read<T>(&self, read: impl FnOnce(&State) -> T) -> T {
        read(&self.current.lock().1)
    }

    pub fn last_applied(&self) -> Option<u64> {
        self.current.lock().0.last_log_id.map(|id| id.index)
    }

    /// The entry's events are queued for the store before anyone can see its state.
    fn apply_entry(
        &self,
        entry: EntryOf<Types>,
    ) -> (Result<Applied>, Option<impl Future<Output = Result<()>> + use<>>) {
        let (meta, state) = &mut *self.current.lock();
        meta.last_log_id = Some(entry.log_id);
        let (mut events, start) = (Vec::new(), state.trail.span.start.sequence);
        let mut leaves_names = false;
        let result = match entry.payload {
            EntryPayload::Normal(proposal) => {
                leaves_names = proposal.command.may_name_keys();
                let applied = state.apply_recording(entry.log_id.index, proposal, &mut events);
                leaves_names |= state.view.last_ending == Some(entry.log_id.index);
                applied
            }
            EntryPayload::Membership(membership) => {
                meta.last_membership = StoredMembership::new(meta.last_log_id, membership);
                Ok(Applied::Done)
            }
            EntryPayload::Blank => Ok(Applied::Done),
        };
        let trimmed = Some(state.trail.span.start.sequence).filter(|now| *now != start);
        let stored = (leaves_names || !events.is_empty())
            .then(|| self.log.owner.ask(Write::Applied { events, trimmed, leaves_names }));
        (self.publish)(state.view.clone());
        (result, stored)
    }

    /// Stores a snapshot, unless a later one was stored meanwhile.
    async fn save(&self, snapshot: Stored) -> io::Result<()> {
        self.log.write(Write::Snapshot(Box::new(snapshot))).await?;
        // So little is written that memtables would otherwise hold the logs for weeks.
        self.log.owner.chore(Db::flush).await.map_err(io::Error::other)
    }
}

impl RaftSnapshotBuilder<Types> for Machine {
    type SnapshotData = State;

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, State>> {
        let (meta, snapshot) = self.current.lock().clone();
        self.save((meta.clone(), snapshot.clone())).await?;
        Ok(Snapshot { meta, snapshot })
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = State;
    type SnapshotBuilder = Self;

    async fn applied_state(
        &mut self,
    ) -> io::Result<(Option<LogIdOf<Types>>, StoredMembershipOf<Types>)> {
        let meta = &self.current.lock().0;
        Ok((meta.last_log_id, meta.last_membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + OptionalSend,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            let (result, stored) = self.apply_entry(entry);
            if let Some(responder) = responder {
                responder.send(result);
            }
            OptionFuture::from(stored).await.transpose().map_err(io::Error::other)?;
        }
        Ok(())
    }

    async fn try_create_snapshot_builder(&mut self, force: bool) -> Option<Self> {
        let state = &self.current.lock().1;
        let entries = state.view.version.saturating_sub(self.snapshotted);
        let is_wanted = self.is_wanted.swap(false, Ordering::Relaxed);
        if !force && !is_wanted && !state.is_worth_a_snapshot(entries) {
            return None;
        }
        self.snapshotted = state.view.version;
        Some(self.clone())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn install_snapshot(
        &mut self,
        meta: &SnapshotMetaOf<Types>,
        state: State,
    ) -> io::Result<()> {
        let trimmed = Some(state.trail.span.start.sequence);
        self.log.write(Write::Applied { events: Vec::new(), trimmed, leaves_names: true }).await?;
        self.save((meta.clone(), state.clone())).await?;
        (self.publish)(state.view.clone());
        self.snapshotted = state.view.version;
        *self.current.lock() = (meta.clone(), state);
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, State>>> {
        let stored: Option<Stored> = self.log.with_db(|db| db.meta("snapshot")).await?;
        Ok(stored.map(|(meta, snapshot)| Snapshot { meta, snapshot }))
    }
}

#[cfg(test)]
mod tests {
    use openraft::StorageError;
    use openraft::testing::log::{StoreBuilder, Suite};
    use tempfile::TempDir;

    use super::*;

    struct Builder;

    #[expect(clippy::disallowed_methods, reason = "the suite is for the real engine")]
    impl StoreBuilder<Types, LogStore, Machine, TempDir> for Builder {
        async fn build(&self) -> Result<(TempDir, LogStore, Machine), StorageError<Types>> {
            let dir = TempDir::new().unwrap();
            let log = LogStore::open(
                &kv_store::LocalDisk::shared(16 << 20, false),
                dir.path(),
                &"n1".into(),
                1,
                Default::default(),
            )
            .unwrap();
            let machine = Machine::open(log.clone(), Arc::new(|_| {})).unwrap();
            Ok((dir, log, machine))
        }
    }

    #[tokio::test]
    async fn passes_the_openraft_suite() {
        Suite::test_all(Builder).await.unwrap();
    }
}
