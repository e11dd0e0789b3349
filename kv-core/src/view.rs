//! The view: one version of the cluster's metadata, as every service sees it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::catalog::Catalog;
use crate::expiry::Agreed;
use crate::job::{Job, JobId};
use crate::links::Links;
use crate::peer::{ClusterId, Peer};
use crate::reap::{Fence, Marks};
use crate::rewind::Rewind;
use crate::ring::Ring;
use crate::transfer::Transfer;
use crate::{Address, Name, Reason, Result, Stamp};

/// The version of what members and peers say to each other: that of the package `ebb.internal`.
pub const PROTOCOL: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Gateway,
    Vnode,
    Aae,
    Sweeper,
    Control,
    Repl,
}

impl Role {
    pub const ALL: [Self; 6] =
        [Self::Gateway, Self::Vnode, Self::Aae, Self::Sweeper, Self::Control, Self::Repl];

    pub fn name(self) -> &'static str {
        match self {
            Self::Gateway => "gateway",
            Self::Vnode => "vnode",
            Self::Aae => "aae",
            Self::Sweeper => "sweeper",
            Self::Control => "control",
            Self::Repl => "repl",
        }
    }
}

/// One process.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub address: String,
    pub zone: String,
    pub roles: BTreeSet<Role>,
    pub version: String,
    pub raft_id: Option<u64>,
    /// The vnode that its AAE service belongs to.
    pub aae_of: Option<Name>,
    pub protocol: u32,
}

impl Member {
    /// Whether it keeps data, and so stays a member while it is down.
    pub fn has_state(&self) -> bool {
        [Role::Vnode, Role::Control, Role::Aae].iter().any(|role| self.roles.contains(role))
    }
}

/// A vnode's store, as the control plane knows it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Store {
    /// Made with the store's directory; `None` once that has been found to be an old copy.
    pub id: Option<u64>,
    /// Made at each start.
    pub epoch: u64,
    /// Since when it has been waiting to be refilled. Until then it counts in no read.
    pub unfilled_since: Option<Stamp>,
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
}

/// The part of the view that moves every second.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Times {
    /// What a majority's clocks have passed. Data is destroyed by this time only.
    pub agreed: Stamp,
    /// No sibling written at or before this is waiting in a hint.
    pub settled: Stamp,
    pub fence: Fence,
    /// See [`crate::spread`].
    #[serde(default)]
    pub spread: Fence,
    pub marks: BTreeMap<Name, Marks>,
    /// How far each Raft id is known to have applied the log.
    pub applied: BTreeMap<u64, u64>,
    pub voters: BTreeSet<Name>,
}

/// A part of the view that rarely changes, and is sent only when it has.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Section<T> {
    pub changed_at: u64,
    value: Arc<T>,
}

impl<T: Clone> Section<T> {
    pub(crate) fn edit(&mut self, version: u64) -> &mut T {
        self.changed_at = version;
        Arc::make_mut(&mut self.value)
    }

    fn since(&self, version: u64) -> Option<Self> {
        (self.changed_at > version).then(|| self.clone())
    }
}

impl<T> Deref for Section<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct View {
    /// The index of the last Raft entry in it.
    pub version: u64,
    pub topology: Section<Topology>,
    pub catalog: Section<Catalog>,
    /// The jobs that have not ended.
    pub jobs: Section<BTreeMap<JobId, Arc<Job>>>,
    pub times: Times,
}

/// What turns any view from version `since` on into a later one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ViewUpdate {
    since: u64,
    version: u64,
    topology: Option<Section<Topology>>,
    catalog: Option<Section<Catalog>>,
    jobs: Option<Section<BTreeMap<JobId, Arc<Job>>>>,
    times: Times,
}

impl View {
    pub fn ring(&self) -> &Ring {
        &self.topology.ring
    }

    pub fn agreed(&self) -> Agreed {
        Agreed { time: self.times.agreed, spread: self.times.spread.settled }
    }

    pub fn primaries(&self, address: &Address) -> Result<&[Name]> {
        let n_val = self.catalog.bucket_type(address.bucket_type())?.n_val();
        Ok(self.ring().primaries(self.ring().partition(address), n_val))
    }

    /// The stores that take a key's writes: its primaries, and any that a transfer adds.
    pub fn holders(&self, address: &Address) -> Result<impl Iterator<Item = &Name> + use<'_>> {
        let n_val = self.catalog.bucket_type(address.bucket_type())?.n_val();
        Ok(self.topology.holders(self.ring().partition(address), n_val))
    }

    /// The first version with this view's rules and owners.
    pub fn rules_version(&self) -> u64 {
        self.catalog.changed_at.max(self.topology.layout)
    }

    /// The job during which no fence is committed, if there is one.
    pub fn job_that_stops_reaping(&self) -> Option<&Arc<Job>> {
        self.jobs.values().find(|job| job.spec.task.is_of_whole_cluster())
    }

    pub fn update_since(&self, since: u64) -> Option<ViewUpdate> {
        (self.version > since).then(|| ViewUpdate {
            since,
            version: self.version,
            topology: self.topology.since(since),
            catalog: self.catalog.since(since),
            jobs: self.jobs.since(since),
            times: self.times.clone(),
        })
    }

    /// The later view, unless the update is old news or starts beyond this one.
    pub fn updated(&self, update: ViewUpdate) -> Option<Self> {
        (update.since..update.version).contains(&self.version).then(|| Self {
            version: update.version,
            topology: update.topology.unwrap_or_else(|| self.topology.clone()),
            catalog: update.catalog.unwrap_or_else(|| self.catalog.clone()),
            jobs: update.jobs.unwrap_or_else(|| self.jobs.clone()),
            times: update.times,
        })
    }
}
