//! The Raft log and vote, as openraft uses them.

use std::fmt::Debug;
use std::io;
use std::ops::RangeBounds;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use kv_cluster::Fsync;
use kv_core::control::IfRestored;
use kv_core::{Name, Result};
use kv_store::{Batch, Db, Disk, FamilySpec, Flow, LogDamage, META, Owner};
use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::type_config::alias::{EntryOf, LogIdOf, VoteOf};
use openraft::{LogState, OptionalSend, RaftLogReader};
use tokio::time::Instant;

use crate::commands::{AUDIT, LOG, Snapshotted, Write, indexes};
use crate::types::Types;

#[derive(Clone)]
pub(crate) struct LogStore {
    pub db: Arc<Db>,
    pub owner: Arc<Owner<Snapshotted>>,
    member: Name,
    /// Made with the store, so an id never outlives its log.
    pub raft_id: u64,
    /// The length of the log as last fsynced.
    durable: Arc<AtomicU64>,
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
    /// `new_id` is for a store that has none yet.
    pub fn open(
        disk: &Arc<dyn Disk>,
        path: &Path,
        member: &Name,
        new_id: u64,
        if_restored: IfRestored,
    ) -> Result<Self> {
        // A lone member has nobody to tell it that committed entries are missing.
        let keeps = if_restored == IfRestored::Keep;
        let damage = if keeps { LogDamage::LosesTheRest } else { LogDamage::IsCorruption };
        let (mut db, mut batch) =
            (Db::open(disk, path, &[LOG, AUDIT].map(FamilySpec::named), damage)?, Batch::default());
        db.check_files()?;
        if !keeps {
            // Or a member that cannot give its log to another would count towards the majority.
            [LOG, AUDIT, META].into_iter().try_for_each(|family| db.check_blocks(family))?;
        }
        let raft_id = db.meta("raft id")?.unwrap_or(new_id);
        batch.set_meta("raft id", &raft_id);
        db.prepare(&batch)?;
        let last = log_state(&db)?.last_log_id.map_or(0, |id| id.index + 1);
        let db = Arc::new(db);
        let owner = Owner::start(&db, Snapshotted(db.meta("snapshot id")?.flatten()))?;
        Ok(Self {
            db,
            owner,
            member: member.clone(),
            raft_id,
            durable: Arc::new(AtomicU64::new(last)),
        })
    }

    pub fn durable_len(&self) -> u64 {
        self.durable.load(Ordering::Relaxed)
    }

    pub async fn with_db<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Db) -> Result<T> + Send + 'static,
    ) -> io::Result<T> {
        self.owner.read(work).await.map_err(io::Error::other)
    }

    pub async fn write(&self, write: Write) -> io::Result<()> {
        self.owner.ask(write).await.map_err(io::Error::other)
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
        let asked = Instant::now();
        self.write(Write::Vote(*vote))
            .await
            .inspect(|()| Fsync::RaftVote.relied_on(&self.member, asked))
    }

    async fn save_committed(&mut self, committed: Option<LogIdOf<Types>>) -> io::Result<()> {
        self.write(Write::Committed(committed)).await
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
        let asked = Instant::now();
        self.write(Write::Append(entries)).await?;
        Fsync::RaftLog.relied_on(&self.member, asked);
        self.durable.fetch_max(len, Ordering::Relaxed);
        callback.io_completed(Ok(()));
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        let kept = last.map_or(0, |id| id.index + 1);
        self.durable.fetch_min(kept, Ordering::Relaxed);
        self.write(Write::Truncate(kept)).await
    }

    async fn purge(&mut self, up_to: LogIdOf<Types>) -> io::Result<()> {
        self.write(Write::Purge(up_to)).await
    }
}

#[cfg(test)]
#[expect(clippy::disallowed_methods, reason = "it damages a file of the real engine")]
mod tests {
    use openraft::testing::blank_ent;

    use super::*;

    #[tokio::test]
    async fn damage_to_old_entries_is_found_as_the_store_opens() {
        let dir = tempfile::TempDir::new().unwrap();
        let disk = kv_store::LocalDisk::shared(16 << 20, false);
        let open = |if_restored| LogStore::open(&disk, dir.path(), &"n1".into(), 1, if_restored);
        let log = open(IfRestored::default()).unwrap();
        let entries = (0..5000).map(|index| blank_ent::<Types>(1, 1, index));
        log.write(Write::Append(entries.collect())).await.unwrap();
        log.owner.chore(Db::flush).await.unwrap();
        log.owner.close().await.unwrap();
        drop(log);

        let files = std::fs::read_dir(dir.path()).unwrap().map(|file| file.unwrap().path());
        let tables = files.filter(|path| path.extension() == Some("sst".as_ref()));
        let table = tables.max_by_key(|path| path.metadata().unwrap().len()).unwrap();
        let mut bytes = std::fs::read(&table).unwrap();
        bytes[12] ^= 1;
        std::fs::write(table, bytes).unwrap();

        assert_eq!(open(IfRestored::default()).err().unwrap().reason, kv_core::Reason::Corrupt);
        assert_eq!(open(IfRestored::Keep).unwrap().durable_len(), 5000);
    }
}
