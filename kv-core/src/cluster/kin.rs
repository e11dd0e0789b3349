//! Keeps a cluster that is restored from a backup apart from those that may have deleted its data.
//!
//! It has a new id, and so none of the marks of [`super::old_copies`]. It names its kin instead, and is
//! never linked to them.

use std::collections::BTreeSet;

use crate::cluster::peer::{ClusterId, Links};
use crate::cluster::peer_calls::Standing;
use crate::cluster::topology::Topology;
use crate::{Result, ensure};

fn kin_in(links: &Links) -> BTreeSet<ClusterId> {
    links.values().flat_map(|outgoing| outgoing.kin.iter().cloned()).collect()
}

fn named_in(links: &Links) -> impl Iterator<Item = ClusterId> {
    links.keys().chain(links.values().flat_map(|outgoing| outgoing.to.keys())).cloned()
}

impl Topology {
    /// The kin of a cluster that is restored from a backup of this one.
    pub fn kin_of_a_backup(&self) -> BTreeSet<ClusterId> {
        let links = self.links(0);
        named_in(&links).chain(self.peers.keys().cloned()).chain(kin_in(&links)).collect()
    }
}

impl Standing {
    fn is_connected_to(&self, id: &str) -> bool {
        self.peers.iter().any(|peer| peer.id == id) || self.links.contains_key(id)
    }

    /// Refuses a new link that would bring restored data together with a later state of the same.
    pub fn check_no_kin_of(&self, other: &Self) -> Result<()> {
        let peers = other.peers.iter().map(|peer| peer.id.clone());
        let (kin, theirs) = (kin_in(&self.links), kin_in(&other.links));
        let mut known =
            named_in(&other.links).chain(peers).chain(other.removed.iter().cloned()).chain(theirs);
        ensure!(
            self.is_connected_to(&other.id)
                || other.is_connected_to(&self.id)
                || !known.any(|id| kin.contains(&id)),
            OldCopy,
            "the cluster {} holds data from a backup, which the cluster {} may have deleted since; link \
             a new, empty cluster instead, and bring single buckets back with Restore or `ebb restore`",
            self.id,
            other.id
        );
        Ok(())
    }
}
