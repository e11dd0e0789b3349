//! Runs a fold over the ring, reading each partition from one primary that is owed nothing there.
//!
//! A position holds on any replica, so when a node fails its partitions go on from the same
//! place elsewhere. If some partition has no replica left, the fold fails.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::Duration;

use futures::stream::{FuturesUnordered, StreamExt};
use kv_core::base::limits;
use kv_core::layout::ring::Partition;
use kv_core::policy::filter::Filter;
use kv_core::replication::debt::{Debts, check_heard};
use kv_core::scans::fold::{Fold, Order, Output, Page, Position, Select};
use kv_core::{Error, Name, Reason, Result, View};
use proto::Wire;
use proto::internal::{FoldRequest, GlanceRequest};

use crate::debts::Told;
use crate::replicas::Replicas;

/// How long a fold waits for some primary of each partition to be given what it has missed.
const CATCH_UP_PATIENCE: Duration = Duration::from_secs(10);
/// The keys that a count remembers.
const MET_MAX: usize = 1 << 20;

/// The stores that one fold may not read: those that are behind, and those that have failed it.
#[derive(Clone, Debug, Default)]
pub struct Exclusions {
    debts: Debts,
    failed: BTreeSet<Name>,
    cause: Option<Error>,
}

impl Exclusions {
    pub fn add(&mut self, node: Name, cause: Error) {
        self.failed.insert(node);
        self.cause = Some(cause);
    }
}

