//! Keeps the watches of [`kv_core::replication::departures`] and their timers, with a bound on each
//! line's first, so that a store with nothing due reads nothing.
//!
//! A timer only says when to look at a watch. One that is early, repeated or left over does no harm,
//! so a Touch or a longer TTL moves none.
//!
//! Invariant: each watch that will be due has a timer that is no later.

use std::collections::BTreeMap;

use kv_core::layout::watches::{self, Line};
use kv_core::policy::feeds::{Feed, FeedId};
use kv_core::records::encoding::encode;
use kv_core::replication::departures::{Shift, Watch, event_id};
use kv_core::{Address, Result, Rules, Sibling, Stamp};
use kv_store::{Batch, Db};

use crate::schema::{TIMERS, WATCHES};

const LISTED: &str = "feeds";

#[derive(Default)]
struct Bounds {
    /// No timer in the line is earlier.
    first: Stamp,
    /// Timers before this are being read, so none is set there: it could be taken for one that was.
    floor: Stamp,
    /// The first that has been set since that read began.
    first_new: Stamp,
}

#[derive(Default)]
pub struct Watches {
    lines: BTreeMap<(FeedId, Line), Bounds>,
    /// The feeds whose older versions have their watches, each with a digest of the rules that
    /// those are timed by.
    pub listed: BTreeMap<FeedId, u64>,
    /// The catalog that all of them are known to follow.
    pub timed_under: u64,
}

impl Watches {
    pub fn load(db: &Db) -> Result<Self> {
        Ok(Self { listed: db.meta(LISTED)?.unwrap_or_default(), ..Self::default() })
    }

    pub fn save(&self, batch: &mut Batch) {
        batch.set_meta(LISTED, &self.listed);
    }

    /// For when the times that they were read by no longer hold.
    pub fn forget_bounds(&mut self) {
        self.lines.clear();
    }

    pub fn forget(&mut self, feed: FeedId) {
        self.listed.remove(&feed);
        self.lines.retain(|(its, _), _| *its != feed);
    }

    pub fn set_timer(&mut self, batch: &mut Batch, place: (FeedId, Line), at: Stamp, name: &[u8]) {
        let bounds = self.lines.entry(place).or_default();
        let at = at.max(bounds.floor);
        (bounds.first, bounds.first_new) = (bounds.first.min(at), bounds.first_new.min(at));
        batch.put(TIMERS, &watches::timer(place.0, place.1, at, name), &[]);
    }

    pub fn first(&self, place: (FeedId, Line)) -> Stamp {
        self.lines.get(&place).map_or(Stamp::MIN, |bounds| bounds.first)
    }

    /// Gives where to read from, if anything may be due.
    pub fn begin_read(&mut self, place: (FeedId, Line), until: Stamp) -> Option<Stamp> {
        let bounds = self.lines.entry(place).or_default();
        (bounds.floor, bounds.first_new) = (until.next(), Stamp::MAX);
        Some(bounds.first).filter(|first| *first <= until)
    }

    /// Takes the first timer that the read has left.
    pub fn end_read(&mut self, place: (FeedId, Line), first: Stamp) {
        self.lines.entry(place).and_modify(|bounds| bounds.first = first.min(bounds.first_new));
    }

    /// If it fails, the batch is as it was.
    pub fn shift(
        &mut self,
        batch: &mut Batch,
        (feed, address, rules): (&Feed, &Address, &Rules),
        shift: &Shift,
    ) -> Result<()> {
        let version = shift.version();
        let name = watches::name(address.bucket_prefix(), event_id(address, version.dot));
        let (key, mut watch) =
            (watches::watch(feed.id, &name), Watch::new(feed, address, version)?);
        let gone_from = |version: &Sibling| rules.gone_from(version).unwrap_or(Stamp::MAX);
        let due = gone_from(version);
        if due < Stamp::MAX && !matches!(shift, Shift::Held { .. }) {
            batch.delete(TIMERS, &watches::timer(feed.id, Line::Aging, due, &name));
        }
        match shift {
            Shift::Held { before, .. } if due < before.map_or(Stamp::MAX, gone_from) => {
                self.set_timer(batch, (feed.id, Line::Aging), due, &name)
            }
            Shift::Held { .. } => {}
            Shift::Left(_, leaving) => {
                self.set_timer(batch, (feed.id, Line::Left), leaving.at, &name);
                watch.left = Some(leaving.clone());
            }
            Shift::Repeated(_) => {
                batch.delete(WATCHES, &key);
                return Ok(());
            }
        }
        batch.put(WATCHES, &key, &encode(&watch));
        Ok(())
    }
}
