//! The commands about feeds.
//!
//! Invariant: no page after `dropped` lies under its bucket's drop.

use super::command::FeedChange;
use super::state::State;
use crate::cluster::feeds::{Mark, Standing};
use crate::policy::catalog::Catalog;
use crate::policy::feeds::{Feed, FeedId};
use crate::{Result, Stamp, View, ensure};

impl State {
    pub(super) fn change_feeds(&mut self, change: FeedChange) -> Result<()> {
        let catalog = self.view.catalog.clone();
        match change {
            FeedChange::Create(feed) => {
                if let Some(next) = catalog.with_feed(feed)? {
                    self.edit_feeds(next);
                }
            }
            FeedChange::Delete { feed, at } => {
                let feed = catalog.feed_with(feed)?;
                let last = self.view.standing_of(feed).head.written_at;
                let mut next = Catalog::clone(&catalog);
                next.feeds.remove(&feed.name);
                self.edit_feeds(next.with_pages_dropped(feed, self.cut_time(at).max(last.next()))?);
                self.view.times.feeds.remove(&feed.id);
            }
            FeedChange::Start(feed) => {
                self.standing(catalog.feed_with(feed)?.id).has_started = true
            }
            FeedChange::Append { feed, page, after } => {
                let feed = catalog.feed_with(feed)?;
                let is_next = page.page == self.view.standing_of(feed).head.page + 1;
                let is_whole = after >= catalog.pages_dropped_before(feed);
                ensure!(is_next && is_whole, Conflict, "the feed has moved on");
                let standing = self.standing(feed.id);
                if standing.done().page == standing.head.page {
                    standing.waiting_since = page.written_at;
                }
                standing.head = page;
            }
            FeedChange::Ack { feed, through, lineage } => {
                let (feed, agreed) = (catalog.feed_with(feed)?, self.view.times.agreed);
                let head = self.view.standing_of(feed).head;
                ensure!(
                    lineage == self.view.feed_lineage() && through.page <= head.page,
                    InvalidArgument,
                    "the cursor is from before the cluster was restored, recovered or rewound; \
                     read with it first"
                );
                let standing = self.standing(feed.id);
                standing.has_gap = false;
                if through.page > standing.acked.page {
                    let written_at = through.written_at.min(head.written_at);
                    (standing.acked, standing.acked_at) = (Mark { written_at, ..through }, agreed);
                    standing.waiting_since = standing.waiting_since.max(written_at);
                }
            }
            FeedChange::Trim { feed, lapsed, horizon } => {
                self.trim_feed(catalog.feed_with(feed)?, lapsed, horizon)?
            }
        }
        Ok(())
    }

    fn edit_feeds(&mut self, next: Catalog) {
        let View { version, catalog, times, .. } = &mut self.view;
        if times.feed_edits_until != catalog.changed_at {
            times.feed_edits_from = catalog.changed_at;
        }
        (times.feed_edits_until, *catalog.edit(*version)) = (*version, next);
    }

    fn standing(&mut self, feed: FeedId) -> &mut Standing {
        self.view.times.feeds.entry(feed).or_default()
    }

    fn trim_feed(&mut self, feed: &Feed, lapsed: Mark, horizon: Stamp) -> Result<()> {
        let (mut standing, agreed) = (self.view.standing_of(feed), self.view.times.agreed);
        let has_lapsed = (standing.done().page + 1..=standing.head.page).contains(&lapsed.page);
        let through = if has_lapsed { lapsed } else { standing.done() };
        let before = match through.page == standing.head.page {
            // That also takes what a keeper wrote after it had been replaced.
            true => Some(agreed.max(standing.head.written_at.next())),
            // A rewind gives many pages the same date.
            false => {
                (through.written_at != self.view.rewound().to).then(|| through.written_at.next())
            }
        };
        if let Some(before) = before.filter(|_| through.page > standing.dropped.page) {
            self.edit_feeds(self.view.catalog.with_pages_dropped(feed, before)?);
        }
        (standing.dropped, standing.trimmed_at) = (through, agreed);
        standing.waiting_since = standing.waiting_since.max(horizon);
        *self.standing(feed.id) = standing;
        Ok(())
    }

    /// After a restore or a recovery.
    pub(super) fn break_feeds(&mut self) {
        for feed in self.view.catalog.clone().feeds.values() {
            self.standing(feed.id).has_gap = true;
        }
    }

    pub(super) fn rewind_feeds(&mut self, to: Stamp) {
        for standing in self.view.times.feeds.values_mut() {
            let Standing { head, acked, dropped, waiting_since, acked_at, trimmed_at, .. } =
                standing;
            let marks = [head, acked, dropped].map(|mark| &mut mark.written_at);
            for time in marks.into_iter().chain([waiting_since, acked_at, trimmed_at]) {
                *time = to.min(*time);
            }
        }
    }
}
