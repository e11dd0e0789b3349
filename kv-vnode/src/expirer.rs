//! Removes the values that expire before their record does; see [`kv_core::policy::deadlines`].
//!
//! 1. Take the lists whose first listing is due. After a start, take them all.
//! 2. Read each up to its first listing that is not due, and expire the records on the way.
//! 3. Hand back the times of what is still listed.
//!
//! Invariant: every listing is in a list that the owner knows to be no later, or in this pass.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use kv_cluster::Worker;
use kv_core::base::limits::Room;
use kv_core::layout::keys::{self, KeyRange};
use kv_core::policy::deadlines::{Listing, is_left_to_the_bucket};
use kv_core::records::encoding::decode_head;
use kv_core::{Address, Object, Reason, Result, Stamp, View};
use kv_replicas::BATCH_BYTES;
use kv_store::{Batch, Command, Reach, Seen};
use proto::internal::write::Action;
use proto::internal::{Origin, Write};
use tokio::time::Instant;

use crate::handle::Handle;
use crate::schema::{DEADLINES, OBJECTS};
use crate::slot::Slot;
use crate::state::State;
use crate::state::dues::List;
use crate::store::Store;

const TICK: Duration = Duration::from_secs(1);
/// How often all lists are looked through, while there are too many to remember.
const OVERFLOW_REST: Duration = Duration::from_secs(10);
const PAGE_KEYS: usize = 512;
/// Set once every record has its listings. Format 1 made none.
const IS_LISTED: &str = "deadlines are listed";

pub struct Expirer {
    handle: Handle,
    has_listed: bool,
    /// When every list was last read, unless some may have been lost sight of since.
    saw_all: Option<Instant>,
}

impl Expirer {
    pub fn new(handle: Handle) -> Self {
        Self { handle, has_listed: false, saw_all: None }
    }
}

impl Worker for Expirer {
    const NAME: &'static str = "expirer";

    async fn step(&mut self) -> Result<Duration> {
        let view = self.handle.store.serving_view()?;
        if !self.has_listed {
            self.handle.list_old_records().await?;
            self.has_listed = true;
        }
        // It stays unset if this pass fails.
        let saw_all = self.saw_all.take();
        let may_overflow = saw_all.is_none_or(|at| at.elapsed() >= OVERFLOW_REST);
        let take = TakeDue { view: view.clone(), takes_all: saw_all.is_none(), may_overflow };
        let due = self.handle.owner.ask(take).await?;
        let saw_all = saw_all.filter(|_| due.is_some()).unwrap_or_else(Instant::now);
        for range in due.unwrap_or_else(|| vec![keys::everything()]) {
            self.handle.expire_in(&view, range).await?;
        }
        self.saw_all = Some(saw_all);
        Ok(TICK)
    }
}

struct TakeDue {
    view: Arc<View>,
    takes_all: bool,
    may_overflow: bool,
}

impl Command<State> for TakeDue {
    /// `None` is everything.
    type Reply = Option<Vec<KeyRange>>;

    fn apply(self, State { dues, .. }: &mut State, _: &mut Batch) -> Result<Self::Reply> {
        if self.takes_all || (self.may_overflow && dues.has_overflowed) {
            *dues = Default::default();
            return Ok(None);
        }
        let is_due = |(prefix, listing): &List, time: &mut Stamp| {
            let rules = keys::split_bucket(prefix)
                .and_then(|(name, bucket, _)| self.view.catalog.rules(name, Some(bucket)));
            rules.is_ok_and(|rules| listing.is_due(*time, rules, self.view.times.agreed))
        };
        let range = |((prefix, listing), time): (List, Stamp)| {
            let list = keys::deadline_prefix(&prefix, listing as u8);
            keys::deadline(&prefix, listing as u8, time, "")..keys::starting_with(&list).end
        };
        Ok(Some(dues.firsts.extract_if(.., is_due).map(range).collect()))
    }
}

#[derive(Default)]
struct HandBack {
    listed: Vec<(List, Stamp)>,
    /// Listings as they were read, whose records need no rewriting.
    needless: Vec<(Vec<u8>, Bytes)>,
}

impl Command<State> for HandBack {
    type Reply = ();

