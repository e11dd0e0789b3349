//! Reads cached trees, and narrows the difference between two down to keys.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join;
use kv_core::layout::{keys, tree};
use kv_core::{Address, Name, Object, Result, View};
use proto::internal::{ClocksRequest, HashesRequest};

use crate::replicas::HasReplicas;
use kv_cluster::Node;

/// How many differing branches are worked through at a time.
pub const BRANCHES_PER_STEP: usize = 256;
const CONFIRM_PAUSE: Duration = Duration::from_millis(100);
const CLOCKS_PER_PAGE: u32 = 4096;
/// Bounds what one step of an exchange holds; the rest is found by the next exchange.
const HEADS_MAX: usize = 131_072;

/// A page of heads, and where the next starts.
pub type HeadPage = (Vec<(Address, Object)>, Option<Vec<u8>>);

pub trait TreeSource: Sync {
    /// The hash of each branch or, with `segments`, of each segment of each.
    fn hashes(
        &self,
        branches: &[u32],
        segments: bool,
    ) -> impl Future<Output = Result<Vec<u32>>> + Send;

    /// The heads in ascending segments.
    fn heads(
        &self,
        segments: &[u32],
        from: Vec<u8>,
        limit: u32,
    ) -> impl Future<Output = Result<HeadPage>> + Send;
}

/// The tree of one storage node for one `n_val`.
pub struct CachedTree<'a> {
    pub node: &'a Arc<Node>,
    pub store: &'a Name,
    pub n_val: u32,
    pub catalog_version: u64,
}

impl TreeSource for CachedTree<'_> {
    async fn hashes(&self, branches: &[u32], segments: bool) -> Result<Vec<u32>> {
        let (n_val, catalog_version) = (self.n_val, self.catalog_version);
        let request =
            HashesRequest { n_val, branches: branches.to_vec(), segments, catalog_version };
        Ok(self
            .node
            .replicas()
            .aae(self.store, |mut aae| async move { aae.hashes(request).await })
            .await?
            .hashes)
    }

    async fn heads(&self, segments: &[u32], from: Vec<u8>, limit: u32) -> Result<HeadPage> {
        let request = ClocksRequest {
            n_val: self.n_val,
            segments: segments.to_vec(),
            from: from.into(),
            limit,
        };
        let page = self
            .node
            .replicas()
            .aae(self.store, |mut aae| async move { aae.clocks(request).await })
            .await?;
        let heads = page.heads.iter().map(|entry| entry.to_head()).collect::<Result<_>>()?;
        Ok((heads, page.next.map(Vec::from)))
    }
}

/// The tree of the whole cluster for one `n_val`, with each partition read from one primary.
pub struct ClusterTree<'a> {
    pub node: &'a Arc<Node>,
    pub view: &'a View,
    pub n_val: u32,
}

impl ClusterTree<'_> {
    fn at<'a>(&'a self, store: &'a Name) -> CachedTree<'a> {
        CachedTree {
            node: self.node,
            store,
            n_val: self.n_val,
            catalog_version: self.view.catalog.changed_at,
        }
    }
}

