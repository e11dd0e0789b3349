//! The holds of one type, and their life in one cluster.
//!
//! 1. A hold is placed, or arrives from a peer. From then on each store pins what it covers, and
//!    compaction spares what it may cover.
//! 2. A job has every record pinned, and settles the hold. Until then no drop and no change of a
//!    TTL is made in its buckets, since those would blur what was alive when it came.
//! 3. An undo, or `allow_mult`, sends it back to step 1 if that shows what it has not seen.
//! 4. A release makes its pins void at once. A job takes them out, and the hold is forgotten.
//!
//! Invariant: a pin is void only where its hold is known to have been released.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::base::limits;
use crate::policy::filter::Filter;
use crate::records::pins::HoldId;
use crate::{Result, Stamp, ensure};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    #[default]
    Placing,
    /// With a time that is later than every change made before then.
    Pinned(Stamp),
    Releasing,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    pub id: HoldId,
    pub name: String,
    pub filter: Arc<Filter>,
    pub reason: String,
    /// The name of the caller's token.
    pub placed_by: String,
    /// This and `since` are each cluster's own.
    pub phase: Phase,
    /// It covers what was alive at this time; once it is released, that is when.
    pub since: Stamp,
}

impl Hold {
    pub fn validate(&self) -> Result<()> {
        limits::check_name("the hold's name", &self.name)?;
        ensure!(!self.name.trim().is_empty(), InvalidArgument, "the hold's name is blank");
        limits::check_reason(&self.reason)?;
        let filter = &self.filter;
        ensure!(
            filter.times() == (Stamp::MIN..Stamp::MAX)
                && filter.segments.is_none()
                && filter.types.is_empty(),
            InvalidArgument,
            "a hold is on a bucket or a type, narrowed only by keys, a prefix, a range of keys or \
             an index"
        );
        filter.check_for_removal()
    }

    pub fn stands(&self) -> bool {
        self.phase != Phase::Releasing
    }

    pub(crate) fn bytes(&self) -> usize {
        self.name.len() + self.reason.len() + self.filter.names().map(|it| it.len()).sum::<usize>()
    }

    fn entering(&self, phase: Phase, since: Stamp) -> Arc<Self> {
        Arc::new(Self { phase, since, ..self.clone() })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum HoldEdit {
    /// Its times are set as it is committed.
    Place(Box<Hold>),
    /// By name.
    Release(String),
    /// Ends the phase that began at `since`, if the hold is still in it.
    Settle { hold: HoldId, since: Stamp },
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HoldSet {
    /// By id.
    pub holds: Vec<Arc<Hold>>,
    /// The last hold of each cluster. An earlier one that is not listed has been released.
    pub met: BTreeMap<u64, Stamp>,
}

impl HoldSet {
    /// Whether the type has never had a hold.
    pub fn is_unused(&self) -> bool {
        self.met.is_empty()
    }

    pub fn get(&self, id: HoldId) -> Option<&Arc<Hold>> {
        self.holds.get(self.holds.binary_search_by_key(&id, |hold| hold.id).ok()?)
    }

    pub fn standing(&self) -> impl Iterator<Item = &Arc<Hold>> {
        self.holds.iter().filter(|hold| hold.stands())
    }

    fn has_met(&self, id: HoldId) -> bool {
        self.met.get(&id.origin).is_some_and(|last| *last >= id.placed_at)
    }

    /// Whether it had yet to be released at a time. One from a later view has not been.
    pub fn stood(&self, id: HoldId, time: Stamp) -> bool {
        self.get(id).map_or_else(|| !self.has_met(id), |hold| hold.stands() || time < hold.since)
    }

    /// Phases begin in order, so that a hold takes over from one that is released after it came.
    fn next_time(&self, at: Stamp) -> Stamp {
        self.holds.iter().map(|hold| hold.since.next()).fold(at, Stamp::max)
    }

    fn add(&mut self, hold: &Hold, since: Stamp) {
        let place = self.holds.partition_point(|other| other.id < hold.id);
        self.holds.insert(place, hold.entering(Phase::Placing, since));
    }

    fn move_on(&mut self, phase: Phase, since: Stamp, is_meant: impl Fn(&Hold) -> bool) {
        for hold in self.holds.iter_mut().filter(|hold| hold.stands() && is_meant(hold)) {
            *hold = hold.entering(phase, since);
        }
    }

    pub(crate) fn edit(&mut self, edit: &HoldEdit, at: Stamp) {
        let now = self.next_time(at);
        match edit {
            HoldEdit::Place(hold) => {
                let last = self.met.entry(hold.id.origin).or_default();
                *last = now.max(last.next());
                let id = HoldId { placed_at: *last, ..hold.id };
                self.add(&Hold { id, ..Hold::clone(hold) }, now);
            }
            HoldEdit::Release(name) => self.move_on(Phase::Releasing, now, |it| it.name == *name),
            HoldEdit::Settle { hold, since } => {
                let is_meant = |it: &Hold| (it.id, it.since) == (*hold, *since);
                self.holds.retain(|it| it.stands() || !is_meant(it));
                self.move_on(Phase::Pinned(at), *since, is_meant);
            }
        }
    }

    /// Step 3.
    pub(crate) fn place_again(&mut self, at: Stamp, is_meant: impl Fn(&Hold) -> bool) {
        // One that is still being placed must not lose what has expired meanwhile.
        let since = |hold: &Hold| if hold.phase == Phase::Placing { hold.since.next() } else { at };
        for hold in self.holds.iter_mut().filter(|hold| hold.stands() && is_meant(hold)) {
            *hold = hold.entering(Phase::Placing, since(hold));
        }
    }

    /// Takes in what a peer has placed and released.
    pub(crate) fn merge(&mut self, theirs: &Self, at: Stamp) {
        let now = self.next_time(at);
        for new in Vec::from_iter(theirs.standing().filter(|hold| !self.has_met(hold.id))) {
            self.add(new, now);
        }
        self.move_on(Phase::Releasing, now.next(), |hold| !theirs.stood(hold.id, Stamp::MAX));
        for (origin, last) in &theirs.met {
            self.met.entry(*origin).and_modify(|own| *own = *last.max(own)).or_insert(*last);
        }
    }

    /// What is the same in every cluster.
    pub(crate) fn shared(&self) -> Self {
        let holds = self.standing().map(|hold| hold.entering(Phase::Placing, Stamp::MIN));
        Self { holds: holds.collect(), met: self.met.clone() }
    }

    pub(crate) fn set_back(&mut self, to: Stamp) {
        for hold in &mut self.holds {
            *hold = hold.entering(hold.phase, hold.since.min(to));
        }
    }
}
