//! What a purge waits for in the feeds.

use kv_core::cluster::blocker::Blocker;
use kv_core::cluster::feeds::Mark;
use kv_core::control::{Command, FeedChange};
use kv_core::policy::feeds::Feed;
use kv_core::{Name, Result, Stamp, View};
use kv_replicas::HasReplicas;
use proto::internal::WatchesRequest;

use crate::persisting::Setback;
use crate::run::Run;

impl Run {
    /// Unless a store has seen into the feed all that was due by a time, under a view.
    async fn unreported(
        &self,
        view: &View,
        feed: &Feed,
        store: &Name,
        until: Stamp,
    ) -> Option<Blocker> {
        let (view_version, catalog_version) = (view.version, view.catalog.changed_at);
        let request =
            WatchesRequest { feed: feed.id, until: until.0, view_version, catalog_version };
        let asked = self
            .node
            .replicas()
            .vnode(store, |mut vnode| async move { vnode.unreported(request).await });
        match asked.await {
            Ok(answer) if answer.is_current && !answer.has_due => None,
            Ok(_) => {
                let reason =
                    format!("it has removals that are not in the feed {:?} yet", feed.name);
                let remedy = "wait, and bring back any storage node or peer that is away";
                Some(Blocker::new(store, self.spec.start, reason, remedy))
            }
            Err(error) => {
                self.node.store_blocker(store, view).or(Some(self.failure_blocker(store, &error)))
            }
        }
    }

    /// Returns when the feeds on a purge's buckets have had its events acknowledged, and dropped them.
    pub async fn outlast_feeds(&self) -> Result<()> {
        let (until, view) = (self.time_ahead_of_all().await, self.node.view());
        let is_on_it = |feed: &Feed| self.spec.filter.scopes().any(|it| it.overlaps(&feed.scope));
        for feed in view.catalog.feeds.values().filter(|feed| is_on_it(feed)) {
            let last = self.persist(|| self.published(&view, feed, until)).await?;
            self.persist(|| self.dropped(feed, last)).await?;
        }
        Ok(())
    }

    /// Gives the last page that may have one of its events.
    async fn published(&self, under: &View, feed: &Feed, until: Stamp) -> Result<Mark, Setback> {
        let (view, mut blockers) = (self.node.view(), Vec::new());
        for store in
            view.topology.storage_nodes().filter(|_| view.catalog.feed_with(feed.id).is_ok())
        {
            blockers.extend(self.unreported(under, feed, store, until).await);
        }
        if !blockers.is_empty() {
            return Err(Setback::Blocked(blockers));
        }
        Ok(self.node.current_view().await?.standing_of(feed).head)
    }

    async fn dropped(&self, feed: &Feed, last: Mark) -> Result<(), Setback> {
        let (view, name) = (self.node.view(), &feed.name);
        let (standing, holder) = (view.standing_of(feed), format!("feed {name}"));
        if standing.done().page >= last.page && standing.done() != standing.dropped {
            let trim =
                FeedChange::Trim { feed: feed.id, lapsed: Mark::default(), horizon: Stamp::MIN };
            self.node.propose(Command::ChangeFeeds(trim)).await?;
        }
        let dropped_before = self.node.view().catalog.pages_dropped_before(feed);
        let (holder, at) = if view.catalog.feed_with(feed.id).is_err() {
            (format!("{holder} (deleted)"), view.times.agreed)
        } else if last.page > 0 && dropped_before <= last.written_at {
            let remedy = format!("read and acknowledge it, as `ebb feed read {name} --ack` does");
            let reason = "its reader has not acknowledged the purge's events";
            return Err(Setback::Blocked(vec![Blocker::new(
                &holder.into(),
                self.spec.start,
                reason,
                remedy,
            )]));
        } else if standing.acked.page < last.page {
            (format!("{holder} (unread past its retention)"), standing.trimmed_at)
        } else {
            (holder, standing.acked_at)
        };
        self.progress.lock().clean.insert(holder.into(), at.max(self.spec.start));
        Ok(())
    }
}
