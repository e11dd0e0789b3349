//! The store's heartbeat: once a second it advances its closed and shared times, fsyncs them with
//! its clock, and only then publishes them. A crash is therefore never taken for a restore.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use kv_core::{Result, keys, reap};
use kv_rpc::Worker;
use kv_store::{Db, on_disk};

use crate::schema::TOMBSTONES;
use crate::store::{Store, Writer};

const INTERVAL: Duration = Duration::from_secs(1);
/// A write has this long, beyond the clocks' offset, to reach a fallback.
const IN_FLIGHT: Duration = Duration::from_millis(1000);
/// Looking for tombstones is slow just after a reap, so it is done on every few beats only.
const BEATS_PER_LOOK: u32 = 5;

pub struct Heartbeat {
    store: Arc<Store>,
    beats: u32,
}

impl Worker for Heartbeat {
    const NAME: &'static str = "heartbeat";

    async fn step(&mut self) -> Result<Duration> {
        self.beat().await.map(|()| INTERVAL)
    }
}

impl Heartbeat {
    pub fn new(store: Arc<Store>) -> Self {
        Self { store, beats: 0 }
    }

    pub async fn beat(&mut self) -> Result<()> {
        self.beats = self.beats.wrapping_add(1);
        let (store, look) = (self.store.clone(), self.beats.is_multiple_of(BEATS_PER_LOOK));
        on_disk(move || {
            store.check_faults()?;
            store.check_disk()?;
            store.follow_rewind()?;
            if look {
                store.forget_reaped_types()?;
            }
            store.publish_marks()
        })
        .await
    }
}

pub fn types_with_tombstones(db: &Db) -> Result<BTreeSet<String>> {
    let (mut types, mut rest) = (BTreeSet::new(), keys::everything());
    while let Some(key) = db.first_key(&[TOMBSTONES], &rest)? {
        let (name, _) = keys::split_name(&key)?;
        rest.start = keys::starting_with(&keys::name_prefix(name)).end;
        types.insert(name.to_owned());
    }
    Ok(types)
}

impl Store {
    /// How far the marks stay behind the clock.
    pub fn trail(&self) -> Duration {
        self.node.max_clock_offset() + IN_FLIGHT
    }

    fn publish_marks(&self) -> Result<()> {
        let now = self.node.clock.now()?;
        let mut writer = self.writer.lock();
        let Writer { marks, hints, notes, .. } = &mut *writer;
        let (owed_since, hints) = (hints.since().min(notes.since()), hints.oldest());
        marks.closed =
            reap::close(marks.closed, hints.values().copied().min(), now.minus(self.trail()));
        marks.share(owed_since, self.trail());

        let mut batch = self.db.batch();
        let marks = self.mark(&mut writer, &mut batch)?;
        let Writer { outboxes, log, notes, .. } = &mut *writer;
        let (view, noted_from) = (self.node.view(), notes.offset(log.end()));
        outboxes.trim(
            &view,
            log,
            &mut batch,
            self.settings.log_bytes_max,
            noted_from,
            marks.durable,
        );
        let overdue = marks.durable.minus(IN_FLIGHT);
        notes.write_down_while(&mut batch, |note| {
            note.noted_at < overdue || note.offset < log.start()
        });
        notes.save(&mut batch, log.end());
        let (backlogs, notes) =
            (outboxes.backlogs(log), notes.owed(now.minus(self.node.clock.uptime())));
        writer.ledgers.save(&mut batch);
        batch.commit()?;
        self.node.metrics.log_bytes.set(writer.log.bytes() as i64);
        self.node.metrics.hinted_members.set(hints.len() as i64);
        self.node.metrics.owed_members.set(notes.len() as i64);
        let types = writer.types_with_tombstones.clone();
        let rewind_version = self.rewind_version.load(Ordering::Acquire);
        drop(writer);

        self.db.sync()?;
        self.node.edit_report(|report| {
            if let Some(store) = &mut report.store {
                (store.marks, store.hints, store.types_with_tombstones) = (marks, hints, types);
                (store.backlogs, store.notes, store.rewind_version) =
                    (backlogs, notes, rewind_version);
            }
        });
        Ok(())
    }

    /// A type that gets a tombstone during the look adds itself again.
    fn forget_reaped_types(&self) -> Result<()> {
        let listed = std::mem::take(&mut self.writer.lock().types_with_tombstones);
        if listed.is_empty() {
            return Ok(());
        }
        let found = types_with_tombstones(&self.db);
        self.writer.lock().types_with_tombstones.extend(found.clone().unwrap_or(listed));
        found.map(drop)
    }
}
