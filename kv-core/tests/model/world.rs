//! The stores and control planes, and the checker that watches every change of a record.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use kv_core::control::{
    Applied, Command, Founding, IfRestored, Opening, Proposal, State, StoreVerdict, Tick,
};
use kv_core::object::Stamps;
use kv_core::reap::{self, Fence, Marks};
use kv_core::replica::{self, Guard, Replica};
use kv_core::stamp::HybridClock;
use kv_core::vector::Dot;
use kv_core::view::Member;
use kv_core::write::Actor;
use kv_core::{Name, Object, Rules, Stamp, View};
use rand::RngExt;
use rand::rngs::StdRng;

pub const MAX_OFFSET: Duration = Duration::from_millis(4);
pub const PRIMARIES: [usize; 2] = [0, 1];
pub const FALLBACK: usize = 2;

/// A part of the protocol that is left out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flaw {
    NoClosedTime,
    NoStepTwo,
    NoFence,
    NoRestoreCheck,
    LocalReap,
}

#[derive(Debug, PartialEq)]
pub enum Violation {
    /// P1: a write that nobody superseded, deleted or let expire.
    Lost(Dot),
    /// P3: a value whose tombstone was reaped.
    Returned(Dot),
    TombstoneStays,
}

pub type Checked<T = ()> = Result<T, Violation>;

/// Shows that a schedule reached the rare branches.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Seen {
    pub reaps: u64,
    pub refusals: u64,
    pub set_asides: u64,
}

/// A cluster and a node in it.
pub type At = (usize, usize);

#[derive(Clone, Default)]
pub struct Disk {
    pub id: u64,
    pub record: Option<Object>,
    pub actor: Option<Actor>,
    /// By the primary that each is for.
    pub hints: BTreeMap<usize, Object>,
    pub marks: Marks,
}

#[derive(Default)]
pub struct Store {
    pub disk: Disk,
    pub old_copy: Option<Disk>,
    pub epoch: u64,
    pub view: View,
    pub clock: HybridClock,
    pub skew: Duration,
}

pub struct World {
    pub rng: StdRng,
    pub flaw: Option<Flaw>,
    pub time: Stamp,
    pub controls: Vec<State>,
    pub stores: BTreeMap<At, Store>,
    pub seen: Seen,
    pub written: BTreeMap<Dot, Stamps>,
    /// What some client or job has asked to be rid of.
    pub doomed: BTreeSet<Dot>,
    pub deleted_before: Stamp,
    reaped: BTreeSet<Dot>,
}

pub fn name(node: usize) -> Name {
    node.to_string().into()
}

impl World {
    pub fn new(rng: StdRng, clusters: usize, flaw: Option<Flaw>) -> Self {
        let mut world = Self {
            rng,
            flaw,
            time: Stamp(1_000_000),
            controls: vec![State::default(); clusters],
            stores: BTreeMap::new(),
            seen: Seen::default(),
            written: BTreeMap::new(),
            doomed: BTreeSet::new(),
            deleted_before: Stamp::MIN,
            reaped: BTreeSet::new(),
        };
        for cluster in 0..clusters {
            let founding = Founding {
                cluster_id: cluster.to_string(),
                ring_size: 8,
                max_clock_offset: MAX_OFFSET,
                members: (0..3).map(|node| (name(node), Member::default())).collect(),
                store_ids: (0..3).map(|node| (name(node), 0)).collect(),
                restored: None,
            };
            world.commit(cluster, Command::Form(founding)).unwrap();
            for node in 0..3 {
                let skew = MAX_OFFSET.mul_f64(world.rng.random());
                world.stores.insert((cluster, node), Store { skew, ..Store::default() });
                world.restart((cluster, node)).unwrap();
            }
        }
        world
    }

    pub fn commit(&mut self, cluster: usize, command: Command) -> kv_core::Result<Applied> {
        let control = &mut self.controls[cluster];
        let version = control.view.version + 1;
        control.apply(version, Proposal { id: version, command })
    }

    pub fn store(&mut self, at: At) -> &mut Store {
        self.stores.get_mut(&at).unwrap()
    }

    pub fn wall(&self, at: At) -> Stamp {
        self.time.plus(self.stores[&at].skew)
    }

    pub fn stamp(&self, at: At) -> Stamp {
        let store = &self.stores[&at];
        store.clock.observe(store.view.times.fence.clock);
        store.clock.tick(self.wall(at))
    }

    pub fn rules(view: &View) -> Rules {
        Rules::clone(view.catalog.rules("default", None).unwrap())
    }

    pub fn learn(&mut self, at: At) {
        self.store(at).view = self.controls[at.0].view.clone();
    }

    pub fn is_filled(&self, at: At) -> bool {
        self.controls[at.0].view.topology.is_filled(&name(at.1))
    }

    pub fn read(&self, at: At) -> Replica {
        let times = &self.stores[&at].view.times;
        Replica {
            read_at: reap::proof(self.stamp(at), times.agreed, times.fence),
            object: self.stores[&at].disk.record.clone().unwrap_or_default(),
        }
    }

