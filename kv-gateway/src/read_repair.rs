//! Repairs, in batches, the keys on which a read found the primaries to disagree.

use std::sync::Arc;
use std::time::Duration;

use kv_cluster::{Node, Worker};
use kv_core::{Address, Result};
use kv_replicas::HasReplicas;
use tokio::sync::mpsc;

const QUEUE_KEYS: usize = 16_384;
const BATCH_KEYS: usize = 512;
/// Most disagreements are writes in flight, and are over by then.
const SETTLE: Duration = Duration::from_millis(20);

#[derive(Clone)]
pub struct RepairQueue(mpsc::Sender<Address>);

struct Repairer {
    node: Arc<Node>,
    queue: mpsc::Receiver<Address>,
}

impl RepairQueue {
    pub fn start(node: &Arc<Node>) -> Self {
        let (sender, queue) = mpsc::channel(QUEUE_KEYS);
        node.spawn_worker(Repairer { node: node.clone(), queue });
        Self(sender)
    }

    /// A key that does not fit is left to anti-entropy, or to the next read.
    pub fn push(&self, address: Address) {
        if self.0.try_send(address).is_err() {
            tracing::debug!("the read repair queue is full");
        }
    }
}

impl Worker for Repairer {
    const NAME: &'static str = "read repair";

    async fn step(&mut self) -> Result<Duration> {
        let mut addresses = Vec::new();
        self.queue.recv_many(&mut addresses, BATCH_KEYS).await;
        tokio::time::sleep(SETTLE).await;
        addresses.sort_unstable();
        addresses.dedup();
        self.node.replicas().reconcile(&addresses).await.map(|_| Duration::ZERO)
    }
}
