//! A bucket's resolved properties and cuts, and what they make of an object.

use std::cmp::Reverse;
use std::sync::Arc;

use crate::policy::expiry::{Agreed, Cuts, Expiry};
use crate::policy::hold_index::Holds;
use crate::policy::props::{self, Effective, OFF, Props, Sources};
use crate::records::vector::Dot;
use crate::{Object, Sibling, Stamp};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rules {
    pub props: Effective,
    pub sources: Sources,
    pub expiry: Expiry,
    pub holds: Arc<Holds>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Nothing is stored, or only what was dropped.
    Absent,
    Live,
    /// Hidden, and awaiting removal.
    Expired,
    /// Hidden by a change that can still be undone.
    Kept,
    Tombstone,
}

/// What picks among concurrent writes, without `allow_mult`.
fn rank(sibling: &Sibling) -> (Stamp, Stamp, Dot) {
    (sibling.stamps.last_modified, sibling.stamps.written_at, sibling.dot)
}

/// Whether a version goes on hiding a sibling after its own death. An import with an older date
/// may follow that death, and then shows.
fn has_replaced(dead: &Sibling, sibling: &Sibling) -> bool {
    dead.stamps.written_at > sibling.stamps.written_at && rank(dead) > rank(sibling)
}

fn expired_versions(object: &Object) -> impl Iterator<Item = &Sibling> {
    object.hollows.iter().filter(|hollow| hollow.expired_at.is_some()).map(|hollow| &hollow.sibling)
}

impl Rules {
    pub fn new(of_type: &Props, of_bucket: &Props, cuts: Cuts) -> Self {
        let (props, sources) = props::resolve(of_type, of_bucket);
        let expiry = Expiry { ttl: props.ttl(), cuts, ..Expiry::default() };
        Self { expiry, props, sources, holds: Arc::default() }
    }

    /// A held value may be past a cut or a purge too, which no longer TTL takes back.
    pub fn expires_at(&self, sibling: &Sibling) -> Option<Stamp> {
        let (stamps, ttls) = (sibling.stamps, self.expiry.ttl.into_iter().chain(sibling.ttl));
        let cuts = self.expiry.all_cuts().filter(|cut| cut.covers(stamps));
        let purged = sibling.pins.awaits_purge.then_some(stamps.renewed_at());
        let ends = cuts.map(|cut| cut.written_before).chain(purged);
        ttls.map(|ttl| stamps.renewed_at().plus(ttl)).chain(ends).min()
    }

    /// [`Expiry::is_dead`], past its own TTL or purged; and not held.
    pub fn is_dead(&self, sibling: &Sibling, now: Stamp) -> bool {
        (self.expiry.is_dead(sibling.stamps, now)
            || sibling.is_past_own_ttl(now)
            || sibling.pins.awaits_purge)
            && self.first_hold(sibling, now).is_none()
    }

    /// [`Expiry::is_gone`], or past its own TTL, which no later view can change; and not pinned.
    pub fn is_gone(&self, sibling: &Sibling, agreed: Stamp) -> bool {
        self.is_gone_with_the_bucket(sibling, agreed)
            || (sibling.pins.is_empty() && sibling.is_past_own_ttl(agreed))
    }

    pub fn is_gone_with_the_bucket(&self, sibling: &Sibling, agreed: Stamp) -> bool {
        sibling.pins.is_empty() && self.expiry.is_gone(sibling.stamps, agreed)
    }

    /// Whether it is dead, and an undo could bring it back.
    pub fn keeps(&self, sibling: &Sibling, now: Stamp) -> bool {
        self.is_dead(sibling, now)
            && !self.expiry.is_past_undo(sibling.stamps, now)
            && !sibling.is_past_own_ttl(now)
            && !sibling.pins.awaits_purge
    }

    /// Whether a drop has left nothing of it.
    pub fn is_dropped(&self, object: &Object) -> bool {
        self.expiry.is_dropped(object.stamps) && !object.is_pinned()
    }

    /// Whether the bucket's TTL and cuts have left nothing that the object holds or could remove.
    pub fn is_all_gone(&self, object: &Object, agreed: Stamp) -> bool {
        self.expiry.is_gone(object.reach(), agreed)
            && object.siblings.iter().all(|sibling| self.is_gone_with_the_bucket(sibling, agreed))
    }

