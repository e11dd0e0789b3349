//! The trees that a full-sync compares. They do not depend on a cluster's ring or `n_val`: a
//! segment is the top bits of a key's hash, and trees over different keys merge by XOR.

use std::sync::Arc;

use kv_cluster::Node;
use kv_core::cluster::peer::Peer;
use kv_core::cluster::peer_calls::{Call, Trees};
use kv_core::layout::tree::{CACHED_SIZE, SEGMENTS_PER_BRANCH, Tree};
use kv_core::policy::filter::{Filter, Segments};
use kv_core::policy::scope::Scope;
use kv_core::scans::fold::{Fold, Output, Page, Select};
use kv_core::{Result, View};
use kv_replicas::HasReplicas;
use kv_replicas::trees::{ClusterTree, HeadPage, TreeSource};
use proto::internal::Entry;

/// What one comparison takes of a range; the rest is found by the next full-sync.
const RANGE_HEADS_MAX: usize = 131_072;

pub struct LocalTrees<'a> {
    node: &'a Arc<Node>,
    view: &'a View,
    trees: Trees,
}

impl<'a> LocalTrees<'a> {
    pub fn new(node: &'a Arc<Node>, view: &'a View, trees: Trees) -> Self {
        Self { node, view, trees }
    }

    fn cached(&self) -> impl Iterator<Item = ClusterTree<'a>> + use<'a> {
        let (node, view) = (self.node, self.view);
        view.catalog.n_vals().into_iter().map(move |n_val| ClusterTree { node, view, n_val })
    }

    /// Folds over the slices of a scope that these ids name, among `tree_size` slices.
    async fn fold(
        &self,
        scope: &Scope,
        ids: &[u32],
        tree_size: u32,
        output: Output,
        take: impl FnMut(Page) -> bool,
    ) -> Result<()> {
        let segments = Some(Segments { tree_size, ids: ids.iter().copied().collect() });
        let (filter, now) =
            (Filter { segments, ..Filter::over(scope.clone()) }, self.node.clock.now()?);
        // Each cluster's compactions remove expired objects when they will, so only live ones count.
        self.node
            .replicas()
            .fold(self.view, &Fold { filter, select: Select::Live, output, now }, take)
            .await
    }
}

impl TreeSource for LocalTrees<'_> {
    async fn hashes(&self, branches: &[u32], segments: bool) -> Result<Vec<u32>> {
        let Trees::Range(scope) = &self.trees else {
            let mut sum =
                vec![0; branches.len() * if segments { SEGMENTS_PER_BRANCH as usize } else { 1 }];
            for tree in self.cached() {
                sum.iter_mut()
                    .zip(tree.hashes(branches, segments).await?)
                    .for_each(|(sum, hash)| *sum ^= hash);
            }
            return Ok(sum);
        };
        let mut tree = Tree::new(CACHED_SIZE);
        let add = |page: Page| {
            page.hashes.into_iter().for_each(|(segment, hash)| tree.toggle(segment, hash));
            true
        };
        self.fold(
            scope,
            branches,
            CACHED_SIZE / SEGMENTS_PER_BRANCH,
            Output::Tree { size: CACHED_SIZE, salt: 0 },
            add,
        )
        .await?;
        tree.hashes(branches, segments)
    }

    async fn heads(&self, segments: &[u32], from: Vec<u8>, limit: u32) -> Result<HeadPage> {
        let Trees::Range(scope) = &self.trees else {
            // A position starts with its `n_val`, so the trees follow each other.
            let reached = from.first().copied().map_or(0, u32::from);
            let mut trees = self.cached().filter(|tree| tree.n_val >= reached);
            let Some(tree) = trees.next() else { return Ok(HeadPage::default()) };
            let next_tree =
                trees.next().map(|next| kv_core::layout::keys::segment_prefix(next.n_val, 0));
            let (heads, next) = tree.heads(segments, from, limit).await?;
            return Ok((heads, next.or(next_tree)));
        };
        let mut heads = Vec::new();
        let add = |page: Page| {
            heads.extend(page.heads);
            heads.len() < RANGE_HEADS_MAX
        };
        self.fold(scope, segments, CACHED_SIZE, Output::Heads(limit as usize), add).await?;
        Ok((heads, None))
    }
}

pub struct PeerTrees<'a> {
    pub node: &'a Arc<Node>,
    pub peer: &'a Peer,
    pub trees: Trees,
}

impl TreeSource for PeerTrees<'_> {
    async fn hashes(&self, branches: &[u32], segments: bool) -> Result<Vec<u32>> {
        let call =
            Call::Hashes { trees: self.trees.clone(), branches: branches.to_vec(), segments };
        Ok(self.node.replicas().call_peer(self.peer, &call, Vec::new()).await?.hashes)
    }

    async fn heads(&self, segments: &[u32], from: Vec<u8>, limit: u32) -> Result<HeadPage> {
        let call =
            Call::Heads { trees: self.trees.clone(), segments: segments.to_vec(), from, limit };
        let response = self.node.replicas().call_peer(self.peer, &call, Vec::new()).await?;
        Ok((
            response.heads.iter().map(Entry::to_head).collect::<Result<_>>()?,
            response.next.map(Vec::from),
        ))
    }
}
