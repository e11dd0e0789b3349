//! The Raft log and vote, in RocksDB.

use std::fmt::Debug;
use std::io;
use std::ops::{Bound, RangeBounds};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use kv_core::Result;
use kv_core::keys::KeyRange;
use kv_store::{Budget, Db, Family, FamilySpec, Flow, LogDamage, on_disk};
use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::type_config::alias::{EntryOf, LogIdOf, VoteOf};
use openraft::{LogState, OptionalSend, RaftLogReader};

use crate::Types;

pub const LOG: Family = "log";

#[derive(Clone)]
pub(crate) struct LogStore {
    pub db: Arc<Db>,
    /// Made with the store, so an id never outlives its log.
    pub raft_id: u64,
    /// The length of the log as last fsynced.
    durable: Arc<AtomicU64>,
}

pub fn indexes(range: impl RangeBounds<u64>) -> KeyRange {
    let start = match range.start_bound() {
        Bound::Included(&index) => index,
        Bound::Excluded(&index) => index.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&index) => index.saturating_add(1),
        Bound::Excluded(&index) => index,
        Bound::Unbounded => u64::MAX,
    };
    start.to_be_bytes().to_vec()..end.to_be_bytes().to_vec()
}

fn log_state(db: &Db) -> Result<LogState<Types>> {
    let last_purged_log_id: Option<LogIdOf<Types>> = db.meta("purged")?;
    let last = db.last(LOG, &indexes(..))?;
    let last = last.map(|(_, entry)| Db::parse_json::<EntryOf<Types>>(&entry)).transpose()?;
    Ok(LogState {
        last_log_id: last.map(|entry| entry.log_id).or(last_purged_log_id),
        last_purged_log_id,
    })
}

impl LogStore {
    pub fn open(
        path: &Path,
        budget: &Budget,
        if_restored: kv_core::control::IfRestored,
    ) -> Result<Self> {
        // A lone member has nobody to tell it that committed entries are missing.
        let keeps = if_restored == kv_core::control::IfRestored::Keep;
        let damage = if keeps { LogDamage::LosesTheRest } else { LogDamage::IsCorruption };
        let db = Db::open(path, budget, &[FamilySpec::named(LOG)], damage)?;
        let raft_id = db.meta("raft id")?.unwrap_or_else(rand::random);
        db.set_meta("raft id", &raft_id)?;
        db.sync()?;
        let last = log_state(&db)?.last_log_id.map_or(0, |id| id.index + 1);
        Ok(Self { db: Arc::new(db), raft_id, durable: Arc::new(AtomicU64::new(last)) })
    }

    pub fn durable_len(&self) -> u64 {
        self.durable.load(Ordering::Relaxed)
    }

    pub async fn with_db<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Db) -> Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let db = self.db.clone();
        on_disk(move || work(&db)).await.map_err(io::Error::other)
    }
}

impl RaftLogReader<Types> for LogStore {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + OptionalSend>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<EntryOf<Types>>> {
        let range = indexes(range);
        self.with_db(move |db| {
            let mut entries = Vec::new();
            db.scan(&[LOG], &range, |_, entry| {
                entries.push(Db::parse_json(entry)?);
                Ok(Flow::Continue)
            })?;
            Ok(entries)
        })
        .await
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
        self.with_db(|db| db.meta("vote")).await
    }
}

impl RaftLogStorage<Types> for LogStore {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        self.with_db(log_state).await
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        let vote = *vote;
        self.with_db(move |db| db.set_meta("vote", &vote).and_then(|()| db.sync())).await
    }

    async fn save_committed(&mut self, committed: Option<LogIdOf<Types>>) -> io::Result<()> {
        self.with_db(move |db| db.set_meta("committed", &committed)).await
    }

    async fn read_committed(&mut self) -> io::Result<Option<LogIdOf<Types>>> {
        Ok(self.with_db(|db| db.meta("committed")).await?.flatten())
    }

    async fn append<I>(&mut self, entries: I, callback: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = EntryOf<Types>> + OptionalSend,
    {
        let entries: Vec<_> = entries.into_iter().collect();
        let len = entries.last().map_or(0, |entry| entry.log_id.index + 1);
        self.with_db(move |db| {
            let mut batch = db.batch();
            for entry in &entries {
                batch.put_json(LOG, &entry.log_id.index.to_be_bytes(), entry);
            }
            batch.commit()?;
            db.sync()
        })
        .await?;
        self.durable.fetch_max(len, Ordering::Relaxed);
        callback.io_completed(Ok(()));
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        let kept = last.map_or(0, |id| id.index + 1);
        self.durable.fetch_min(kept, Ordering::Relaxed);
        self.with_db(move |db| {
            let mut batch = db.batch();
            batch.delete_range(LOG, &indexes(kept..));
            batch.commit()?;
            db.sync()
        })
        .await
    }

    async fn purge(&mut self, up_to: LogIdOf<Types>) -> io::Result<()> {
        self.with_db(move |db| {
            let mut batch = db.batch();
            batch.set_meta("purged", &up_to);
            batch.delete_range(LOG, &indexes(..=up_to.index));
            batch.commit()
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use openraft::StorageError;
    use openraft::testing::log::{StoreBuilder, Suite};
    use tempfile::TempDir;

    use super::*;
    use crate::machine::Machine;

    struct Builder;

    impl StoreBuilder<Types, LogStore, Machine, TempDir> for Builder {
        async fn build(&self) -> Result<(TempDir, LogStore, Machine), StorageError<Types>> {
            let dir = TempDir::new().unwrap();
            let log =
                LogStore::open(dir.path(), &Budget::new(16 << 20), Default::default()).unwrap();
            let machine = Machine::open(log.clone(), Arc::new(|_| {})).unwrap();
            Ok((dir, log, machine))
        }
    }

    #[tokio::test]
    async fn passes_the_openraft_suite() {
        Suite::test_all(Builder).await.unwrap();
    }
}
