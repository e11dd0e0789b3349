//! Objects, and the one merge that every bucket uses.
//!
//! To one copy of an object, each version is unseen, hollow, held or removed, and a merge keeps
//! whichever of the two comes later in that list. Only a write or a deletion removes a version.
//! A copy that merely does without the value, as after expiry, leaves it hollow, so it cannot
//! take the version from a copy where a Touch has kept it alive.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::Stamp;
use crate::records::pins::Pins;
use crate::records::vector::{Dot, VersionVector};

/// The times of a version. The first two never change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamps {
    /// When the cluster took the write. Deletions, erases and drops go by this.
    pub written_at: Stamp,
    /// The same, unless an import supplied an older time. It picks among concurrent writes.
    pub last_modified: Stamp,
    /// The latest Touch, which only moves the deadline.
    pub touched_at: Option<Stamp>,
}

impl Stamps {
    pub fn at(now: Stamp) -> Self {
        Self { written_at: now, last_modified: now, touched_at: None }
    }

    /// What a TTL counts from, and what clients are shown as `last_modified`.
    pub fn renewed_at(self) -> Stamp {
        self.last_modified.max(self.touched_at.unwrap_or_default())
    }

    pub fn raise(&mut self, other: Self) {
        self.written_at = self.written_at.max(other.written_at);
        self.last_modified = self.last_modified.max(other.last_modified);
        self.touched_at = self.touched_at.max(other.touched_at);
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sibling {
    pub dot: Dot,
    pub stamps: Stamps,
    /// The write's own TTL, which ends it sooner than the bucket's.
    pub ttl: Option<Duration>,
    pub value_bytes: u32,
    /// Equal for a Put and its repeats. Format 1 had none.
    pub digest: Option<u64>,
    pub pins: Pins,
    /// For a value from a backup or an export: when it was first written.
    pub restored_from: Option<Stamp>,
    /// The encoded [`crate::records::content::Content`]. A head leaves it out.
    #[serde(skip)]
    pub body: Option<Bytes>,
}

impl Sibling {
    pub fn body_bytes(&self) -> usize {
        self.body.as_ref().map_or(0, Bytes::len)
    }

    /// What a purge goes by, so that one takes an old value which is restored while it runs.
    pub fn first_written(&self) -> Stamp {
        self.restored_from.unwrap_or(self.stamps.written_at)
    }

    /// Whether an erase that began at `start` is about it.
    pub fn precedes_erase(&self, start: Stamp, is_purge: bool) -> bool {
        self.stamps.written_at <= start || (is_purge && self.first_written() <= start)
    }

    pub fn own_deadline(&self) -> Option<Stamp> {
        self.ttl.map(|ttl| self.stamps.renewed_at().plus(ttl))
    }

    pub fn is_past_own_ttl(&self, time: Stamp) -> bool {
        self.own_deadline().is_some_and(|deadline| deadline <= time)
    }

    pub fn is_repeat_of(&self, other: &Self) -> bool {
        self.digest.is_some() && self.digest == other.digest
    }

    /// A Delete that did not see a held version takes it only on release.
    fn is_deleted_by(&self, deleted_before: Stamp) -> bool {
        self.stamps.written_at < deleted_before
            && self.pins.holds.first().is_none_or(|hold| hold.placed_at > deleted_before)
    }

    /// Takes in another copy's Touch and pins.
    fn join(&mut self, other: &Self) {
        self.pins.join(&other.pins);
        self.stamps.touched_at = self.stamps.touched_at.max(other.stamps.touched_at);
    }
}

/// A version that a copy neither holds nor removes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hollow {
    /// Without its body.
    pub sibling: Sibling,
    /// The agreed time at which it was found dead, if that is why the value went.
    pub expired_at: Option<Stamp>,
}

/// A version vector and the siblings that are left of what it covers. With no sibling it is a
/// tombstone; with no bodies it is a head. The default is the identity of [`Object::merge`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Object {
    pub vector: VersionVector,
    /// The highest of each stamp among all that the vector covers, and of any erasure.
    pub stamps: Stamps,
    /// Every sibling written before this is deleted, seen or not.
    pub deleted_before: Stamp,
    /// Sorted by dot.
    pub siblings: Vec<Sibling>,
    /// Likewise.
    pub hollows: Vec<Hollow>,
    /// The start of the last purge that erased it, by which that finds its tombstones again.
    pub purged_at: Option<Stamp>,
}

