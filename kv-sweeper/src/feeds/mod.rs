//! Gives each feed a keeper, on one of the sweepers. Two at once would only repeat events.

mod judging;
mod keeper;
mod quiet;
mod trimming;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kv_cluster::{Node, Worker};
use kv_core::Result;
use kv_core::cluster::member::Role;
use kv_core::policy::feeds::FeedId;
use tokio::task::AbortHandle;

use self::keeper::Keeper;

const RECHECK: Duration = Duration::from_millis(500);

pub struct Keepers {
    node: Arc<Node>,
    running: BTreeMap<FeedId, AbortHandle>,
}

impl Keepers {
    pub fn new(node: Arc<Node>) -> Self {
        Self { node, running: BTreeMap::new() }
    }
}

impl Worker for Keepers {
    const NAME: &'static str = "feeds";

    async fn step(&mut self) -> Result<Duration> {
        let (node, is_idle) = (&self.node, self.running.is_empty());
        let view = node.view_where(|view| !is_idle || !view.catalog.feeds.is_empty()).await;
        let is_ours = |id: FeedId| {
            view.catalog.feed_with(id).is_ok()
                && node.responsible(view.topology.with_role(Role::Sweeper), id) == Some(&node.name)
        };
        self.running.extract_if(.., |id, _| !is_ours(*id)).for_each(|(_, keeper)| keeper.abort());
        for feed in view.catalog.feeds.values().filter(|feed| is_ours(feed.id)) {
            let start = || node.spawn_worker(Keeper::new(node.clone(), feed.clone()));
            self.running.entry(feed.id).or_insert_with(start);
        }
        Ok(RECHECK)
    }
}
