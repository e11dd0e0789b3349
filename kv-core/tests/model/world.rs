//! The stores and control planes, and the checker that watches every change of a record.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use kv_core::base::stamp::HybridClock;
use kv_core::cluster::links::Flow;
use kv_core::cluster::member::Member;
use kv_core::control::{
    Applied, Command, Founding, IfRestored, Opening, Proposal, State, StoreVerdict, Tick,
};
use kv_core::policy::expiry::Agreed;
use kv_core::records::vector::{Actor, Dot};
use kv_core::replication::reap::{self, Fence, Marks};
use kv_core::replication::replica::{self, Guard, Replica};
use kv_core::replication::spread::Rounds;
use kv_core::{Address, Name, Object, Rules, Sibling, Stamp, View};
use rand::RngExt;
use rand::rngs::StdRng;

pub const MAX_OFFSET: Duration = Duration::from_millis(4);
/// How far a store's marks stay behind its clock.
pub const TRAIL: Duration = MAX_OFFSET.saturating_mul(2);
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
    ExpiryRemoves,
    NoSpread,
    MergesUpstream,
    NoNotes,
    NoInspection,
}

#[derive(Debug, PartialEq)]
pub enum Violation {
    /// P1: a write that expired by no Touch that its store knew of, and that nobody superseded or
    /// deleted in a cluster whose links lead there.
    Lost(Dot),
    /// P3: a live value, after a record that removed it was forgotten.
    Returned(Dot),
    /// P12: a value under a hold that is in force has been removed, or does not show.
    NotHeld(Dot),
    /// A replica lacks a change, and nobody owes it anything.
    Behind,
    TombstoneStays,
}

pub type Checked<T = ()> = Result<T, Violation>;

/// Shows that a schedule reached the rare branches.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Seen {
    pub reaps: u64,
    pub refusals: u64,
    pub set_asides: u64,
    pub compactions: u64,
    /// Values that a replica had let expire, and that a Touch brought it again.
    pub rescues: u64,
    /// Undos after which a store showed a value again.
    pub undos: u64,
    /// Releases of a hold in force that kept something overdue.
    pub overdue: u64,
}

impl Seen {
    pub fn add(&mut self, other: Self) {
        self.reaps += other.reaps;
        self.refusals += other.refusals;
        self.set_asides += other.set_asides;
        self.compactions += other.compactions;
        self.rescues += other.rescues;
        self.undos += other.undos;
        self.overdue += other.overdue;
    }
}

/// What some client or job has asked to be rid of.
#[derive(Clone, Default)]
struct Doomed {
    dots: BTreeSet<Dot>,
    before: Stamp,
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
    /// Since when it has held a note for the other primary, or hints.
    pub owes_since: Option<Stamp>,
    /// Since when it has had a change for its peers.
    pub unsent_since: Option<Stamp>,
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
    pub written: BTreeMap<Dot, Sibling>,
    /// While a hold is in force: what is under it.
    pub held: Option<BTreeSet<Dot>>,
    pub rounds: Vec<Rounds>,
    pub links: &'static [(usize, usize)],
    flow: Flow,
    /// A write is acknowledged by one store here, so it may have gone with that one's disk.
    pub has_lost_a_disk: bool,
    /// As they did before they were linked. What they remove, the source may bring back.
    pub mirrors_write: bool,
    /// By cluster.
    doomed: Vec<Doomed>,
    reaped: BTreeSet<Dot>,
    /// The source may still need its own record against these, once it has lost a disk.
    reaped_at_a_mirror: BTreeSet<Dot>,
}

pub fn address() -> Address {
    Address::new("", "b", "k").unwrap()
}

pub fn name(node: usize) -> Name {
    node.to_string().into()
}

