//! Full-sync: finds what real-time replication could not carry, such as a change on a lost disk.
//!
//! 1. Compare the cached trees if both clusters hold the same types in them, and otherwise a
//!    tree built for each type or bucket.
//! 2. Narrow the difference down to keys, as an exchange does.
//! 3. Send the peer what this cluster holds of them.
//!
//! Invariant: tombstones are in no tree, and copies pass the fence like any other, so a full-sync
//! neither copies a reaped tombstone back nor revives what it covered.

use std::sync::Arc;
use std::time::Duration;

use kv_cluster::{Node, Worker};
use kv_core::cluster::peer::{ClusterId, Peer};
use kv_core::cluster::peer_calls::{Call, Standing, Synced, Trees};
use kv_core::layout::tree::CACHED_BRANCHES;
use kv_core::policy::scope::Scope;
use kv_core::{Address, Object, Result, View, ensure};
use kv_replicas::HasReplicas;
use kv_replicas::trees::{BRANCHES_PER_STEP, Differ};

use crate::trees::{LocalTrees, PeerTrees};

/// Longer than a change normally takes to reach the peer.
const CONFIRM_PAUSE: Duration = Duration::from_millis(200);

/// Buckets outside the AAE store take a scan of their values, so they are compared on request only.
fn trees(view: &View, peer: &Peer, standing: &Standing, with_excluded: bool) -> Result<Vec<Trees>> {
    let digests = view.catalog.digests();
    let has_aae = standing.has_aae && view.topology.has_aae();
    let uses_cached =
        has_aae && digests == standing.digests && digests.keys().all(|name| peer.sends(name));
    let mut trees = Vec::from_iter(uses_cached.then_some(Trees::Cached));
    for (name, _) in digests
        .iter()
        .filter(|(name, digest)| peer.sends(name) && standing.digests.get(*name) == Some(digest))
    {
        for part in view.catalog.parts(&Scope::new(name, None))? {
            let is_excluded = view.catalog.rules_in(&part)?.props.aae_tree_exclude;
            if if is_excluded { with_excluded } else { !uses_cached } {
                trees.push(Trees::Range(part));
            }
        }
    }
    Ok(trees)
}

pub async fn run(node: &Arc<Node>, peer: &ClusterId, with_excluded: bool) -> Result<Synced> {
    let (view, now) = node.serving()?;
    let peer = view.topology.peer(peer)?;
    let name = &peer.name;
    ensure!(
        peer.sends.is_some(),
        InvalidArgument,
        "this cluster does not send to {name}; add it with AddPeer or `ebb peer add` first"
    );
    let standing = node.replicas().ask_peer(peer, &Call::Standing, Vec::new()).await?;
    // What has expired is no difference, whichever side has got round to removing it.
    let without_dead = |address: &Address, head: &mut Object| {
        if let Ok(rules) = view.catalog.rules_at(address) {
            head.siblings
                .retain(|sibling| !rules.is_dead(sibling, now) || rules.keeps(sibling, now));
        }
    };
    let mut synced = Synced::default();
    for trees in trees(&view, peer, &standing, with_excluded)? {
        let differ = Differ {
            ours: LocalTrees::new(node, &view, trees.clone()),
            theirs: PeerTrees { node, peer, trees },
            pause: CONFIRM_PAUSE,
        };
        for branches in
            differ.branches((0..CACHED_BRANCHES).collect()).await?.chunks(BRANCHES_PER_STEP)
        {
            let keys = differ.keys(&differ.segments(branches).await?, without_dead).await?;
            synced.differences += keys.len() as u64;
            synced.repaired += node.replicas().deliver(peer, &keys).await?;
        }
    }
    node.metrics.full_syncs.inc();
    node.metrics.full_sync_repairs.inc_by(synced.repaired);
    Ok(synced)
}

pub struct Scheduled {
    node: Arc<Node>,
    peer: ClusterId,
    interval: Duration,
}

impl Scheduled {
    pub fn new(node: Arc<Node>, peer: ClusterId, interval: Duration) -> Self {
        Self { node, peer, interval }
    }
}

impl Worker for Scheduled {
    const NAME: &'static str = "full-sync";

    async fn step(&mut self) -> Result<Duration> {
        tokio::time::sleep(self.interval).await;
        let view = self.node.view();
        // A resend is on its way with all that a full-sync would find.
        if !self.node.backlog(&view, view.topology.peer(&self.peer)?).is_resending {
            run(&self.node, &self.peer, false).await?;
        }
        Ok(Duration::ZERO)
    }
}
