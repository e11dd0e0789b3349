//! Watches one link: it keeps the shared types and the list of removed clusters the same on both
//! sides, and reports how the peer stands.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use kv_core::catalog::Catalog;
use kv_core::peer::{Call, ClusterId, LinkReport, Peer, PeerChange, Standing};
use kv_core::report::Blocker;
use kv_core::{Error, Reason, Result, Stamp};
use kv_rpc::{Node, Worker};

const INTERVAL: Duration = Duration::from_millis(500);

pub struct Watcher {
    node: Arc<Node>,
    peer: ClusterId,
    report: LinkReport,
}

impl Worker for Watcher {
    const NAME: &'static str = "peer watcher";

    async fn step(&mut self) -> Result<Duration> {
        let (view, now) = self.node.serving()?;
        let peer = view.topology.peer(&self.peer)?;
        let mut report = match self.check(peer, now).await {
            Ok(report) => report,
            Err(error) => LinkReport {
                up: false,
                blockers: vec![cut_off(peer, &error, now)],
                at_peer: Vec::new(),
                ..self.report.clone()
            },
        };
        Blocker::keep_dates(&mut report.blockers, &self.report.blockers);
        self.report = LinkReport { checked_at: now, ..report };
        self.node.edit_report(|own| drop(own.links.insert(self.peer.clone(), self.report.clone())));
        let changed =
            self.node.view_where(|next| next.catalog.changed_at != view.catalog.changed_at);
        tokio::time::timeout(INTERVAL, changed).await.ok();
        Ok(Duration::ZERO)
    }
}

fn cut_off(peer: &Peer, error: &Error, now: Stamp) -> Blocker {
    let name = &peer.name;
    match error.reason {
        Reason::PeerRemoved => {
            let remedy =
                format!("remove {name} here too, or replace this cluster with an empty one");
            Blocker::new(
                name,
                now,
                "it has removed this cluster as a peer, so reaps and jobs wait",
                remedy,
            )
        }
        _ => {
            let remedy = format!(
                "restore the link; or, if {name} is gone for good, remove it with RemovePeer"
            );
            Blocker::new(name, now, format!("{error}, so reaps and jobs wait"), remedy)
        }
    }
}

impl Watcher {
    pub fn new(node: Arc<Node>, peer: ClusterId) -> Self {
        Self { node, peer, report: LinkReport::default() }
    }

    async fn check(&self, peer: &Peer, now: Stamp) -> Result<LinkReport> {
        let node = &self.node;
        let standing: Standing = node.ask_peer(peer, &Call::Standing, Vec::new()).await?;
        let removed = &node.view().topology.removed_peers;
        if standing.removed != *removed {
            crate::answers::apply(
                node,
                &peer.id,
                PeerChange::Remove(standing.removed.clone()),
                now,
            )
            .await?;
            node.ask_peer::<()>(
                peer,
                &Call::Change(PeerChange::Remove(removed.clone())),
                Vec::new(),
            )
            .await?;
        }
        self.share_addresses(peer, &standing, now).await?;
        let refused = self.share_types(peer, &standing).await?;

        let at_peer =
            standing.blockers.into_iter().map(|blocker| blocker.at_peer(&peer.name)).collect();
        let mut blockers = Vec::new();
        for (name, error) in &refused {
            let reason =
                format!("the rules for the type {name} differ, so it is not synced: {error}");
            blockers.push(Blocker::new(
                &peer.name,
                now,
                reason,
                "change the type so that both clusters can follow it",
            ));
        }
        let (settled, differing) =
            (standing.settled.min(standing.delivered), refused.into_keys().collect());
        Ok(LinkReport { checked_at: now, up: true, settled, differing, blockers, at_peer })
    }

    /// A peer that only receives finds this cluster by its members, and those change.
    async fn share_addresses(&self, peer: &Peer, standing: &Standing, at: Stamp) -> Result<()> {
        let addresses = self.node.view().topology.addresses_for_peers();
        let ours = standing.peers.iter().find(|known| Some(&*known.id) == self.node.cluster_id());
        if let Some(Peer { id, sends: None, receives: Some(types), addresses: known, .. }) = ours
            && *known != addresses
        {
            let change =
                PeerChange::Receive { id: id.clone(), addresses, types: types.clone(), at };
            self.node.ask_peer::<()>(peer, &Call::Change(change), Vec::new()).await?;
        }
        Ok(())
    }

    /// Has each side adopt the other's types where they differ. Returns those that one refuses.
    async fn share_types(
        &self,
        peer: &Peer,
        standing: &Standing,
    ) -> Result<BTreeMap<String, Error>> {
        let (node, ours) = (&self.node, self.node.view().catalog.digests());
        let differs =
            |name: &&String| peer.shares(name) && ours.get(*name) != standing.digests.get(*name);
        let differing: BTreeSet<_> =
            ours.keys().chain(standing.digests.keys()).filter(differs).collect();
        let mut refused = BTreeMap::new();
        if differing.is_empty() {
            return Ok(refused);
        }
        let theirs: Catalog = node.ask_peer(peer, &Call::Catalog, Vec::new()).await?;
        for name in differing {
            match self.share_type(peer, name, &theirs).await {
                Err(error) if matches!(error.reason, Reason::AaeOff | Reason::LimitExceeded) => {
                    drop(refused.insert(name.clone(), error))
                }
                shared => shared?,
            }
        }
        Ok(refused)
    }

    async fn share_type(&self, peer: &Peer, name: &str, theirs: &Catalog) -> Result<()> {
        let (node, now) = (&self.node, self.node.clock.now()?);
        let adopt = |from: &Catalog| {
            let theirs = Box::new(from.bucket_type(name).ok()?.clone());
            Some(PeerChange::Adopt { name: name.to_owned(), theirs, at: now })
        };
        let pulled = match adopt(theirs) {
            Some(change) => crate::answers::apply(node, &peer.id, change, now).await,
            None => Ok(()),
        };
        match adopt(&node.view().catalog) {
            Some(change) => {
                node.ask_peer::<()>(peer, &Call::Change(change), Vec::new()).await.and(pulled)
            }
            None => pulled,
        }
    }
}
