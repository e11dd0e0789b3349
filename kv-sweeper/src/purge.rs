//! The end of a purge, after its erase.
//!
//! 1. Have each store rewrite its files.
//! 2. Run the filter again, at every primary. If that finds anything, start over from step 1.
//! 3. Count the matching objects that were written since the purge began.
//!
//! Invariant: a receipt is given only after a whole round that found nothing to erase.

use std::sync::atomic::Ordering;

use kv_core::Result;
use kv_core::scans::fold::Select;
use kv_replicas::HasReplicas;

use crate::run::{Run, SAVE_INTERVAL};

impl Run {
    pub async fn certify(&self) -> Result<()> {
        loop {
            self.scrub().await;
            // A sweeper that takes over cannot know what this round had found, so it scrubs again.
            let clean = self.withhold_receipt();
            self.found.store(0, Ordering::Relaxed);
            self.cover().await?;
            if self.found.load(Ordering::Relaxed) == 0 {
                self.progress.lock().clean.extend(clean);
                break;
            }
        }
        loop {
            match self
                .node
                .replicas()
                .count(self.spec.filter.clone(), Select::WrittenAfter(self.spec.start))
                .await
            {
                Ok((count, _)) => {
                    self.progress.lock().written_since = count;
                    return Ok(());
                }
                Err(error) => self.block(vec![self.failure_blocker(&self.node.name, &error)]),
            }
            tokio::time::sleep(SAVE_INTERVAL).await;
        }
    }

    /// Takes this cluster's lines out of the receipt, and asks for another round.
    fn withhold_receipt(&self) -> Vec<(kv_core::Name, kv_core::Stamp)> {
        let (view, progress) = (self.node.view(), &mut *self.progress.lock());
        progress.covered = false;
        progress.clean.extract_if(.., |name, _| view.topology.is_storage_node(name)).collect()
    }

    async fn scrub(&self) {
        loop {
            let view = self.node.view();
            let mut dirty: Vec<_> = view.topology.storage_nodes().cloned().collect();
            dirty.retain(|name| !self.progress.lock().clean.contains_key(name));
            let mut blockers = Vec::new();
            // One at a time, so that the other replicas serve at full speed.
            for name in &dirty {
                blockers.extend(self.scrub_store(name, Some(&self.spec.filter.scope), &view).await);
            }
            if blockers.is_empty() {
                return;
            }
            self.block(blockers);
            tokio::time::sleep(SAVE_INTERVAL).await;
        }
    }
}
