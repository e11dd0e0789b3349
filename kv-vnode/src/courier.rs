//! Brings other stores the writes that they have missed.
//!
//! 1. When a member that there are notes for is up, read the noted records as they stand.
//! 2. Send it their heads, and the values that it lacks. It fsyncs them.
//! 3. Remove each note that has not been made again meanwhile.
//!
//! A note lapses if the member no longer holds the key, or if the record has gone from here: it
//! was then reaped, dropped or drained, or it had reached every replica and expired.
//!
//! Invariant: a note is removed only when its member has all that this store had when it was made.

use std::sync::Arc;
use std::time::Duration;

use kv_core::replica::Replica;
use kv_core::{Address, Name, Result, Stamp, keys};
use kv_rpc::{BATCH_BYTES, Worker};
use kv_store::fold::clipped;
use kv_store::{Flow, on_disk};
use proto::internal::{Origin, WriteRequest};

use crate::notes::date;
use crate::schema::NOTES;
use crate::store::{Slot, Store};

const PAGE_NOTES: usize = 1024;
const INTERVAL: Duration = Duration::from_millis(100);

pub struct Courier(pub Arc<Store>);

#[derive(Default)]
struct Page {
    /// Each with its date, and with the place of its record unless it has lapsed.
    notes: Vec<(Address, Stamp, Option<usize>)>,
    records: Vec<(Address, Replica)>,
}

impl Worker for Courier {
    const NAME: &'static str = "courier";

    async fn step(&mut self) -> Result<Duration> {
        let (store, node) = (self.0.clone(), &self.0.node);
        let owed = on_disk(move || Ok(store.writer.lock().notes.on_disk.oldest())).await?;
        let view = node.view();
        let is_due =
            |member: &Name| node.is_storing(member) || !view.topology.is_storage_node(member);
        // Side by side, so that a member that hangs holds no other up.
        let passes: Vec<_> =
            owed.into_keys().filter(is_due).map(|member| self.pass(member)).collect();
        futures::future::join_all(passes)
            .await
            .into_iter()
            .try_fold(INTERVAL, |rest, pass| pass.map(|()| rest))
    }
}

impl Courier {
    async fn pass(&self, member: Name) -> Result<()> {
        let store = &self.0;
        store
            .on_disk_for(&member, |store, member| {
                store.writer.lock().notes.on_disk.begin_pass(member);
                Ok(())
            })
            .await?;
        let (mut from, mut refusal) = (Vec::new(), Ok(()));
        loop {
            let page = store.on_disk_for(&member, move |store, member| store.noted(member, &from));
            let Page { notes, records } = page.await?;
            let Some((last, ..)) = notes.last() else { break };
            from = keys::after(&keys::hint(&member, last));

            let view_version = store.node.view().rules_version();
            let template = WriteRequest {
                origin: Origin::Note.into(),
                sync: true,
                view_version,
                ..WriteRequest::default()
            };
            let sent =
                store.send_heads_first(&member, &Vec::from_iter(&records), &template).await?;
            let notes = notes.into_iter().map(|(address, date, place)| {
                let error = place.and_then(|place| sent.outcomes[place].as_ref().err());
                error.iter().for_each(|&error| refusal = Err(error.clone()));
                (address, date, error.is_none())
            });
            let notes = notes.collect();
            store.on_disk_for(&member, move |store, member| store.settle(member, notes)).await?;
        }
        store
            .on_disk_for(&member, |store, member| {
                store.writer.lock().notes.on_disk.end_pass(member);
                Ok(())
            })
            .await?;
        refusal
    }
}

impl Store {
    fn noted(&self, member: &Name, from: &[u8]) -> Result<Page> {
        let (view, mut page, mut bytes) = (self.serving_view()?, Page::default(), 0);
        let read_at = self.proof(&view, self.stamp(&view)?);
        let range = clipped(keys::starting_with(&keys::name_prefix(member)), from);
        self.db.scan(&[NOTES], &range, |key, value| {
            let slot = Slot { address: keys::parse_hint(key)?.1, hint_for: None };
            let is_holder = view.holders(&slot.address)?.any(|name| name == member);
            let record = if is_holder { self.peek(&slot, &view, false)? } else { None };
            let place = record.map(|object| {
                bytes += object.body_bytes();
                page.records.push((slot.address.clone(), Replica { object, read_at }));
                page.records.len() - 1
            });
            bytes += key.len();
            page.notes.push((slot.address, date(value)?, place));
            let has_room = page.notes.len() < PAGE_NOTES && bytes < BATCH_BYTES;
            Ok(if has_room { Flow::Continue } else { Flow::Stop })
        })?;
        Ok(page)
    }

    /// Takes each note with its date, and with whether it has been seen through.
    fn settle(&self, member: &Name, notes: Vec<(Address, Stamp, bool)>) -> Result<()> {
        let (mut writer, mut batch) = (self.writer.lock(), self.db.batch());
        for (address, noted_at, is_settled) in notes {
            let key = keys::hint(member, &address);
            if !is_settled {
                writer.notes.on_disk.add(member, &address, Stamp::MIN, noted_at);
            } else if self.db.get_with(NOTES, &key, date)? == Some(noted_at) {
                batch.delete(NOTES, &key);
                self.node.metrics.notes_settled.inc();
            }
        }
        batch.commit()
    }
}
