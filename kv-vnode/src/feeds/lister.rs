//! Keeps the watches in step with the catalog.
//!
//! 1. Remove those of the feeds that have been deleted.
//! 2. For a new feed, set a watch on each version that is stored already.
//! 3. Where a TTL or a cut has changed, and after a rewind, set the timers again.
//!
//! Invariant: a feed counts as listed under some rules only once all of that is committed.

use std::sync::Arc;
use std::time::Duration;

use kv_cluster::Worker;
use kv_core::base::limits::Room;
use kv_core::base::pace::slice_writes;
use kv_core::layout::keys;
use kv_core::layout::watches::{self, Line};
use kv_core::policy::feeds::{Feed, FeedId};
use kv_core::records::encoding::{decode, decode_head, digest};
use kv_core::replication::departures::{Shift, Watch};
use kv_core::{Result, View};
use kv_replicas::BATCH_BYTES;
use kv_store::{Batch, Command, Reach, Seen};

use super::edits::Edit;
use crate::handle::Handle;
use crate::schema::{HINTS, OBJECTS, TIMERS, WATCHES};
use crate::slot::Slot;
use crate::state::State;

const PAGE_WATCHES: usize = 2048;

pub struct Lister {
    handle: Handle,
    /// The last that was followed in full.
    followed: Option<Arc<View>>,
}

fn rules_digest(view: &View, feed: &Feed) -> Result<u64> {
    let record = &view.catalog.bucket_type(&feed.scope.bucket_type)?.record;
    Ok(digest(&(&record.own, &record.buckets, view.rewind_version())))
}

impl Lister {
    pub fn new(handle: Handle) -> Self {
        Self { handle, followed: None }
    }

    /// The prefixes of the names whose timers may be late; `None` if the type's rules are the same.
    fn outdated(&self, view: &View, feed: &Feed, listed: u64) -> Result<Option<Vec<Vec<u8>>>> {
        let knows_it = |it: &&Arc<View>| {
            it.catalog.feed_with(feed.id).is_ok() && it.rewind_version() == view.rewind_version()
        };
        let Some(followed) = self.followed.as_ref().filter(knows_it) else {
            return Ok((rules_digest(view, feed)? != listed).then(|| vec![Vec::new()]));
        };
        let mut changed = followed.catalog.differences(&view.catalog);
        changed.retain(|(scope, ..)| scope.bucket_type == feed.scope.bucket_type);
        let ending_anew = changed.iter().filter(|(_, old, new)| old.expiry != new.expiry);
        let mut prefixes = Vec::from_iter(ending_anew.map(|(scope, ..)| scope.prefix()));
        prefixes.dedup_by(|bucket, earlier| bucket.starts_with(earlier));
        Ok((!changed.is_empty()).then_some(prefixes))
    }
}

impl Worker for Lister {
    const NAME: &'static str = "watches";

    async fn step(&mut self) -> Result<Duration> {
        let (handle, followed) = (&self.handle, self.followed.as_ref());
        let is_new = |view: &View| {
            followed.is_none_or(|it| it.catalog.changed_at != view.catalog.changed_at)
        };
        handle.store.node.view_where(is_new).await;
        let view = handle.store.serving_view()?;
        if followed.is_none_or(|followed| followed.catalog.feeds != view.catalog.feeds) {
            handle.forget_deleted_feeds().await?;
        }
        let listed = handle.owner.look(|state| state.watches.listed.clone()).await?;
        for feed in view.catalog.feeds.values() {
            match listed.get(&feed.id) {
                None => handle.watch_the_stored(feed).await?,
                Some(&listed) => {
                    let Some(prefixes) = self.outdated(&view, feed, listed)? else { continue };
                    kv_cluster::planted!("unwatched-cut", let prefixes = Vec::new());
                    for prefix in prefixes {
                        handle.set_timers(feed.id, &prefix).await?;
                    }
                }
            }
            handle.owner.ask(Listed(feed.id, rules_digest(&view, feed)?)).await?;
        }
        handle.owner.ask(Followed(view.catalog.changed_at)).await?;
        self.followed = Some(view);
        Ok(Duration::ZERO)
    }
}

struct Listed(FeedId, u64);

impl Command<State> for Listed {
    type Reply = ();

    fn apply(self, State { watches, .. }: &mut State, batch: &mut Batch) -> Result<()> {
        watches.listed.insert(self.0, self.1);
        watches.save(batch);
        Ok(())
    }
}

struct Followed(u64);

impl Command<State> for Followed {
    type Reply = ();

    fn apply(self, state: &mut State, _: &mut Batch) -> Result<()> {
        state.watches.timed_under = self.0;
        Ok(())
    }
}

/// Step 1, given the feeds that have something stored.
struct ForgetDeleted(Vec<FeedId>);

