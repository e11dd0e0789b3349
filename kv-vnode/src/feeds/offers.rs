//! Finds the watches that are due.
//!
//! 1. Read each line of timers up to its time.
//! 2. Remove a timer whose watch has gone, and set one again whose watch is not due yet.
//! 3. Offer the others. They stay, and are offered again, until they are struck out.

use std::time::Duration;

use bytes::Bytes;
use kv_core::base::limits::Room;
use kv_core::layout::keys::{self, KeyRange};
use kv_core::layout::watches::{self, Line};
use kv_core::policy::feeds::FeedId;
use kv_core::records::encoding::decode;
use kv_core::replication::departures::Watch;
use kv_core::{Result, Stamp, View};
use kv_store::{Batch, Command, Seen};
use proto::internal::offer_response::Offer;
use proto::internal::{OfferResponse, UnreportedResponse, WatchesRequest};

use super::edits::Edit;
use crate::handle::Handle;
use crate::schema::{TIMERS, WATCHES};
use crate::state::State;
use crate::store::Store;

/// By then a write has reached the other replicas too, so that its watch can be judged at once.
const SPREADING: Duration = Duration::from_millis(200);
/// Of each line, so that none holds up another.
const OFFER_BYTES: usize = 384 << 10;
const TIMERS_PER_OFFER: usize = 16_384;
const PAGE_TIMERS: usize = 2048;

struct BeginRead((FeedId, Line), Stamp);

impl Command<State> for BeginRead {
    type Reply = Option<Stamp>;

    fn apply(self, state: &mut State, _: &mut Batch) -> Result<Option<Stamp>> {
        Ok(state.watches.begin_read(self.0, self.1))
    }
}

struct EndRead((FeedId, Line), Stamp);

impl Command<State> for EndRead {
    type Reply = ();

    fn apply(self, state: &mut State, _: &mut Batch) -> Result<()> {
        state.watches.end_read(self.0, self.1);
        Ok(())
    }
}

/// A read of one line.
struct Reading {
    place: (FeedId, Line),
    until: Stamp,
    quiet: Stamp,
    from: Option<Vec<u8>>,
    room: Room,
    offers: Vec<Offer>,
    edits: Vec<Edit>,
    /// The first timer that stays.
    first: Stamp,
}

fn timers_of((feed, line): (FeedId, Line)) -> KeyRange {
    keys::starting_with(&watches::line(feed, line))
}

impl Store {
    /// A watch as it is stored, whether its version has left, and when it is due.
    fn watch(
        &self,
        view: &View,
        feed: FeedId,
        name: &[u8],
    ) -> Result<Option<(Bytes, bool, Stamp)>> {
        let Some(stored) = self.db.get(WATCHES, &watches::watch(feed, name))? else {
            return Ok(None);
        };
        let (watch, (bucket_type, bucket, _)) =
            (decode::<Watch>(&stored)?, keys::split_bucket(name)?);
        let due = watch.due_at(view.catalog.rules(bucket_type, Some(bucket))?);
        Ok(due.map(|due| (stored, watch.left.is_some(), due)))
    }
}

impl Reading {
    fn go_on(mut self, store: &Store) -> Result<Self> {
        let (view, from) = (store.serving_view()?, self.from.take().unwrap_or_default());
        let (feed, room) = (self.place.0, &mut store.node.background.room(PAGE_TIMERS, usize::MAX));
        self.from = store.db.page(&[TIMERS], &timers_of(self.place), &from, room, |timer, _| {
            let (at, name) = watches::parse_timer(timer)?;
            if at > self.until || self.room.is_full() {
                self.first = self.first.min(at);
                return Ok(Seen::PassedAll(watches::line(feed, self.place.1)));
            }
            match store.watch(&view, feed, name)? {
                Some((watch, has_left, due)) if has_left || due <= self.quiet => {
                    self.first = self.first.min(at);
                    self.room.take(watch.len());
                    self.offers.push(Offer { timer: Bytes::copy_from_slice(timer), watch });
                }
                later => {
                    self.room.take(0);
                    let again = |(_, _, due)| Edit::SetTimer(Line::Aging, due, name.to_vec());
                    self.edits.extend(later.map(again));
                    self.edits.push(Edit::RemoveTimer(timer.to_vec()));
                }
            }
            Ok(Seen::Taken(0))
        })?;
        Ok(self)
    }
}

impl Handle {
    /// `quiet` is the time up to which the rules have taken their course.
    pub async fn offer(&self, feed: FeedId, quiet: Stamp) -> Result<OfferResponse> {
        let (_alone, mut response) = (self.store.offering.lock().await, OfferResponse::default());
        for line in Line::ALL {
            let (place, now) = ((feed, line), self.store.node.clock.now()?);
            let until = if line == Line::Aging { quiet } else { now.minus(SPREADING) };
            let Some(first) = self.owner.ask(BeginRead(place, until)).await? else { continue };
            let mut reading = Reading {
                place,
                until,
                quiet,
                from: Some(watches::timer(feed, line, first, &[])),
                room: Room::new(TIMERS_PER_OFFER, OFFER_BYTES),
                offers: Vec::new(),
                edits: Vec::new(),
                first: Stamp::MAX,
            };
            while reading.from.is_some() {
                reading = self.scan(move |store| reading.go_on(store)).await?;
            }
            self.edit_watches(feed, reading.edits).await?;
            self.owner.ask(EndRead(place, reading.first)).await?;
            response.has_more |= reading.room.is_full();
            response.offers.extend(reading.offers);
        }
        Ok(response)
    }

    pub async fn unreported(&self, request: WatchesRequest) -> Result<UnreportedResponse> {
        let (view, feed, until) = (self.store.serving_view()?, request.feed, Stamp(request.until));
        let standing = self.owner.look(move |State { watches, .. }| {
            (watches.timed_under, Line::ALL.map(|line| (line, watches.first((feed, line)))))
        });
        let (timed_under, firsts) = standing.await?;
        let is_current = timed_under >= request.catalog_version;
        let has_due = self.scan(move |store| {
            let mut has_due = false;
            // In this order a watch that moves on meanwhile is met again.
            for (line, first) in firsts {
                let (mut range, room) = (timers_of((feed, line)), &mut Room::new(1, 1));
                let mut from = Vec::new();
                if line != Line::Doubted {
                    from = watches::timer(feed, line, first, &[]);
                    range.end = watches::timer(feed, line, until.max(first).next(), &[]);
                }
                let next = store.db.page(&[TIMERS], &range, &from, room, |timer, _| {
                    let watch = store.watch(&view, feed, watches::parse_timer(timer)?.1)?;
                    let is_due = watch.is_some_and(|(_, _, due)| due <= until);
                    Ok(if is_due { Seen::Taken(1) } else { Seen::Passed })
                })?;
                has_due |= next.is_some();
            }
            Ok(has_due)
        });
        Ok(UnreportedResponse { is_current, has_due: has_due.await? })
    }
}
