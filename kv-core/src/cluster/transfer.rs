//! How partitions change owners.
//!
//! 1. Copy: the old owners answer reads, writes need a quorum among the old owners and among the
//!    new, and every old owner sends the new ones what it holds.
//! 2. Switch: the new owners answer reads. Writes still go to both, until every store knows.
//! 3. Drain: a former owner refuses the partition, offers each record to the new owners once more,
//!    and removes it, durably, when they have all fsynced it.
//!
//! Each step has a layout of its own. A store's answer names its layout, and a gateway that is
//! behind does the work again before it answers. Nothing is reaped meanwhile.
//!
//! Invariant: any read quorum meets any write quorum, and no copy is removed before the new owners
//! hold all that it does.

use crate::cluster::topology::{Phase, Topology, Transfer};
use crate::layout::ring::Partition;
use crate::{Name, Result, View, ensure};

impl Topology {
    /// Whether a node takes a partition's writes.
    pub fn holds(&self, node: &str, partition: Partition, n_val: u32) -> bool {
        self.rings().any(|ring| ring.is_primary(node, partition, n_val))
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
