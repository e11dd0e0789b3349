//! Hands watches on to other stores. One on a live version comes about with its record, but one whose
//! version has gone must be sent: its event may wait for longer than its stores last.
//!
//! Invariant: a store that leaves removes a watch only after every holder of its key has fsynced one.

use bytes::Bytes;
use kv_core::base::limits::Room;
use kv_core::layout::{keys, watches};
use kv_core::policy::feeds::FeedId;
use kv_core::records::encoding::decode;
use kv_core::replication::departures::{Watch, event_id};
use kv_core::replication::replica::Replica;
use kv_core::{Address, Name, Result, View};
use kv_replicas::{BATCH_BYTES, HasReplicas, by_holder};
use kv_store::Seen;
use proto::internal::vnode_client::VnodeClient;
use proto::internal::{BequeathRequest, InheritRequest};

use super::edits::Edit;
use crate::handle::Handle;
use crate::schema::WATCHES;
use crate::store::Store;

const PAGE_WATCHES: usize = 2048;
/// Each may have 64 KiB of metadata.
const WATCHES_AT_ONCE: usize = 128;

impl Handle {
    pub async fn bequeath(&self, request: &BequeathRequest) -> Result<()> {
        let view = self.store.serving_view()?;
        for feed in Vec::from_iter(view.catalog.feeds.values().map(|feed| feed.id)) {
            let mut next = Some(Vec::new());
            while let Some(from) = next {
                next = self.bequeath_page(&view, request, feed, from).await?;
            }
        }
        Ok(())
    }

    async fn bequeath_page(
        &self,
        view: &View,
        request: &BequeathRequest,
        feed: FeedId,
        from: Vec<u8>,
    ) -> Result<Option<Vec<u8>>> {
        let (node, is_leaving) = (&self.store.node, request.is_leaving);
        let page = self.scan(move |store| {
            let (view, range) =
                (store.serving_view()?, keys::starting_with(&watches::watch(feed, &[])));
            // The receiver may have found it gone sooner.
            let soon = store.node.clock.now()?.plus(store.trail());
            let (mut found, room) = (Vec::new(), &mut Room::new(PAGE_WATCHES, BATCH_BYTES));
            let next = store.db.page(&[WATCHES], &range, &from, room, |key, stored| {
                let watch = decode::<Watch>(stored)?;
                let address = Address::from_joined(&watch.address)?;
                if !is_leaving
                    && watch.due_at(view.catalog.rules_at(&address)?).is_none_or(|due| due > soon)
                {
                    return Ok(Seen::Passed);
                }
                found.push((
                    address,
                    watches::split_feed(key)?.1.to_vec(),
                    Bytes::copy_from_slice(stored),
                ));
                Ok(Seen::Taken(stored.len()))
            })?;
            Ok((found, next))
        });
        let (found, next) = page.await?;
        let mut shares = by_holder(view, found.iter().map(|(address, ..)| address))?;
        shares.retain(|name, _| {
            *name != node.name && request.heir.as_deref().is_none_or(|heir| heir == &**name)
        });
        for (heir, places) in shares {
            let watches = places.into_iter().map(|at| found[at].2.clone()).collect();
            let request = InheritRequest { feed, watches, view_version: view.version };
            node.replicas()
                .vnode(&heir, |mut vnode| async move { vnode.inherit(request).await })
                .await?;
        }
        if is_leaving {
            let edits =
                Vec::from_iter(found.into_iter().map(|(_, name, _)| Edit::RemoveWatch(name)));
            self.edit_watches(feed, edits).await?;
        }
        Ok(next)
    }

    /// For records that an heir has missed. Of a version that has died since, it gets no value, and so
    /// would set no watch.
    pub async fn bequeath_the_dead(
        &self,
        heir: &Name,
        records: &[(Address, Replica)],
    ) -> Result<()> {
        let (node, view) = (&self.store.node, self.store.serving_view()?);
        for feed in view.catalog.feeds.values() {
            let (mut keys, soon) = (Vec::new(), node.clock.now()?.plus(self.store.trail()));
            for (address, copy) in records.iter().filter(|(address, _)| feed.is_on(address)) {
                let rules = view.catalog.rules_at(address)?;
                for dead in copy.object.versions().filter(|it| rules.is_dead(it, soon)) {
                    let name = watches::name(address.bucket_prefix(), event_id(address, dead.dot));
                    keys.push(watches::watch(feed.id, &name));
                }
            }
            for keys in keys.chunks(WATCHES_AT_ONCE).map(<[_]>::to_vec) {
                let stored = move |store: &Store| {
                    keys.iter().filter_map(|key| store.db.get(WATCHES, key).transpose()).collect()
                };
                let watches: Vec<_> = self.read(stored).await?;
                if !watches.is_empty() {
                    let request =
                        InheritRequest { feed: feed.id, watches, view_version: view.version };
                    let inherit =
                        |mut vnode: VnodeClient<_>| async move { vnode.inherit(request).await };
                    node.replicas().vnode(heir, inherit).await?;
                }
            }
        }
        Ok(())
    }

    pub async fn inherit(&self, request: InheritRequest) -> Result<()> {
        let edits = request.watches.iter().map(|stored| decode(stored).map(Edit::Inherit));
        let edits = edits.collect::<Result<_>>()?;
        self.edit_watches(request.feed, edits).await?;
        self.owner.secure().await
    }
}
