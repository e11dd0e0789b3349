//! One write, with the record that it found. kv-core decides what becomes of that.

use kv_core::records::vector::Actor;
use kv_core::replication::replica::{self, Guard, Replica};
use kv_core::replication::write::{self, Coordinator};
use kv_core::replication::{claims, context, reap, sparing};
use kv_core::{Object, Result, Rules, Stamp, ensure};
use proto::internal::outcome::Kind;
use proto::internal::{self, Origin, Outcome};

use crate::slot::{Record, Slot};
use crate::txn::Txn;

/// Up to this, older siblings travel with each Put, which spares a second round if one was missed.
const RESENT_BYTES: usize = 64 << 10;

pub struct Step<'a, 'b> {
    pub txn: &'a mut Txn<'b>,
    pub slot: Slot,
    pub old: Option<Record>,
    pub rules: &'a Rules,
    pub origin: Origin,
}

fn outcome(is_met: bool, kind: Kind) -> Outcome {
    Outcome { kind: if is_met { kind } else { Kind::Unchanged }.into(), ..Outcome::default() }
}

impl Step<'_, '_> {
    fn stored(&self) -> Option<&Object> {
        self.old.as_ref().map(|old| &old.object)
    }

    /// A node that has just joined the ring had no part in the settled time.
    fn closed(&self) -> Stamp {
        self.txn.state.marks.closed.max(self.txn.view.times.settled)
    }

    fn save(&mut self, object: Object, actor: Option<Actor>) -> Result<()> {
        let Txn { store, unwritten_bytes, .. } = *self.txn;
        let (nothing, bytes) = (Object::default(), unwritten_bytes + object.body_bytes());
        match object.beyond(self.stored().unwrap_or(&nothing)).next() {
            Some(_) => store.check_room_for_values(bytes)?,
            None => store.check_room_for_rewrites(bytes)?,
        }
        self.txn.view.check_not_ahead(&object, self.txn.now)?;
        // Every stamp in the store is then at or below the clock, which is where a job begins.
        self.txn.store.node.clock.observe(object.stamps.written_at);
        let actor = actor.or(self.old.as_ref().and_then(|old| old.actor));
        self.txn.put(&self.slot, self.old.as_ref(), object, actor)
    }

    /// A fallback that coordinates may be the only store to take the write, so it owes it to
    /// every primary.
    fn hint_for_the_rest(&mut self, object: &Object) -> Result<()> {
        let Some(first) = self.slot.hint_for.clone() else { return Ok(()) };
        let (address, copy) = (&self.slot.address, Replica::unproven(object.clone()));
        for holder in self.txn.store.other_holders(self.txn.view, address)? {
            if holder != first {
                let slot = Slot { address: address.clone(), hint_for: Some(holder) };
                let (old, rules, origin) = (self.txn.load(&slot)?, self.rules, self.origin);
                Step { txn: self.txn, slot, old, rules, origin }.merge(&copy)?;
            }
        }
        Ok(())
    }

    fn reply(&self, outcome: Outcome, object: Object) -> Outcome {
        let read_at = match self.slot.hint_for {
            Some(_) => Stamp::MIN,
            None => self.txn.store.proof(self.txn.view, self.txn.now),
        };
        Outcome { replica: Some((&Replica { object, read_at }).into()), ..outcome }
    }

    fn coordinate(&self) -> Result<(Coordinator<'_>, Actor)> {
        let store = self.txn.store;
        let actor =
            Actor::current(self.old.as_ref().and_then(|old| old.actor), store.epoch, || {
                store.node.random.number()
            });
        kv_cluster::planted!("reused-dot", let actor = Actor { id: 1, ..actor });
        let now = store.node.clock.stamp()?.max(self.closed().next());
        let (address, agreed) = (&self.slot.address, self.txn.view.agreed());
        Ok((Coordinator { address, rules: self.rules, actor: actor.id, now, agreed }, actor))
    }