impl Object {
    /// Commutative, associative and idempotent, but that a Delete may overtake a pin.
    pub fn merge(&mut self, other: &Self) {
        let held: Vec<_> = other.siblings.iter().filter(|s| !self.removes(s.dot)).collect();
        let hollows: Vec<_> =
            other.hollows.iter().filter(|h| !self.removes(h.sibling.dot)).collect();
        self.retain(|ours| !other.removes(ours.dot));
        held.into_iter().for_each(|sibling| self.hold(sibling.clone()));
        hollows.into_iter().for_each(|hollow| self.add_hollow(hollow.clone()));

        self.vector.join(&other.vector);
        self.stamps.raise(other.stamps);
        self.purged_at = self.purged_at.max(other.purged_at);
        self.deleted_before = self.deleted_before.max(other.deleted_before);
        self.remove_the_deleted();
    }

    pub(crate) fn remove_the_deleted(&mut self) {
        let deleted_before = self.deleted_before;
        self.retain(|sibling| !sibling.is_deleted_by(deleted_before));
    }

    /// The siblings and the hollows.
    pub fn versions(&self) -> impl Iterator<Item = &Sibling> {
        self.siblings.iter().chain(self.hollows.iter().map(|hollow| &hollow.sibling))
    }

    pub(crate) fn versions_mut(&mut self) -> impl Iterator<Item = &mut Sibling> {
        self.siblings.iter_mut().chain(self.hollows.iter_mut().map(|hollow| &mut hollow.sibling))
    }

    pub fn is_pinned(&self) -> bool {
        self.siblings.iter().any(|sibling| !sibling.pins.is_empty())
    }

    /// Forgets the versions that `other` has not seen, so that it removes none of them.
    pub fn narrow_to(&mut self, other: &Self) {
        self.vector.meet(&other.vector);
        self.retain(|version| other.vector.covers(version.dot));
    }

    fn place(&self, dot: Dot) -> Result<usize, usize> {
        self.siblings.binary_search_by_key(&dot, |sibling| sibling.dot)
    }

    fn hollow_place(&self, dot: Dot) -> Result<usize, usize> {
        self.hollows.binary_search_by_key(&dot, |hollow| hollow.sibling.dot)
    }

    pub(crate) fn hold(&mut self, mut sibling: Sibling) {
        if let Ok(at) = self.hollow_place(sibling.dot) {
            sibling.join(&self.hollows.remove(at).sibling);
        }
        match self.place(sibling.dot) {
            Ok(at) => {
                let ours = &mut self.siblings[at];
                ours.join(&sibling);
                ours.body = ours.body.take().or(sibling.body);
            }
            Err(at) => self.siblings.insert(at, sibling),
        }
    }

    fn add_hollow(&mut self, hollow: Hollow) {
        match (self.place(hollow.sibling.dot), self.hollow_place(hollow.sibling.dot)) {
            (Ok(at), _) => self.siblings[at].join(&hollow.sibling),
            (_, Ok(at)) => {
                let ours = &mut self.hollows[at];
                ours.sibling.join(&hollow.sibling);
                ours.expired_at = ours.expired_at.max(hollow.expired_at);
            }
            (_, Err(at)) => self.hollows.insert(at, hollow),
        }
    }

    /// Lets the values of some siblings go, without removing those from any other copy.
    pub fn hollow_out(&mut self, expired_at: Option<Stamp>, goes: impl Fn(&Sibling) -> bool) {
        let gone: Vec<_> = self.siblings.extract_if(.., |sibling| goes(sibling)).collect();
        for sibling in gone {
            self.add_hollow(Hollow { sibling: Sibling { body: None, ..sibling }, expired_at });
        }
    }

