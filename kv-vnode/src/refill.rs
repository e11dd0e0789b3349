//! Refills a store that was lost or set aside.
//!
//! 1. Copy every record, tombstones included, from every other filled primary: a write may have
//!    been acknowledged by the lost store and any one of them.
//! 2. Note for the others what anti-entropy would not bring them: the old notes are lost.
//! 3. Fsync, and have the control plane list the store as filled.
//!
//! Invariant: until then the store takes writes but counts in no read, and nothing is reaped.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use kv_core::control::Command;
use kv_core::{Name, Result, View};
use kv_rpc::Worker;
use kv_store::{on_disk, remove_dir};
use proto::internal::{ExportRequest, Origin, Write, WriteRequest};

use crate::store::Store;

pub struct Refill {
    store: Arc<Store>,
    aside: PathBuf,
    /// Where each source's copy goes on; `None` when it is complete.
    cursors: BTreeMap<Name, Option<Bytes>>,
}

impl Worker for Refill {
    const NAME: &'static str = "refill";

    async fn step(&mut self) -> Result<Duration> {
        let node = self.store.node.clone();
        if node.view().topology.is_filled(&node.name) {
            // A node that owns nothing needs no refill, and has no use for its old copy either.
            let aside = self.aside.clone();
            on_disk(move || remove_dir(&aside)).await?;
        }
        let is_unfilled = |view: &View| {
            view.topology.stores.get(&node.name).is_some_and(|store| store.unfilled_since.is_some())
        };
        let view = node.view_where(is_unfilled).await;
        let unfinished = |name: &&Name| self.cursors.get(*name).is_none_or(Option::is_some);
        let sources = self.sources(&view).into_iter().filter(unfinished);
        if let Some(source) = sources.max_by_key(|name| node.is_storing(name)) {
            return self.copy_page(source, &view).await;
        }
        let (store, aside) = (self.store.clone(), self.aside.clone());
        // The old copy may hold purged values, so it goes before a purge can count this node.
        on_disk(move || {
            store.note_what_no_tree_covers()?;
            store.db.sync().and_then(|()| remove_dir(&aside))
        })
        .await?;
        node.propose(Command::StoreFilled { node: node.name.clone(), epoch: self.store.epoch })
            .await?;
        node.spread_view().await;
        self.cursors.clear();
        tracing::info!("the store has been refilled");
        Ok(Duration::ZERO)
    }
}

impl Refill {
    pub fn new(store: Arc<Store>, aside: PathBuf) -> Self {
        Self { store, aside, cursors: BTreeMap::new() }
    }

    fn sources<'a>(&self, view: &'a View) -> Vec<&'a Name> {
        let (ring, me) = (view.ring(), &self.store.node.name);
        let widest = view.catalog.widest_n_val();
        let owned = ring.owned_by(me, widest);
        let shares = |name: &&Name| {
            view.topology.transfer.is_some()
                || owned.iter().any(|&partition| ring.is_primary(name, partition, widest))
        };
        view.topology
            .storage_nodes()
            .filter(|name| view.topology.is_filled(name))
            .filter(shares)
            .collect()
    }

    async fn copy_page(&mut self, source: &Name, view: &View) -> Result<Duration> {
        let (store, node) = (self.store.clone(), &self.store.node);
        let request = ExportRequest {
            receiver: node.name.to_string(),
            from: self.cursors.get(source).cloned().flatten().unwrap_or_default(),
            view_version: view.version,
            ..ExportRequest::default()
        };
        let page =
            node.vnode(source, |mut vnode| async move { vnode.export(request).await }).await?;
        let writes =
            page.entries.into_iter().map(|entry| Write::merge_entry(entry, page.read_at)).collect();
        let request =
            WriteRequest { writes, origin: Origin::Refill.into(), ..WriteRequest::default() };
        let started = std::time::Instant::now();
        let response = on_disk(move || store.write(&request)).await?;
        response.outcomes.into_iter().try_for_each(|outcome| outcome.into_result().map(drop))?;
        self.cursors.insert(source.clone(), page.next);
        Ok(if response.busy { started.elapsed() } else { Duration::ZERO })
    }
}
