//! Carries out a batch of writes.

use kv_core::encoding::decode_head;
use kv_core::{Name, Reason, Result, View, ensure};
use kv_rpc::BATCH_BYTES;
use proto::internal::write::Action;
use proto::internal::{Changes, Origin, Outcome, Write, WriteRequest, WriteResponse};

use crate::preload::Preloaded;
use crate::step::Step;
use crate::store::{Slot, Store};
use crate::txn::Txn;

impl Store {
    pub fn write(&self, request: &WriteRequest) -> Result<WriteResponse> {
        let found = self.preload(&request.writes);
        let mut writer = self.writer.lock();
        // Read under the lock, so that no copy is judged by a fence older than a removal.
        let view = self.serving_view()?;
        let now = self.stamp(&view)?;
        let origin = request.origin();
        // The heartbeat measures the disk once a second, in which much can be written.
        self.note_written(request.writes.iter().map(prost::Message::encoded_len).sum())?;

        let mut txn = Txn::new(self, &view, &mut writer);
        txn.now = now;
        let (mut outcomes, mut reply_bytes) = (Vec::with_capacity(request.writes.len()), 0);
        for (write, found) in request.writes.iter().zip(found) {
            let applied = found.and_then(|found| apply(&mut txn, write, found, request));
            let outcome =
                Outcome { ticket: txn.ticket.take(), ..applied.unwrap_or_else(Outcome::from) };
            reply_bytes += outcome.replica.as_ref().map_or(0, |replica| replica.object.len());
            outcomes.push(outcome);
            if reply_bytes >= BATCH_BYTES {
                break;
            }
        }
        let from_peer = request.from_peer.clone();
        txn.commit(Changes {
            origin: request.origin,
            from_peer,
            logged_at: now.0,
            heads: Vec::new(),
        })?;

        let mut clock = now;
        if request.answer {
            let mut batch = self.db.batch();
            clock = self.mark(&mut writer, &mut batch)?.durable;
            batch.commit()?;
        }
        drop(writer);
        if request.sync || request.answer {
            self.db.sync()?;
        }
        if origin == Origin::Client {
            self.note_client_call(now);
        }
        let (busy, layout) = (self.is_busy(now), view.topology.layout);
        Ok(WriteResponse { outcomes, epoch: self.epoch, clock: clock.0, busy, layout })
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
    let is_copy = matches!(request.origin(), Origin::Refill | Origin::Transfer);
    match action {
        Action::Put(_) | Action::Touch(_) | Action::Delete(_)
            if request.origin() == Origin::Client =>
        {
            true
        }
        Action::Merge(_) | Action::Propose(_) | Action::Delete(_)
            if request.relay || !(is_copy || request.answer) =>
        {
            let partition = view.ring().partition(&slot.address);
            view.topology.rings().any(|ring| ring.is_primary(name, partition, 1))
        }
        _ => false,
    }
}

/// Whether the change may be new to the cluster. Any other has been noted where it first arrived, or
/// is made by each store for itself.
fn is_news(action: &Action, origin: Origin) -> bool {
    match origin {
        Origin::Job => matches!(action, Action::Delete(_) | Action::Merge(_)),
        _ => matches!(origin, Origin::Client | Origin::Peer),
    }
}

fn apply(
    txn: &mut Txn,
    write: &Write,
    (slot, preloaded): (Slot, Option<Preloaded>),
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
    txn.lacking.clear();
    if is_news(action, origin) {
        txn.lacking = txn.store.other_holders(view, &slot.address)?;
        txn.lacking.retain(|holder| Some(&**holder) != write.stored_at.as_deref());
    }

    let (rules, old) = (view.catalog.rules_at(&slot.address)?, txn.reload(&slot, preloaded)?);
    let mut step = Step { txn, slot, old, rules, origin };
    match action {
        Action::Put(put) => step.put(&put.try_into()?),
        Action::Touch(seen) => step.touch(&seen.try_into()?),
        Action::Merge(copy) => match step.merge(&copy.try_into()?)? {
            (_, None) if request.relay => Ok(step.relog()),
            (outcome, _) => Ok(outcome),
        },
        Action::Propose(copy) => step.propose(&copy.try_into()?),
        Action::Delete(tombstone) => step.delete(decode_head(tombstone)?),
        Action::Expire(_) => step.expire(),
        Action::Check(tombstone) => Ok(step.check(&decode_head(tombstone)?)),
        Action::Reap(tombstone) => Ok(step.reap(&decode_head(tombstone)?, false)),
        Action::ReapSpent(tombstone) => Ok(step.reap(&decode_head(tombstone)?, true)),
        Action::Relog(_) => Ok(step.relog()),
    }
}
