//! The Feeds service.

use std::sync::Arc;
use std::time::Duration;

use kv_core::base::limits;
use kv_core::cluster::feeds::Mark;
use kv_core::control::{Command, FeedChange};
use kv_core::policy::feeds::{DEFAULT_RETENTION, Feed};
use kv_core::policy::scope::Scope;
use kv_core::{Reason, Result, View};
use kv_replicas::HasReplicas;
use prost::Message;
use proto::page::Tokens;
use proto::respond;
use proto::time::duration;
use proto::v1::{self, feeds_server};
use tonic::Request;

use crate::{Gateway, Reply, tokens};

const START_PATIENCE: Duration = Duration::from_secs(10);
/// A reply takes no further page once it has this much.
const REPLY_BYTES: usize = 256 << 10;
const REPLY_PAGES: u64 = 64;

/// The lineage of the feed's pages, and the last that has been read.
type Cursor = (u64, Mark);

fn cursors(feed: &Feed) -> Tokens {
    Tokens::of(&("feed", feed.id))
}

fn parse(feed: &Feed, cursor: &str) -> Result<Option<Cursor>> {
    cursors(feed).read(cursor).map_err(|_| {
        Reason::InvalidArgument.because(
            "cursor is garbled, or belongs to another feed or to a deleted one of this name; give \
             it as it was returned",
        )
    })
}

fn reply(view: &View, feed: &Feed, through: Mark) -> v1::ReadFeedResponse {
    let cursor = cursors(feed).issue(Some(&(view.feed_lineage(), through)));
    v1::ReadFeedResponse { cursor, ..Default::default() }
}

fn gap(events: Option<u64>, reason: &str) -> Option<v1::FeedGap> {
    Some(v1::FeedGap { events, reason: reason.to_owned() })
}

impl Gateway {
    /// With a view that has every acknowledgement so far.
    async fn feed(&self, name: &str) -> Result<(Arc<View>, Arc<Feed>)> {
        self.node.serving()?;
        let view = self.node.current_view().await?;
        let feed = view.catalog.feed(name)?.clone();
        tokens::check_type(Some(&feed.scope.bucket_type)).map(|()| (view, feed))
    }

    async fn start_feed(&self, request: v1::CreateFeedRequest) -> Result<v1::Feed> {
        let v1::CreateFeedRequest { name, bucket_type, bucket, metadata_keys, retention } = request;
        tokens::check_type(Some(&bucket_type))?;
        let feed = Feed {
            id: self.node.random.number() >> 1,
            name: name.clone(),
            scope: Scope::new(&bucket_type, Some(&*bucket).filter(|name| !name.is_empty())),
            metadata_keys: metadata_keys.into_iter().collect(),
            retention: duration("retention", retention)?.unwrap_or(DEFAULT_RETENTION),
            created_at: self.node.serving()?.1,
            slot: 0,
        };
        feed.validate()?;
        self.administer(Command::ChangeFeeds(FeedChange::Create(feed))).await?;
        let is_starting = |view: &View| {
            view.catalog.feed(&name).is_ok_and(|feed| !view.standing_of(feed).has_started)
        };
        let started = self.node.view_where(|view| !is_starting(view));
        let view = tokio::time::timeout(START_PATIENCE, started).await;
        let view = view.unwrap_or_else(|_| self.node.view());
        Ok(v1::Feed::of(view.catalog.feed(&name)?, &view))
    }

    async fn feeds(&self) -> Result<v1::ListFeedsResponse> {
        let view = self.node.serving()?.0;
        let feeds = view.catalog.feeds.values();
        let visible =
            feeds.filter(|feed| tokens::check_type(Some(&feed.scope.bucket_type)).is_ok());
        Ok(v1::ListFeedsResponse { feeds: visible.map(|feed| v1::Feed::of(feed, &view)).collect() })
    }

    async fn end_feed(&self, name: &str) -> Result<v1::DeleteFeedResponse> {
        let (feed, at) = (self.feed(name).await?.1.id, self.node.serving()?.1);
        self.administer(Command::ChangeFeeds(FeedChange::Delete { feed, at })).await?;
        Ok(v1::DeleteFeedResponse {})
    }

