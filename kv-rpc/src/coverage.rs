//! Runs a fold over the ring, reading each partition from one primary.
//!
//! A position holds on any replica, so when a node fails its partitions go on from the same
//! place elsewhere. If some partition has no replica left, the fold fails.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use futures::stream::{FuturesUnordered, StreamExt};
use kv_core::filter::Filter;
use kv_core::fold::{Fold, Order, Output, Page, Position, Select};
use kv_core::ring::Partition;
use kv_core::{Error, Name, Reason, Result, View};
use proto::internal::{Document, FoldRequest};

use crate::Node;

/// For this long after it returns, a node is taken to lack writes that it missed.
const CATCHING_UP: Duration = Duration::from_secs(60);

/// The nodes that have failed during one fold, and the last cause.
#[derive(Clone, Debug, Default)]
pub struct Failures {
    nodes: BTreeSet<Name>,
    cause: Option<Error>,
}

impl Failures {
    pub fn has(&self, node: &Name) -> bool {
        self.nodes.contains(node)
    }
    pub fn add(&mut self, node: Name, cause: Error) {
        self.nodes.insert(node);
        self.cause = Some(cause);
    }
}

impl Node {
    /// Gives each partition to its first primary that is readable and not known to be behind.
    /// The first coordinates the writes, so it has each one by the time that it is acknowledged.
    pub fn cover(
        &self,
        view: &View,
        n_val: u32,
        partitions: impl IntoIterator<Item = Partition>,
        failures: &Failures,
    ) -> Result<BTreeMap<Name, Vec<Partition>>> {
        let behind = self.catching_up(view);
        let mut shares = BTreeMap::<_, Vec<_>>::new();
        for partition in partitions {
            shares
                .entry(self.choose(view, n_val, partition, failures, &behind)?)
                .or_default()
                .push(partition);
        }
        Ok(shares)
    }

    pub fn cover_one(
        &self,
        view: &View,
        n_val: u32,
        partition: Partition,
        failures: &Failures,
    ) -> Result<Name> {
        self.choose(view, n_val, partition, failures, &self.catching_up(view))
    }

    fn choose(
        &self,
        view: &View,
        n_val: u32,
        partition: Partition,
        failures: &Failures,
        behind: &BTreeSet<Name>,
    ) -> Result<Name> {
        let primaries = view.ring().primaries(partition, n_val);
        let usable = |name: &&Name| !failures.has(name) && self.is_readable(name, view);
        primaries
            .iter()
            .filter(usable)
            .min_by_key(|name| behind.contains(*name))
            .cloned()
            .ok_or_else(|| {
                let cause =
                    failures.cause.as_ref().map(|cause| format!(" ({cause})")).unwrap_or_default();
                Reason::CoverageIncomplete.because(format!(
                    "no replica of partition {partition} can be read{cause}; bring back one of {}",
                    primaries.join(", ")
                ))
            })
    }

    /// Has folds avoid a store until it has had time to catch up.
    pub fn note_missed_write(&self, store: &Name) {
        self.missed.lock().insert(store.clone(), Instant::now());
    }

    pub(crate) fn forget_caught_up(&self) {
        let view = self.view();
        self.missed.lock().retain(|store, last_unable| {
            if !self.is_storing(store) {
                *last_unable = Instant::now();
            }
            last_unable.elapsed() < CATCHING_UP && view.topology.is_storage_node(store)
        });
    }

    fn catching_up(&self, view: &View) -> BTreeSet<Name> {
        let mut behind = BTreeSet::new();
        for report in
            view.topology.members.keys().filter_map(|name| self.contact(name).current().cloned())
        {
            behind.extend(report.behind);
            behind.extend(report.store.into_iter().flat_map(|store| store.hints.into_keys()));
        }
        behind
    }

    /// One page from one node. The fold's scope is one of the catalog's parts. A new scan whose
    /// AAE store cannot answer reads the vnode instead: slower, never wrong.
    pub async fn fold_page(
        &self,
        node: &Name,
        fold: &Fold,
        partitions: &[Partition],
        from: Option<&Position>,
    ) -> Result<Page> {
        if let Some(from) = from {
            return self.fold_from(node, fold, partitions, from).await;
        }
        let in_aae = !self.view().catalog.rules_in(&fold.filter.scope)?.props.aae_tree_exclude;
        let start = |in_aae| Position::start(fold.best_order(in_aae));
        match self.fold_from(node, fold, partitions, &start(in_aae)).await {
            Err(error) if start(in_aae) != start(false) => {
                tracing::debug!(node = &**node, %error, "folding over the vnode instead of its AAE store");
                self.fold_from(node, fold, partitions, &start(false)).await
            }
            result => result,
        }
    }

    async fn fold_from(
        &self,
        node: &Name,
        fold: &Fold,
        partitions: &[Partition],
        from: &Position,
    ) -> Result<Page> {
        let request = FoldRequest {
            fold: Some(Document::of(fold)),
            partitions: partitions.iter().copied().map(u32::from).collect(),
            position: Some(Document::of(from)),
            view_version: self.view().version,
        };
        let response = if from.order == Order::Time && !fold.select.is_of_tombstones() {
            self.aae(node, |mut aae| async move { aae.fold(request).await }).await
        } else {
            self.vnode(node, |mut vnode| async move { vnode.fold(request).await }).await
        };
        response?.try_into()
    }

    /// How many objects match, and how many entries were examined.
    pub async fn count(&self, filter: Filter, select: Select) -> Result<(u64, u64)> {
        let ((view, now), mut sum) = (self.serving()?, (0, 0));
        let add = |page: Page| {
            sum = (sum.0 + page.matched, sum.1 + page.examined);
            true
        };
        self.fold(&view, &Fold { filter, select, output: Output::Count, now }, add).await?;
        Ok(sum)
    }

    /// Hands every page of a fold to `take`, which says whether that scan should go on.
    pub async fn fold(
        &self,
        view: &View,
        whole: &Fold,
        mut take: impl FnMut(Page) -> bool,
    ) -> Result<()> {
        let (ring, scope) = (view.ring(), &whole.filter.scope);
        let n_val = view.catalog.bucket_type(&scope.bucket_type)?.n_val();
        let mut failures = Failures::default();
        for part in view.catalog.parts(scope)? {
            let mut fold = whole.clone();
            fold.filter.scope = part;
            let read = async |node: Name, partitions: Vec<Partition>, from: Option<Position>| {
                let page = self.fold_page(&node, &fold, &partitions, from.as_ref()).await;
                (node, partitions, from, page)
            };
            let mut scans = FuturesUnordered::new();
            let all: Vec<_> = ring.partitions().filter(|&p| fold.filter.touches(p, ring)).collect();
            for (node, partitions) in self.cover(view, n_val, all, &failures)? {
                scans.push(read(node, partitions, None));
            }
            while let Some((node, partitions, from, page)) = scans.next().await {
                match page {
                    Ok(mut page) => {
                        let next = page.next.take();
                        if take(page) && next.is_some() {
                            scans.push(read(node, partitions, next));
                        }
                    }
                    Err(error) => {
                        failures.add(node, error);
                        for (node, partitions) in
                            self.cover(&self.view(), n_val, partitions, &failures)?
                        {
                            scans.push(read(node, partitions, from.clone()));
                        }
                    }
                }
            }
        }
        Ok(())
    }
}