    /// Removes every other version, held or hollow.
    pub fn retain(&mut self, keeps: impl Fn(&Sibling) -> bool) {
        self.siblings.retain(&keeps);
        self.hollows.retain(|hollow| keeps(&hollow.sibling));
    }

    pub fn sibling(&self, dot: Dot) -> Option<&Sibling> {
        self.siblings.get(self.place(dot).ok()?)
    }

    /// Whether a merge with this object takes a version away, by its dot.
    pub fn removes(&self, dot: Dot) -> bool {
        self.vector.covers(dot) && self.place(dot).is_err() && self.hollow_place(dot).is_err()
    }

    /// The same, by its dot or by its date.
    pub fn takes_away(&self, sibling: &Sibling) -> bool {
        self.removes(sibling.dot) || sibling.is_deleted_by(self.deleted_before)
    }

    /// The siblings that this object holds and `other` does not.
    pub fn beyond<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = &'a Sibling> {
        self.siblings.iter().filter(|sibling| other.sibling(sibling.dot).is_none())
    }

    /// Those, and the ones with a Touch that `other` lacks.
    pub fn ahead_of<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = &'a Sibling> {
        self.siblings.iter().filter(|ours| {
            let theirs = other.sibling(ours.dot);
            theirs.is_none_or(|theirs| theirs.stamps.touched_at < ours.stamps.touched_at)
        })
    }

    pub fn is_tombstone(&self) -> bool {
        self.siblings.is_empty()
    }

    pub fn has_bodies(&self) -> bool {
        self.siblings.iter().all(|sibling| sibling.body.is_some())
    }

    pub fn into_head(mut self) -> Self {
        self.siblings.iter_mut().for_each(|sibling| sibling.body = None);
        self
    }

    /// The tombstone of every version that this object has seen.
    pub fn history(&self) -> Self {
        Self { vector: self.vector.clone(), siblings: Vec::new(), hollows: Vec::new(), ..*self }
    }

    /// The tombstone that erases exactly the versions held here. It has no dot, so it is
    /// idempotent and loses to any write that it did not see.
    pub fn erased(&self, now: Stamp) -> Self {
        let mut tombstone = Self { hollows: self.hollows.clone(), ..self.history() };
        tombstone.stamps.written_at = tombstone.stamps.written_at.max(now);
        tombstone
    }

    /// The tombstone of the versions seen here, but for some.
    pub fn erased_but(&self, spares: impl Fn(&Sibling) -> bool, now: Stamp) -> Self {
        let mut spared = self.clone();
        spared.retain(spares);
        spared.hollow_out(None, |_| true);
        spared.erased(now)
    }

    /// The time that folds filter by: the newest sibling's, or when it became a tombstone.
    pub fn fold_time(&self) -> Stamp {
        let newest = self.siblings.iter().map(|sibling| sibling.stamps.renewed_at()).max();
        let expired = self.hollows.iter().filter_map(|hollow| hollow.expired_at);
        newest.unwrap_or_else(|| expired.fold(self.stamps.written_at, Stamp::max))
    }

    /// Stamps at least as high as those of any version that this object removes in a merge, but
    /// for a Touch that it has not heard of.
    pub fn reach(&self) -> Stamps {
        let mut reach = self.stamps;
        reach.raise(Stamps::at(self.deleted_before));
        reach
    }

    pub fn body_bytes(&self) -> usize {
        self.siblings.iter().map(Sibling::body_bytes).sum()
    }

    pub(crate) fn is_well_formed(&self) -> bool {
        let hollow_dots = || self.hollows.iter().map(|hollow| hollow.sibling.dot);
        self.vector.is_well_formed()
            && self.siblings.is_sorted_by(|a, b| a.dot < b.dot)
            && self.siblings.iter().all(|sibling| self.vector.covers(sibling.dot))
            && hollow_dots().is_sorted_by(|a, b| a < b)
            && hollow_dots().all(|dot| self.vector.covers(dot) && self.place(dot).is_err())
    }
}
