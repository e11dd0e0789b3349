//! Exchanges between primaries. Of each pair, the node with the lower name leads.
//!
//! 1. Compare the roots, over the partitions that both are primaries of.
//! 2. Compare the segments of the branches that differ.
//! 3. Compare the heads in the segments that differ.
//! 4. Reconcile the keys that differ, from the vnodes themselves.
//!
//! Steps 1 and 2 are made twice, and only what differs both times goes on; step 4 reads the keys
//! twice more. Invariant: a write in flight causes no repair, and a tree never decides one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kv_cluster::Worker;
use kv_core::{Address, Name, Result, View};
use kv_replicas::HasReplicas;
use kv_replicas::trees::{BRANCHES_PER_STEP, Differ};
use proto::internal::write::Action;
use proto::internal::{Origin, Write, WriteRequest};

use crate::aae::Aae;

const KEYS_PER_REPAIR: usize = 512;
/// The next round comes soon enough, so only failures that go on are worth a warning.
const FAILURES_PER_WARNING: u32 = 16;

pub struct Exchanges {
    aae: Arc<Aae>,
    has_waited: bool,
    /// In a row, by partner and `n_val`.
    failures: BTreeMap<(Name, u32), u32>,
}

impl Worker for Exchanges {
    const NAME: &'static str = "exchange";

    async fn step(&mut self) -> Result<Duration> {
        let (node, settings) = (&self.aae.node, &self.aae.settings);
        if !std::mem::replace(&mut self.has_waited, true) {
            return Ok(settings.exchange_interval.mul_f64(0.5 + node.random.fraction() / 2.0));
        }
        node.until_serving().await;
        let view = node.view();
        let takes_part =
            |name: &Name| node.is_readable(name, &view) && view.topology.aae_of(name).is_some();
        let partners = view
            .topology
            .storage_nodes()
            .filter(|name| **name > settings.vnode && takes_part(name));
        let earlier = std::mem::take(&mut self.failures);
        for partner in partners.filter(|_| takes_part(&settings.vnode)).collect::<Vec<_>>() {
            for n_val in view.catalog.n_vals() {
                let Err(error) = self.exchange(&view, partner, n_val).await else { continue };
                let pair = (partner.clone(), n_val);
                let failures = earlier.get(&pair).map_or(1, |count| count.saturating_add(1));
                self.failures.insert(pair, failures);
                let partner = &**partner;
                if failures.is_multiple_of(FAILURES_PER_WARNING) {
                    tracing::warn!(partner, n_val, failures, %error, "exchanges keep failing");
                } else {
                    tracing::debug!(partner, n_val, %error, "an exchange was cut short");
                }
            }
        }
        Ok(settings.exchange_interval)
    }
}

impl Exchanges {
    pub fn new(aae: Arc<Aae>) -> Self {
        Self { aae, has_waited: false, failures: BTreeMap::new() }
    }

    async fn exchange(&self, view: &View, partner: &Name, n_val: u32) -> Result<()> {
        let (node, me) = (&self.aae.node, &self.aae.settings.vnode);
        let (differ, shared) = Differ::between(node, view, [me, partner], n_val);
        if shared.is_empty() {
            return Ok(());
        }
        let mut branches = differ.branches(shared).await?;
        let first = node.random.number() as usize % branches.len().max(1);
        branches.rotate_left(first);
        for branches in branches.chunks(BRANCHES_PER_STEP) {
            let keys = differ.keys(&differ.segments(branches).await?, |_, _| {}).await?;
            node.metrics.exchange_differences.inc_by(keys.len() as u64);
            let mut mended = false;
            for keys in keys.chunks(KEYS_PER_REPAIR) {
                let reconciled = node.replicas().reconcile(keys).await?;
                self.relog(&reconciled.agreed, [me, partner]).await?;
                mended |= !reconciled.changed.is_empty();
            }
            // Under load most branches differ for a moment. If a random stretch of them held
            // nothing real, the next exchange can try another.
            if !mended && branches.len() == BRANCHES_PER_STEP {
                break;
            }
        }
        node.metrics.exchanges.inc();
        Ok(())
    }

    /// Where the trees differ and the vnodes do not, a tree is wrong or was only behind.
    async fn relog(&self, addresses: &[Address], stores: [&Name; 2]) -> Result<()> {
        let writes: Vec<_> =
            addresses.iter().map(|address| Write::new(address, Action::Relog(true))).collect();
        for store in stores.into_iter().filter(|_| !writes.is_empty()) {
            let request = WriteRequest {
                writes: writes.clone(),
                origin: Origin::Repair.into(),
                ..WriteRequest::default()
            };
            self.aae.node.replicas().write_all(store, request).await?;
        }
        Ok(())
    }
}
