//! Turns the watches of one feed into its pages; [`kv_core::replication::departures`] has the protocol.
//!
//! 1. Gather what the stores offer, and judge it.
//! 2. Store the events that are no repeats as the next page, and have the control plane make that the feed's head.
//! 3. Strike the watches out.
//!
//! Invariant: a watch is struck out only after its event is in a page that readers are shown.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use kv_cluster::{Node, Worker};
use kv_core::base::quorum::Quorum;
use kv_core::cluster::feeds::{Event, Mark, Page};
use kv_core::control::{Command, FeedChange};
use kv_core::policy::feeds::Feed;
use kv_core::replication::published::Published;
use kv_core::{Name, Reason, Result, Stamp, View};
use kv_replicas::HasReplicas;
use proto::internal::{StrikeRequest, WatchesRequest};

use super::judging::Offers;
use super::quiet::Quiet;
use super::trimming::trim;

const REST: Duration = Duration::from_millis(250);
/// No further store is asked once this much has been offered.
const GATHERED_BYTES: usize = 256 << 10;
/// If an earlier proposal of a page turns out to have applied, its events are repeated.
const PROPOSALS_KEPT: usize = 256;

pub struct Keeper {
    node: Arc<Node>,
    feed: Arc<Feed>,
    /// One that has the feed.
    catalog_version: u64,
    quiet: Quiet,
    published: Published,
    /// Where the next gathering begins, so that no store is always the last.
    turn: usize,
}

impl Worker for Keeper {
    const NAME: &'static str = "feed";

    async fn step(&mut self) -> Result<Duration> {
        let view = self.node.serving()?.0;
        if !view.standing_of(&self.feed).has_started {
            return self.start(&view).await.map(|()| REST);
        }
        // Removals by writes need no quiet time, so they go on while a peer is away.
        if let Err(error) =
            self.quiet.advance(&self.node, &view, &self.feed.scope.bucket_type).await
        {
            tracing::debug!(feed = self.feed.name, %error, "a peer holds up the events of expiry");
        }
        let (offers, has_more) = self.gather(&view).await?;
        self.published.age(self.node.view().feed_lineage(), self.node.clock.unchecked());
        if offers.bytes > 0 {
            let verdicts = offers.judge(&self.node, self.feed.id, self.quiet.time).await?;
            self.publish_once(verdicts.events).await?;
            let strikes = verdicts.strikes.into_iter().map(|(name, it)| self.strike(name, it));
            join_all(Vec::from_iter(strikes)).await;
        }
        if self.node.view().is_trim_due(&self.feed) {
            trim(&self.node, &self.feed).await?;
        }
        Ok(if has_more { Duration::ZERO } else { REST })
    }
}

impl Keeper {
    pub fn new(node: Arc<Node>, feed: Arc<Feed>) -> Self {
        let catalog_version = node.view().catalog.changed_at;
        Self {
            node,
            feed,
            catalog_version,
            quiet: Quiet::default(),
            published: Published::default(),
            turn: 0,
        }
    }

    fn asking(&self, view: &View, until: Stamp) -> WatchesRequest {
        let (view_version, catalog_version) = (view.version, self.catalog_version);
        WatchesRequest { feed: self.feed.id, until: until.0, view_version, catalog_version }
    }

    /// A minority of each key's replicas may be down, and sets its watches when it is back.
    async fn start(&self, view: &View) -> Result<()> {
        let (node, request, mut down) = (&self.node, self.asking(view, Stamp::MIN), 0);
        for name in Vec::from_iter(view.topology.storage_nodes()) {
            if !node.is_storing(name) {
                down += 1;
                continue;
            }
            let ask = |mut vnode: proto::internal::vnode_client::VnodeClient<_>| async move {
                vnode.unreported(request).await
            };
            if !node.replicas().vnode(name, ask).await?.is_current {
                return Ok(());
            }
        }
        let n_val = view.catalog.bucket_type(&self.feed.scope.bucket_type)?.n_val();
        if down < Quorum::Majority.of(view.ring().replicas(n_val)) {
            node.propose(Command::ChangeFeeds(FeedChange::Start(self.feed.id))).await?;
            node.ping_all();
        }
        Ok(())
    }

    /// Also says whether there is more.
    async fn gather(&mut self, view: &View) -> Result<(Offers, bool)> {
        let (node, request) = (&self.node, self.asking(view, self.quiet.time));
        let stores = Vec::from_iter(view.topology.storage_nodes().filter(|it| node.is_storing(it)));
        let (mut offers, mut has_more) = (Offers::default(), false);
        for _ in 0..stores.len() {
            if offers.bytes >= GATHERED_BYTES {
                return Ok((offers, true));
            }
            self.turn = (self.turn + 1) % stores.len();
            let name = stores[self.turn];
            match node
                .replicas()
                .vnode(name, |mut vnode| async move { vnode.offer(request).await })
                .await
            {
                Ok(offered) => {
                    has_more |= offered.has_more;
                    offered.offers.into_iter().try_for_each(|offer| offers.add(name, offer))?;
                }
                Err(error) => tracing::debug!(node = &**name, %error, "a store offers no watches"),
            }
        }
        Ok((offers, has_more))
    }

    async fn publish_once(&mut self, mut events: Vec<Event>) -> Result<()> {
        // Repeats are remembered afresh, since their strike may fail again.
        let ids = Vec::from_iter(events.iter().map(|event| event.id));
        events.retain(|event| !self.published.has(event.id));
        self.publish(events).await?;
        let now = self.node.clock.unchecked();
        ids.into_iter().for_each(|id| self.published.add(id, now));
        Ok(())
    }

    /// The same page is tried until it is stored: any other would lie beside each try that failed.
    async fn publish(&self, events: Vec<Event>) -> Result<()> {
        let (node, feed) = (&self.node, &*self.feed);
        let head = node.view().standing_of(feed).head;
        let (number, page) = (head.page + 1, Page { events_before: head.events, events });
        let store = async || -> Result<_> {
            let view = node.serving()?.0;
            view.catalog.feed_with(feed.id)?;
            let after = head.written_at.max(view.catalog.pages_dropped_before(feed));
            node.replicas().write_page(&view, (feed, number), &page, after).await?;
            let stored = node.replicas().read_page(&view, feed, number).await?;
            let dropped = || Reason::Conflict.because("the page was dropped as it was written");
            let stored = stored.ok_or_else(dropped)?;
            Ok((Mark { written_at: stored.last_written, ..stored.mark }, after))
        };
        let mut proposed = Vec::new();
        while !page.events.is_empty() {
            let attempt = async {
                let (page, after) = store().await?;
                proposed.insert(0, page);
                proposed.truncate(PROPOSALS_KEPT);
                let append = FeedChange::Append { feed: feed.id, page, after };
                node.propose(Command::ChangeFeeds(append)).await
            };
            let Err(error) = attempt.await else { break };
            let latest = node.view().standing_of(feed).head;
            if latest.page != head.page {
                // A proposal whose answer was lost may have applied.
                return if proposed.contains(&latest) { Ok(()) } else { Err(error) };
            }
            tracing::debug!(feed = feed.name, %error, "cannot publish a page");
            tokio::time::sleep(REST).await;
        }
        node.ping_all();
        Ok(())
    }

    /// A store that misses it offers the watches again.
    async fn strike(&self, name: Name, request: StrikeRequest) {
        let strike = self
            .node
            .replicas()
            .vnode(&name, |mut vnode| async move { vnode.strike(request).await });
        if self.node.is_storing(&name)
            && let Err(error) = strike.await
        {
            tracing::debug!(node = &*name, %error, "cannot strike watches out");
        }
    }
}