    pub fn put(mut self, put: &write::Put, write: &internal::Write) -> Result<Outcome> {
        put.restored.iter().try_for_each(|it| self.txn.view.check_no_purge_since(it.last_purge))?;
        let (nothing, (coordinator, actor)) = (Object::default(), self.coordinate()?);
        claims::check_in_time(coordinator.now, write.write_before.map(Stamp))?;
        let stored = self.stored().unwrap_or(&nothing);
        match coordinator.put(stored, put)? {
            write::Outcome::Expired => Ok(outcome(true, Kind::ImportExpired)),
            write::Outcome::NewerExists => {
                Ok(self.reply(outcome(true, Kind::ImportSuperseded), stored.clone()))
            }
            write::Outcome::Stored(mut object, dot) => {
                self.save(object.clone(), Some(actor))?;
                self.hint_for_the_rest(&object)?;
                // A replica that lacks one of the others can get it only from a primary.
                let needs_all = write.wants_values || self.slot.hint_for.is_some();
                if needs_all || object.body_bytes() - put.body.len() <= RESENT_BYTES {
                    let new = object.siblings.iter_mut().filter(|sibling| sibling.dot == dot);
                    new.for_each(|new| new.body = None);
                } else {
                    object = object.into_head();
                }
                let minted = Some(internal::Dot { actor: dot.actor, counter: dot.counter });
                Ok(self.reply(Outcome { minted, ..outcome(true, Kind::Changed) }, object))
            }
        }
    }

    pub fn touch(mut self, seen: &Replica) -> Result<Outcome> {
        let current = self.accept(seen)?.or_else(|| self.stored().cloned()).unwrap_or_default();
        let (coordinator, _actor) = self.coordinate()?;
        // A fallback leaves hollow what it may not hold, and could not keep that alive.
        let mut known = current.clone();
        known.merge(&seen.object);
        let holds_all =
            self.rules.visible(&known, coordinator.now).all(|s| current.sibling(s.dot).is_some());
        ensure!(holds_all || seen.object.has_bodies(), MissingValue, "a fallback needs the values");
        ensure!(holds_all, TooLate, "no primary is up to keep the value");

        let Some(mut touched) = coordinator.touch(&current) else {
            return Ok(outcome(false, Kind::Changed));
        };
        for job in self.txn.view.jobs.values() {
            if job.spec.is_misled_by(&self.slot.address, &current, &touched)? {
                touched = current.clone();
            }
        }
        kv_cluster::planted!("rewriting-touch", let touched = {
            let (mut touched, stamps) = (touched, kv_core::records::object::Stamps::at(coordinator.now));
            for sibling in &mut touched.siblings {
                (sibling.dot, sibling.stamps) = (touched.vector.mint(_actor.id), stamps);
            }
            Object { stamps, ..touched }
        });
        self.save(touched.clone(), None)?;
        self.hint_for_the_rest(&touched)?;
        // A fallback is sent the values, since its peers have none to go with a head.
        let copy = if self.slot.hint_for.is_some() { touched } else { touched.into_head() };
        Ok(self.reply(outcome(true, Kind::Changed), copy))
    }

    fn accept(&self, copy: &Replica) -> Result<Option<Object>> {
        let times = &self.txn.view.times;
        let guard = match self.slot.hint_for {
            Some(_) => Guard::Fallback { closed: self.closed() },
            None => Guard::Primary { reaped: times.fence, spread: times.spread },
        };
        let (address, agreed) = (&self.slot.address, self.txn.view.agreed());
        replica::accept(self.stored(), copy, guard, address, self.rules, agreed).inspect_err(|_| {
            // A head is sent in the hope that the values are here, so its refusal is routine.
            self.txn.store.node.metrics.stale_copies.inc_by(copy.object.has_bodies().into());
        })
    }

    /// Says whether a sibling came or went, and gives the object if it changed at all.
    pub fn merge(&mut self, copy: &Replica) -> Result<(Outcome, Option<Object>)> {
        let (nothing, after) = (Object::default(), self.accept(copy)?);
        let before = self.old.as_ref().map_or(&nothing, |old| &old.object);
        if self.origin == Origin::Client {
            self.txn.watch(&self.slot, before, after.as_ref(), |it| it.refusals(&copy.object))?;
        }
        let Some(after) = after else { return Ok((outcome(false, Kind::Changed), None)) };
        let (gains, loses) = (after.beyond(before).count() > 0, before.beyond(&after).count() > 0);
        self.save(after.clone(), None)?;
        let metrics = &self.txn.store.node.metrics;
        match self.origin {
            Origin::Repair => metrics.repairs.inc_by(gains.into()),
            Origin::Refill => metrics.refilled.inc(),
            Origin::Transfer => metrics.transferred.inc(),
            _ => 0,
        };
        Ok((outcome(gains || loses, Kind::Changed), Some(after)))
    }

    /// A client's write, from its coordinator. The answer has the head if that says more.
    pub fn replicate(mut self, copy: &Replica) -> Result<Outcome> {
        let (outcome, after) = self.merge(copy)?;
        let merged = after.as_ref().or(self.stored());
        Ok(match merged.filter(|merged| write::knows_more(merged, &copy.object)) {
            Some(merged) => self.reply(outcome, merged.clone().into_head()),
            None => outcome,
        })
    }

