//! One random schedule.

use std::time::Duration;

use kv_core::control::{CatalogChange, Command};
use kv_core::policy::catalog::{Change, Edit};
use kv_core::policy::props::Props;
use kv_core::policy::scope::Scope;
use kv_core::policy::window::Decision;
use kv_core::records::vector::Actor;
use kv_core::replication::replica::{self, Replica};
use kv_core::replication::sparing;
use kv_core::replication::write::{self, Condition, Coordinator, Outcome, Put};
use kv_core::{Object, Stamp};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::reaper::Reaper;
use crate::world::*;

const STEPS: usize = 400;

#[derive(Clone, Copy, PartialEq)]
enum Sender {
    /// A gateway or a peer cluster.
    Outside,
    Repair,
    Handoff,
}

#[derive(Clone)]
pub struct Message {
    to: At,
    hint_for: Option<usize>,
    pub copy: Replica,
    sender: Sender,
}

/// Expiry and changes of the rules would hide most other faults, so only some schedules have them.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Lasting,
    /// No disk is lost, so that nothing excuses a missed change.
    Expiring,
    ChangingRules,
    /// The same, with undo windows, and with no disk lost.
    Undoing,
    /// Half of the values have one, in a bucket that has none.
    OwnTtls,
    /// Own TTLs, changes of the rules and undos, under holds that come and go.
    Holding,
}

pub struct Schedule {
    pub world: World,
    pub network: Vec<Message>,
    kind: Kind,
    /// What clients have read, and may write over or delete at any later time.
    contexts: Vec<Object>,
    reapers: [Option<Reaper>; 2],
}

pub fn run(seed: u64, links: &'static [(usize, usize)], flaw: Option<Flaw>) -> Checked<Seen> {
    let mut world = World::new(StdRng::seed_from_u64(seed), links, flaw);
    world.mirrors_write = seed.is_multiple_of(5);
    let kind = [Kind::Lasting, Kind::Lasting, Kind::Expiring, Kind::ChangingRules, Kind::OwnTtls]
        [seed as usize % 5];
    let kind =
        if kind == Kind::ChangingRules && seed.is_multiple_of(2) { Kind::Undoing } else { kind };
    let kind = if seed % 7 == 6 { Kind::Holding } else { kind };
    world.mirrors_write &= kind != Kind::Holding;
    let mut schedule =
        Schedule { world, kind, network: Vec::new(), contexts: Vec::new(), reapers: [None, None] };
    let ttl = Duration::from_secs((kind == Kind::Expiring).into());
    let set = Props {
        allow_mult: Some(!seed.is_multiple_of(3)),
        backend_object_ttl: Some(ttl),
        ..Props::default()
    };
    schedule.edit_rules(Edit::Update { set, reset: Vec::new() }, ttl);
    for _ in 0..STEPS {
        schedule.step()?;
        schedule.check_held()?;
    }
    let seen = schedule.world.seen;
    schedule.heal().map(|()| seen)
}

impl Schedule {
    fn step(&mut self) -> Checked {
        let has_windows = self.has_windows();
        let world = &mut self.world;
        world.time = world.time.plus(Duration::from_micros(world.rng.random_range(1..2000)));
        let cluster = world.rng.random_range(0..world.controls.len());
        let (primary, any) =
            ((cluster, world.rng.random_range(0..2)), (cluster, world.rng.random_range(0..3)));
        let context = self.contexts.choose(&mut world.rng).filter(|_| world.rng.random()).cloned();
        let is_writable = world.mirrors_write || world.is_source(cluster);
        match world.rng.random_range(0..if self.kind == Kind::Lasting { 310 } else { 400 }) {
            0..28 | 310..340 if !is_writable => {}
            0..10 => self.put(primary, context.unwrap_or_default())?,
            10..13 | 310..340 => self.touch(primary)?,
            13..18 => self.delete(primary, context)?,
            18..28 => self.erase(primary)?,
            28..38 => self.contexts.push(seen_by_client(&world.read(primary).object)),
            38..58 => self.copy(primary),
            58..64 => self.hand_off(cluster),
            64..114 => self.deliver_one()?,
            114..174 => world.beat(any),
            174..194 => world.learn(any),
            194..200 => self.refill(any)?,
            200..204 => world.store(any).old_copy = Some(world.stores[&any].disk.clone()),
            204 => self.restart(any)?,
            205..208 if self.kind == Kind::ChangingRules => self.change_rules(),
            205..208 | 305..308 if has_windows => self.change_rules(),
            308..310 | 395..400 if has_windows => self.decide(),
            280..284 if self.kind == Kind::Holding => self.place(),
            284..285 if self.kind == Kind::Holding => self.release(),
            285..300 if self.kind == Kind::Holding => self.see_holds_through()?,
            208..211 | 340..350 => self.compact(primary)?,
            211 => self.reapers[any.1 % 2] = None,
            300..305 => world.carry_note(primary)?,
            305..310 => world.ship(primary)?,
            350..365 => self.expire(primary)?,
            365..400 => self.let_time_pass()?,
            _ => self.reap(any.1 % 2, primary)?,
        }
        Ok(())
    }