impl TreeSource for ClusterTree<'_> {
    async fn hashes(&self, branches: &[u32], segments: bool) -> Result<Vec<u32>> {
        let width = if segments { tree::SEGMENTS_PER_BRANCH as usize } else { 1 };
        let partition =
            |branch: u32| self.view.ring().partition_of_slice(branch, tree::CACHED_BRANCHES);
        let mut hashes = vec![0; branches.len() * width];
        let mut exclusions = self.node.replicas().exclusions(self.view, self.n_val).await?;
        let mut missing: BTreeSet<_> = branches.iter().map(|&branch| partition(branch)).collect();
        while !missing.is_empty() {
            for (store, partitions) in
                self.node.replicas().cover(self.view, self.n_val, missing.clone(), &exclusions)?
            {
                let is_here = |(_, branch): &(usize, u32)| {
                    partitions.binary_search(&partition(*branch)).is_ok()
                };
                let (places, here): (Vec<_>, Vec<_>) =
                    branches.iter().copied().enumerate().filter(is_here).unzip();
                match self.at(&store).hashes(&here, segments).await {
                    Ok(found) => {
                        for (place, found) in places.into_iter().zip(found.chunks_exact(width)) {
                            hashes[place * width..][..width].copy_from_slice(found);
                        }
                        missing.retain(|partition| !partitions.contains(partition));
                    }
                    Err(error) => exclusions.add(store, error),
                }
            }
        }
        Ok(hashes)
    }

    async fn heads(&self, segments: &[u32], from: Vec<u8>, limit: u32) -> Result<HeadPage> {
        let partition =
            |segment: &u32| self.view.ring().partition_of_slice(*segment, tree::CACHED_SIZE);
        let keys = |segment: &u32| keys::starting_with(&keys::segment_prefix(self.n_val, *segment));
        let rest = &segments[segments.partition_point(|segment| keys(segment).end <= from)..];
        let Some(first) = rest.first().map(partition) else { return Ok((Vec::new(), None)) };
        let (here, later) =
            rest.split_at(rest.partition_point(|segment| partition(segment) == first));
        let mut exclusions = self.node.replicas().exclusions(self.view, self.n_val).await?;
        loop {
            let store =
                self.node.replicas().cover_one(self.view, self.n_val, first, &exclusions)?;
            match self.at(&store).heads(here, from.clone(), limit).await {
                Ok((heads, next)) => {
                    return Ok((heads, next.or(later.first().map(|next| keys(next).start))));
                }
                Err(error) => exclusions.add(store, error),
            }
        }
    }
}

/// Compares two trees. Each comparison of hashes is made twice, `pause` apart, and only what
/// differs both times counts.
pub struct Differ<A, B> {
    pub ours: A,
    pub theirs: B,
    pub pause: Duration,
}

impl<'a> Differ<CachedTree<'a>, CachedTree<'a>> {
    /// For two stores of this cluster, with the branches that both are primaries of.
    pub fn between(
        node: &'a Arc<Node>,
        view: &View,
        stores: [&'a Name; 2],
        n_val: u32,
    ) -> (Self, Vec<u32>) {
        let is_shared = |branch: &u32| {
            let partition = view.ring().partition_of_slice(*branch, tree::CACHED_BRANCHES);
            stores.iter().all(|store| view.ring().is_primary(store, partition, n_val))
        };
        let [ours, theirs] = stores.map(|store| CachedTree {
            node,
            store,
            n_val,
            catalog_version: view.catalog.changed_at,
        });
        (
            Self { ours, theirs, pause: CONFIRM_PAUSE },
            (0..tree::CACHED_BRANCHES).filter(is_shared).collect(),
        )
    }
}

impl<A: TreeSource, B: TreeSource> Differ<A, B> {
    async fn compare(&self, branches: &[u32], segments: bool) -> Result<Vec<u32>> {
        let (ours, theirs) =
            (self.ours.hashes(branches, segments), self.theirs.hashes(branches, segments));
        let (ours, theirs) = try_join(ours, theirs).await?;
        Ok(match segments {
            true => tree::differences(tree::segments_of(branches), &ours, &theirs),
            false => tree::differences(branches.iter().copied(), &ours, &theirs),
        })
    }

    pub async fn branches(&self, among: Vec<u32>) -> Result<Vec<u32>> {
        let first = self.compare(&among, false).await?;
        if first.is_empty() {
            return Ok(first);
        }
        tokio::time::sleep(self.pause).await;
        self.compare(&first, false).await
    }

    /// In ascending order.
    pub async fn segments(&self, branches: &[u32]) -> Result<Vec<u32>> {
        let mut segments = self.compare(branches, true).await?;
        segments.sort_unstable();
        if !segments.is_empty() {
            tokio::time::sleep(self.pause).await;
            let mut again = self.compare(branches, true).await?;
            again.sort_unstable();
            segments.retain(|segment| again.binary_search(segment).is_ok());
        }
        Ok(segments)
    }