    /// A store that is being refilled may have forgotten a rival.
    pub fn propose(mut self, copy: &Replica) -> Result<Outcome> {
        let is_contested =
            self.stored().is_some_and(|stored| write::has_rival(stored, &copy.object))
                || !self.txn.view.topology.is_filled(&self.txn.store.node.name);
        self.merge(copy)?;
        Ok(outcome(is_contested, Kind::Contradicted))
    }

    /// A job's delete, which passes over what is held.
    pub fn erase(self, tombstone: Object, is_purge: bool) -> Result<Outcome> {
        let (nothing, address) = (Object::default(), &self.slot.address);
        let stored = self.stored().unwrap_or(&nothing);
        kv_cluster::planted!("erase-of-the-held", let stored = &Object { vector: stored.vector.clone(), ..nothing.clone() });
        let (tombstone, held) = sparing::spare(tombstone, is_purge, stored, address, self.rules)?;
        let stored = self.stored().unwrap_or(&nothing);
        let holds = self.rules.hold_names(&held);
        let mut after = stored.clone();
        after.merge(&tombstone);
        // A held value is not rewritten for each erase that meets it.
        let is_idle = after.siblings == stored.siblings
            && (!held.is_empty() || tombstone.vector == nothing.vector);
        let done = if is_idle { outcome(false, Kind::Changed) } else { self.delete(tombstone)? };
        Ok(Outcome { holds, ..done })
    }

    pub fn delete(mut self, tombstone: Object) -> Result<Outcome> {
        context::check_growth(self.stored().unwrap_or(&Object::default()), &tombstone)?;
        if self.origin == Origin::Client {
            let mut known = self.stored().cloned().unwrap_or_default();
            self.rules.pin(&self.slot.address, &mut known)?;
            sparing::check_spares(&tombstone, &known, self.rules)?;
        }
        // One that was long on its way must not be dated below this store's marks.
        let late = self.closed().max(self.txn.now.minus(self.txn.store.trail()));
        let mut copy = Replica::unproven(tombstone);
        if copy.object.stamps.written_at <= late && self.accept(&copy)?.is_some() {
            copy.object.stamps.written_at = late.next();
        }
        let (outcome, after) = self.merge(&copy)?;
        if self.origin != Origin::Client {
            return Ok(outcome);
        }
        self.hint_for_the_rest(&copy.object)?;
        let head = after.or_else(|| self.stored().cloned()).unwrap_or_default().into_head();
        Ok(self.reply(outcome, head))
    }

    /// Pins what is held, and lets go what is not and is dead.
    pub fn expire(mut self) -> Result<Outcome> {
        let Some(old) = &self.old else { return Ok(self.relog()) };
        let (rules, agreed) = (self.rules, self.txn.view.times.agreed);
        let Some(after) = replica::expire(&old.object, &self.slot.address, rules, agreed)? else {
            // The AAE store that named the key may hold a head that this store does not.
            return Ok(self.relog());
        };
        let has_lost = after.siblings.len() < old.object.siblings.len();
        let holds = rules.hold_names(&after.siblings);
        // No reap takes a dropped tombstone, and the drop's compaction may be over.
        match self.slot.hint_for.is_none() && rules.is_dropped(&after) {
            true => self.txn.remove_replica(&self.slot, old)?,
            false => self.save(after, None)?,
        }
        Ok(Outcome { holds, ..outcome(has_lost, Kind::Changed) })
    }

    pub fn check(self, tombstone: &Object) -> Outcome {
        outcome(
            self.stored().is_some_and(|stored| reap::would_remove(tombstone, stored)),
            Kind::Contradicted,
        )
    }

    pub fn reap(self, inspected: &Object, needs_spent: bool) -> Result<Outcome> {
        let removable = |old: &&Record| {
            reap::removes(&old.object, inspected)
                && (!needs_spent || self.rules.is_spent(&old.object, self.txn.view.agreed()))
        };
        let removed = self.old.as_ref().filter(removable);
        match removed {
            Some(old) => self.txn.remove(&self.slot, old)?,
            // Compaction may have taken a dropped record and not yet its entry.
            None if self.old.is_none() => self.txn.unlist_tombstone(&self.slot.address, inspected),
            None => {}
        }
        Ok(outcome(removed.is_some(), Kind::Changed))
    }

    pub fn relog(self) -> Outcome {
        let head = self.old.map(|old| old.object).unwrap_or_default();
        if self.slot.hint_for.is_none() {
            self.txn.log(&self.slot.address, &head);
        }
        outcome(false, Kind::Changed)
    }
}
