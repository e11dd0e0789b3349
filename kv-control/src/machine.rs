//! The state machine as openraft drives it. It lives in memory: a restart loads the last
//! snapshot and replays the log.

use std::io;
use std::sync::Arc;

use futures::{Stream, TryStreamExt};
use kv_core::control::{Applied, State};
use kv_core::{Result, View};
use kv_store::{Db, Flow};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias::{
    EntryOf, LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf,
};
use openraft::{EntryPayload, OptionalSend, RaftSnapshotBuilder, Snapshot, StoredMembership};
use parking_lot::Mutex;

use crate::Types;
use crate::log_store::{LOG, LogStore, indexes};

type Stored = (SnapshotMetaOf<Types>, State);

#[derive(Clone)]
pub(crate) struct Machine {
    log: LogStore,
    current: Arc<Mutex<Stored>>,
    publish: Arc<dyn Fn(View) + Send + Sync>,
}

/// The state that a store's whole log leads to, committed or not.
pub(crate) fn replay(db: &Db) -> Result<State> {
    let (meta, mut state): Stored = db.meta("snapshot")?.unwrap_or_default();
    db.scan(&[LOG], &indexes(meta.last_log_id.map_or(0, |id| id.index + 1)..), |_, entry| {
        let entry: EntryOf<Types> = Db::parse_json(entry)?;
        if let EntryPayload::Normal(proposal) = entry.payload {
            // A command that fails changes nothing, and its proposer was told at the time.
            state.apply(entry.log_id.index, proposal).ok();
        }
        Ok(Flow::Continue)
    })?;
    Ok(state)
}

impl Machine {
    pub fn open(log: LogStore, publish: Arc<dyn Fn(View) + Send + Sync>) -> Result<Self> {
        let current: Stored = log.db.meta("snapshot")?.unwrap_or_default();
        publish(current.1.view.clone());
        Ok(Self { log, current: Arc::new(Mutex::new(current)), publish })
    }

    pub fn read<T>(&self, read: impl FnOnce(&State) -> T) -> T {
        read(&self.current.lock().1)
    }

    /// Stores a snapshot, unless a later one was stored meanwhile.
    async fn save(&self, snapshot: Stored) -> io::Result<()> {
        static SAVING: Mutex<()> = Mutex::new(());
        self.log
            .with_db(move |db| {
                let _alone = SAVING.lock();
                let saved: Option<Option<LogIdOf<Types>>> = db.meta("snapshot id")?;
                if saved.flatten() > snapshot.0.last_log_id {
                    return Ok(());
                }
                let mut batch = db.batch();
                batch.set_meta("snapshot id", &snapshot.0.last_log_id);
                batch.set_meta("snapshot", &snapshot);
                batch.commit()?;
                db.sync()?;
                // So little is written that memtables would otherwise hold the logs for weeks.
                db.flush()
            })
            .await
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
            let (meta, state) = &mut *self.current.lock();
            meta.last_log_id = Some(entry.log_id);
            let result = match entry.payload {
                EntryPayload::Normal(proposal) => state.apply(entry.log_id.index, proposal),
                EntryPayload::Membership(membership) => {
                    meta.last_membership = StoredMembership::new(meta.last_log_id, membership);
                    Ok(Applied::Done)
                }
                EntryPayload::Blank => Ok(Applied::Done),
            };
            (self.publish)(state.view.clone());
            if let Some(responder) = responder {
                responder.send(result);
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn install_snapshot(
        &mut self,
        meta: &SnapshotMetaOf<Types>,
        state: State,
    ) -> io::Result<()> {
        self.save((meta.clone(), state.clone())).await?;
        (self.publish)(state.view.clone());
        *self.current.lock() = (meta.clone(), state);
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, State>>> {
        let stored: Option<Stored> = self.log.with_db(|db| db.meta("snapshot")).await?;
        Ok(stored.map(|(meta, snapshot)| Snapshot { meta, snapshot }))
    }
}
