//! Refills a store that was lost or set aside.
//!
//! 1. Copy every record, tombstones included, from every other filled primary: a write may have
//!    been acknowledged by the lost store and any one of them. Where a source has had nothing new,
//!    its heads are asked for, and its values only if one is lacking. The watches of feeds follow.
//! 2. Note for the others what anti-entropy would not bring them: the old notes are lost.
//! 3. Fsync, and have the control plane list the store as filled.
//!
//! Invariant: until then the store takes writes but counts in no read, and nothing is reaped.
//! An old copy is deleted unasked only if current replicas have all of its partitions.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use futures::future::{OptionFuture, join};
use kv_cluster::{Fsync, Worker};
use kv_core::control::{Command, IfRestored};
use kv_core::{Name, Reason, Result, View};
use kv_replicas::HasReplicas;
use proto::internal::{ExportRequest, ExportResponse, Origin, Write};
use tokio::time::Instant;

use crate::handle::Handle;
use crate::store::Store;

const ASIDE: &str = "vnode.aside";
const RECHECK: Duration = Duration::from_secs(1);

pub struct Refill {
    handle: Handle,
    aside: PathBuf,
    /// Where each source's copy goes on; `None` when it is complete.
    cursors: BTreeMap<Name, Option<Bytes>>,
    /// Whether the last page brought nothing new.
    expects_nothing: bool,
}

impl Worker for Refill {
    const NAME: &'static str = "refill";

    async fn step(&mut self) -> Result<Duration> {
        let node = self.handle.store.node.clone();
        if node.view().topology.is_filled(&node.name) {
            // A node that owns nothing needs no refill, and has no use for its old copy either.
            self.remove_the_old_copy().await?;
        }
        let is_unfilled = |view: &View| {
            view.topology.stores.get(&node.name).is_some_and(|store| store.unfilled_since.is_some())
        };
        let view = node.view_where(is_unfilled).await;
        self.keep_the_deadline(&view).await?;
        let unfinished = |name: &&Name| self.cursors.get(*name).is_none_or(Option::is_some);
        let sources = self.sources(&view).into_iter().filter(unfinished);
        if let Some(source) = sources.max_by_key(|name| node.is_storing(name)) {
            return self.copy_from(source).await.map(|()| Duration::ZERO);
        }
        if self.has_a_last_copy().await? {
            let reason = "what it has set aside may be the last copy of some data".to_owned();
            let remedy = "stop it, rename vnode.aside to vnode and start it with storage.if_restored=keep, \
                          which may bring deleted data back; or with =discard, which deletes that copy";
            node.report_trouble("old copy", reason, remedy);
            return Ok(RECHECK);
        }
        node.clear_trouble("old copy");
        self.handle.note_what_no_tree_covers().await?;
        let asked = Instant::now();
        if Fsync::Refill.is_made() {
            self.handle.owner.secure().await?;
        }
        Fsync::Refill.relied_on(&node.name, asked);
        // The old copy may hold purged values, so it goes before a purge can count this node.
        self.remove_the_old_copy().await?;
        node.propose(Command::StoreFilled {
            node: node.name.clone(),
            epoch: self.handle.store.epoch,
        })
        .await?;
        node.spread_view().await;
        self.cursors.clear();
        tracing::info!("the store has been refilled");
        Ok(Duration::ZERO)
    }
}

impl Refill {
    pub fn new(handle: Handle, aside: PathBuf) -> Self {
        Self { handle, aside, cursors: BTreeMap::new(), expects_nothing: false }
    }

    async fn has_a_last_copy(&self) -> Result<bool> {
        let (store, aside) = (&self.handle.store, self.aside.clone());
        let is_orphan = store
            .node
            .view()
            .topology
            .stores
            .get(&store.node.name)
            .is_some_and(|own| own.is_orphan);
        let look = move |store: &Store| store.db.disk().has_store(&aside);
        Ok(is_orphan
            && store.settings.if_restored != IfRestored::Discard
            && self.handle.read(look).await?)
    }

    async fn remove_the_old_copy(&self) -> Result<()> {
        let aside = self.aside.clone();
        self.handle.chore(move |store| store.db.disk().remove_store(&aside)).await?;
        self.handle.store.node.report_garbage(ASIDE, None, "");
        Ok(())
    }

    /// Nothing erases from the old copy, so it goes by the deadline even if the refill is not done,
    /// provided that running nodes have all of its partitions.
    async fn keep_the_deadline(&self, view: &View) -> Result<()> {
        let (node, aside) = (&self.handle.store.node, self.aside.clone());
        let own = view.topology.stores.get(&node.name);
        let exists = self.handle.read(move |store| store.db.disk().has_store(&aside)).await?;
        let since = own.and_then(|own| own.unfilled_since).filter(|_| exists);
        node.report_garbage(ASIDE, since, "bring back the storage nodes that it is refilled from");
        let due_from =
            node.clock.unchecked().minus(node.deadline().scrub_after(Duration::ZERO, 1.0));
        if since.is_some_and(|since| since <= due_from)
            && own.is_some_and(|own| !own.is_orphan)
            && view.can_refill_from(&node.name, |other| node.is_storing(other))
        {
            self.remove_the_old_copy().await?;
        }
        Ok(())
    }

    fn sources<'a>(&self, view: &'a View) -> Vec<&'a Name> {
        let (ring, me) = (view.ring(), &self.handle.store.node.name);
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

    /// Goes on for a while, and fetches each page while it stores the one before.
    async fn copy_from(&mut self, source: &Name) -> Result<()> {
        let (began, mut from) = (Instant::now(), self.cursors.get(source).cloned().flatten());
        let mut page = self.fetch(source, from.clone(), self.expects_nothing).await?;
        loop {
            let next = page.next.clone();
            let goes_on = next.is_some() && began.elapsed() < RECHECK;
            let ahead = goes_on.then(|| self.fetch(source, next.clone(), self.expects_nothing));
            let (ahead, stored) = join(OptionFuture::from(ahead), self.store(page)).await;
            self.expects_nothing = stored == Ok(false);
            if stored.as_ref().is_err_and(|error| error.reason == Reason::MissingValue) {
                page = self.fetch(source, from.clone(), false).await?;
                continue;
            }
            stored?;
            if next.is_none() {
                let node = &self.handle.store.node;
                node.replicas().bequeath(source, Some(&node.name), false).await?;
            }
            self.cursors.insert(source.clone(), next.clone());
            let Some(ahead) = ahead else { return Ok(()) };
            (page, from) = (ahead?, next);
        }
    }

    async fn fetch(
        &self,
        source: &Name,
        from: Option<Bytes>,
        without_values: bool,
    ) -> Result<ExportResponse> {
        let node = &self.handle.store.node;
        let request = ExportRequest {
            receiver: node.name.to_string(),
            from: from.unwrap_or_default(),
            view_version: node.view().version,
            without_values,
            ..ExportRequest::default()
        };
        node.replicas().vnode(source, |mut vnode| async move { vnode.export(request).await }).await
    }

    /// Says whether the page had anything new.
    async fn store(&self, page: ExportResponse) -> Result<bool> {
        let writes = page.entries.into_iter().map(|entry| Write::merge_entry(entry, page.read_at));
        let outcomes = self.handle.write_all(Origin::Refill, writes.collect()).await?;
        outcomes
            .into_iter()
            .try_fold(false, |any, outcome| Ok(outcome.into_result()?.is_changed() || any))
    }
}
