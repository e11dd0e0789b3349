//! Takes in a peer's rules for a type, if the links lead from there to here.

use std::sync::Arc;

use kv_cluster::Node;
use kv_core::cluster::peer::{self, Peer, PeerChange};
use kv_core::control::{Asked, Command};
use kv_core::policy::bucket_type::BucketType;
use kv_core::scans::fold::Select;
use kv_core::{Result, View, ensure};
use kv_replicas::HasReplicas;

/// A peer, as the audit trail names it.
pub fn asked_by(node: &Node, id: &str) -> Asked {
    let by = format!("peer {}", node.view().topology.peer(id).map_or(id, |peer| &peer.name));
    node.asked_by(by)
}

pub async fn change(node: &Arc<Node>, from: &str, change: PeerChange) -> Result<()> {
    node.propose_as(Some(asked_by(node, from)), Command::ChangePeers(change)).await?;
    node.spread_view().await;
    Ok(())
}

/// Whether this cluster has anything to take from a peer whose rules for a type have this digest.
pub fn has_news(view: &View, from: &Peer, name: &str, digest: u64) -> bool {
    let ours = view.catalog.bucket_type(name).ok();
    let differs = ours.is_none_or(|ours| ours.digest() != digest);
    from.receives(name)
        && match view.topology.flow(name).feed(view.topology.own_id()) {
            Some(feed) => {
                feed == from.id && (differs || !ours.is_some_and(BucketType::is_followed))
            }
            None => differs,
        }
}

pub async fn take(node: &Arc<Node>, from: &str, name: &str, theirs: &BucketType) -> Result<()> {
    let (view, now) = node.serving()?;
    if !has_news(&view, view.topology.peer(from)?, name, theirs.digest()) {
        return Ok(());
    }
    let at = now.plus(view.topology.max_clock_offset);
    let (name, theirs) = (name.to_owned(), Box::new(theirs.clone()));
    if view.topology.flow(&name).is_source(view.topology.own_id()) {
        return change(node, from, PeerChange::Adopt { name, theirs, at }).await;
    }
    view.catalog
        .bucket_type(&name)
        .map_or(Ok(()), |ours| peer::check_may_follow(&name, ours, &theirs))?;
    // A type of the same name may have been made upstream since the link was checked.
    if view.catalog.bucket_type(&name).is_ok_and(|ours| !ours.is_followed()) {
        for filter in peer::affected(&view.catalog, &view.catalog.following(&name, &theirs, at)?) {
            let (scope, (count, _)) =
                (filter.scope.clone(), node.replicas().count(filter, Select::Live).await?);
            ensure!(
                count == 0,
                PeerConflict,
                "the receiving cluster holds {count} objects of its own in {scope} that the \
                 sender's properties or drops would apply to"
            );
        }
    }
    change(node, from, PeerChange::Follow { name, theirs, at }).await
}
