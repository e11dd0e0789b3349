//! One page of a store's part in a transfer; [`kv_core::transfer`] has the protocol.
//!
//! Heads are sent first and values only where they are lacking, so a value crosses the network
//! once, however many old owners hold it.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use kv_core::encoding::decode_object;
use kv_core::replica::Replica;
use kv_core::transfer::Phase;
use kv_core::{Address, Name, Reason, Result, View, ensure, keys};
use kv_rpc::BATCH_BYTES;
use kv_store::fold::clipped;
use kv_store::{Flow, on_disk};
use proto::internal::{Changes, Origin, TransferRequest, TransferResponse, WriteRequest};

use crate::schema::OBJECTS;
use crate::store::{Slot, Store};
use crate::txn::Txn;

/// Keeps one call short, however many partitions stay where they are.
const SKIPS_MAX: usize = 1024;

#[derive(Default)]
struct Page {
    records: Vec<(Address, Replica)>,
    /// For each target, the places of its records.
    shares: BTreeMap<Name, Vec<usize>>,
    next: Option<Vec<u8>>,
}

impl Store {
    pub async fn transfer(self: Arc<Self>, request: TransferRequest) -> Result<TransferResponse> {
        let view = self.node.view_from(request.layout).await?;
        let current =
            view.topology.transfer.as_ref().filter(|_| view.topology.layout == request.layout);
        let transfer =
            current.ok_or_else(|| Reason::Conflict.because("the transfer has moved on"))?;
        let (drains, since) = (transfer.phase == Phase::Drain, transfer.since);
        self.check_filled(&view)?;

        let (store, seen) = (self.clone(), view.clone());
        let (page, is_behind) = on_disk(move || {
            // Taking the lock also waits for any write that was let in under the last layout.
            let passed = since.plus(kv_core::reap::PROOF_LEASE);
            let is_behind = store.writer.lock().outboxes.lags_behind(passed);
            Ok((store.moving_records(&seen, &request)?, is_behind))
        })
        .await?;
        let template = WriteRequest {
            origin: Origin::Transfer.into(),
            sync: drains,
            // Peers would never get a change whose record has gone from here.
            relay: drains && is_behind,
            view_version: view.topology.layout,
            ..WriteRequest::default()
        };
        let mut response = TransferResponse {
            examined: page.records.len() as u64,
            next: page.next.clone().map(Bytes::from),
            busy: self.is_busy(self.node.clock.unchecked()),
            ..TransferResponse::default()
        };
        for (target, places) in &page.shares {
            let records: Vec<_> = places.iter().map(|&place| &page.records[place]).collect();
            let sent = self.send_heads_first(target, &records, &template).await.and_then(|sent| {
                response.busy |= sent.busy;
                sent.outcomes.into_iter().try_for_each(|changed| {
                    changed.map(|changed| response.moved += u64::from(changed))
                })
            });
            sent.map_err(|error| error.reason.because(format!("sending to {target}: {error}")))?;
        }
        if drains {
            on_disk(move || self.remove_drained(page)).await?;
        }
        Ok(response)
    }

    fn moving_records(&self, view: &View, request: &TransferRequest) -> Result<Page> {
        let read_at = self.proof(view, self.stamp(view)?);
        let (mut page, mut bytes) =
            (Page { next: Some(request.from.to_vec()), ..Page::default() }, 0);
        let is_full = |page: &Page, bytes| {
            page.records.len() >= request.limit as usize || bytes >= BATCH_BYTES
        };
        for _ in 0..SKIPS_MAX {
            let Some(from) = page.next.take() else { break };
            self.db.scan(OBJECTS, &clipped(keys::everything(), &from), |key, value| {
                let address = keys::parse_object(key)?;
                let partition = view.ring().partition(&address);
                let n_val = view.catalog.rules_at(&address)?.props.n_val;
                let targets = view.topology.transfer_targets(&self.node.name, partition, n_val);
                if targets.is_empty() {
                    let prefix = keys::by_key(address.bucket_prefix(), partition, &[]);
                    page.next = Some(keys::starting_with(&prefix).end);
                    return Ok(Flow::Stop);
                }
                let object = decode_object(&Bytes::copy_from_slice(value))?;
                if !view.catalog.rules_at(&address)?.expiry.is_dropped(object.stamps) {
                    let place = page.records.len();
                    targets
                        .into_iter()
                        .for_each(|name| page.shares.entry(name).or_default().push(place));
                }
                page.records.push((address, Replica { object, read_at }));
                bytes += value.len();
                page.next = is_full(&page, bytes).then(|| keys::after(key));
                Ok(if page.next.is_some() { Flow::Stop } else { Flow::Continue })
            })?;
            if is_full(&page, bytes) {
                break;
            }
        }
        Ok(page)
    }

    fn remove_drained(&self, page: Page) -> Result<()> {
        let (mut writer, view) = (self.writer.lock(), self.node.view());
        let mut txn = Txn::new(self, &view, &mut writer);
        for (address, sent) in page.records {
            // A later plan may have given the partition back.
            ensure!(
                self.check_holder(&view, &address).is_err(),
                Conflict,
                "the transfer has moved on"
            );
            let slot = Slot { address, hint_for: None };
            if let Some(held) = txn.load(&slot)? {
                ensure!(held.object == sent.object, Conflict, "a record changed as it was drained");
                txn.remove_replica(&slot, &held)?;
            }
        }
        txn.commit(Changes { origin: Origin::Job.into(), ..Changes::default() })
    }
}
