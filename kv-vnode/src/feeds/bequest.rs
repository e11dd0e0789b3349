//! Hands watches on to other stores. One on a live version comes about with its record, but one whose
//! version has gone must be sent: its event may wait for longer than its stores last.
//!
//! Invariant: a store that leaves removes a watch only after every holder of its key has fsynced one.

use bytes::Bytes;
use kv_core::base::limits::Room;
use kv_core::layout::keys;
use kv_core::layout::watches::{self, Line};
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
use crate::schema::{TIMERS, WATCHES};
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
                let rules = view.catalog.rules_at(&address)?;
                let due = watch.for_an_heir(rules, soon).and_then(|it| it.due_at(rules));
                if !is_leaving && due.is_none_or(|due| due > soon) {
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
            self.send_watches(view, &heir, feed, watches).await?;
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
                self.send_watches(&view, heir, feed.id, watches).await?;
            }
        }
        Ok(())
    }

    /// For an heir that has been away. Of a version that came and was removed meanwhile, it gets only
    /// a vector, which names no watch. So it gets all that wait to be published.
    pub async fn bequeath_the_removed(&self, heir: &Name) -> Result<()> {
        let view = self.store.serving_view()?;
        // In this order a watch that moves on meanwhile is met again.
        let lines = view
            .catalog
            .feeds
            .values()
            .map(|feed| feed.id)
            .flat_map(|feed| [(feed, Line::Left), (feed, Line::Doubted)]);
        for (feed, line) in Vec::from_iter(lines) {
            let mut next = Some(Vec::new());
            while let Some(from) = next {
                let of = heir.clone();
                let page = self.scan(move |store| store.waiting_for(&of, (feed, line), &from));
                let watches;
                (watches, next) = page.await?;
                self.send_watches(&view, heir, feed, watches).await?;
            }
        }
        Ok(())
    }

    async fn send_watches(
        &self,
        view: &View,
        heir: &Name,
        feed: FeedId,
        watches: Vec<Bytes>,
    ) -> Result<()> {
        if !watches.is_empty() {
            let request = InheritRequest { feed, watches, view_version: view.version };
            let inherit = |mut vnode: VnodeClient<_>| async move { vnode.inherit(request).await };
            self.store.node.replicas().vnode(heir, inherit).await?;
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

impl Store {
    /// A page of the watches in a line whose keys the heir holds.
    fn waiting_for(
        &self,
        heir: &Name,
        (feed, line): (FeedId, Line),
        from: &[u8],
    ) -> Result<(Vec<Bytes>, Option<Vec<u8>>)> {
        let (view, range) = (self.serving_view()?, keys::starting_with(&watches::line(feed, line)));
        let (mut found, room) = (Vec::new(), &mut Room::new(PAGE_WATCHES, BATCH_BYTES));
        let next = self.db.page(&[TIMERS], &range, from, room, |timer, _| {
            let key = watches::watch(feed, watches::parse_timer(timer)?.1);
            let Some(stored) = self.db.get(WATCHES, &key)? else { return Ok(Seen::Taken(0)) };
            let address = Address::from_joined(&decode::<Watch>(&stored)?.address)?;
            let bytes = stored.len();
            found.extend(view.holders(&address)?.any(|name| name == heir).then_some(stored));
            Ok(Seen::Taken(bytes))
        })?;
        Ok((found, next))
    }
}
