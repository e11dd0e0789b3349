//! Drops the pages of a feed that have been acknowledged, or have outlived its retention.

use std::sync::Arc;

use kv_cluster::Node;
use kv_core::Result;
use kv_core::control::{Command, FeedChange};
use kv_core::policy::feeds::Feed;
use kv_replicas::HasReplicas;

pub async fn trim(node: &Arc<Node>, feed: &Feed) -> Result<()> {
    let view = node.view();
    let (standing, horizon) = (view.standing_of(feed), view.times.agreed.minus(feed.retention));
    let (mut lapsed, mut last) = (standing.done(), standing.head.page);
    if standing.head.written_at < horizon {
        lapsed = standing.head;
    }
    // Pages are in the order of their dates.
    while standing.waiting_since < horizon && lapsed.page < last {
        let middle = lapsed.page + (last - lapsed.page).div_ceil(2);
        match node.replicas().read_page(&view, feed, middle).await? {
            Some(page) if page.last_written < horizon => lapsed = page.mark,
            _ => last = middle - 1,
        }
    }
    let trim = FeedChange::Trim { feed: feed.id, lapsed, horizon };
    node.propose(Command::ChangeFeeds(trim)).await.map(drop)
}
