//! A bucket's resolved properties and cuts, and what they make of an object.

use crate::policy::expiry::{Agreed, Cuts, Expiry};
use crate::policy::props::{self, Effective, OFF, Props, Sources};
use crate::{Object, Sibling, Stamp};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rules {
    pub props: Effective,
    pub sources: Sources,
    pub expiry: Expiry,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Nothing is stored, or only what was dropped.
    Absent,
    Live,
    /// Hidden, and awaiting removal.
    Expired,
    Tombstone,
}

impl Rules {
    pub fn new(of_type: &Props, of_bucket: &Props, cuts: Cuts) -> Self {
        let (props, sources) = props::resolve(of_type, of_bucket);
        Self { expiry: Expiry { ttl: props.ttl(), cuts }, props, sources }
    }

    pub fn expires_at(&self, sibling: &Sibling) -> Option<Stamp> {
        let ttl = self.expiry.ttl.into_iter().chain(sibling.ttl).min()?;
        Some(sibling.stamps.renewed_at().plus(ttl))
    }

    /// The siblings that a read shows.
    pub fn visible<'a>(
        &'a self,
        object: &'a Object,
        now: Stamp,
    ) -> impl Iterator<Item = &'a Sibling> {
        object.siblings.iter().filter(move |sibling| {
            !self.expiry.is_dead(sibling.stamps, now)
                && self.expires_at(sibling).is_none_or(|deadline| now < deadline)
                && !self.is_outshone(sibling, object, now)
        })
    }

    /// A Put and its repeats show as one. Without `allow_mult` only the latest write shows, and
    /// what it beat stays hidden after it has expired, however often that was touched.
    fn is_outshone(&self, sibling: &Sibling, object: &Object, now: Stamp) -> bool {
        let is_dead = |other: &&Sibling| self.expiry.is_dead(other.stamps, now);
        let mut alive = object.siblings.iter().filter(|other| !is_dead(other));
        if self.props.allow_mult {
            let rank = |s: &Sibling| (s.stamps.renewed_at(), s.dot);
            return alive.any(|other| other.is_repeat_of(sibling) && rank(other) > rank(sibling));
        }
        let rank = |s: &Sibling| (s.stamps.last_modified, s.stamps.written_at, s.dot);
        let all = object.siblings.iter().chain(object.hollows.iter().map(|h| &h.sibling));
        // An import may follow a cut that killed something with a later date.
        let dead_since =
            all.filter(is_dead).filter(|other| other.stamps.written_at > sibling.stamps.written_at);
        alive.chain(dead_since).any(|other| rank(other) > rank(sibling))
    }

    pub fn is_live(&self, object: &Object, now: Stamp) -> bool {
        self.visible(object, now).next().is_some()
    }

    pub fn state(&self, object: &Object, now: Stamp) -> State {
        if self.is_live(object, now) {
            State::Live
        } else if self.expiry.is_dropped(object.stamps) {
            State::Absent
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
            State::Tombstone if object.hollows.is_empty() => true,
            State::Expired | State::Tombstone => self.props.backend_object_ttl == OFF,
        }
    }

    /// A stored object as the base of a write. If it was dropped, its dates must not outlive it:
    /// they would make an import look superseded.
    pub fn as_base(&self, stored: &Object) -> Object {
        if self.expiry.is_dropped(stored.stamps) {
            return Object { stamps: Default::default(), ..stored.history() };
        }
        stored.clone()
    }

    /// Lets the values go that are dead by agreement. Only a drop removes their versions too: any
    /// other may have been touched at a replica that has yet to say so.
    pub fn shed(&self, object: &mut Object, agreed: Stamp) {
        object.retain(|sibling| !self.expiry.is_dropped(sibling.stamps));
        object.hollow_out(Some(agreed), |sibling| self.expiry.is_gone(sibling.stamps, agreed));
    }

    /// Whether all that the object holds or could ever remove is gone, and no Touch is keeping any
    /// of it alive elsewhere. Forgetting such an object brings nothing back, so it takes no reap.
    pub fn is_spent(&self, object: &Object, agreed: Agreed) -> bool {
        let reach = object.reach();
        self.expiry.is_dropped(reach)
            || (reach.written_at < agreed.spread && self.expiry.is_gone(reach, agreed.time))
    }

    /// Whether compaction may forget a record. It leaves no change record, so it must spare
    /// whatever the AAE store would go on holding; and tombstones wait for the reaper.
    pub fn compaction_removes(&self, head: &Object, agreed: Agreed) -> bool {
        self.expiry.is_dropped(head.stamps)
            || (self.props.backend_object_ttl != OFF
                && !head.is_tombstone()
                && self.is_spent(head, agreed))
    }

    /// Whether the backend TTL has killed all of a record's values, and compaction must keep it.
    pub fn outlives_its_values(&self, head: &Object, agreed: Agreed) -> bool {
        self.props.backend_object_ttl != OFF
            && !head.is_tombstone()
            && head.siblings.iter().all(|sibling| self.expiry.is_gone(sibling.stamps, agreed.time))
            && !self.is_spent(head, agreed)
    }

    /// Whether a cut has killed a sibling of a record that neither compaction nor a sweep will
    /// take for it, since those remove only whole records.
    pub fn outlives_a_cut_sibling(&self, head: &Object) -> bool {
        let stamps = || head.siblings.iter().map(|sibling| sibling.stamps);
        let is_cut = |stamps| self.expiry.is_cut(stamps);
        let is_partly_cut = stamps().any(is_cut) && !stamps().all(is_cut);
        !self.expiry.is_dropped(head.stamps)
            && (is_partly_cut || stamps().any(|stamps| self.expiry.is_dropped(stamps)))
    }

    /// Whether the AAE store keeps this head.
    pub fn is_in_trees(&self, head: &Object) -> bool {
        !self.props.aae_tree_exclude && !head.is_tombstone() && !self.expiry.is_dropped(head.stamps)
    }
}
