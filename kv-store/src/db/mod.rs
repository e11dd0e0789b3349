//! One RocksDB. Every method blocks, so call them through [`on_disk`].

mod compaction;

use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use kv_core::encoding::{FORMAT, is_readable};
use kv_core::keys::KeyRange;
use kv_core::{Error, Reason, Result, ensure};
use rocksdb::checkpoint::Checkpoint;
use rocksdb::{
    ColumnFamily, ColumnFamilyDescriptor, DB, DBRawIterator, ErrorKind, ReadOptions, WriteBatch,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Budget, FamilySpec};

/// The name of a column family.
pub type Family = &'static str;

/// Where each store keeps its few settings, as JSON.
const META: Family = rocksdb::DEFAULT_COLUMN_FAMILY_NAME;

/// Runs blocking work on a disk thread: a write stall must never hold up a tokio worker. The
/// work goes on if its caller gives up, so it takes its own locks.
pub async fn on_disk<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let stopped = |error| Reason::Internal.because(format!("a disk thread stopped: {error}"));
    let uncounted = || {
        // Each thread otherwise counts every comparison, for statistics that nothing reads.
        rocksdb::perf::set_perf_stats(rocksdb::PerfStatsLevel::Disable);
        work()
    };
    tokio::task::spawn_blocking(uncounted).await.map_err(stopped)?
}

fn failed(error: rocksdb::Error) -> Error {
    let reason =
        if error.kind() == ErrorKind::Corruption { Reason::Corrupt } else { Reason::Internal };
    reason.because(format!("storage failed: {error}"))
}

/// Whether a scan goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Continue,
    Stop,
}

pub struct Db {
    db: DB,
    families: Vec<Family>,
    fault: OnceLock<Error>,
    is_closed: AtomicBool,
}

/// A file that marks a store as corrupt, so that it is replaced at the next start.
const CONDEMNED: &str = "CORRUPT";

/// Lets a store that was marked as corrupt be opened all the same.
pub fn pardon(path: &Path) -> Result<()> {
    crate::files::remove(path, CONDEMNED).map_err(|error| io_failed(path, &error))
}

/// Removes a store, if it is there.
pub fn remove_dir(path: &Path) -> Result<()> {
    if path.exists() {
        std::fs::remove_dir_all(path).map_err(|error| io_failed(path, &error))
    } else {
        Ok(())
    }
}

fn io_failed(path: &Path, error: &std::io::Error) -> Error {
    Reason::Internal.because(format!("cannot change {}: {error}", path.display()))
}

impl Db {
    pub fn open(
        path: &Path,
        budget: &Budget,
        specs: &[FamilySpec],
        damage: crate::LogDamage,
    ) -> Result<Self> {
        ensure!(
            !path.join(CONDEMNED).exists(),
            Corrupt,
            "{} was found to be corrupt",
            path.display()
        );
        let meta = [FamilySpec::named(META)];
        let specs = || specs.iter().chain(&meta);
        let families =
            specs().map(|spec| ColumnFamilyDescriptor::new(spec.name, budget.family_options(spec)));
        let db =
            DB::open_cf_descriptors(&budget.db_options(damage).map_err(failed)?, path, families)
                .map_err(|error| {
                    failed(error).and(&format!("it was opening {}", path.display()))
                })?;
        let families = specs().map(|spec| spec.name).collect();
        Ok(Self { db, families, fault: OnceLock::new(), is_closed: AtomicBool::new(false) })
    }

    /// Opens a store without changing any of its files, and refuses one that has lost a part.
    pub fn inspect(path: &Path, families: &[Family]) -> Result<Self> {
        let mut options = rocksdb::Options::default();
        options.set_max_open_files(512);
        options.set_wal_recovery_mode(rocksdb::DBRecoveryMode::TolerateCorruptedTailRecords);
        let families = [families, &[META]].concat();
        let db = DB::open_cf_for_read_only(&options, path, &families, false).map_err(failed)?;
        Ok(Self { db, families, fault: OnceLock::new(), is_closed: AtomicBool::new(false) })
    }