impl Command<State> for ForgetDeleted {
    type Reply = ();

    fn apply(mut self, state: &mut State, batch: &mut Batch) -> Result<()> {
        let view = state.store.serving_view()?;
        self.0.extend(state.watches.listed.keys());
        for feed in self.0.into_iter().filter(|&feed| view.catalog.feed_with(feed).is_err()) {
            let prefix = watches::watch(feed, &[]);
            for family in [WATCHES, TIMERS] {
                batch.delete_range(family, &keys::starting_with(&prefix));
                batch.suspect(family, &prefix);
            }
            state.watches.forget(feed);
            state.watches.save(batch);
        }
        Ok(())
    }
}

/// Step 2, for these records as they now are.
struct WatchRecords(FeedId, Vec<Slot>);

impl Command<State> for WatchRecords {
    type Reply = ();

    fn apply(self, State { store, watches, .. }: &mut State, batch: &mut Batch) -> Result<()> {
        let view = store.serving_view()?;
        let feed = view.catalog.feed_with(self.0)?;
        for slot in self.1 {
            let (rules, record) =
                (view.catalog.rules_at(&slot.address)?, store.load(&slot, &view, Reach::Disk)?);
            for after in record.iter().flat_map(|record| &record.object.siblings) {
                if rules.gone_from(after).is_none_or(|gone| gone > feed.created_at) {
                    let shift = Shift::Held { before: None, after };
                    watches.shift(batch, (feed, &slot.address, rules), &shift)?;
                }
            }
        }
        Ok(())
    }
}

impl Handle {
    pub async fn forget_deleted_feeds(&self) -> Result<()> {
        let stored = self.scan(|store| {
            let (mut feeds, mut rest) = (Vec::new(), keys::everything());
            while let Some(key) = store.db.first_key(&[WATCHES, TIMERS], &rest)? {
                let (feed, _) = watches::split_feed(&key)?;
                rest.start = keys::starting_with(&watches::watch(feed, &[])).end;
                feeds.push(feed);
            }
            Ok(feeds)
        });
        self.owner.ask(ForgetDeleted(stored.await?)).await
    }

    async fn watch_the_stored(&self, feed: &Arc<Feed>) -> Result<()> {
        let background = &self.store.node.background;
        for (families, range) in [
            (&[HINTS][..], keys::everything()),
            (OBJECTS, keys::starting_with(&feed.scope.prefix())),
        ] {
            let mut next = Some(Vec::new());
            while let Some(from) = next {
                let (id, feed, range) = (feed.id, feed.clone(), range.clone());
                let mut room = Room::new(slice_writes(background.is_busy()), BATCH_BYTES);
                let page = self.scan(move |store| {
                    let mut slots = Vec::new();
                    let next =
                        store.db.page(families, &range, &from, &mut room, |key, record| {
                            let slot = Slot::of_key(families, key)?;
                            if !feed.is_on(&slot.address) || decode_head(record)?.is_tombstone() {
                                return Ok(Seen::Passed);
                            }
                            slots.push(slot);
                            Ok(Seen::Taken(record.len()))
                        })?;
                    Ok((slots, next))
                });
                let (slots, after) = page.await?;
                background.spend(async { self.owner.ask(WatchRecords(id, slots)).await }).await?;
                next = after;
            }
        }
        Ok(())
    }

    /// Step 3, for the watches whose names start with a prefix.
    async fn set_timers(&self, feed: FeedId, prefix: &[u8]) -> Result<()> {
        let mut next = Some(Vec::new());
        while let Some(from) = next {
            let range = keys::starting_with(&watches::watch(feed, prefix));
            let page = self.scan(move |store| {
                let (view, mut edits) = (store.serving_view()?, Vec::new());
                let now = store.node.clock.now()?;
                let ahead = now.plus(store.trail());
                let room = &mut store.node.background.room(PAGE_WATCHES, BATCH_BYTES);
                let next = store.db.page(&[WATCHES], &range, &from, room, |key, stored| {
                    let (name, watch) = (watches::split_feed(key)?.1, decode::<Watch>(stored)?);
                    let (bucket_type, bucket, _) = keys::split_bucket(name)?;
                    let due = watch.due_at(view.catalog.rules(bucket_type, Some(bucket))?);
                    let due = due.filter(|_| watch.left.is_none());
                    edits.extend(due.map(|due| Edit::SetTimer(Line::Aging, due, name.to_vec())));
                    if view.topology.rewind.is_some() && watch.latest_date() > ahead {
                        edits.push(Edit::SetBack(name.to_vec(), now));
                    }
                    Ok(Seen::Taken(stored.len()))
                })?;
                Ok((edits, next))
            });
            let (edits, after) = page.await?;
            self.edit_watches(feed, edits).await?;
            next = after;
        }
        Ok(())
    }
}
