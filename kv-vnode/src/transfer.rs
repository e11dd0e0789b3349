//! One page of a store's part in a transfer; [`kv_core::cluster::transfer`] has the protocol.
//!
//! Heads are sent first and values only where they are lacking, so a value crosses the network
//! once, however many old owners hold it.
//!
//! Invariant: a page is durable at both ends before it is answered, since the job's cursor outlasts
//! a power cut. A record left on a former owner would miss its delete, and come back from there.

use std::collections::BTreeMap;

use bytes::Bytes;
use kv_cluster::Fsync;
use kv_core::cluster::topology::Phase;
use kv_core::layout::keys::{self, KeyRange};
use kv_core::records::encoding::decode_object;
use kv_core::replication::replica::Replica;
use kv_core::{Address, Name, Reason, Result, Stamp, View, ensure};
use kv_replicas::BATCH_BYTES;
use kv_store::{Batch, Command, Seen};
use proto::internal::{Origin, TransferRequest, TransferResponse, WriteRequest};
use tokio::time::Instant;

use crate::handle::Handle;
use crate::schema::OBJECTS;
use crate::slot::Slot;
use crate::state::State;
use crate::store::Store;
use crate::txn::Txn;

/// Beside clients a page is read in small pieces. If each were sent and fsynced by itself, their
/// writes could outrun the transfer.
const PIECES: usize = 8;

#[derive(Default)]
struct Page {
    records: Vec<(Address, Replica)>,
    bytes: usize,
    /// For each target, the places of its records.
    shares: BTreeMap<Name, Vec<usize>>,
    next: Option<Vec<u8>>,
}

impl Handle {
    pub async fn transfer(&self, request: TransferRequest) -> Result<TransferResponse> {
        let store = &self.store;
        let view = store.node.view_from(request.layout).await?;
        let current =
            view.topology.transfer.as_ref().filter(|_| view.topology.layout == request.layout);
        let transfer =
            current.ok_or_else(|| Reason::Conflict.because("the transfer has moved on"))?;
        let (drains, since) = (transfer.phase == Phase::Drain, transfer.since);
        store.check_filled(&view)?;
        // Asking the owner also waits for any write that was let in under the last layout.
        let is_behind = self
            .owner
            .ask(DoPeersLack(since.plus(kv_core::replication::reap::PROOF_LEASE)))
            .await?;
        let mut page = Page { next: Some(request.from.to_vec()), ..Page::default() };
        let until = request.until.map(Vec::from);
        let range = Vec::new()..until.clone().unwrap_or(keys::everything().end);
        for _ in 0..PIECES {
            let (seen, left) =
                (view.clone(), (request.limit as usize).saturating_sub(page.records.len()));
            if page.next.is_some() && left > 0 && page.bytes < BATCH_BYTES / 4 {
                let range = range.clone();
                let piece =
                    move |store: &Store| store.add_moving_records(&seen, &range, left, page);
                page = self.scan(piece).await?;
            }
        }
        let template = WriteRequest {
            origin: Origin::Transfer.into(),
            sync: Fsync::Transfer.is_made(),
            // Peers would never get a change whose record has gone from here.
            relay: drains && is_behind,
            view_version: view.topology.layout,
            ..WriteRequest::default()
        };
        let mut response = TransferResponse {
            examined: page.records.len() as u64,
            next: page.next.take().or(until).map(Bytes::from),
            ..TransferResponse::default()
        };
        for (target, places) in &page.shares {
            let records: Vec<_> = places.iter().map(|&place| &page.records[place]).collect();
            let asked = Instant::now();
            let sent = store.send_heads_first(target, &records, &template).await.and_then(|sent| {
                sent.into_iter().try_for_each(|changed| {
                    changed.map(|changed| response.moved += u64::from(changed))
                })
            });
            sent.map_err(|error| error.reason.because(format!("sending to {target}: {error}")))?;
            Fsync::Transfer.relied_on(target, asked);
        }
        if drains {
            self.in_slices(page.records, 1, RemoveDrained).await?;
            let asked = Instant::now();
            if Fsync::Drain.is_made() {
                self.owner.secure().await?;
            }
            Fsync::Drain.relied_on(&store.node.name, asked);
        }
        Ok(response)
    }
}

impl Store {
    fn add_moving_records(
        &self,
        view: &View,
        range: &KeyRange,
        limit: usize,
        mut page: Page,
    ) -> Result<Page> {
        let (read_at, from) =
            (self.proof(view, self.stamp(view)?), page.next.take().unwrap_or_default());
        let room = &mut self.node.background.room(limit, BATCH_BYTES);
        page.next = self.db.page(OBJECTS, range, &from, room, |key, value| {
            let address = keys::parse_object(key)?;
            let (partition, rules) =
                (view.ring().partition(&address), view.catalog.rules_at(&address)?);
            let targets =
                view.topology.transfer_targets(&self.node.name, partition, rules.props.n_val);
            if targets.is_empty() {
                return Ok(Seen::PassedAll(keys::by_key(address.bucket_prefix(), partition, &[])));
            }
            let object = decode_object(&Bytes::copy_from_slice(value))?;
            if !rules.is_dropped(&object) {
                let place = page.records.len();
                targets
                    .into_iter()
                    .for_each(|name| page.shares.entry(name).or_default().push(place));
            }
            page.records.push((address, Replica { object, read_at }));
            page.bytes += value.len();
            Ok(Seen::Taken(value.len()))
        })?;
        Ok(page)
    }
}

/// Whether some peer lacks a change from before a time.
struct DoPeersLack(Stamp);

impl Command<State> for DoPeersLack {
    type Reply = bool;

    fn apply(self, state: &mut State, _: &mut Batch) -> Result<bool> {
        Ok(state.outboxes.lags_behind(self.0))
    }
}

struct RemoveDrained(Vec<(Address, Replica)>);

impl Command<State> for RemoveDrained {
    type Reply = ();

    fn bytes(&self) -> usize {
        self.0.iter().map(|(_, sent)| sent.object.body_bytes()).sum()
    }

    fn apply(self, state: &mut State, batch: &mut Batch) -> Result<()> {
        let view = state.store.node.view();
        let removed = Txn::run(state, batch, &view, |txn| {
            for (address, sent) in self.0 {
                // A later plan may have given the partition back.
                let has_gone = txn.store.check_holder(&view, &address).is_err();
                ensure!(has_gone, Conflict, "the transfer has moved on");
                let slot = Slot { address, hint_for: None };
                if let Some(held) = txn.load(&slot)? {
                    ensure!(
                        held.object == sent.object,
                        Conflict,
                        "a record changed as it was drained"
                    );
                    txn.remove_replica(&slot, &held)?;
                }
            }
            Ok(())
        });
        state.ledgers.save(batch);
        removed
    }
}
