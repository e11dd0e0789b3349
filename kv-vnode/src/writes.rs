//! Carries out a batch of writes: their records are fetched, and handed to the owner.

use std::time::Duration;

use kv_cluster::Fsync;
use kv_core::base::limits::Room;
use kv_core::base::pace::slice_writes;
use kv_core::records::encoding::decode_head;
use kv_core::{Name, Reason, Result, View, ensure};
use kv_replicas::BATCH_BYTES;
use kv_store::{Batch, Command, Queue, Reach};
use proto::internal::write::Action;
use proto::internal::{AttestResponse, Origin, Outcome, Write, WriteRequest, WriteResponse};
use tokio::time::Instant;

use crate::handle::Handle;
use crate::lookups::AT_HAND;
use crate::preloading::Preloading;
use crate::slot::Slot;
use crate::state::State;
use crate::step::Step;
use crate::stripes::Preloaded;
use crate::txn::Txn;

/// Background writes that are slow to get their turns are answered in part, before their call fails.
const SLICING_LIMIT: Duration = Duration::from_secs(2);

impl Handle {
    /// Takes the first few writes at least.
    pub async fn write(&self, request: WriteRequest) -> Result<WriteResponse> {
        match request.origin() {
            Origin::Client => self.apply(Queue::Clients, request).await,
            // A peer's writes are its clients'.
            Origin::Peer => self.apply(Queue::Background, request).await,
            _ => self.write_in_slices(request).await,
        }
    }

    async fn write_in_slices(&self, mut request: WriteRequest) -> Result<WriteResponse> {
        let (background, began) = (&self.store.node.background, Instant::now());
        let (sync, mut rest) =
            (std::mem::take(&mut request.sync), std::mem::take(&mut request.writes).into_iter());
        let (mut outcomes, mut room) = (Vec::new(), Room::new(usize::MAX, BATCH_BYTES));
        loop {
            let writes = Vec::from_iter(rest.by_ref().take(slice_writes(background.is_busy())));
            let (asked, slice) =
                (outcomes.len() + writes.len(), WriteRequest { writes, ..request.clone() });
            let mut response = background.spend(self.apply(Queue::Background, slice)).await?;
            response.outcomes.iter().for_each(|outcome| room.take(answered_bytes(outcome)));
            outcomes.append(&mut response.outcomes);
            if rest.len() == 0
                || outcomes.len() < asked
                || room.is_full()
                || began.elapsed() > SLICING_LIMIT
            {
                if sync {
                    self.owner.secure().await?;
                }
                return Ok(WriteResponse { outcomes, ..response });
            }
        }
    }

    async fn apply(&self, queue: Queue, request: WriteRequest) -> Result<WriteResponse> {
        let is_small = queue == Queue::Clients && request.writes.len() <= AT_HAND;
        let (mut writes, asked) = (Preloading::new(request), Instant::now());
        let is_loaded = is_small && writes.go_on(&self.store, Reach::Memory);
        if is_loaded && !self.store.note_written(writes.bytes) {
            return self.owner.submit(queue, Apply { writes, asked }).await;
        }
        let owner = self.owner.clone();
        let queued = self.read(move |store| {
            writes.go_on(store, Reach::Disk);
            if is_loaded || store.note_written(writes.bytes) {
                store.check_disk()?;
            }
            Ok(owner.submit(queue, Apply { writes, asked: Instant::now() }))
        });
        queued.await?.await
    }

    /// Takes all of the writes.
    pub async fn write_all(&self, origin: Origin, mut writes: Vec<Write>) -> Result<Vec<Outcome>> {
        let mut outcomes = Vec::new();
        while !writes.is_empty() {
            let request = WriteRequest {
                writes: writes.clone(),
                origin: origin.into(),
                ..Default::default()
            };
            let response = self.write(request).await?;
            writes.drain(..response.outcomes.len());
            outcomes.extend(response.outcomes);
        }
        Ok(outcomes)
    }
}

/// Fsyncs all that the store has taken, and its clock with it.
pub struct Attest;

impl Command<State> for Attest {
    type Reply = AttestResponse;

    fn must_sync(&self) -> bool {
        Fsync::Attest.is_made()
    }

    fn apply(self, state: &mut State, batch: &mut Batch) -> Result<AttestResponse> {
        state.store.stamp(&*state.store.serving_view()?)?;
        Ok(AttestResponse { epoch: state.store.epoch, clock: state.mark(batch)?.durable.0 })
    }
}

fn answered_bytes(outcome: &Outcome) -> usize {
    outcome.replica.as_ref().map_or(0, |replica| replica.object.len())
}

struct Apply {
    writes: Preloading,
    asked: Instant,
}

impl Command<State> for Apply {
    type Reply = WriteResponse;

    fn bytes(&self) -> usize {
        self.writes.bytes
    }

    fn must_sync(&self) -> bool {
        self.writes.request.sync
    }

