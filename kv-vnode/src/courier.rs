//! Brings other stores the writes that they have missed.
//!
//! 1. When a member that there are notes for is up, read the noted records as they stand.
//! 2. Send it their heads, the values that it lacks, and the watches on what has gone. It fsyncs them.
//! 3. Remove each note that has not been made again meanwhile.
//!
//! A note lapses if the member no longer holds the key, or if the record has gone from here: it
//! was then reaped, dropped or drained, or it had reached every replica and expired.
//!
//! Invariant: a note is removed only when its member has all that this store had when it was made.

use std::collections::BTreeSet;
use std::time::Duration;

use kv_cluster::{Fsync, Worker};
use kv_core::layout::keys;
use kv_core::replication::replica::Replica;
use kv_core::{Address, Name, Result, Stamp};
use kv_replicas::BATCH_BYTES;
use kv_store::{Batch, Command, Reach, Seen};
use proto::internal::{Origin, WriteRequest};
use tokio::time::Instant;

use crate::handle::Handle;
use crate::schema::NOTES;
use crate::slot::Slot;
use crate::state::State;
use crate::state::notes::date;
use crate::store::Store;

const PAGE_NOTES: usize = 1024;
const INTERVAL: Duration = Duration::from_millis(100);

pub struct Courier {
    handle: Handle,
    /// The members that have not been away since their last pass.
    in_touch: BTreeSet<Name>,
}

#[derive(Default)]
struct Page {
    /// Each with its date, and with the place of its record unless it has lapsed.
    notes: Vec<(Address, Stamp, Option<usize>)>,
    records: Vec<(Address, Replica)>,
    next: Option<Vec<u8>>,
}

impl Worker for Courier {
    const NAME: &'static str = "courier";

    async fn step(&mut self) -> Result<Duration> {
        let due = self.handle.owner.ask(BeginPasses).await?;
        self.in_touch.retain(|member| self.handle.store.node.is_storing(member));
        // Side by side, so that a member that hangs holds no other up.
        let passes: Vec<_> = due.iter().map(|member| self.pass(member.clone())).collect();
        let passes = futures::future::join_all(passes).await;
        for (member, pass) in due.into_iter().zip(&passes) {
            match pass {
                Ok(()) => self.in_touch.insert(member),
                Err(_) => self.in_touch.remove(&member),
            };
        }
        passes.into_iter().try_fold(INTERVAL, |rest, pass| pass.map(|()| rest))
    }
}

impl Courier {
    pub fn new(handle: Handle) -> Self {
        Self { handle, in_touch: BTreeSet::new() }
    }

    async fn pass(&self, member: Name) -> Result<()> {
        if !self.in_touch.contains(&member) {
            self.handle.bequeath_the_removed(&member).await?;
        }
        let (Handle { store, owner }, mut refusal) = (&self.handle, Ok(()));
        let mut page = Page { next: Some(Vec::new()), ..Page::default() };
        while let (Some(from), of) = (page.next, member.clone()) {
            page = self.handle.scan(move |store| store.noted(&of, &from)).await?;
            let template = WriteRequest {
                origin: Origin::Note.into(),
                sync: Fsync::Note.is_made(),
                view_version: store.node.view().rules_version(),
                ..WriteRequest::default()
            };
            let (records, asked) = (Vec::from_iter(&page.records), Instant::now());
            let sent = store.send_heads_first(&member, &records, &template).await?;
            if !records.is_empty() {
                Fsync::Note.relied_on(&member, asked);
            }
            self.handle.bequeath_the_dead(&member, &page.records).await?;
            let notes = page.notes.into_iter().map(|(address, date, place)| {
                let error = place.and_then(|place| sent[place].as_ref().err());
                error.iter().for_each(|&error| refusal = Err(error.clone()));
                (address, date, error.is_none())
            });
            let (member, notes, ends_pass) = (member.clone(), notes.collect(), page.next.is_none());
            owner.ask(Settle { member, notes, ends_pass }).await?;
        }
        refusal
    }
}

impl Store {
    fn noted(&self, member: &Name, from: &[u8]) -> Result<Page> {
        let (view, mut page) = (self.serving_view()?, Page::default());
        let read_at = self.proof(&view, self.stamp(&view)?);
        let (range, room) = (
            keys::starting_with(&keys::name_prefix(member)),
            &mut self.node.background.room(PAGE_NOTES, BATCH_BYTES),
        );
        page.next = self.db.page(&[NOTES], &range, from, room, |key, value| {
            let slot = Slot { address: keys::parse_hint(key)?.1, hint_for: None };
            let is_holder = view.holders(&slot.address)?.any(|name| name == member);
            let record =
                if is_holder { self.peek(&slot, &view, false, Reach::Disk)? } else { None };
            let bytes = key.len() + record.as_ref().map_or(0, |object| object.body_bytes());
            let place = record.map(|object| {
                page.records.push((slot.address.clone(), Replica { object, read_at }));
                page.records.len() - 1
            });
            page.notes.push((slot.address, date(value)?, place));
            Ok(Seen::Taken(bytes))
        })?;
        Ok(page)
    }
}

/// Gives the members that there are notes for and whose notes can be dealt with now.
struct BeginPasses;

impl Command<State> for BeginPasses {
    type Reply = Vec<Name>;

    fn apply(self, State { store, notes, .. }: &mut State, _: &mut Batch) -> Result<Vec<Name>> {
        Ok(notes.on_disk.begin_passes(|member| store.can_deliver_for(member)))
    }
}

struct Settle {
    member: Name,
    /// Each with its date, and with whether it has been seen through.
    notes: Vec<(Address, Stamp, bool)>,
    ends_pass: bool,
}

impl Command<State> for Settle {
    type Reply = ();

    fn apply(self, State { store, notes, .. }: &mut State, batch: &mut Batch) -> Result<()> {
        assert!(batch.is_empty(), "a note that is made again must be seen here");
        for (address, noted_at, is_settled) in self.notes {
            let key = keys::hint(&self.member, &address);
            if !is_settled {
                notes.on_disk.add(&self.member, &address, Stamp::MIN, noted_at);
            } else if store.db.get_with(NOTES, &key, date)? == Some(noted_at) {
                batch.delete(NOTES, &key);
                store.node.metrics.notes_settled.inc();
            }
        }
        if self.ends_pass {
            notes.on_disk.end_pass(&self.member);
        }
        Ok(())
    }
}