    fn apply(self, State { store, dues, .. }: &mut State, batch: &mut Batch) -> Result<()> {
        self.listed.into_iter().for_each(|(list, time)| dues.note(list, time));
        for (key, summary) in self.needless {
            // Or a Touch or a write has listed the record anew.
            if store.db.get(DEADLINES, &key)? == Some(summary) {
                batch.delete(DEADLINES, &key);
            }
        }
        Ok(())
    }
}

#[derive(Default)]
struct Page {
    due: Vec<(Address, List, Stamp)>,
    rest: HandBack,
    next: Option<Vec<u8>>,
}

impl Store {
    fn due_page(&self, view: &View, range: &KeyRange, from: &[u8]) -> Result<Page> {
        let (mut page, room) = (Page::default(), &mut Room::new(PAGE_KEYS, BATCH_BYTES));
        page.next = self.db.page(&[DEADLINES], range, from, room, |key, summary| {
            let (address, tag, time) = keys::parse_deadline(key)?;
            let listing = Listing::ALL.into_iter().find(|listing| *listing as u8 == tag);
            let listing = listing.ok_or_else(|| Reason::Corrupt.because("a listing is garbled"))?;
            let (rules, agreed) = (view.catalog.rules_at(&address)?, view.times.agreed);
            let list = (address.bucket_prefix().to_vec(), listing);
            if !listing.is_due(time, rules, agreed) {
                page.rest.listed.push((list, time));
                return Ok(Seen::PassedAll(keys::deadline_prefix(address.bucket_prefix(), tag)));
            }
            match is_left_to_the_bucket(&decode_head(summary)?, rules, agreed) {
                true => page.rest.needless.push((key.to_vec(), Bytes::copy_from_slice(summary))),
                false => page.due.push((address, list, time)),
            }
            Ok(Seen::Taken(key.len()))
        })?;
        Ok(page)
    }
}

/// Lists records as they now are.
struct ListRecords {
    addresses: Vec<Address>,
    is_last: bool,
}

impl Command<State> for ListRecords {
    type Reply = ();

    fn apply(self, State { store, dues, .. }: &mut State, batch: &mut Batch) -> Result<()> {
        let view = store.serving_view()?;
        for address in self.addresses {
            let slot = Slot { address, hint_for: None };
            let head = store.peek(&slot, &view, true, Reach::Disk)?.unwrap_or_default();
            dues.relist(batch, &slot.address, &Object::default(), &head);
        }
        if self.is_last {
            batch.set_meta(IS_LISTED, &true);
        }
        Ok(())
    }
}

impl Handle {
    async fn expire_in(&self, view: &Arc<View>, range: KeyRange) -> Result<()> {
        let mut next = Some(Vec::new());
        while let Some(from) = next {
            let (view, range) = (view.clone(), range.clone());
            let mut page = self.scan(move |store| store.due_page(&view, &range, &from)).await?;
            let writes = page.due.iter().map(|(at, ..)| Write::new(at, Action::Expire(true)));
            let outcomes = self.write_all(Origin::Job, writes.collect()).await?;
            for ((_, list, time), outcome) in page.due.into_iter().zip(outcomes) {
                match outcome.into_result() {
                    Ok(outcome) if outcome.is_changed() => {}
                    // The janitor makes room first, and the worker tries again.
                    Err(error) if error.reason != Reason::Moved => return Err(error),
                    _ => page.rest.listed.push((list, time)),
                }
            }
            self.owner.ask(page.rest).await?;
            next = page.next;
        }
        Ok(())
    }

    async fn list_old_records(&self) -> Result<()> {
        let is_listed = self.read(|store| store.db.meta::<bool>(IS_LISTED)).await?.is_some();
        let mut next = (!is_listed).then(Vec::new);
        while let Some(from) = next {
            let page = self.scan(move |store| {
                let (mut addresses, room) = (Vec::new(), &mut Room::new(PAGE_KEYS, BATCH_BYTES));
                let next =
                    store.db.page(OBJECTS, &keys::everything(), &from, room, |key, record| {
                        let head = decode_head(record)?;
                        if Listing::ALL.iter().all(|listing| listing.time_of(&head).is_none()) {
                            return Ok(Seen::Passed);
                        }
                        addresses.push(keys::parse_object(key)?);
                        Ok(Seen::Taken(record.len()))
                    })?;
                Ok((addresses, next))
            });
            let (addresses, after) = page.await?;
            self.owner.ask(ListRecords { addresses, is_last: after.is_none() }).await?;
            next = after;
        }
        Ok(())
    }
}