    fn failed(&self, error: rocksdb::Error) -> Error {
        if error.kind() == ErrorKind::Corruption { self.broken(error) } else { failed(error) }
    }

    fn broken(&self, error: rocksdb::Error) -> Error {
        let error = failed(error);
        self.fault.get_or_init(|| error.clone());
        error
    }

    /// The first corruption or failed write. After either, RocksDB may take no write until it is
    /// opened again.
    pub fn fault(&self) -> Option<Error> {
        self.fault.get().cloned()
    }

    /// If corruption has been found, keeps the store from being opened again.
    pub fn condemn_if_corrupt(&self) -> Result<()> {
        match self.fault.get().filter(|fault| fault.reason == Reason::Corrupt) {
            Some(fault) => std::fs::write(self.path().join(CONDEMNED), &fault.message)
                .map_err(|error| io_failed(self.path(), &error)),
            None => Ok(()),
        }
    }

    pub fn path(&self) -> &Path {
        self.db.path()
    }

    fn handle(&self, family: Family) -> &ColumnFamily {
        self.db.cf_handle(family).expect("column families are fixed at open")
    }

    pub fn get(&self, family: Family, key: &[u8]) -> Result<Option<Bytes>> {
        self.get_with(family, key, |value| Ok(Bytes::copy_from_slice(value)))
    }

    /// Reads a value in place.
    pub fn get_with<T>(
        &self,
        family: Family,
        key: &[u8],
        read: impl FnOnce(&[u8]) -> Result<T>,
    ) -> Result<Option<T>> {
        let value =
            self.db.get_pinned_cf(self.handle(family), key).map_err(|error| self.failed(error))?;
        value.map(|value| read(&value)).transpose()
    }

    pub fn get_json<T: DeserializeOwned>(&self, family: Family, key: &[u8]) -> Result<Option<T>> {
        self.get_with(family, key, Self::parse_json)
    }

    pub fn parse_json<T: DeserializeOwned>(value: &[u8]) -> Result<T> {
        let Some((_, json)) =
            value.split_first().filter(|(format, _)| is_readable((**format).into()))
        else {
            return Err(Reason::Corrupt.because("a stored document has an unknown format"));
        };
        serde_json::from_slice(json).map_err(|error| {
            Reason::Corrupt.because(format!("a stored document is garbled: {error}"))
        })
    }

