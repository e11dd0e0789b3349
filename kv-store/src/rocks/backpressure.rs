//! Tells a write that RocksDB holds back, for its flushes and compactions to catch up, from one that
//! waits for a disk that has stopped.
//!
//! 1. Each batch is first offered on condition that it need not wait.
//! 2. If it must, the time is noted, and it is offered again. RocksDB charges both tries, so slowed
//!    writes go at half of its 16 MiB a second.
//!
//! Invariant: no write is excused for longer than `BACKPRESSURE_PATIENCE`.

use std::time::Instant;

use kv_core::base::pace::BACKPRESSURE_PATIENCE;
use parking_lot::Mutex;
use rocksdb::{DB, ErrorKind, WriteBatch, WriteOptions};

pub struct Backpressure {
    at_once: WriteOptions,
    excused_until: Mutex<Option<Instant>>,
}

impl Backpressure {
    pub fn new() -> Self {
        let mut at_once = WriteOptions::default();
        at_once.set_no_slowdown(true);
        Self { at_once, excused_until: Mutex::new(None) }
    }

    pub fn write(&self, db: &DB, batch: impl Fn() -> WriteBatch) -> Result<(), rocksdb::Error> {
        match db.write_opt(batch(), &self.at_once) {
            Err(error) if error.kind() == ErrorKind::Incomplete => {}
            written => return written,
        }
        *self.excused_until.lock() = Some(Instant::now() + BACKPRESSURE_PATIENCE);
        let written = db.write(batch());
        *self.excused_until.lock() = None;
        written
    }

    pub fn excuses_a_write(&self, now: Instant) -> bool {
        Some(now) < *self.excused_until.lock()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::mpsc::{Sender, channel};
    use std::time::Duration;

    use kv_core::Result;
    use rocksdb::{CompactionDecision, Options};

    use super::*;
    use crate::engine::META;
    use crate::rocks::courtesy::Courtesy;
    use crate::rocks::handle::Rocks;
    use crate::{Batch, Command, Db, FamilySpec, LocalDisk, Owner, Queue, State};

    struct Nothing;
    impl State for Nothing {}

    struct Put;
    impl Command<Nothing> for Put {
        type Reply = ();

        fn apply(self, _: &mut Nothing, batch: &mut Batch) -> Result<()> {
            batch.put("f", b"key", b"held back");
            Ok(())
        }
    }

    /// A store that takes no write until the sender is dropped, since its compaction waits for that.
    fn stopped_store(dir: &tempfile::TempDir) -> (DB, Sender<()>) {
        let (mut options, (brake, released)) = (Options::default(), channel());
        options.create_if_missing(true);
        options.create_missing_column_families(true);
        let mut slow = options.clone();
        slow.set_level_zero_file_num_compaction_trigger(2);
        slow.set_level_zero_slowdown_writes_trigger(2);
        slow.set_level_zero_stop_writes_trigger(2);
        slow.set_compaction_filter("waits", move |_, _: &[u8], _: &[u8]| {
            released.recv().unwrap_err();
            CompactionDecision::Keep
        });
        let db = DB::open_cf_with_opts(&options, dir, [("f", slow), (META, options.clone())]);
        let db = db.unwrap();
        for value in ["first", "second"] {
            let family = db.cf_handle("f").unwrap();
            // Files of one key each would be moved, and not compacted.
            for key in ["key", "other"] {
                db.put_cf(family, key, value).unwrap();
            }
            db.flush_cf(family).unwrap();
        }
        (db, brake)
    }

    async fn until(holds: impl Fn() -> bool) -> bool {
        let waiting = async {
            while !holds() {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(60), waiting).await.is_ok()
    }

    #[tokio::test]
    async fn a_commit_that_waits_for_a_compaction_is_not_taken_for_a_stopped_disk() {
        let dir = tempfile::TempDir::new().unwrap();
        let disk = LocalDisk::shared(16 << 20, false);
        let specs = vec![FamilySpec::named("f"), FamilySpec::named(META)];
        let (store, brake) = stopped_store(&dir);
        let rocks = Rocks::new(store, specs, 1 << 20, Arc::new(Courtesy::new()));
        let db = Arc::new(Db::over(Box::new(rocks), disk, dir.path()));
        let owner = Owner::start(&db, Nothing).unwrap();
        let (probe, put) = (owner.probe(), owner.submit(Queue::Clients, Put));
        let is_excused = until(|| probe() == Some([None; 3])).await;
        let meanwhile = db.get("f", b"key").unwrap();
        drop(brake);
        put.await.unwrap();
        assert!(is_excused);
        assert_eq!(meanwhile.unwrap(), "second");
        assert_eq!(db.get("f", b"key").unwrap().unwrap(), "held back");
        assert!(!db.is_holding_back());
    }

    #[tokio::test]
    async fn a_write_is_not_excused_for_ever() {
        let dir = tempfile::TempDir::new().unwrap();
        crate::rocks::courtesy::start_flusher();
        let ((db, brake), pressure) = (stopped_store(&dir), Arc::new(Backpressure::new()));
        let writer = pressure.clone();
        let write = tokio::task::spawn_blocking(move || writer.write(&db, WriteBatch::default));
        let was_excused = until(|| pressure.excuses_a_write(Instant::now())).await;
        let is_excused_later = pressure.excuses_a_write(Instant::now() + BACKPRESSURE_PATIENCE);
        drop(brake);
        write.await.unwrap().unwrap();
        assert_eq!((was_excused, is_excused_later), (true, false));
    }
}
