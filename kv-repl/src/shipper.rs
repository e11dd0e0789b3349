//! Real-time replication of one store's changes to one peer.
//!
//! 1. Take a page from the store's outbox, handing in the receipt of the page before.
//! 2. Offer it to the peer, which fsyncs it.
//! 3. If the peer refuses a copy as too old, take the page again, smaller, so that it is quicker.
//!
//! Invariant: a receipt is handed in only for a page that the peer has, so a crash on either side
//! can repeat a page and never skips one.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use kv_cluster::{Node, Worker};
use kv_core::cluster::peer::ClusterId;
use kv_core::{Name, Result, ensure};
use kv_replicas::HasReplicas;
use proto::internal::{OutboxRequest, Write};

const PAGE_KEYS: u32 = 1024;
const LONG_POLL_MILLIS: u32 = 2000;
/// Lets changes gather, so that the peer fsyncs fewer and larger pages.
const GATHER: Duration = Duration::from_millis(20);

pub struct Shipper {
    node: Arc<Node>,
    peer: ClusterId,
    store: Name,
    limit: u32,
    receipt: Option<Bytes>,
    left_some_out: bool,
}

impl Shipper {
    pub fn new(node: Arc<Node>, peer: ClusterId, store: Name) -> Self {
        Self { node, peer, store, limit: PAGE_KEYS, receipt: None, left_some_out: false }
    }
}

impl Worker for Shipper {
    const NAME: &'static str = "shipper";

    async fn step(&mut self) -> Result<Duration> {
        let (node, (view, _)) = (&self.node, self.node.serving()?);
        let peer = view.topology.peer(&self.peer)?;
        let request = OutboxRequest {
            peer: self.peer.clone(),
            receipt: self.receipt.clone(),
            left_some_out: self.left_some_out,
            hold_resend: !node.link_report(&view, peer).differing.is_empty(),
            limit: self.limit,
            wait_millis: LONG_POLL_MILLIS,
            view_version: view.topology.changed_at,
        };
        let page = node
            .replicas()
            .vnode(&self.store, |mut vnode| async move { vnode.outbox(request).await })
            .await?;
        (self.receipt, self.left_some_out) = (None, false);
        let (view, count) = (node.view_from(page.catalog_version).await?, page.entries.len());
        // The peer may have been paused, or given new addresses, while the call waited.
        let peer = view.topology.peer(&self.peer)?;
        ensure!(!peer.paused, NotReady, "the peer is paused");
        if count > 0 {
            let writes = page
                .entries
                .into_iter()
                .map(|entry| Write::merge_entry(entry, page.read_at))
                .collect();
            let delivered = node.replicas().offer(peer, writes).await?;
            if !delivered.stale.is_empty() {
                self.limit = (count as u32).div_ceil(2);
                return Ok(GATHER);
            }
            // Rules differ for a moment after each change. Only a lasting difference is passed
            // over, to be made up for by a resend.
            let lasting = node.link_report(&view, peer).differing;
            ensure!(
                delivered.differing.is_subset(&lasting),
                PeerConflict,
                "the peer has not got the latest rules yet"
            );
            self.left_some_out = !delivered.differing.is_empty();
            node.metrics.replicated.inc_by(count as u64);
        }
        (self.receipt, self.limit) = (page.receipt, PAGE_KEYS.min(self.limit * 2));
        Ok(if page.has_more { Duration::ZERO } else { GATHER })
    }
}