    /// The siblings that a read shows.
    pub fn visible<'a>(
        &'a self,
        object: &'a Object,
        now: Stamp,
    ) -> impl Iterator<Item = &'a Sibling> {
        object.siblings.iter().filter(move |sibling| self.shows(sibling, object, now))
    }

    pub(crate) fn shows(&self, sibling: &Sibling, object: &Object, now: Stamp) -> bool {
        !self.is_dead(sibling, now) && !self.is_outshone(sibling, object, now)
    }

    /// A Put and its repeats show as one. Without `allow_mult` only the latest write shows, and
    /// what it beat stays hidden after it has expired, however often that was touched. Nothing
    /// hides a value that was held before it came.
    fn is_outshone(&self, sibling: &Sibling, object: &Object, now: Stamp) -> bool {
        let is_dead = |other: &&Sibling| self.is_dead(other, now);
        let mut alive = object.siblings.iter().filter(|other| !is_dead(other));
        let held_since = |s: &Sibling| {
            self.first_hold(s, now).map(|hold| Reverse(hold.placed_at.max(s.stamps.written_at)))
        };
        if self.props.allow_mult {
            let rank = |s: &Sibling| (held_since(s), s.stamps.renewed_at(), s.dot);
            return alive.any(|other| other.is_repeat_of(sibling) && rank(other) > rank(sibling));
        }
        let mut dead = object.versions().filter(is_dead).chain(expired_versions(object));
        let own = (held_since(sibling), rank(sibling));
        alive.any(|other| (held_since(other), rank(other)) > own)
            || (own.0.is_none() && dead.any(|it| has_replaced(it, sibling)))
    }

    pub fn is_live(&self, object: &Object, now: Stamp) -> bool {
        self.visible(object, now).next().is_some()
    }

    pub fn state(&self, object: &Object, now: Stamp) -> State {
        if self.is_live(object, now) {
            State::Live
        } else if self.is_dropped(object) {
            State::Absent
        } else if object.stamps.written_at < self.expiry.hidden_before
            || object.siblings.iter().any(|sibling| self.keeps(sibling, now))
        {
            State::Kept
        } else if object.is_tombstone() {
            State::Tombstone
        } else {
            State::Expired
        }
    }

    /// Whether a read that finds nothing live still returns the object's context. What the
    /// backend may remove at any moment leaves no trace.
    pub fn shows_context(&self, object: &Object, now: Stamp) -> bool {
        match self.state(object, now) {
            State::Absent => false,
            State::Live => true,
            State::Kept => object.stamps.written_at >= self.expiry.hidden_before,
            State::Tombstone if object.hollows.is_empty() => true,
            State::Expired | State::Tombstone => self.props.backend_object_ttl == OFF,
        }
    }

    /// A stored object as the base of a write. If it was dropped, its dates must not outlive it:
    /// they would make an import look superseded.
    pub fn as_base(&self, mut stored: Object) -> Object {
        if self.is_dropped(&stored) {
            stored.retain(|hollow| !hollow.pins.is_empty());
            stored.stamps = Default::default();
        }
        stored
    }

    /// Lets the values go that are dead by agreement. Their versions stay, since they may have been
    /// touched at a replica that has yet to say so. No Touch helps what was dropped or replaced.
    pub fn shed(&self, object: &mut Object, agreed: Stamp) {
        object.retain(|it| !it.pins.is_empty() || !self.expiry.is_dropped(it.stamps));
        object.hollow_out(Some(agreed), |sibling| self.is_gone(sibling, agreed));
        if !self.props.allow_mult {
            let mut held = std::mem::take(&mut object.siblings);
            held.retain(|sibling| {
                !sibling.pins.is_empty()
                    || !expired_versions(object).any(|it| has_replaced(it, sibling))
            });
            object.siblings = held;
        }
    }

    /// Whether all that the object holds or could ever remove is gone, and no Touch is keeping any
    /// of it alive elsewhere. Forgetting such an object brings nothing back, so it takes no reap.
    pub fn is_spent(&self, object: &Object, agreed: Agreed) -> bool {
        let reach = object.reach();
        (self.expiry.is_dropped(reach) && !object.is_pinned())
            || (reach.written_at < agreed.spread && self.is_all_gone(object, agreed.time))
    }

    /// Whether compaction may forget a record. It leaves no change record, so it must spare
    /// whatever the AAE store would go on holding; and tombstones wait for the reaper.
    pub fn compaction_removes(&self, head: &Object, agreed: Agreed) -> bool {
        self.is_dropped(head)
            || (self.props.backend_object_ttl != OFF
                && !head.is_tombstone()
                && self.is_spent(head, agreed))
    }

    /// Whether the backend TTL has killed all of a record's values, and compaction must keep it.
    pub fn outlives_its_values(&self, head: &Object, agreed: Agreed) -> bool {
        self.props.backend_object_ttl != OFF
            && !head.is_tombstone()
            && head
                .siblings
                .iter()
                .all(|sibling| self.is_gone_with_the_bucket(sibling, agreed.time))
            && !self.is_spent(head, agreed)
    }

    /// Whether a cut has killed a sibling of a record that neither compaction nor a sweep will
    /// take for it, since those remove only whole records.
    pub fn outlives_a_cut_sibling(&self, head: &Object) -> bool {
        let unpinned = || head.siblings.iter().filter(|it| it.pins.is_empty()).map(|it| it.stamps);
        let cut = unpinned().filter(|&stamps| self.expiry.is_cut(stamps)).count();
        !self.is_dropped(head)
            && ((1..head.siblings.len()).contains(&cut)
                || unpinned().any(|stamps| self.expiry.is_dropped(stamps)))
    }

    /// Whether a TTL's cut has killed a value that only the job of that change would remove. That job
    /// may have been cancelled, or be waiting in another cluster.
    pub fn is_left_to_a_job(&self, head: &Object) -> bool {
        self.props.backend_object_ttl == OFF
            && !self.is_dropped(head)
            && head.siblings.iter().any(|it| it.pins.is_empty() && self.expiry.is_cut(it.stamps))
    }

    /// Whether only some of its siblings are gone, while a reprieve holds up the list of such records.
    pub fn has_unlisted_dead(&self, head: &Object, agreed: Stamp) -> bool {
        let is_gone = |sibling: &Sibling| self.is_gone_with_the_bucket(sibling, agreed);
        !self.expiry.reprieves.is_empty()
            && head.siblings.iter().any(is_gone)
            && !head.siblings.iter().all(is_gone)
    }

    /// Whether the AAE store keeps this head.
    pub fn is_in_trees(&self, head: &Object) -> bool {
        !self.props.aae_tree_exclude && !head.is_tombstone() && !self.is_dropped(head)
    }
}
