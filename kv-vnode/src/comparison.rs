//! Finds the writes that other stores missed under format 1, which kept no notes.
//!
//! 1. An upgraded store takes each other one to lack anything, and says so.
//! 2. It compares its trees with that one's, and notes the keys that differ.
//! 3. It then strikes that store off its list.
//!
//! Invariant: a missed write has a note before its store is off the list.

use std::sync::Arc;
use std::time::Duration;

use kv_core::{Name, Result};
use kv_rpc::Worker;
use kv_rpc::trees::{BRANCHES_PER_STEP, Differ};
use kv_store::on_disk;

use crate::store::Store;

const RETRY: Duration = Duration::from_millis(250);
/// Few enough that no comparison of their heads stops short.
const SEGMENTS_PER_STEP: usize = 8;

pub struct Comparison(pub Arc<Store>);

impl Worker for Comparison {
    const NAME: &'static str = "comparison";

    async fn step(&mut self) -> Result<Duration> {
        let store = self.0.clone();
        let members = on_disk(move || Ok(store.writer.lock().notes.uncompared.clone())).await?;
        if members.is_empty() {
            return std::future::pending().await;
        }
        let mut outcome = Ok(RETRY);
        for member in &members {
            outcome = self.compare(member).await.and(outcome);
        }
        outcome
    }
}

impl Comparison {
    async fn compare(&self, member: &Name) -> Result<()> {
        let (store, node, view) = (&self.0, &self.0.node, self.0.node.view());
        for n_val in
            view.catalog.n_vals().into_iter().filter(|_| view.topology.is_storage_node(member))
        {
            let (differ, shared) = Differ::between(node, &view, [&node.name, member], n_val);
            if shared.is_empty() {
                continue;
            }
            for branches in differ.branches(shared).await?.chunks(BRANCHES_PER_STEP) {
                for segments in differ.segments(branches).await?.chunks(SEGMENTS_PER_STEP) {
                    let (keys, store, view) =
                        (differ.keys(segments, |_, _| {}).await?, store.clone(), view.clone());
                    on_disk(move || store.note_again(&view, keys)).await?;
                }
            }
        }
        store.on_disk_for(member, Store::end_comparison).await
    }
}
