//! One random schedule, and the healing that follows it.

use std::time::Duration;

use kv_core::Object;
use kv_core::catalog::{Change, Edit};
use kv_core::control::{CatalogChange, Command};
use kv_core::filter::Scope;
use kv_core::props::Props;
use kv_core::replica::Replica;
use kv_core::write::{self, Actor, Condition, Coordinator, Outcome, Put};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::reaper::Reaper;
use crate::world::*;

const STEPS: usize = 400;

#[derive(Clone)]
struct Message {
    to: At,
    hint_for: Option<usize>,
    copy: Replica,
    is_handoff: bool,
}

struct Schedule {
    world: World,
    links: &'static [(usize, usize)],
    network: Vec<Message>,
    /// What clients have read, and may write over or delete at any later time.
    contexts: Vec<Object>,
    reapers: [Option<Reaper>; 2],
}

pub fn run(seed: u64, links: &'static [(usize, usize)], flaw: Option<Flaw>) -> Checked<Seen> {
    let clusters = 1 + links.iter().map(|&(from, to)| from.max(to)).max().unwrap_or(0);
    let world = World::new(StdRng::seed_from_u64(seed), clusters, flaw);
    let mut schedule =
        Schedule { world, links, network: Vec::new(), contexts: Vec::new(), reapers: [None, None] };
    let set = Props { allow_mult: Some(!seed.is_multiple_of(3)), ..Props::default() };
    schedule.edit_rules(Edit::Update { set, reset: Vec::new() }, Duration::ZERO);
    // One schedule in four changes the rules, which would otherwise hide most other faults.
    for _ in 0..STEPS {
        schedule.step(seed % 4 == 3)?;
    }
    let seen = schedule.world.seen;
    schedule.heal().map(|()| seen)
}

impl Schedule {
    fn step(&mut self, changes_rules: bool) -> Checked {
        let world = &mut self.world;
        world.time = world.time.plus(Duration::from_micros(world.rng.random_range(1..2000)));
        let cluster = world.rng.random_range(0..world.controls.len());
        let (primary, any) =
            ((cluster, world.rng.random_range(0..2)), (cluster, world.rng.random_range(0..3)));
        let context = self.contexts.choose(&mut world.rng).filter(|_| world.rng.random()).cloned();
        match world.rng.random_range(0..300) {
            0..10 => self.put(primary, context.unwrap_or_default())?,
            10..13 => self.touch(primary)?,
            13..23 => self.contexts.push(world.read(primary).object.history()),
            23..28 => self.delete(primary, context),
            28..38 => self.erase(primary),
            38..58 => self.copy(primary),
            58..64 => self.hand_off(cluster),
            64..114 => self.deliver_one()?,
            114..174 => world.beat(any),
            174..194 => world.learn(any),
            194..200 => self.refill(any)?,
            200..204 => world.store(any).old_copy = Some(world.stores[&any].disk.clone()),
            204 => self.restart(any)?,
            205..208 if changes_rules => self.change_rules(),
            208..211 => self.compact(primary)?,
            211 => self.reapers[any.1 % 2] = None,
            _ => self.reap(any.1 % 2, primary)?,
        }
        Ok(())
    }

    fn doom(&mut self, seen: &Object) {
        let world = &mut self.world;
        world.doomed.extend(world.written.keys().filter(|&&dot| seen.vector.covers(dot)));
        world.deleted_before = world.deleted_before.max(seen.deleted_before);
    }

    /// Sends to both primaries, or to the fallback in place of one.
    fn replicate(&mut self, cluster: usize, copy: &Replica) {
        for primary in PRIMARIES {
            let (node, hint_for) = if self.world.rng.random_bool(0.3) {
                (FALLBACK, Some(primary))
            } else {
                (primary, None)
            };
            self.network.push(Message {
                to: (cluster, node),
                hint_for,
                copy: copy.clone(),
                is_handoff: false,
            });
        }
    }

    fn coordinate(
        &mut self,
        at: At,
        write: impl FnOnce(&Coordinator, &Object) -> Option<Object>,
    ) -> Checked {
        let world = &mut self.world;
        let (id, now, store) = (world.rng.random(), world.stamp(at), &world.stores[&at]);
        let (rules, actor) =
            (World::rules(&store.view), Actor::current(store.disk.actor, store.epoch, || id));
        let before = store.disk.record.clone().unwrap_or_default();
        let coordinator =
            Coordinator { rules: &rules, actor: actor.id, now, agreed: store.view.times.agreed };
        let Some(object) = write(&coordinator, &before) else { return Ok(()) };
        for new in object.beyond(&before) {
            assert!(world.written.insert(new.dot, new.stamps).is_none(), "a dot was used twice");
        }
        world.replace(at, Some(object.clone()))?;
        world.store(at).disk.actor = Some(actor);
        self.replicate(at.0, &Replica { object, read_at: now });
        Ok(())
    }