    /// The keys in these segments whose siblings differ, after `trim` has removed any that do not count.
    pub async fn keys(
        &self,
        segments: &[u32],
        trim: impl Fn(&Address, &mut Object) + Copy,
    ) -> Result<Vec<Address>> {
        let ((ours, our_end), (mut theirs, their_end)) =
            try_join(hashed(&self.ours, segments, trim), hashed(&self.theirs, segments, trim))
                .await?;
        let differs = |(address, hash): &(Address, u32)| theirs.remove(address) != Some(*hash);
        let mut keys: Vec<_> =
            ours.into_iter().filter(differs).map(|(address, _)| address).collect();
        keys.extend(theirs.into_keys());
        // Past where either side stopped, every key would seem to differ.
        keys.retain(|address| tree::segment(address, tree::CACHED_SIZE) <= our_end.min(their_end));
        Ok(keys)
    }
}

/// Also gives the last segment that it read, if it stopped short.
async fn hashed(
    source: &impl TreeSource,
    segments: &[u32],
    trim: impl Fn(&Address, &mut Object),
) -> Result<(BTreeMap<Address, u32>, u32)> {
    let (mut hashes, mut from) = (BTreeMap::new(), (!segments.is_empty()).then(Vec::new));
    while let Some(start) = from {
        let (heads, next) = source.heads(segments, start, CLOCKS_PER_PAGE).await?;
        let reached = heads.last().map(|(address, _)| tree::segment(address, tree::CACHED_SIZE));
        hashes.extend(heads.into_iter().filter_map(|(address, mut head)| {
            trim(&address, &mut head);
            let hash = tree::hash(&address, &head, 0);
            (!head.is_tombstone()).then_some((address, hash))
        }));
        if let Some(segment) = reached.filter(|_| next.is_some() && hashes.len() >= HEADS_MAX) {
            return Ok((hashes, segment));
        }
        from = next;
    }
    Ok((hashes, u32::MAX))
}

#[cfg(test)]
mod tests {
    use kv_core::Sibling;
    use kv_core::records::vector::Dot;

    use super::*;

    /// Keys in the order of their segments, each with the same one version.
    impl TreeSource for &[Address] {
        async fn hashes(&self, _: &[u32], _: bool) -> Result<Vec<u32>> {
            unreachable!("only heads are compared")
        }

        async fn heads(&self, _: &[u32], from: Vec<u8>, limit: u32) -> Result<HeadPage> {
            let sibling = Sibling { dot: Dot { actor: 1, counter: 1 }, ..Sibling::default() };
            let head = Object { siblings: vec![sibling], ..Object::default() };
            let start = from.try_into().map_or(0, usize::from_be_bytes);
            let end = self.len().min(start + limit as usize);
            let page = self[start..end].iter().map(|address| (address.clone(), head.clone()));
            Ok((page.collect(), (end < self.len()).then(|| end.to_be_bytes().to_vec())))
        }
    }

    #[tokio::test]
    async fn keys_past_where_one_side_stopped_reading_do_not_seem_to_differ() {
        let address = |key: usize| Address::new("t", "b", &key.to_string()).unwrap();
        let mut all = Vec::from_iter((0..HEADS_MAX + 10_000).map(address));
        all.sort_by_cached_key(|address| tree::segment(address, tree::CACHED_SIZE));
        let differ = Differ { ours: &all[..], theirs: &all[1000..], pause: Duration::ZERO };
        let found = BTreeSet::from_iter(differ.keys(&[0], |_, _| {}).await.unwrap());
        assert!(all[..1000].iter().all(|address| found.contains(address)));
        // The one segment in which a side stopped may be cut in two.
        assert!(found.len() < 1010, "{}", found.len());
    }
}
