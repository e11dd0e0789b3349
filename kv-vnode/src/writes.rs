//! Carries out a batch of writes. kv-core decides each one.

use std::sync::atomic::Ordering;

use kv_core::encoding::decode_head;
use kv_core::replica::{self, Guard, Replica};
use kv_core::write::{self, Actor, Coordinator};
use kv_core::{Object, Reason, Result, Rules, Stamp, context, ensure, reap};
use kv_rpc::BATCH_BYTES;
use proto::internal::outcome::Kind;
use proto::internal::write::Action;
use proto::internal::{Changes, Origin, Outcome, Write, WriteRequest, WriteResponse};

use crate::preload::Preloaded;
use crate::store::{Record, Slot, Store};
use crate::txn::Txn;

impl Store {
    pub fn write(&self, request: &WriteRequest) -> Result<WriteResponse> {
        let found = self.preload(&request.writes);
        let mut writer = self.writer.lock();
        // Read under the lock, so that no copy is judged by a fence older than a removal.
        let view = self.node.view();
        let now = self.stamp(&view)?;
        let origin = request.origin();
        // The heartbeat measures the disk once a second, in which much can be written.
        self.note_written(request.writes.iter().map(prost::Message::encoded_len).sum())?;
        let mut txn = Txn::new(self, &view, &mut writer);
        let (mut outcomes, mut reply_bytes) = (Vec::with_capacity(request.writes.len()), 0);
        for (write, found) in request.writes.iter().zip(found) {
            let applied = found.and_then(|found| apply(&mut txn, write, found, request, now));
            let outcome = applied.unwrap_or_else(Outcome::from);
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

fn apply(
    txn: &mut Txn,
    write: &Write,
    (slot, preloaded): (Slot, Option<Preloaded>),
    request: &WriteRequest,
    now: Stamp,
) -> Result<Outcome> {
    let origin = request.origin();
    let (view, name) = (txn.view, &txn.store.node.name);
    match (&slot.hint_for, &write.action) {
        (Some(_), _) => ensure!(view.topology.is_in_rings(name), Moved, "{name} is no fallback"),
        (None, Some(Action::Relog(_))) => {}
        (None, _) => txn.store.check_holder(view, &slot.address)?,
    }
    // A change goes to peers from its coordinator, and from its first primary, which sooner or
    // later gets every change. Peers expire, refill and vouch by themselves.
    let is_copy = matches!(origin, Origin::Refill | Origin::Transfer);
    txn.for_peers = match write.action {
        Some(Action::Put(_) | Action::Touch(_) | Action::Delete(_)) => true,
        Some(Action::Merge(_)) if request.relay || !(is_copy || request.answer) => {
            let partition = view.ring().partition(&slot.address);
            view.topology.rings().any(|ring| ring.is_primary(name, partition, 1))
        }
        _ => false,
    };
    let (rules, old) = (txn.view.catalog.rules_at(&slot.address)?, txn.reload(&slot, preloaded)?);
    let mut step = Step { txn, slot, old, rules, now };
    match write.action.as_ref().ok_or_else(|| Reason::Internal.because("a write has no action"))? {
        Action::Put(put) => step.put(&put.try_into()?),
        Action::Touch(seen) => step.touch(&seen.try_into()?),
        Action::Merge(copy) => match step.merge(&copy.try_into()?, origin)? {
            (_, None) if request.relay => Ok(step.relog()),
            (changed, _) => Ok(outcome(changed)),
        },
        Action::Delete(tombstone) => step.delete(decode_head(tombstone)?, origin),
        Action::Expire(at) => step.expire(Stamp(*at)),
        Action::Reap(tombstone) => Ok(step.reap(&decode_head(tombstone)?, false)),
        Action::ReapSpent(tombstone) => Ok(step.reap(&decode_head(tombstone)?, true)),
        Action::Relog(_) => Ok(step.relog()),
    }
}

fn outcome(changed: bool) -> Outcome {
    Outcome {
        kind: if changed { Kind::Changed } else { Kind::Unchanged }.into(),
        ..Outcome::default()
    }
}

/// One write, with the record that it found.
struct Step<'a, 'b> {
    txn: &'a mut Txn<'b>,
    slot: Slot,
    old: Option<Record>,
    rules: &'a Rules,
    now: Stamp,
}

impl Step<'_, '_> {
    fn stored(&self) -> Option<&Object> {
        self.old.as_ref().map(|old| &old.object)
    }

    fn agreed(&self) -> Stamp {
        self.txn.view.times.agreed
    }

    /// A node that has just joined the ring had no part in the settled time.
    fn closed(&self) -> Stamp {
        self.txn.writer.marks.closed.max(self.txn.view.times.settled)
    }

    fn save(&mut self, object: Object, actor: Option<Actor>) -> Result<()> {
        // Every stamp in the store is then at or below the clock, which is where a job begins.
        self.txn.store.node.clock.observe(object.stamps.written_at);
        let actor = actor.or(self.old.as_ref().and_then(|old| old.actor));
        self.txn.put(&self.slot, self.old.as_ref(), object, actor)
    }

    fn check_room(&self) -> Result<()> {
        let store = self.txn.store;
        ensure!(
            !store.disk_is_low.load(Ordering::Relaxed),
            DiskFull,
            "{} has less free disk than storage.reserve; delete data or add space",
            store.node.name
        );
        Ok(())
    }

    fn reply(&self, kind: Kind, object: Object) -> Outcome {
        let is_hint = self.slot.hint_for.is_some();
        let read_at =
            if is_hint { Stamp::MIN } else { self.txn.store.proof(self.txn.view, self.now) };
        Outcome {
            kind: kind.into(),
            replica: Some((&Replica { object, read_at }).into()),
            error: None,
        }
    }

    fn coordinate(&self) -> Result<(Coordinator<'_>, Actor)> {
        self.check_room()?;
        let store = self.txn.store;
        let actor =
            Actor::current(self.old.as_ref().and_then(|old| old.actor), store.epoch, rand::random);
        kv_rpc::planted!("reused-dot", let actor = Actor { id: 1, ..actor });
        let now = store.node.clock.stamp()?.max(self.closed().next());
        Ok((Coordinator { rules: self.rules, actor: actor.id, now, agreed: self.agreed() }, actor))
    }

    fn put(mut self, put: &write::Put) -> Result<Outcome> {
        let (nothing, (coordinator, actor)) = (Object::default(), self.coordinate()?);
        let stored = self.stored().unwrap_or(&nothing);
        match coordinator.put(stored, put)? {
            write::Outcome::Expired => {
                Ok(Outcome { kind: Kind::ImportExpired.into(), ..Outcome::default() })
            }
            write::Outcome::NewerExists => Ok(self.reply(Kind::ImportSuperseded, stored.clone())),
            write::Outcome::Stored(mut object, dot) => {
                self.save(object.clone(), Some(actor))?;
                object.siblings.iter_mut().filter(|s| s.dot == dot).for_each(|new| new.body = None);
                Ok(self.reply(Kind::Changed, object))
            }
        }
    }

    fn touch(mut self, seen: &Replica) -> Result<Outcome> {
        let current = self.accept(seen)?.or_else(|| self.stored().cloned()).unwrap_or_default();
        let (coordinator, actor) = self.coordinate()?;
        let Some(touched) = coordinator.touch(&current) else { return Ok(outcome(false)) };
        self.save(touched.clone(), Some(actor))?;
        Ok(self.reply(Kind::Changed, touched))
    }

    fn accept(&self, copy: &Replica) -> Result<Option<Object>> {
        let guard = match self.slot.hint_for {
            Some(_) => Guard::Fallback { closed: self.closed() },
            None => Guard::Primary(self.txn.view.times.fence),
        };
        replica::accept(self.stored(), copy, guard, self.rules, self.agreed()).inspect_err(|_| {
            // A head is sent in the hope that the values are here, so its refusal is routine.
            self.txn.store.node.metrics.stale_copies.inc_by(copy.object.has_bodies().into());
        })
    }

    /// Returns whether a sibling came or went, and the object if it changed at all.
    fn merge(&mut self, copy: &Replica, origin: Origin) -> Result<(bool, Option<Object>)> {
        let Some(after) = self.accept(copy)? else { return Ok((false, None)) };
        let nothing = Object::default();
        let before = self.stored().unwrap_or(&nothing);
        let (gains, loses) = (after.beyond(before).count() > 0, before.beyond(&after).count() > 0);
        if gains {
            self.check_room()?;
        }
        self.save(after.clone(), None)?;
        let metrics = &self.txn.store.node.metrics;
        match origin {
            Origin::Repair => metrics.repairs.inc_by(gains.into()),
            Origin::Refill => metrics.refilled.inc(),
            Origin::Transfer => metrics.transferred.inc(),
            _ => 0,
        };
        Ok((gains || loses, Some(after)))
    }

    fn delete(mut self, tombstone: Object, origin: Origin) -> Result<Outcome> {
        context::check_growth(self.stored().unwrap_or(&Object::default()), &tombstone)?;
        let (changed, after) = self.merge(&Replica::unproven(tombstone), origin)?;
        let head = after.or_else(|| self.stored().cloned()).unwrap_or_default().into_head();
        Ok(self.reply(if changed { Kind::Changed } else { Kind::Unchanged }, head))
    }

    fn expire(mut self, at: Stamp) -> Result<Outcome> {
        match self
            .stored()
            .and_then(|stored| replica::expire(stored, self.rules, self.agreed(), at))
        {
            Some(after) => self.save(after, None).map(|()| outcome(true)),
            // The AAE store that named the key may hold a head that this store does not.
            None => Ok(self.relog()),
        }
    }

    fn reap(self, inspected: &Object, needs_spent: bool) -> Outcome {
        let removable = |old: &&Record| {
            reap::removes(&old.object, inspected)
                && (!needs_spent || self.rules.is_spent(&old.object, self.agreed()))
        };
        match self.old.as_ref().filter(removable) {
            Some(old) => self.txn.remove(&self.slot, old),
            // Compaction may have taken a dropped record and not yet its entry.
            None if self.old.is_none() => {
                self.txn.unlist_tombstone(&self.slot.address, inspected);
                return outcome(false);
            }
            None => return outcome(false),
        }
        outcome(true)
    }

    fn relog(self) -> Outcome {
        let head = self.old.map(|old| old.object).unwrap_or_default();
        self.txn.log(&self.slot.address, &head);
        outcome(false)
    }
}