    fn put(&mut self, at: At, context: Object) -> Checked {
        self.doom(&context);
        if !World::rules(&self.world.stores[&at].view).props.allow_mult {
            self.doom(&self.world.read(at).object);
        }
        let (condition, seen) = (Condition::None, Object::default());
        let body = kv_core::content::Content::default().encode();
        let put =
            Put { body, value_bytes: 0, context, ttl: None, last_modified: None, condition, seen };
        self.coordinate(at, |coordinator, stored| match coordinator.put(stored, &put) {
            Ok(Outcome::Stored(object, _)) => Some(object),
            _ => None,
        })
    }

    fn touch(&mut self, at: At) -> Checked {
        self.doom(&self.world.read(at).object);
        self.coordinate(at, |coordinator, stored| coordinator.touch(stored))
    }

    fn delete(&mut self, at: At, context: Option<Object>) {
        let now = self.world.wall(at);
        let tombstone = context.map_or_else(
            || write::delete_all(&self.world.read(at).object, now, MAX_OFFSET),
            |seen| seen.erased(now),
        );
        self.doom(&tombstone);
        self.replicate(at.0, &Replica::unproven(tombstone));
    }

    fn erase(&mut self, at: At) {
        let inspected = self.world.read(at).object;
        if !inspected.is_tombstone() {
            self.delete(at, Some(inspected));
        }
    }

    /// Repair within the cluster, or replication and full-sync along a link.
    fn copy(&mut self, from: At) {
        let linked = self.links.iter().filter(|link| link.0 == from.0).map(|link| link.1);
        let cluster =
            *linked.chain([from.0]).collect::<Vec<_>>().choose(&mut self.world.rng).unwrap();
        let copy = self.world.read(from);
        for node in PRIMARIES.into_iter().filter(|_| copy.object != Object::default()) {
            self.network.push(Message {
                to: (cluster, node),
                hint_for: None,
                copy: copy.clone(),
                is_handoff: false,
            });
        }
    }

    fn hand_off(&mut self, cluster: usize) {
        for (&primary, hint) in &self.world.stores[&(cluster, FALLBACK)].disk.hints {
            let copy = Replica::unproven(hint.clone());
            self.network.push(Message {
                to: (cluster, primary),
                hint_for: None,
                copy,
                is_handoff: true,
            });
        }
    }

    fn deliver_one(&mut self) -> Checked {
        if self.network.is_empty() {
            return Ok(());
        }
        let rng = &mut self.world.rng;
        // Mostly a recent message, so that the old ones get very old.
        let least = if rng.random_bool(0.8) { self.network.len().saturating_sub(3) } else { 0 };
        let (at, fate) = (rng.random_range(least..self.network.len()), rng.random_range(0..10));
        match fate {
            0 => drop(self.network.remove(at)),
            1 | 2 => self.deliver(self.network[at].clone())?,
            _ => {
                let message = self.network.remove(at);
                self.deliver(message)?;
            }
        }
        Ok(())
    }

    fn deliver(&mut self, Message { to, hint_for, copy, is_handoff }: Message) -> Checked {
        let is_taken = self.world.offer(to, hint_for, &copy)?;
        let hints = &mut self.world.store((to.0, FALLBACK)).disk.hints;
        if is_handoff && hints.get(&to.1) == Some(&copy.object) {
            hints.remove(&to.1);
            // A hint that is refused can never be delivered.
            self.world.check_kept(
                copy.object.siblings.iter().map(|sibling| sibling.dot).filter(|_| !is_taken),
            )?;
        }
        Ok(())
    }

    fn restart(&mut self, at: At) -> Checked {
        let (id, fate) = (self.world.rng.random(), self.world.rng.random_range(0..5));
        let store = self.world.store(at);
        match (fate, store.old_copy.clone()) {
            (0, _) => store.disk = Disk { id, ..Disk::default() },
            (1..4, Some(old)) => store.disk = old,
            _ => {}
        }
        self.world.restart(at)
    }