impl Replicas<'_> {
    /// What a fold that begins now must leave out, to see every write acknowledged before it.
    pub async fn exclusions(self, view: &View, n_val: u32) -> Result<Exclusions> {
        let ring = view.ring();
        let is_covered = |debts: &Debts, partition| {
            let primaries = ring.primaries(partition, n_val).iter();
            let mut readable =
                primaries.filter(|name| self.node.is_readable(name, view)).peekable();
            readable.peek().is_none()
                || readable.any(|name| debts.is_current(name, partition, ring))
        };
        let covers_all = |debts: &Debts| ring.partitions().all(|p| is_covered(debts, p));
        let Told { debts, silent, .. } = self.debts(view, CATCH_UP_PATIENCE, covers_all).await?;
        check_heard(&silent, |name| view.topology.is_filled(name), ring, n_val)?;
        Ok(Exclusions { debts, ..Exclusions::default() })
    }

    /// Gives each partition to its first primary that may be read.
    pub fn cover(
        self,
        view: &View,
        n_val: u32,
        partitions: impl IntoIterator<Item = Partition>,
        exclusions: &Exclusions,
    ) -> Result<BTreeMap<Name, Vec<Partition>>> {
        let mut shares = BTreeMap::<_, Vec<_>>::new();
        for partition in partitions {
            let store = self.cover_one(view, n_val, partition, exclusions)?;
            shares.entry(store).or_default().push(partition);
        }
        Ok(shares)
    }

    pub fn cover_one(
        self,
        view: &View,
        n_val: u32,
        partition: Partition,
        Exclusions { debts, failed, cause }: &Exclusions,
    ) -> Result<Name> {
        let (ring, primaries) = (view.ring(), view.ring().primaries(partition, n_val));
        let usable = |name: &&Name| !failed.contains(*name) && self.node.is_readable(name, view);
        let mut current = primaries.iter().filter(|name| debts.is_current(name, partition, ring));
        current.find(usable).cloned().ok_or_else(|| {
            let names = primaries.join(", ");
            let cause = cause.as_ref().map(|cause| format!(" ({cause})")).unwrap_or_default();
            Reason::CoverageIncomplete.because(match primaries.iter().find(usable) {
                Some(_) => format!(
                    "every replica of partition {partition} that can be read has missed writes\
                     {cause}; try again when {names} have caught up, which status shows"
                ),
                None => format!(
                    "no replica of partition {partition} can be read{cause}; bring back one of {names}"
                ),
            })
        })
    }

    /// One page from one node. The fold's scope is one of the catalog's parts. A new scan whose
    /// AAE store cannot answer reads the vnode instead: slower, never wrong.
    pub async fn fold_page(
        self,
        node: &Name,
        fold: &Fold,
        partitions: &[Partition],
        from: Option<&Position>,
    ) -> Result<Page> {
        if let Some(from) = from {
            return self.fold_from(node, fold, partitions, from).await;
        }
        let in_aae = !self.node.view().catalog.rules_in(&fold.filter.scope)?.props.aae_tree_exclude;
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
        self,
        node: &Name,
        fold: &Fold,
        partitions: &[Partition],
        from: &Position,
    ) -> Result<Page> {
        let request = FoldRequest::new(fold, partitions, Some(from), self.node.view().version);
        let response = if from.order == Order::Time && !fold.select.is_of_tombstones() {
            self.aae(node, |mut aae| async move { aae.fold(request).await }).await
        } else {
            self.vnode(node, |mut vnode| async move { vnode.fold(request).await }).await
        };
        response?.try_into()
    }

    /// Which of these folds would read anything in a node's index of tombstones, or in its AAE store.
    pub async fn glance(
        self,
        node: &Name,
        folds: &[&Fold],
        of_tombstones: bool,
    ) -> Result<Vec<bool>> {
        let folds = folds.iter().map(|fold| fold.to_wire()).collect();
        let request = GlanceRequest { folds, view_version: self.node.view().version };
        let response = match of_tombstones {
            true => self.vnode(node, |mut vnode| async move { vnode.glance(request).await }).await,
            false => self.aae(node, |mut aae| async move { aae.glance(request).await }).await,
        };
        Ok(response?.has_any)
    }

    /// How many objects match, and how many entries were examined.
    pub async fn count(self, filter: Filter, select: Select) -> Result<(u64, u64)> {
        let ((view, now), mut sum) = (self.node.serving()?, (0, 0));
        // An object is met once for each listed term that it has.
        let is_listed = !filter.more_terms.is_empty();
        let output = if is_listed { Output::Heads(limits::PAGE_SIZE) } else { Output::Count };
        let mut met = HashSet::new();
        let mut add = |page: Page| {
            if met.len() > MET_MAX {
                met.clear();
            }
            let again =
                page.heads.iter().filter(|(address, _)| !met.insert(address.placement_hash()));
            sum = (sum.0 + page.matched - again.count() as u64, sum.1 + page.examined);
            true
        };
        for scope in filter.scopes() {
            let (filter, select, output) = (filter.within(scope), select.clone(), output.clone());
            self.fold(&view, &Fold { filter, select, output, now }, &mut add).await?;
        }
        Ok(sum)
    }

    /// Hands every page of a fold to `take`, which says whether that scan should go on.
    pub async fn fold(
        self,
        view: &View,
        whole: &Fold,
        mut take: impl FnMut(Page) -> bool,
    ) -> Result<()> {
        let (ring, scope) = (view.ring(), &whole.filter.scope);
        let n_val = view.catalog.bucket_type(&scope.bucket_type)?.n_val();
        let mut exclusions = self.exclusions(view, n_val).await?;
        for part in view.catalog.parts(scope)? {
            let mut fold = whole.clone();
            fold.filter.scope = part;
            let read = async |node: Name, partitions: Vec<Partition>, from: Option<Position>| {
                let page = self.fold_page(&node, &fold, &partitions, from.as_ref()).await;
                (node, partitions, from, page)
            };
            let mut scans = FuturesUnordered::new();
            let all: Vec<_> = ring.partitions().filter(|&p| fold.filter.touches(p, ring)).collect();
            for (node, partitions) in self.cover(view, n_val, all, &exclusions)? {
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
                        exclusions.add(node, error);
                        for (node, partitions) in
                            self.cover(&self.node.view(), n_val, partitions, &exclusions)?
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