    /// Starts the store on whatever its disk holds now.
    pub fn restart(&mut self, at: At) -> Checked {
        self.time = self.time.plus(MAX_OFFSET);
        loop {
            let (epoch, skips_check) = (self.rng.random(), self.flaw == Some(Flaw::NoRestoreCheck));
            let committed =
                self.controls[at.0].view.times.marks.get(&name(at.1)).copied().unwrap_or_default();
            let store = self.store(at);
            let durable = store.disk.marks.durable;
            let durable = if skips_check && durable.known().is_some() {
                durable.max(committed.durable)
            } else {
                durable
            };
            (store.epoch, store.clock) = (epoch, HybridClock::default());
            let opening = Opening {
                node: name(at.1),
                id: store.disk.id,
                epoch,
                durable,
                if_restored: IfRestored::Discard,
            };
            if self.commit(at.0, Command::OpenStore(opening))
                == Ok(Applied::Store(StoreVerdict::Serve))
            {
                let marks = &mut self.store(at).disk.marks;
                marks.closed = marks.closed.max(committed.closed);
                break;
            }
            self.seen.set_asides += 1;
            self.store(at).disk = Disk { id: self.rng.random(), ..Disk::default() };
        }
        self.learn(at);
        self.mark(at);
        self.check_nothing_returned()
    }

    pub fn mark(&mut self, at: At) -> Stamp {
        let now = self.stamp(at);
        let durable = &mut self.store(at).disk.marks.durable;
        *durable = now.max(durable.next());
        *durable
    }

    /// A heartbeat, and the tick that commits it.
    pub fn beat(&mut self, at: At) {
        let (wanted, ignores_hints) =
            (self.wall(at).minus(2 * MAX_OFFSET), self.flaw == Some(Flaw::NoClosedTime));
        let disk = &mut self.store(at).disk;
        let oldest_hint =
            disk.hints.values().filter_map(reap::oldest_sibling).min().filter(|_| !ignores_hints);
        disk.marks.closed = reap::close(disk.marks.closed, oldest_hint, wanted);
        self.mark(at);
        let store = &self.stores[&at];
        let marks = [(name(at.1), (store.epoch, store.disk.marks))].into();
        self.commit(at.0, Command::Tick(Tick { agreed: self.time, marks, ..Tick::default() }))
            .unwrap();
    }

    /// Offers a copy to a primary, or as a hint to the fallback. Returns whether it was taken.
    pub fn offer(&mut self, at: At, hint_for: Option<usize>, copy: &Replica) -> Checked<bool> {
        let store = &self.stores[&at];
        let (stored, guard) = match hint_for {
            Some(primary) => (
                store.disk.hints.get(&primary),
                Guard::Fallback { closed: store.disk.marks.closed },
            ),
            None if self.flaw == Some(Flaw::NoFence) => {
                (store.disk.record.as_ref(), Guard::Primary(Fence::default()))
            }
            None => (store.disk.record.as_ref(), Guard::Primary(store.view.times.fence)),
        };
        let Ok(after) = replica::accept(
            stored,
            copy,
            guard,
            &Self::rules(&store.view),
            store.view.times.agreed,
        ) else {
            self.seen.refusals += 1;
            return Ok(false);
        };
        let kept = after.as_ref().or(stored).cloned().unwrap_or_default();
        self.check_kept(copy.object.beyond(&kept).map(|sibling| sibling.dot))?;
        match (after, hint_for) {
            (Some(after), Some(primary)) => drop(self.store(at).disk.hints.insert(primary, after)),
            (Some(after), None) => self.replace(at, Some(after))?,
            (None, _) => {}
        }
        Ok(true)
    }

    pub fn replace(&mut self, at: At, after: Option<Object>) -> Checked {
        let store = self.store(at);
        store.clock.observe(after.as_ref().map_or(Stamp::MIN, |after| after.stamps.written_at));
        store.disk.actor = store.disk.actor.filter(|_| after.is_some());
        let before = std::mem::replace(&mut store.disk.record, after.clone()).unwrap_or_default();
        self.check_kept(before.beyond(&after.unwrap_or_default()).map(|sibling| sibling.dot))?;
        self.check_nothing_returned()
    }

    /// Removes a record for good: nothing that it covered may be seen again.
    pub fn forget(&mut self, at: At) -> Checked {
        let record = self.stores[&at].disk.record.clone().unwrap_or_default();
        let is_covered = |(dot, stamps): &(&Dot, &Stamps)| {
            record.vector.covers(**dot) || stamps.written_at < record.deleted_before
        };
        self.reaped.extend(self.written.iter().filter(is_covered).map(|(dot, _)| *dot));
        self.replace(at, None)
    }

    pub fn is_dead(&self, dot: Dot) -> bool {
        let latest = self.time.plus(MAX_OFFSET);
        self.controls
            .iter()
            .any(|control| Self::rules(&control.view).expiry.is_dead(self.written[&dot], latest))
    }

    pub fn check_kept(&self, mut removed: impl Iterator<Item = Dot>) -> Checked {
        let may_go = |dot: Dot| {
            self.doomed.contains(&dot)
                || self.written[&dot].written_at < self.deleted_before
                || self.is_dead(dot)
        };
        removed.find(|&dot| !may_go(dot)).map_or(Ok(()), |dot| Err(Violation::Lost(dot)))
    }

    fn check_nothing_returned(&self) -> Checked {
        let mut held = self
            .stores
            .values()
            .flat_map(|store| &store.disk.record)
            .flat_map(|record| &record.siblings);
        let returned =
            held.find(|sibling| self.reaped.contains(&sibling.dot) && !self.is_dead(sibling.dot));
        returned.map_or(Ok(()), |sibling| Err(Violation::Returned(sibling.dot)))
    }
}