impl World {
    pub fn new(rng: StdRng, links: &'static [(usize, usize)], flaw: Option<Flaw>) -> Self {
        let clusters = 1 + links.iter().map(|&(from, to)| from.max(to)).max().unwrap_or(0);
        let mut flow = Flow::default();
        links.iter().for_each(|&(from, to)| flow.add(&name(from), &name(to)));
        let mut world = Self {
            rng,
            flaw,
            time: Stamp(1_000_000),
            controls: vec![State::default(); clusters],
            stores: BTreeMap::new(),
            seen: Seen::default(),
            written: BTreeMap::new(),
            held: None,
            rounds: vec![Rounds::default(); clusters],
            links,
            flow,
            has_lost_a_disk: false,
            mirrors_write: false,
            doomed: vec![Doomed::default(); clusters],
            reaped: BTreeSet::new(),
            reaped_at_a_mirror: BTreeSet::new(),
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
        control.apply(version, Proposal { id: version, command, asked: None })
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

    pub fn leads(&self, from: usize, to: usize) -> bool {
        self.flow.leads(&name(from), &name(to))
    }

    pub fn is_source(&self, cluster: usize) -> bool {
        self.flow.is_source(&name(cluster))
    }

    pub fn agreed(&self, at: At) -> Agreed {
        let agreed = self.stores[&at].view.agreed();
        if self.flaw == Some(Flaw::NoSpread) {
            Agreed { spread: Stamp::MAX, ..agreed }
        } else {
            agreed
        }
    }

    pub fn doom(&mut self, cluster: usize, seen: &Object) {
        for reached in 0..self.controls.len() {
            if self.leads(cluster, reached) {
                let doomed = &mut self.doomed[reached];
                doomed.dots.extend(self.written.keys().filter(|&&dot| seen.removes(dot)));
                doomed.before = doomed.before.max(seen.deleted_before);
            }
        }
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
            (self.wall(at).minus(TRAIL), self.flaw == Some(Flaw::NoClosedTime));
        let disk = &mut self.store(at).disk;
        let oldest_hint =
            disk.hints.values().filter_map(reap::oldest_sibling).min().filter(|_| !ignores_hints);
        disk.marks.closed = reap::close(disk.marks.closed, oldest_hint, wanted);
        disk.marks.share(disk.owes_since.unwrap_or(Stamp::MAX), TRAIL);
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
            None => {
                let times = &store.view.times;
                let reaped =
                    if self.flaw == Some(Flaw::NoFence) { Fence::default() } else { times.fence };
                (store.disk.record.as_ref(), Guard::Primary { reaped, spread: times.spread })
            }
        };
        let Ok(after) = replica::accept(
            stored,
            copy,
            guard,
            &address(),
            &Self::rules(&store.view),
            self.agreed(at),
        ) else {
            self.seen.refusals += 1;
            return Ok(false);
        };
        let kept = after.as_ref().or(stored).cloned().unwrap_or_default();
        // A fallback answers only for the value that was written.
        let is_written =
            |s: &Sibling| s.body.is_some() && s.stamps.written_at == copy.object.stamps.written_at;
        self.check_kept(
            at.0,
            copy.object.beyond(&kept).filter(|s| hint_for.is_none() || is_written(s)),
        )?;
        match (after, hint_for) {
            (Some(after), Some(primary)) => {
                self.store(at).disk.hints.insert(primary, after);
                self.note(at);
            }
            (Some(after), None) => {
                self.replace(at, Some(after))?;
                if at.1 == PRIMARIES[0] {
                    self.queue_for_peers(at);
                }
            }
            (None, _) => {}
        }
        Ok(true)
    }

    pub fn replace(&mut self, at: At, after: Option<Object>) -> Checked {
        let store = self.store(at);
        store.clock.observe(after.as_ref().map_or(Stamp::MIN, |after| after.stamps.written_at));
        store.disk.actor = store.disk.actor.filter(|_| after.is_some());
        let before = std::mem::replace(&mut store.disk.record, after.clone()).unwrap_or_default();
        let after = after.unwrap_or_default();
        let is_rescued = |hollow: &&kv_core::records::object::Hollow| {
            after.sibling(hollow.sibling.dot).is_some() && hollow.expired_at.is_some()
        };
        self.seen.rescues += before.hollows.iter().filter(is_rescued).count() as u64;
        self.check_kept(at.0, before.beyond(&after))?;
        self.check_nothing_returned()
    }

    /// Removes a record for good: nothing that it removed may be seen again. Without a reap's
    /// evidence, which a mirror cannot give its source, that rests on the record having lasted
    /// until the others had it.
    pub fn forget(&mut self, at: At, has_evidence: bool) -> Checked {
        let record = self.stores[&at].disk.record.clone().unwrap_or_default();
        let is_removed = |(dot, written): &(&Dot, &Sibling)| {
            // A Delete that did not see a held value leaves it for the time being.
            let may_be_held =
                !self.controls[0].view.catalog.rules_at(&address()).unwrap().holds.is_unused();
            record.removes(**dot)
                || (written.stamps.written_at < record.deleted_before && !may_be_held)
        };
        let is_final = match self.is_source(at.0) {
            true => has_evidence || !self.has_lost_a_disk,
            false => !self.mirrors_write && !self.has_lost_a_disk,
        };
        if is_final {
            let dots = Vec::from_iter(self.written.iter().filter(is_removed).map(|(dot, _)| *dot));
            match self.is_source(at.0) {
                true => self.reaped.extend(dots),
                false => self.reaped_at_a_mirror.extend(dots),
            }
        }
        self.replace(at, None)
    }

    /// And past any undo.
    pub fn is_dead(&self, sibling: &Sibling) -> bool {
        // What a hold must keep is checked apart.
        let sibling = &Sibling { pins: Default::default(), ..sibling.clone() };
        let latest = self.time.plus(MAX_OFFSET);
        let mut rules = self.controls.iter().map(|control| Self::rules(&control.view));
        rules.any(|rules| rules.is_dead(sibling, latest) && !rules.keeps(sibling, latest))
    }

    /// Whether a later write, which has expired since, was shown in its place.
    pub fn is_replaced(&self, sibling: &Sibling) -> bool {
        let is_later = |other: &&Sibling| other.stamps.written_at > sibling.stamps.written_at;
        !Self::rules(&self.controls[0].view).props.allow_mult
            && self.written.values().filter(is_later).any(|later| self.is_dead(later))
    }

    pub fn check_kept<'a>(
        &self,
        cluster: usize,
        mut removed: impl Iterator<Item = &'a Sibling>,
    ) -> Checked {
        let doomed = &self.doomed[cluster];
        let may_go = |s: &Sibling| {
            doomed.dots.contains(&s.dot)
                || s.stamps.written_at < doomed.before
                || self.is_dead(s)
                || self.is_replaced(s)
        };
        removed
            .find(|sibling| !may_go(sibling))
            .map_or(Ok(()), |lost| Err(Violation::Lost(lost.dot)))
    }

    pub fn is_doomed(&self, sibling: &Sibling) -> bool {
        let (dot, written_at) = (sibling.dot, sibling.stamps.written_at);
        self.doomed.iter().any(|doomed| doomed.dots.contains(&dot) || written_at < doomed.before)
    }

    fn check_nothing_returned(&self) -> Checked {
        let mut held = self
            .stores
            .values()
            .flat_map(|store| &store.disk.record)
            .flat_map(|record| &record.siblings);
        let is_held = |it: &Sibling| self.held.as_ref().is_some_and(|held| held.contains(&it.dot));
        let returned = held.find(|sibling| {
            let is_reaped = self.reaped.contains(&sibling.dot)
                || (self.reaped_at_a_mirror.contains(&sibling.dot) && !self.has_lost_a_disk);
            is_reaped && (!self.is_dead(sibling) || is_held(sibling))
        });
        returned.map_or(Ok(()), |sibling| Err(Violation::Returned(sibling.dot)))
    }
}
