//! Who is in a cluster: its members, their stores, the ring, and its peers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::cluster::job::JobId;
use crate::cluster::member::{Member, Role};
use crate::cluster::peer::{ClusterId, Links, Peer};
use crate::layout::ring::{Partition, Ring};
use crate::policy::catalog::Catalog;
use crate::{Name, Reason, Result, Stamp};

/// A vnode's store, as the control plane knows it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Store {
    /// Made with the store's directory; `None` once that has been found to be an old copy.
    pub id: Option<u64>,
    /// Made at each start.
    pub epoch: u64,
    /// Since when it has been waiting to be refilled. Until then it counts in no read.
    pub unfilled_since: Option<Stamp>,
    /// Whether, while it waited, some of its data lost its last current replica. A refill then
    /// cannot make up for what it has set aside.
    #[serde(default)]
    pub is_orphan: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    Copy,
    Switch,
    Drain,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transfer {
    pub job: JobId,
    pub phase: Phase,
    /// When the phase began.
    pub since: Stamp,
    /// The ring that is written to and not read: the next, then the last, then an empty one.
    pub other: Ring,
    /// They are members until the transfer ends.
    pub leaving: BTreeSet<Name>,
    /// It does not end before this, by when whatever an evicted store can send is stale.
    pub lasts_until: Stamp,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rewind {
    /// Of the view that it first appeared in.
    pub version: u64,
    pub to: Stamp,
    /// As it was before.
    pub catalog: Catalog,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recovery {
    /// Of the view that it first appeared in; 0 if there has been none.
    pub version: u64,
    /// The control members that were given up, and have not registered since.
    pub lost: BTreeSet<Name>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Topology {
    /// `None` until the cluster has formed.
    pub cluster_id: Option<String>,
    pub max_clock_offset: Duration,
    pub members: BTreeMap<Name, Member>,
    /// The owners that are read.
    pub ring: Ring,
    pub transfer: Option<Transfer>,
    /// The version at which the ring or the transfer last changed.
    pub layout: u64,
    pub stores: BTreeMap<Name, Store>,
    pub peers: BTreeMap<ClusterId, Peer>,
    /// Clusters that reaping no longer waits for, and that can therefore never be peers again.
    pub removed_peers: BTreeSet<ClusterId>,
    /// The links that lead out of other clusters.
    #[serde(default)]
    pub far_links: Links,
    #[serde(default)]
    pub rewind: Option<Arc<Rewind>>,
    #[serde(default)]
    pub recovery: Recovery,
    /// If it was restored from a backup; see [`crate::cluster::old_copies`].
    #[serde(default)]
    pub kin: BTreeSet<ClusterId>,
}

/// The refusal of a removed peer.
pub fn removed(id: &str) -> crate::Error {
    crate::Reason::PeerRemoved.because(format!(
        "cluster {id} was removed as a peer, and may hold data that has been deleted since; \
         it can come back only as a new, empty cluster"
    ))
}

impl Topology {
    pub fn member(&self, name: &str) -> Result<&Member> {
        self.members.get(name).ok_or_else(|| {
            Reason::UnknownMember.because(format!(
                "there is no member \"{name:.255}\"; GetStatus or `ebb cluster status` shows them"
            ))
        })
    }

    pub fn with_role(&self, role: Role) -> impl Iterator<Item = &Name> {
        let members = self.members.iter();
        members.filter(move |(_, member)| member.roles.contains(&role)).map(|(name, _)| name)
    }

    /// Whether a recovery has given a member up, so that nobody waits to hear from it.
    pub fn is_lost(&self, name: &str) -> bool {
        self.recovery.lost.contains(name)
    }

    pub fn is_filled(&self, node: &str) -> bool {
        self.stores.get(node).is_some_and(|store| store.unfilled_since.is_none())
    }

    /// The member that runs the AAE service of a storage node.
    pub fn aae_of(&self, node: &str) -> Option<&Name> {
        let mut members = self.members.iter();
        members.find(|(_, member)| member.aae_of.as_deref() == Some(node)).map(|(name, _)| name)
    }

    pub fn has_aae(&self) -> bool {
        self.storage_nodes().all(|node| self.aae_of(node).is_some())
    }

    pub fn require_aae(&self, needed_by: &str) -> Result<()> {
        self.require_aae_on(self.storage_nodes(), needed_by)
    }

    pub fn require_aae_on<'a>(
        &self,
        mut nodes: impl Iterator<Item = &'a Name>,
        needed_by: &str,
    ) -> Result<()> {
        match nodes.find(|node| self.aae_of(node).is_none()) {
            None => Ok(()),
            Some(node) => Err(crate::Reason::AaeOff.because(format!(
                "{needed_by} needs AAE on every storage node, and {node} has none; set \
                 aae.enabled there (backend_object_ttl works without AAE)"
            ))),
        }
    }

    /// The ring that takes writes besides the one that is read.
    pub fn other_ring(&self) -> Option<&Ring> {
        self.transfer.as_ref().map(|transfer| &transfer.other).filter(|ring| ring.size() > 0)
    }

    pub fn rings(&self) -> impl Iterator<Item = &Ring> + Clone {
        std::iter::once(&self.ring).chain(self.other_ring())
    }

    pub fn is_leaving(&self, name: &str) -> bool {
        self.transfer.as_ref().is_some_and(|transfer| transfer.leaving.contains(name))
    }

    pub fn is_in_rings(&self, name: &str) -> bool {
        self.rings().any(|ring| ring.contains(name))
    }

    /// Whether its store may hold data. A node that has only joined has none; an evicted one has
    /// a place in the old ring and no store.
    pub fn is_storage_node(&self, name: &str) -> bool {
        self.stores.contains_key(name) && (self.is_in_rings(name) || self.is_leaving(name))
    }

    pub fn storage_nodes(&self) -> impl Iterator<Item = &Name> {
        self.stores.keys().filter(|name| self.is_storage_node(name))
    }

    /// The stores that take a partition's writes, those that are read first.
    pub fn holders(&self, partition: Partition, n_val: u32) -> impl Iterator<Item = &Name> {
        let read = self.ring.primaries(partition, n_val);
        let others = self.other_ring().into_iter().flat_map(move |r| r.primaries(partition, n_val));
        let all = read.iter().chain(others.filter(|name| !read.contains(name)));
        all.filter(|name| self.stores.contains_key(*name))
    }
}