    fn refill(&mut self, at: At) -> Checked {
        let (world, other) = (&mut self.world, (at.0, 1 - at.1 % 2));
        if !world.is_filled(at) {
            let needs_copy = at.1 != FALLBACK && world.is_filled(other);
            if !needs_copy || world.offer(at, None, &world.read(other))? {
                world
                    .commit(
                        at.0,
                        Command::StoreFilled { node: name(at.1), epoch: world.stores[&at].epoch },
                    )
                    .unwrap();
            }
        }
        Ok(())
    }

    /// A drop or a new TTL. The stores learn of it when they will.
    fn change_rules(&mut self) {
        let world = &mut self.world;
        let ttl = Duration::from_secs(world.rng.random_range(0..3));
        let set = Props { backend_object_ttl: Some(ttl), ..Props::default() };
        let edit = if world.rng.random_bool(0.3) {
            Edit::Drop
        } else {
            Edit::Update { set, reset: Vec::new() }
        };
        self.edit_rules(edit, ttl);
        let pause = Duration::from_millis(self.world.rng.random_range(0..1500));
        self.world.time = self.world.time.plus(pause);
    }

    fn edit_rules(&mut self, edit: Edit, ttl: Duration) {
        let world = &mut self.world;
        let change = Change { bucket_type: "default".to_owned(), bucket: None, edit };
        let (at, confirmed) = (world.time.plus(MAX_OFFSET), vec![(Scope::new("", None), ttl)]);
        for cluster in 0..world.controls.len() {
            let change = CatalogChange {
                change: change.clone(),
                at,
                confirmed: confirmed.clone(),
                job: None,
            };
            world.commit(cluster, Command::ChangeCatalog(Box::new(change))).unwrap();
        }
    }

    fn compact(&mut self, at: At) -> Checked {
        let store = &self.world.stores[&at];
        let is_removed =
            |record| World::rules(&store.view).compaction_removes(record, store.view.times.agreed);
        if store.disk.record.as_ref().is_some_and(is_removed) {
            self.world.forget(at)
        } else {
            Ok(())
        }
    }

    fn reap(&mut self, reaper: usize, at: At) -> Checked {
        let reaper = &mut self.reapers[reaper];
        *reaper = match reaper.take() {
            Some(mut running) => running.step(&mut self.world)?.then_some(running),
            None => Reaper::start(&self.world, at),
        };
        Ok(())
    }

    fn all_primaries(&self) -> Vec<At> {
        self.world.stores.keys().copied().filter(|at| at.1 != FALLBACK).collect()
    }

    fn settle(&mut self) -> Checked {
        for _ in 0..3 {
            self.world.time = self.world.time.plus(4 * MAX_OFFSET);
            for at in self.world.stores.keys().copied().collect::<Vec<_>>() {
                self.world.learn(at);
                self.refill(at)?;
                self.hand_off(at.0);
                std::mem::take(&mut self.network)
                    .into_iter()
                    .try_for_each(|message| self.deliver(message))?;
                self.world.beat(at);
            }
            for from in self.all_primaries() {
                for to in self
                    .all_primaries()
                    .into_iter()
                    .filter(|to| to.0 == from.0 || self.links.contains(&(from.0, to.0)))
                {
                    self.world.offer(to, None, &self.world.read(from))?;
                }
            }
        }
        Ok(())
    }

    /// With no more faults, the replicas must agree, and an erased key must leave no trace.
    fn heal(&mut self) -> Checked {
        self.settle()?;
        for (from, to) in
            self.links.iter().copied().chain((0..self.world.controls.len()).map(|own| (own, own)))
        {
            let (source, target) =
                (self.world.read((from, 0)).object, self.world.read((to, 1)).object);
            self.world.check_kept(source.beyond(&target).map(|sibling| sibling.dot))?;
        }
        for at in self.all_primaries() {
            let tombstone = self.world.read(at).object.erased(self.world.wall(at));
            self.doom(&tombstone);
            self.world.offer(at, None, &Replica::unproven(tombstone))?;
        }
        self.settle()?;
        for at in [self.all_primaries(), self.all_primaries()].concat() {
            let Some(mut reaper) = Reaper::start(&self.world, at) else { continue };
            while reaper.step(&mut self.world)? {}
        }
        self.settle()?;
        let is_clean = |store: &Store| store.disk.record.is_none() && store.disk.hints.is_empty();
        if self.world.stores.values().all(is_clean) {
            Ok(())
        } else {
            Err(Violation::TombstoneStays)
        }
    }
}
