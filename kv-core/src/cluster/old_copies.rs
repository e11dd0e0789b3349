//! Keeps out a cluster that may hold what has been deleted and reaped since.
//!
//! 1. Each cluster in a reap commits, with the fence, that it has joined one with each of the others.
//! 2. When all have, those that remove tombstones first commit that the others' parts are confirmed.
//! 3. Each call between two clusters carries the caller's marks. One that has joined less than the
//!    other has confirmed is an old copy, and neither takes a call from the other.
//!
//! A cluster that is restored from a backup has a new id, and so no marks. It names its kin instead,
//! and is never linked to them.
//!
//! Invariant: no value passes between two clusters, of which one has lost a tombstone that the other
//! has reaped.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::cluster::peer::{ClusterId, Links};
use crate::cluster::peer_calls::Standing;
use crate::cluster::topology::Topology;
use crate::{Result, Stamp, ensure};

/// The clocks of the last fences that a cluster has shared with another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SharedReaps {
    pub joined: Stamp,
    pub confirmed: Stamp,
}

impl SharedReaps {
    /// Step 3, for the cluster that has these marks.
    pub fn check_against(self, theirs: Self, id: &str) -> Result<()> {
        ensure!(
            self.joined >= theirs.confirmed,
            OldCopy,
            "the cluster {id} has been put back from an old copy, and may hold data that has been \
             deleted since"
        );
        Ok(())
    }
}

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
