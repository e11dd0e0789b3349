//! Shows as a blocker that a cluster keeps refusing this one. Reaps and the stream try again in
//! silence, and also call clusters that no link's report covers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kv_cluster::Node;
use kv_core::Error;
use kv_core::cluster::peer::ClusterId;
use parking_lot::Mutex;
use tokio::time::Instant;

/// A cluster hears of a link beyond its own peers within this.
const PATIENCE: Duration = Duration::from_secs(3);
const FORGOTTEN_AFTER: Duration = Duration::from_secs(30);

/// The first and the last, by cluster.
#[derive(Clone, Default)]
pub struct Refusals(Arc<Mutex<BTreeMap<ClusterId, (Instant, Instant)>>>);

fn topic(id: &str) -> String {
    format!("refused by {id}")
}

impl Refusals {
    pub fn note(&self, node: &Arc<Node>, id: &ClusterId, error: &Error) {
        let (mut refusals, now) = (self.0.lock(), Instant::now());
        let (first, last) = refusals.entry(id.clone()).or_insert_with(|| {
            node.spawn(self.clone().forget(node.clone(), id.clone()));
            (now, now)
        });
        *last = now;
        if now - *first > PATIENCE {
            let name = node.view().topology.name_of(id);
            let reason = format!("{name} refuses its calls, so reaps and jobs wait: {error}");
            node.report_trouble(&topic(id), reason, "correct security.peers_file there");
        }
    }

    async fn forget(self, node: Arc<Node>, id: ClusterId) {
        loop {
            tokio::time::sleep(PATIENCE).await;
            let mut refusals = self.0.lock();
            if refusals.get(&id).is_none_or(|(_, last)| last.elapsed() > FORGOTTEN_AFTER) {
                refusals.remove(&id);
                return node.clear_trouble(&topic(&id));
            }
        }
    }
}