    fn has_windows(&self) -> bool {
        matches!(self.kind, Kind::Undoing | Kind::Holding)
    }

    /// A good part of a TTL goes by, in which some of what is owed gets through.
    fn let_time_pass(&mut self) -> Checked {
        let pause = Duration::from_millis(self.world.rng.random_range(0..400));
        self.world.time = self.world.time.plus(pause);
        let ease = self.world.rng.random_range(0.0..1.0);
        for at in self.world.stores.keys().copied().collect::<Vec<_>>() {
            match at.1 {
                _ if !self.world.rng.random_bool(ease) => {}
                FALLBACK => {
                    let waiting = self.network.len();
                    self.hand_off(at.0);
                    self.network
                        .split_off(waiting)
                        .into_iter()
                        .try_for_each(|hint| self.deliver(hint))?;
                }
                _ => self.world.carry_note(at).and_then(|()| self.world.ship(at))?,
            }
            self.world.beat(at);
            self.world.sample_spread(at.0);
            if self.world.rng.random_bool(0.8) {
                self.world.learn(at);
            }
        }
        Ok(())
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
                sender: Sender::Outside,
            });
        }
    }

    fn coordinate(
        &mut self,
        at: At,
        doomed: &[Object],
        write: impl FnOnce(&Coordinator, &Object) -> Option<Object>,
    ) -> Checked {
        let world = &mut self.world;
        let (id, now, store) = (world.rng.random(), world.stamp(at), &world.stores[&at]);
        let (rules, actor) =
            (World::rules(&store.view), Actor::current(store.disk.actor, store.epoch, || id));
        let before = store.disk.record.clone().unwrap_or_default();
        let address = &address();
        let coordinator =
            Coordinator { address, rules: &rules, actor: actor.id, now, agreed: world.agreed(at) };
        let Some(object) = write(&coordinator, &before) else { return Ok(()) };
        doomed.iter().for_each(|seen| world.doom(at.0, seen));
        for new in object.beyond(&before) {
            assert!(world.written.insert(new.dot, new.clone()).is_none(), "a dot was used twice");
            world.held.iter_mut().for_each(|held| _ = held.insert(new.dot));
        }
        world.replace(at, Some(object.clone()))?;
        world.store(at).disk.actor = Some(actor);
        world.note(at);
        world.queue_for_peers(at);
        let is_touch = object.beyond(&before).next().is_none();
        let read_at = world.read(at).read_at.min(now);
        self.replicate(
            at.0,
            &Replica { object: if is_touch { object.into_head() } else { object }, read_at },
        );
        Ok(())
    }

    fn put(&mut self, at: At, context: Object) -> Checked {
        let mut doomed = vec![context.clone()];
        if !World::rules(&self.world.stores[&at].view).props.allow_mult {
            doomed.push(self.world.read(at).object.history());
        }
        // A write wins over what it could not see.
        let (rules, mut hidden) =
            (World::rules(&self.world.stores[&at].view), self.world.read(at).object);
        hidden.retain(|sibling| {
            let is_dropped = sibling.stamps.written_at < rules.expiry.hidden_before;
            !is_dropped && !rules.keeps(sibling, self.world.wall(at))
        });
        if self.has_windows() {
            doomed.push(Object { deleted_before: Stamp::MIN, ..hidden });
        }
        let (condition, seen) = (Condition::None, Object::default());
        let body = {
            let value = self.world.written.len().to_string().into();
            kv_core::records::content::Content { value, ..Default::default() }.encode()
        };
        let has_ttl = matches!(self.kind, Kind::OwnTtls | Kind::Holding) && self.world.rng.random();
        let ttl = has_ttl.then_some(Duration::from_secs(1));
        let put = Put { context, ttl, condition, seen, ..Put::plain(body, 0) };
        self.coordinate(at, &doomed, |coordinator, stored| match coordinator.put(stored, &put) {
            Ok(Outcome::Stored(object, _)) => Some(object),
            _ => None,
        })
    }

    fn touch(&mut self, at: At) -> Checked {
        self.coordinate(at, &[], |coordinator, stored| coordinator.touch(stored))
    }

    fn delete(&mut self, at: At, context: Option<Object>) -> Checked {
        let now = self.world.wall(at);
        let (rules, mut known) =
            (World::rules(&self.world.stores[&at].view), self.world.read(at).object);
        rules.pin(&address(), &mut known).unwrap();
        let tombstone = context
            .map_or_else(|| write::delete_all(&known, now, MAX_OFFSET), |seen| seen.erased(now));
        let is_inspected = self.world.flaw == Some(Flaw::NoInspection)
            || sparing::check_inspected(&tombstone, &known, &address(), &rules).is_ok();
        if is_inspected && sparing::check_spares(&tombstone, &known, &rules).is_ok() {
            self.remove(at, tombstone)?;
        }
        Ok(())
    }

    fn remove(&mut self, at: At, tombstone: Object) -> Checked {
        self.world.doom(at.0, &tombstone);
        let copy = Replica::unproven(tombstone);
        self.world.offer_news(at, &copy)?;
        self.world.queue_for_peers(at);
        self.replicate(at.0, &copy);
        Ok(())
    }

    fn erase(&mut self, at: At) -> Checked {
        let inspected = self.world.read(at).object;
        if inspected.is_tombstone() {
            return Ok(());
        }
        let (rules, now) = (World::rules(&self.world.stores[&at].view), self.world.wall(at));
        let spared = sparing::spare(inspected.erased(now), false, &inspected, &address(), &rules);
        self.remove(at, spared.unwrap().0)
    }

    /// What the sweeper and the janitor ask of a store.
    pub fn expire(&mut self, at: At) -> Checked {
        let (view, stored) = (&self.world.stores[&at].view, self.world.read(at).object);
        let Some(mut after) =
            replica::expire(&stored, &address(), &World::rules(view), view.times.agreed).unwrap()
        else {
            return Ok(());
        };
        if self.world.flaw == Some(Flaw::ExpiryRemoves) {
            after.hollows.clear();
        }
        self.world.replace(at, Some(after))
    }

    /// Repair within the cluster, or replication and full-sync along a link.
    fn copy(&mut self, from: At) {
        let linked = self.world.links.iter().filter(|link| link.0 == from.0).map(|link| link.1);
        let cluster =
            *linked.chain([from.0]).collect::<Vec<_>>().choose(&mut self.world.rng).unwrap();
        let copy = self.world.read(from);
        for node in PRIMARIES.into_iter().filter(|_| copy.object != Object::default()) {
            self.network.push(Message {
                to: (cluster, node),
                hint_for: None,
                copy: copy.clone(),
                sender: if cluster == from.0 { Sender::Repair } else { Sender::Outside },
            });
        }
    }

    pub fn hand_off(&mut self, cluster: usize) {
        for (&primary, hint) in &self.world.stores[&(cluster, FALLBACK)].disk.hints {
            let copy = Replica::unproven(hint.clone());
            self.network.push(Message {
                to: (cluster, primary),
                hint_for: None,
                copy,
                sender: Sender::Handoff,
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

    pub fn deliver(&mut self, Message { to, hint_for, copy, sender }: Message) -> Checked {
        let is_taken = match (sender, hint_for) {
            (Sender::Outside, None) => self.world.offer_news(to, &copy)?,
            _ => self.world.offer(to, hint_for, &copy)?,
        };
        let fallback = &mut self.world.store((to.0, FALLBACK)).disk;
        if sender == Sender::Handoff && fallback.hints.get(&to.1) == Some(&copy.object) {
            fallback.hints.remove(&to.1);
            fallback.owes_since.take_if(|_| fallback.hints.is_empty());
            // A hint that is refused can never be delivered.
            self.world.check_kept(to.0, copy.object.siblings.iter().filter(|_| !is_taken))?;
        }
        Ok(())
    }

    fn restart(&mut self, at: At) -> Checked {
        let (id, fate) = (self.world.rng.random(), self.world.rng.random_range(0..5));
        let fate = if matches!(self.kind, Kind::Expiring | Kind::OwnTtls | Kind::Undoing) {
            4
        } else {
            fate
        };
        self.world.has_lost_a_disk |= fate < 4;
        let store = self.world.store(at);
        match (fate, store.old_copy.clone()) {
            (0, _) => store.disk = Disk { id, ..Disk::default() },
            (1..4, Some(old)) => store.disk = old,
            _ => {}
        }
        self.world.restart(at)
    }

    pub fn refill(&mut self, at: At) -> Checked {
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
        let is_undoable = self.has_windows();
        let world = &mut self.world;
        let change = Change { bucket_type: "default".to_owned(), bucket: None, edit };
        let (at, confirmed) = (world.time.plus(MAX_OFFSET), vec![(Scope::new("", None), ttl)]);
        if world.is_placing() {
            return;
        }
        for cluster in 0..world.controls.len() {
            let change = CatalogChange {
                counted: None,
                change: change.clone(),
                at,
                confirmed: confirmed.clone(),
                job: None,
                is_undoable,
            };
            world.commit(cluster, Command::ChangeCatalog(Box::new(change))).unwrap();
        }
    }

    /// Every cluster ends its copy of one change in the same way.
    fn decide(&mut self) {
        let world = &mut self.world;
        let decision = if world.rng.random_bool(0.7) { Decision::Undo } else { Decision::Finalize };
        let (which, at) = (world.rng.random_range(0..2), world.time.plus(MAX_OFFSET));
        let live = |world: &World| {
            let rules = World::rules(&world.controls[0].view);
            let records = world.stores.values().flat_map(|store| &store.disk.record);
            records.filter(|record| rules.is_live(record, at)).count()
        };
        let before = live(world);
        for cluster in 0..world.controls.len() {
            let view = &world.controls[cluster].view;
            let Some((ticket, scope)) = view.catalog.open_changes().into_keys().nth_back(which)
            else {
                return;
            };
            // An undo is refused if the TTL has been set to something shorter since.
            let Ok(change) = view.deciding((&ticket, &scope), decision, at) else { return };
            let change = CatalogChange { job: None, ..change };
            world.commit(cluster, Command::ChangeCatalog(Box::new(change))).unwrap();
        }
        world.seen.undos += u64::from(live(world) > before);
    }

    fn compact(&mut self, at: At) -> Checked {
        let store = &self.world.stores[&at];
        let (rules, agreed) = (World::rules(&store.view), self.world.agreed(at));
        let is_removed = |record| {
            rules.compaction_removes(record, agreed) && !rules.may_come_to_be_pinned("b", record)
        };
        if !store.disk.record.as_ref().is_some_and(is_removed) {
            return Ok(());
        }
        self.world.seen.compactions += 1;
        self.world.forget(at, false)
    }

    fn reap(&mut self, reaper: usize, at: At) -> Checked {
        let reaper = &mut self.reapers[reaper];
        *reaper = match reaper.take() {
            Some(mut running) => running.step(&mut self.world)?.then_some(running),
            None => Reaper::start(&self.world, at),
        };
        Ok(())
    }
}

/// A context spares the versions whose values the client was not shown.
fn seen_by_client(object: &Object) -> Object {
    Object { hollows: object.hollows.clone(), ..object.history() }
}
