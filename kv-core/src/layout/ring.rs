//! The ring: which storage nodes hold which partition.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Address, Name, Result, ensure};

pub type Partition = u16;

/// For each partition, every storage node in order of preference. The first `n_val` are its
/// primaries and the rest its fallbacks, so no node holds two replicas of a key.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ring {
    pub preferences: Vec<Vec<Name>>,
}

impl Ring {
    pub fn check_size(size: u16) -> Result<()> {
        ensure!(
            size.is_power_of_two() && (8..=1024).contains(&size),
            InvalidArgument,
            "the ring size must be a power of two from 8 to 1024, not {size}"
        );
        Ok(())
    }

    pub fn size(&self) -> u16 {
        self.preferences.len() as u16
    }

    pub fn partitions(&self) -> std::ops::Range<Partition> {
        0..self.size()
    }

    pub fn partition(&self, address: &Address) -> Partition {
        crate::layout::tree::segment(address, self.size().into()) as Partition
    }

    /// The partition that holds item `index` of `count` equal slices of the hash space.
    pub fn partition_of_slice(&self, index: u32, count: u32) -> Partition {
        (u64::from(index) * u64::from(self.size()) / u64::from(count)) as Partition
    }

    /// The storage nodes, in no particular order.
    pub fn nodes(&self) -> &[Name] {
        self.preference(0)
    }

    pub fn contains(&self, node: &str) -> bool {
        self.nodes().iter().any(|name| **name == *node)
    }

    /// How many replicas a key has.
    pub fn replicas(&self, n_val: u32) -> usize {
        self.nodes().len().min(n_val as usize)
    }

    pub fn primaries(&self, partition: Partition, n_val: u32) -> &[Name] {
        self.preference(partition).get(..self.replicas(n_val)).unwrap_or_default()
    }

    pub fn fallbacks(&self, partition: Partition, n_val: u32) -> &[Name] {
        self.preference(partition).get(self.replicas(n_val)..).unwrap_or_default()
    }

    pub fn is_primary(&self, node: &str, partition: Partition, n_val: u32) -> bool {
        self.primaries(partition, n_val).iter().any(|name| **name == *node)
    }

    /// The partitions that `node` is a primary of.
    pub fn owned_by(&self, node: &str, n_val: u32) -> Vec<Partition> {
        self.partitions().filter(|&partition| self.is_primary(node, partition, n_val)).collect()
    }

    /// Each node with the partitions that it is primary number `rank` of. One rank covers the
    /// ring once; all ranks together cover every replica.
    pub fn rank(&self, rank: usize) -> BTreeMap<Name, Vec<Partition>> {
        let mut shares = BTreeMap::<_, Vec<_>>::new();
        for partition in self.partitions() {
            if let Some(node) = self.preference(partition).get(rank) {
                shares.entry(node.clone()).or_default().push(partition);
            }
        }
        shares
    }

    fn preference(&self, partition: Partition) -> &[Name] {
        self.preferences.get(usize::from(partition)).map_or(&[], Vec::as_slice)
    }
}