    pub fn meta<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.get_json(META, name.as_bytes())
    }

    pub fn set_meta(&self, name: &str, value: &impl Serialize) -> Result<()> {
        let mut batch = self.batch();
        batch.set_meta(name, value);
        batch.commit()
    }

    pub fn batch(&self) -> Batch<'_> {
        Batch { db: self, batch: WriteBatch::default() }
    }

    /// Makes every committed batch survive a loss of power.
    pub fn sync(&self) -> Result<()> {
        self.db.flush_wal(true).map_err(|error| self.broken(error))
    }

    /// Visits a range in order, as if the families were one.
    pub fn scan(
        &self,
        families: &[Family],
        range: &KeyRange,
        visit: impl FnMut(&[u8], &[u8]) -> Result<Flow>,
    ) -> Result<Flow> {
        self.scan_merged(families, std::slice::from_ref(range), 0, visit)
    }

    /// Visits several ranges at once, in the order of what follows each key's first `skip` bytes.
    pub fn scan_merged(
        &self,
        families: &[Family],
        ranges: &[KeyRange],
        skip: usize,
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<Flow>,
    ) -> Result<Flow> {
        // One snapshot, so that a record that moves between families is seen exactly once.
        let snapshot = (families.len() > 1).then(|| self.db.snapshot());
        let mut open = Vec::new();
        for range in ranges.iter().filter(|range| range.start < range.end) {
            for &family in families {
                let mut options = bounded(range);
                snapshot.iter().for_each(|snapshot| options.set_snapshot(snapshot));
                let mut iterator = self.db.raw_iterator_cf_opt(self.handle(family), options);
                iterator.seek_to_first();
                enqueue(&mut open, iterator, skip).map_err(|error| self.failed(error))?;
            }
        }
        while let Some(mut least) = open.pop() {
            if let Some((key, value)) = least.item()
                && visit(key, value)? == Flow::Stop
            {
                return Ok(Flow::Stop);
            }
            least.next();
            enqueue(&mut open, least, skip).map_err(|error| self.failed(error))?;
        }
        Ok(Flow::Continue)
    }

    pub fn first_key(&self, families: &[Family], range: &KeyRange) -> Result<Option<Vec<u8>>> {
        let mut first = None;
        self.scan(families, range, |key, _| {
            first = Some(key.to_vec());
            Ok(Flow::Stop)
        })?;
        Ok(first)
    }

    pub fn last(&self, family: Family, range: &KeyRange) -> Result<Option<(Vec<u8>, Vec<u8>)>> {
        let mut iterator = self.db.raw_iterator_cf_opt(self.handle(family), bounded(range));
        iterator.seek_to_last();
        iterator.status().map_err(|error| self.failed(error))?;
        Ok(iterator.item().map(|(key, value)| (key.to_vec(), value.to_vec())))
    }

    /// Writes a copy that can be opened, sharing files where it is on the same file system.
    pub fn checkpoint(&self, into: &Path) -> Result<()> {
        Checkpoint::new(&self.db)
            .and_then(|writer| writer.create_checkpoint(into))
            .map_err(|error| self.failed(error))
    }

    /// Roughly what a range takes in files.
    pub fn bytes_in(&self, family: Family, range: &KeyRange) -> u64 {
        let range = rocksdb::Range::new(&range.start, &range.end);
        self.db.get_approximate_sizes_cf(self.handle(family), &[range]).iter().sum()
    }

    /// Syncs, and ends background work so that the process can exit.
    pub fn close(&self) -> Result<()> {
        let synced = self.sync();
        self.is_closed.store(true, Ordering::Release);
        self.db.cancel_all_background_work(true);
        synced
    }
}

fn bounded(range: &KeyRange) -> ReadOptions {
    let mut options = ReadOptions::default();
    options.set_iterate_lower_bound(range.start.clone());
    options.set_iterate_upper_bound(range.end.clone());
    options
}

/// Keeps `open` sorted with the least key last, and drops an iterator that has ended.
fn enqueue<'a>(
    open: &mut Vec<DBRawIterator<'a>>,
    iterator: DBRawIterator<'a>,
    skip: usize,
) -> Result<(), rocksdb::Error> {
    let Some(key) = iterator.key() else { return iterator.status() };
    let at =
        open.partition_point(|other| other.key().and_then(|key| key.get(skip..)) > key.get(skip..));
    open.insert(at, iterator);
    Ok(())
}

/// Writes that are committed together or not at all.
pub struct Batch<'a> {
    db: &'a Db,
    batch: WriteBatch,
}

impl Batch<'_> {
    pub fn put(&mut self, family: Family, key: &[u8], value: &[u8]) {
        self.batch.put_cf(self.db.handle(family), key, value);
    }

    pub fn put_json(&mut self, family: Family, key: &[u8], value: &impl Serialize) {
        let mut bytes = vec![FORMAT];
        serde_json::to_writer(&mut bytes, value).expect("documents have only string keys");
        self.put(family, key, &bytes);
    }

    pub fn set_meta(&mut self, name: &str, value: &impl Serialize) {
        self.put_json(META, name.as_bytes(), value);
    }

    pub fn delete(&mut self, family: Family, key: &[u8]) {
        self.batch.delete_cf(self.db.handle(family), key);
    }

    pub fn delete_range(&mut self, family: Family, range: &KeyRange) {
        self.batch.delete_range_cf(self.db.handle(family), &range.start, &range.end);
    }

    /// Returns when the batch would survive a crash of the process.
    pub fn commit(self) -> Result<()> {
        if self.batch.is_empty() {
            Ok(())
        } else {
            self.db.db.write(self.batch).map_err(|error| self.db.broken(error))
        }
    }
}
