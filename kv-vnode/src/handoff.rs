//! Hinted handoff.
//!
//! 1. When a member that hints are held for is back, send them to it a page at a time.
//! 2. It fsyncs them, because removing a hint lets the closed time pass it.
//! 3. Remove each hint that is still what was sent.
//!
//! The key's other holders are offered the hint too, as the stores that noted the write for them may
//! have lost their disks. If the member no longer holds the key, they must all take it.
//!
//! Invariant: a hint is removed only when its primary holds all that it does; no stamp changes.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use kv_core::encoding::decode_object;
use kv_core::replica::Replica;
use kv_core::{Address, Name, Object, Reason, Result, keys};
use kv_rpc::{BATCH_BYTES, Node, Worker};
use kv_store::Flow;
use kv_store::fold::clipped;
use proto::internal::{Origin, WriteRequest};

use crate::schema::HINTS;
use crate::store::{Slot, Store};
use crate::txn::Txn;

const PAGE_HINTS: usize = 512;

pub struct Handoff(pub Arc<Store>);

impl Worker for Handoff {
    const NAME: &'static str = "handoff";

    async fn step(&mut self) -> Result<Duration> {
        let node = &self.0.node;
        let hints = node.report().store.map(|store| store.hints).unwrap_or_default();
        let mut outcome = Ok(Duration::from_millis(500));
        let view = node.view();
        let is_due =
            |member: &&Name| node.is_storing(member) || !view.topology.is_storage_node(member);
        for member in hints.keys().filter(is_due) {
            // One member's failure must not starve the others.
            outcome = self.pass(member).await.and(outcome);
        }
        outcome
    }
}

impl Handoff {
    async fn pass(&self, member: &Name) -> Result<()> {
        self.0
            .on_disk_for(member, |store, member| {
                store.writer.lock().hints.begin_pass(member);
                Ok(())
            })
            .await?;
        let (mut from, mut refusal) = (Vec::new(), Ok(()));
        loop {
            let page = self
                .0
                .on_disk_for(member, move |store, member| store.hints_from(member, &from))
                .await?;
            let Some((last, _)) = page.last() else { break };
            from = keys::after(&keys::hint(member, last));
            let mut settled = Vec::new();
            for (outcome, hint) in self.deliver(member, &page).await?.into_iter().zip(page) {
                match outcome {
                    // Only a store that was kept after a restore holds a hint from before a reap.
                    Err(error) if error.reason != Reason::StaleCopy => refusal = Err(error),
                    _ => settled.push(hint),
                }
            }
            self.0
                .on_disk_for(member, move |store, member| store.remove_hints(member, settled))
                .await?;
        }
        refusal?;
        self.0
            .on_disk_for(member, |store, member| {
                // A removed hint that came back after a loss of power would lie below the closed time.
                store.db.sync()?;
                store.writer.lock().hints.end_pass(member);
                store.db.compact(HINTS, &keys::starting_with(&keys::name_prefix(member)))
            })
            .await
    }

    async fn deliver(&self, member: &Name, page: &[(Address, Object)]) -> Result<Vec<Result<()>>> {
        let view = self.0.serving_view()?;
        let shares = Node::by_holder(&view, page.iter().map(|(address, _)| address))?;
        let copy = |(address, hint): (Address, Object)| {
            kv_rpc::planted!("restamping-handoff", let hint = {
                let stamps = kv_core::object::Stamps::at(self.0.node.clock.unchecked());
                let renew = |sibling| kv_core::Sibling { stamps, ..sibling };
                Object { stamps, siblings: hint.siblings.into_iter().map(renew).collect(), ..hint }
            });
            (address, Replica::unproven(hint))
        };
        let copies: Vec<_> = page.iter().cloned().map(copy).collect();
        let template = WriteRequest {
            origin: Origin::Handoff.into(),
            sync: true,
            view_version: view.rules_version(),
            ..WriteRequest::default()
        };
        let is_members =
            |at: &usize| shares.get(member).is_some_and(|own| own.binary_search(at).is_ok());
        let mut outcomes = vec![Ok(()); page.len()];
        for (name, places) in &shares {
            let records: Vec<_> = places.iter().map(|&at| &copies[at]).collect();
            let sent = self.0.send_heads_first(name, &records, &template).await;
            for (place, &at) in
                places.iter().enumerate().filter(|(_, at)| name == member || !is_members(at))
            {
                if let Err(error) = &sent.as_ref().map_err(Clone::clone)?.outcomes[place] {
                    outcomes[at] = Err(error.clone());
                }
            }
        }
        Ok(outcomes)
    }
}

impl Store {
    fn hints_from(&self, member: &Name, from: &[u8]) -> Result<Vec<(Address, Object)>> {
        let (mut page, mut bytes) = (Vec::new(), 0);
        let range = clipped(keys::starting_with(&keys::name_prefix(member)), from);
        self.db.scan(&[HINTS], &range, |key, value| {
            page.push((keys::parse_hint(key)?.1, decode_object(&Bytes::copy_from_slice(value))?));
            bytes += value.len();
            Ok(if page.len() < PAGE_HINTS && bytes < BATCH_BYTES {
                Flow::Continue
            } else {
                Flow::Stop
            })
        })?;
        Ok(page)
    }

    fn remove_hints(&self, member: &Name, delivered: Vec<(Address, Object)>) -> Result<()> {
        let (mut writer, view) = (self.writer.lock(), self.node.view());
        let mut txn = Txn::new(self, &view, &mut writer);
        for (address, sent) in delivered {
            let slot = Slot { address, hint_for: Some(member.clone()) };
            if let Some(held) = txn.load(&slot)?.filter(|held| held.object == sent) {
                txn.remove(&slot, &held);
                self.node.metrics.handoffs.inc();
            }
        }
        txn.commit(Default::default())
    }
}