    async fn acknowledge(&self, request: v1::AckFeedRequest) -> Result<v1::AckFeedResponse> {
        let (_, feed) = self.feed(&request.name).await?;
        let empty = || Reason::InvalidArgument.because("cursor is empty; give that of a read");
        let (lineage, through) = parse(&feed, &request.cursor)?.ok_or_else(empty)?;
        let ack = FeedChange::Ack { feed: feed.id, through, lineage };
        self.node.propose(Command::ChangeFeeds(ack)).await.map(|_| v1::AckFeedResponse {})
    }

    async fn read_events(&self, request: v1::ReadFeedRequest) -> Result<v1::ReadFeedResponse> {
        let wait = duration("wait", request.wait)?.unwrap_or_default().min(limits::TTL_MAX);
        let (view, feed) = self.feed(&request.name).await?;
        let standing = view.standing_of(&feed);
        let from = match parse(&feed, &request.cursor)? {
            Some((lineage, mark)) if lineage == view.feed_lineage() => mark,
            None if !standing.has_gap => standing.acked,
            _ => {
                let gap = gap(None, "the cluster has been restored, recovered or rewound");
                return Ok(v1::ReadFeedResponse { gap, ..reply(&view, &feed, standing.acked) });
            }
        };
        let has_news = |view: &View| {
            view.catalog.feed_with(feed.id).is_err()
                || view.standing_of(&feed).head.page > from.page
        };
        tokio::select! {
            biased;
            _ = self.node.view_where(has_news) => {}
            () = tokio::time::sleep(wait) => {}
            () = self.node.draining.cancelled() => {}
        }
        self.pages_after(&feed, from).await
    }

    async fn pages_after(&self, feed: &Feed, from: Mark) -> Result<v1::ReadFeedResponse> {
        let (view, mut through, mut events, mut bytes) = (self.node.view(), from, Vec::new(), 0);
        let standing = view.standing_of(view.catalog.feed_with(feed.id)?);
        let last = standing.head.page.min(from.page.saturating_add(REPLY_PAGES));
        while (standing.dropped.page..last).contains(&through.page) && bytes < REPLY_BYTES {
            let page = self.node.replicas().read_page(&view, feed, through.page + 1).await?;
            let Some(page) = page else { break };
            for event in page.events {
                let event = v1::FeedEvent::try_from(event)?;
                bytes += event.encoded_len();
                events.push(event);
            }
            through = page.mark;
        }
        if through != from || from.page >= last {
            return Ok(v1::ReadFeedResponse { events, ..reply(&view, feed, through) });
        }
        let view = self.node.view();
        let standing = view.standing_of(view.catalog.feed_with(feed.id)?);
        let (dropped, missed) =
            (standing.dropped, standing.dropped.events.checked_sub(from.events));
        let (gap, through) = if dropped.page <= from.page {
            (gap(None, "every copy of them has been lost"), Mark { page: from.page + 1, ..from })
        } else if dropped.page <= standing.acked.page {
            (gap(missed, "they have been acknowledged"), dropped)
        } else {
            (gap(missed, "they have outlived the feed's retention"), dropped)
        };
        Ok(v1::ReadFeedResponse { gap, ..reply(&view, feed, through) })
    }
}

#[tonic::async_trait]
impl feeds_server::Feeds for Gateway {
    async fn create_feed(&self, request: Request<v1::CreateFeedRequest>) -> Reply<v1::Feed> {
        respond(self.start_feed(request.into_inner()).await)
    }

    async fn list_feeds(&self, _: Request<v1::ListFeedsRequest>) -> Reply<v1::ListFeedsResponse> {
        respond(self.feeds().await)
    }

    async fn delete_feed(
        &self,
        request: Request<v1::DeleteFeedRequest>,
    ) -> Reply<v1::DeleteFeedResponse> {
        respond(self.end_feed(&request.get_ref().name).await)
    }

    async fn read_feed(
        &self,
        request: Request<v1::ReadFeedRequest>,
    ) -> Reply<v1::ReadFeedResponse> {
        respond(self.read_events(request.into_inner()).await)
    }

    async fn ack_feed(&self, request: Request<v1::AckFeedRequest>) -> Reply<v1::AckFeedResponse> {
        respond(self.acknowledge(request.into_inner()).await)
    }
}
