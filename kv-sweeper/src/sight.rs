//! Finds out what sweeps would take: one glance at each store for all of them, and then a count
//! only where that has seen something.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use kv_cluster::Node;
use kv_core::scans::fold::{Fold, Order, Position};
use kv_core::{Name, View};
use kv_replicas::HasReplicas;
use tokio::time::Instant;

/// Keeps one call short.
const FOLDS_PER_GLANCE: usize = 1024;

/// What a glance has shown of one sweep.
#[derive(Clone, Default)]
pub struct Sight {
    /// The stores that may have something for it.
    holders: BTreeSet<Name>,
    lacks_a_store: bool,
    /// Its share of the glance.
    pub took: Duration,
}

impl Sight {
    /// The folds are all of tombstones, or none is.
    pub async fn of_each(node: &Arc<Node>, view: &View, folds: &[&Fold]) -> Vec<Self> {
        let (mut all, stores) = (Vec::new(), view.ring().nodes());
        for folds in folds.chunks(FOLDS_PER_GLANCE) {
            let (began, of_tombstones) = (Instant::now(), folds[0].select.is_of_tombstones());
            let glances =
                stores.iter().map(|name| node.replicas().glance(name, folds, of_tombstones));
            let answers = join_all(Vec::from_iter(glances)).await;
            let took = began.elapsed() / folds.len() as u32;
            let mut sights = vec![Self { took, ..Self::default() }; folds.len()];
            for (name, answer) in stores.iter().zip(answers) {
                let answer =
                    answer.inspect_err(|error| passed_over(name, error)).unwrap_or_default();
                for (at, sight) in sights.iter_mut().enumerate() {
                    match answer.get(at) {
                        Some(&has_any) => sight.holders.extend(has_any.then(|| name.clone())),
                        None => sight.lacks_a_store = true,
                    }
                }
            }
            all.append(&mut sights);
        }
        all
    }

    /// What is due at the first rank of primaries that has anything, the entries read to find
    /// that out, and whether every node answered. It never falls back on a scan of a vnode.
    pub async fn count_due(
        &self,
        node: &Arc<Node>,
        view: &View,
        fold: &Fold,
        n_val: u32,
    ) -> (u64, u64, bool) {
        let (mut due, mut examined, mut is_complete) = (0, 0, !self.lacks_a_store);
        for rank in 0..view.ring().replicas(n_val) {
            if due > 0 || self.holders.is_empty() {
                break;
            }
            for (name, partitions) in view.ring().rank(rank) {
                let mut from = self.holders.contains(&name).then(|| Position::start(Order::Time));
                while let Some(from_here) = from.take() {
                    match node
                        .replicas()
                        .fold_page(&name, fold, &partitions, Some(&from_here))
                        .await
                    {
                        Ok(page) => {
                            (due, examined, from) =
                                (due + page.matched, examined + page.examined, page.next)
                        }
                        Err(error) => {
                            passed_over(&name, &error);
                            is_complete = false;
                        }
                    }
                }
            }
        }
        (due, examined, is_complete)
    }
}

fn passed_over(name: &Name, error: &kv_core::Error) {
    tracing::debug!(node = &**name, %error, "a sweep passes a node over");
}
