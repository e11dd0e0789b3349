//! How partitions change owners.
//!
//! 1. Copy: the old owners answer reads, writes need a quorum among the old owners and among the
//!    new, and every old owner sends the new ones what it holds.
//! 2. Switch: the new owners answer reads. Writes still go to both, until every store knows.
//! 3. Drain: a former owner refuses the partition, offers each record to the new owners once more,
//!    and removes it when they have all fsynced it.
//!
//! Each step has a layout of its own. A store's answer names its layout, and a gateway that is
//! behind does the work again before it answers. Nothing is reaped meanwhile.
//!
//! Invariant: any read quorum meets any write quorum, and no copy is removed before the new owners
//! hold all that it does.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::job::JobId;
use crate::ring::{Partition, Ring};
use crate::view::Topology;
use crate::{Name, Result, Stamp, View, ensure};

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

impl Topology {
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

    /// Whether a node takes a partition's writes.
    pub fn holds(&self, node: &str, partition: Partition, n_val: u32) -> bool {
        self.rings().any(|ring| ring.is_primary(node, partition, n_val))
    }

    /// The stores that take a partition's writes, those that are read first.
    pub fn holders(&self, partition: Partition, n_val: u32) -> impl Iterator<Item = &Name> {
        let read = self.ring.primaries(partition, n_val);
        let others = self.other_ring().into_iter().flat_map(move |r| r.primaries(partition, n_val));
        let all = read.iter().chain(others.filter(|name| !read.contains(name)));
        all.filter(|name| self.stores.contains_key(*name))
    }

    /// Whether a node has the whole of a partition, and so may be read.
    pub fn has_whole(&self, node: &str, partition: Partition, n_val: u32) -> bool {
        match &self.transfer {
            Some(Transfer { phase: Phase::Switch, .. }) => self.holds(node, partition, n_val),
            _ => self.ring.is_primary(node, partition, n_val),
        }
    }

    /// Where a node sends its records of a partition in the present phase.
    pub fn transfer_targets(&self, node: &str, partition: Partition, n_val: u32) -> Vec<Name> {
        let (owners, is_owner) =
            (self.ring.primaries(partition, n_val), self.ring.is_primary(node, partition, n_val));
        match self.transfer.as_ref().map(|transfer| transfer.phase) {
            Some(Phase::Copy) if is_owner => self
                .holders(partition, n_val)
                .filter(|name| !owners.contains(name))
                .cloned()
                .collect(),
            Some(Phase::Drain) if !is_owner => owners.to_vec(),
            _ => Vec::new(),
        }
    }
}

impl View {
    /// Fails unless a node may be read for all of these partitions. It is asked after the read,
    /// since a partition may be drained during one.
    pub fn check_whole(
        &self,
        node: &str,
        bucket_type: &str,
        partitions: &[Partition],
    ) -> Result<()> {
        let n_val = self.catalog.bucket_type(bucket_type)?.n_val();
        let is_whole = partitions.iter().all(|&p| self.topology.has_whole(node, p, n_val));
        ensure!(is_whole, Moved, "a partition has moved from {node}; try again");
        Ok(())
    }
}