    fn apply(self, state: &mut State, batch: &mut Batch) -> Result<WriteResponse> {
        let (Preloading { request, found, .. }, waited) = (self.writes, self.asked.elapsed());
        // Read by the owner, so that no copy is judged by a fence older than a removal.
        let view = state.store.serving_view()?;
        let now = state.store.stamp(&view)?;
        let outcomes = Txn::run(state, batch, &view, |txn| {
            (txn.now, txn.changes.logged_at) = (now, now.0);
            txn.changes.from_peer.clone_from(&request.from_peer);
            let (mut outcomes, mut room) =
                (Vec::with_capacity(found.len()), Room::new(usize::MAX, BATCH_BYTES));
            for (write, found) in request.writes.iter().zip(found) {
                let batched = txn.batch.bytes();
                let applied = found.and_then(|found| apply(txn, write, found, &request));
                let outcome =
                    Outcome { ticket: txn.ticket.take(), ..applied.unwrap_or_else(Outcome::from) };
                // Each index entry repeats the key, so a record can be a thousand times its request.
                room.take(answered_bytes(&outcome).max(txn.batch.bytes() - batched));
                outcomes.push(outcome);
                if room.is_full() {
                    break;
                }
            }
            Ok(outcomes)
        })?;
        match request.origin() {
            Origin::Client => state.store.note_client_call(Some(waited)),
            // A job that resumes after a crash would find nothing left to count.
            Origin::Job | Origin::Vouch => state.ledgers.save(batch),
            _ => {}
        }
        Ok(WriteResponse { outcomes, epoch: state.store.epoch, layout: view.topology.layout })
    }
}

/// A change goes to peers from its coordinator, and from its first primary, which sooner or later
/// gets every change. Peers expire, refill and vouch by themselves.
fn is_for_peers(
    action: &Action,
    request: &WriteRequest,
    slot: &Slot,
    view: &View,
    name: &Name,
) -> bool {
    let is_copy = matches!(request.origin(), Origin::Refill | Origin::Transfer | Origin::Vouch);
    let is_first = || {
        let partition = view.ring().partition(&slot.address);
        view.topology.rings().any(|ring| ring.is_primary(name, partition, 1))
    };
    match action {
        Action::Put(_) => true,
        Action::Touch(_) | Action::Delete(_) if request.origin() == Origin::Client => true,
        Action::Merge(_) | Action::Propose(_) | Action::Delete(_) => {
            (request.relay || !is_copy) && is_first()
        }
        Action::Expire(_) => request.relay && is_first(),
        _ => false,
    }
}

/// Whether the change may be new to the cluster. Any other has been noted where it first arrived, or
/// is made by each store for itself.
fn is_news(action: &Action, origin: Origin) -> bool {
    match origin {
        Origin::Job | Origin::Vouch => {
            matches!(action, Action::Put(_) | Action::Delete(_) | Action::Merge(_))
        }
        _ => matches!(origin, Origin::Client | Origin::Peer),
    }
}

fn apply(
    txn: &mut Txn,
    write: &Write,
    (slot, preloaded): (Slot, Preloaded),
    request: &WriteRequest,
) -> Result<Outcome> {
    let action =
        write.action.as_ref().ok_or_else(|| Reason::Internal.because("a write has no action"))?;
    let (origin, view, name) = (request.origin(), txn.view, &txn.store.node.name);
    match (&slot.hint_for, action) {
        (Some(_), _) => ensure!(view.topology.is_in_rings(name), Moved, "{name} is no fallback"),
        (None, Action::Relog(_)) => {}
        (None, _) => txn.store.check_holder(view, &slot.address)?,
    }
    txn.for_peers = is_for_peers(action, request, &slot, view, name);
    let erase = request.erase.and_then(|job| view.jobs.get(&job));
    txn.author.job = request.erase;
    txn.author.caller.clone_from(erase.map_or(&write.caller, |job| &job.spec.started_by));
    txn.lacking.clear();
    if is_news(action, origin) {
        txn.lacking = txn.store.other_holders(view, &slot.address)?;
        txn.lacking.retain(|holder| Some(&**holder) != write.stored_at.as_deref());
    }

    let (rules, old) = (view.catalog.rules_at(&slot.address)?, txn.reload(&slot, preloaded)?);
    let mut step = Step { txn, slot, old, rules, origin };
    match action {
        Action::Put(put) => step.put(&put.try_into()?, write),
        Action::Touch(seen) => step.touch(&seen.try_into()?),
        Action::Merge(copy) if origin == Origin::Client => step.replicate(&copy.try_into()?),
        Action::Merge(copy) => match step.merge(&copy.try_into()?)? {
            (_, None) if request.relay => Ok(step.relog()),
            (outcome, _) => Ok(outcome),
        },
        Action::Propose(copy) => step.propose(&copy.try_into()?),
        Action::Delete(tombstone) if origin == Origin::Job => {
            step.erase(decode_head(tombstone)?, request.purges)
        }
        Action::Delete(tombstone) => step.delete(decode_head(tombstone)?),
        Action::Expire(_) => step.expire(),
        Action::Check(tombstone) => Ok(step.check(&decode_head(tombstone)?)),
        Action::Reap(tombstone) => step.reap(&decode_head(tombstone)?, false),
        Action::ReapSpent(tombstone) => step.reap(&decode_head(tombstone)?, true),
        Action::Relog(_) => Ok(step.relog()),
    }
}
