//! Watches one link: it passes the types' rules and the list of removed clusters on the way that
//! the link points, learns of the links beyond it, and reports how the peer stands.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kv_cluster::{Node, Worker};
use kv_core::base::shell::last_argument;
use kv_core::cluster::blocker::Blocker;
use kv_core::cluster::peer::{ClusterId, LinkReport, Peer, PeerChange};
use kv_core::cluster::peer_calls::{Call, Standing};
use kv_core::policy::catalog::Catalog;
use kv_core::{Error, Reason, Result, Stamp};
use kv_replicas::HasReplicas;

use crate::rules;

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
    let (name, remove) = (&peer.name, format!("`ebb peer remove {}`", last_argument(&peer.name)));
    match error.reason {
        Reason::PeerRemoved => {
            let remedy =
                format!("run {remove} here too, or replace this cluster with an empty one");
            Blocker::new(
                name,
                now,
                "it has removed this cluster as a peer, so reaps and jobs wait",
                remedy,
            )
        }
        Reason::OldCopy => {
            let remedy = "put its current disks back; or export what has been written to the old \
                          copy, remove it as a peer, and replace it with an empty cluster";
            Blocker::new(
                name,
                now,
                format!("{error}; nothing passes, so reaps and jobs wait"),
                remedy,
            )
        }
        Reason::OtherRelease => {
            let reason = format!("{error}; the link is paused, so reaps and jobs wait");
            Blocker::new(name, now, reason, format!("upgrade {name}; the link goes on by itself"))
        }
        _ => {
            let remedy = format!("restore the link; or, if {name} is gone for good, run {remove}");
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
        let standing: Standing =
            node.replicas().ask_peer(peer, &Call::Standing, Vec::new()).await?;
        let topology = node.view().topology.clone();
        let news = topology.news_in(standing.links.clone());
        if !news.is_empty() {
            rules::change(node, &peer.id, PeerChange::Learn(news)).await?;
        }
        if peer.receives.is_some() && !standing.removed.is_subset(&topology.removed_peers) {
            rules::change(node, &peer.id, PeerChange::Remove(standing.removed.clone())).await?;
        }
        self.share_addresses(peer, &standing).await?;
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
    async fn share_addresses(&self, peer: &Peer, standing: &Standing) -> Result<()> {
        let addresses = self.node.view().topology.addresses_for_peers();
        let ours = standing.peers.iter().find(|known| Some(&*known.id) == self.node.cluster_id());
        if let Some(Peer { sends: None, receives: Some(types), addresses: known, .. }) = ours
            && *known != addresses
        {
            let call = Call::Receive { addresses, types: types.clone() };
            self.node.replicas().ask_peer::<()>(peer, &call, Vec::new()).await?;
        }
        Ok(())
    }

    /// Returns the types that cannot be shared.
    async fn share_types(
        &self,
        peer: &Peer,
        standing: &Standing,
    ) -> Result<BTreeMap<String, Error>> {
        let (node, view, mut refused) = (&self.node, self.node.view(), BTreeMap::new());
        let mut note = |name: &str, shared: Result<()>| match shared {
            Err(error)
                if matches!(
                    error.reason,
                    Reason::AaeOff | Reason::LimitExceeded | Reason::PeerConflict
                ) =>
            {
                refused.insert(name.to_owned(), error);
                Ok(())
            }
            shared => shared,
        };
        let mut wanted = standing.digests.clone();
        wanted.retain(|name, digest| rules::has_news(&view, peer, name, *digest));
        if !wanted.is_empty() {
            let theirs: Catalog =
                node.replicas().ask_peer(peer, &Call::Catalog, Vec::new()).await?;
            // It shows a type only once it has recorded the link.
            for (name, theirs) in theirs.types().filter(|(name, _)| wanted.contains_key(*name)) {
                note(name, rules::take(node, &peer.id, name, theirs).await)?;
            }
        }
        let view = node.view();
        for (name, ours) in view.catalog.types().filter(|(name, _)| peer.sends(name)) {
            if standing.digests.get(name) != Some(&ours.digest()) {
                let call = Call::Share { name: name.to_owned(), theirs: Box::new(ours.clone()) };
                note(name, node.replicas().ask_peer(peer, &call, Vec::new()).await)?;
                // Removing a cluster can leave two that send a type to a third, and not to each other.
                note(name, view.topology.flow(name).check_one_origin(&peer.id, name))?;
            }
        }
        Ok(refused)
    }
}
