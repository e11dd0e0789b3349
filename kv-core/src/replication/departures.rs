//! How a feed learns that a version has gone.
//!
//! 1. A store keeps a watch on each version that it holds under a feed, in the batch of the record.
//!    The watch outlives the value, however that goes.
//! 2. It offers the watch once a write has taken the version, or the rules have.
//! 3. The feed's keeper reads the key at every holder, and judges whether the version is gone for good.
//! 4. If so it publishes an event, and only then has the watch struck out at all of them.
//!
//! Invariant: from its first store until its event is published, some store has a watch on a version.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::base::quorum::Quorum;
use crate::policy::feeds::Feed;
use crate::records::object::Stamps;
use crate::records::vector::Dot;
use crate::{Address, Object, Result, Rules, Sibling, Stamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    Deleted,
    Replaced,
    Expired,
    Erased,
    Dropped,
}

/// Who is behind a write, as far as its store is told.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Author {
    /// An erase or a drop.
    pub job: Option<u64>,
    pub caller: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Leaving {
    pub at: Stamp,
    /// `None` if the store has only given its copy to another.
    pub cause: Option<Cause>,
    pub author: Author,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Watch {
    /// Joined.
    pub address: String,
    pub version: Sibling,
    pub metadata: BTreeMap<String, String>,
    pub left: Option<Leaving>,
}

/// The same at every replica, and in every cluster.
pub type EventId = u128;

pub fn event_id(address: &Address, dot: Dot) -> EventId {
    let dot = [dot.actor, dot.counter].map(u64::to_be_bytes);
    xxhash_rust::xxh3::xxh3_128(&[address.joined().as_bytes(), dot.as_flattened()].concat())
}

/// What a write means for the watch on a version.
#[derive(Debug, PartialEq, Eq)]
pub enum Shift<'a> {
    /// It is new, or has been touched, pinned or released.
    Held {
        before: Option<&'a Sibling>,
        after: &'a Sibling,
    },
    Left(&'a Sibling, Leaving),
    /// A Put and its repeats are one version to clients, and the last stands for all.
    Repeated(&'a Sibling),
}

impl Shift<'_> {
    pub fn version(&self) -> &Sibling {
        let (Self::Held { after: version, .. } | Self::Left(version, _) | Self::Repeated(version)) =
            self;
        version
    }
}

/// A write, as step 1 sees it.
pub struct Rewrite<'a> {
    pub before: &'a Object,
    /// `None` if the store gives the record away.
    pub after: Option<&'a Object>,
    pub author: Author,
    pub rules: &'a Rules,
    pub agreed: Stamp,
    pub now: Stamp,
}

fn cause_by_the_rules(version: &Sibling, rules: &Rules) -> Cause {
    match rules.dropped_at(version) {
        _ if version.pins.awaits_purge => Cause::Erased,
        Some(_) => Cause::Dropped,
        None => Cause::Expired,
    }
}

/// The versions that a copy holds, or leaves to others as a hint does.
fn standing(object: &Object) -> impl Iterator<Item = &Sibling> {
    let elsewhere = object.hollows.iter().filter(|hollow| hollow.expired_at.is_none());
    object.siblings.iter().chain(elsewhere.map(|hollow| &hollow.sibling))
}

impl<'a> Rewrite<'a> {
    pub fn shifts(&self) -> Vec<Shift<'a>> {
        let held = self.after.iter().flat_map(|after| &after.siblings).filter_map(|after| {
            let before = self.before.sibling(after.dot);
            let is_same =
                before.is_some_and(|it| it.stamps == after.stamps && it.pins == after.pins);
            (!is_same).then_some(Shift::Held { before, after })
        });
        // The watch on one that the rules have taken is due, or has been published.
        let lost = self.before.siblings.iter().filter(|version| {
            self.after.is_none_or(|after| after.sibling(version.dot).is_none())
                && !self.rules.is_gone(version, self.agreed)
        });
        held.chain(lost.map(|version| self.loss_of(version))).collect()
    }

    /// For the new values in a client's write that are gone as they arrive. The store counts towards
    /// the write's quorum all the same, so the coordinator must not have the only watch.
    pub fn refusals(&self, written: &'a Object) -> Vec<Shift<'a>> {
        let is_refused = |version: &&Sibling| {
            let mut kept = self.after.into_iter().flat_map(standing);
            version.body.is_some()
                && !self.before.vector.covers(version.dot)
                && kept.all(|it| it.dot != version.dot)
        };
        let unknown = || Leaving { at: self.now, cause: None, author: Author::default() };
        let shift = |version| match self.rules.is_gone(version, self.agreed) {
            true => Shift::Held { before: None, after: version },
            false => Shift::Left(version, unknown()),
        };
        written.siblings.iter().filter(is_refused).map(shift).collect()
    }

    fn loss_of(&self, version: &'a Sibling) -> Shift<'a> {
        let left = |cause, author| Shift::Left(version, Leaving { at: self.now, cause, author });
        let Some(after) = self.after else { return left(None, Author::default()) };
        // As when a restore or an import brings back what an undo could have.
        let is_same = |other: &Sibling| {
            other.dot != version.dot && (other.is_repeat_of(version) || other.body == version.body)
        };
        let is_dead = self.rules.is_dead(version, self.now);
        let cause = if self.author.job.is_some() || after.purged_at > self.before.purged_at {
            Cause::Erased
        } else if standing(after).any(is_same) && (!is_dead || self.rules.keeps(version, self.now))
        {
            return Shift::Repeated(version);
        } else if is_dead {
            return left(Some(cause_by_the_rules(version, self.rules)), Author::default());
        } else if after.versions().any(|it| !self.before.vector.covers(it.dot)) {
            Cause::Replaced
        } else {
            Cause::Deleted
        };
        left(Some(cause), self.author.clone())
    }
}

/// What step 3 has read of a key.
#[derive(Debug, Default)]
pub struct Evidence {
    /// Of the primaries that answered.
    pub primaries: Vec<Object>,
    /// Of those that a transfer adds.
    pub others: Vec<Object>,
    pub replicas: usize,
    pub have_all_answered: bool,
    /// The head at the store that offered the watch, if that is one of those.
    pub at_source: Option<Object>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Gone,
    /// It has gone, and its repeat has not.
    Repeated,
    /// It lives on where others watch it.
    Elsewhere,
    Doubtful,
}

impl Watch {
    pub fn new(feed: &Feed, address: &Address, version: &Sibling) -> Result<Self> {
        let mut metadata = BTreeMap::new();
        if !feed.metadata_keys.is_empty() {
            metadata = version.content()?.metadata;
            metadata.retain(|key, _| feed.metadata_keys.contains(key));
        }
        let version = Sibling { body: None, ..version.clone() };
        Ok(Self { address: address.joined().to_owned(), version, metadata, left: None })
    }

    pub fn latest_date(&self) -> Stamp {
        let stamps = self.version.stamps;
        self.left
            .iter()
            .map(|left| left.at)
            .fold(stamps.written_at.max(stamps.renewed_at()), Stamp::max)
    }

    /// After a rewind. One that is still dated ahead had no record to be set back with.
    pub fn set_back(&mut self, now: Stamp) {
        let unknown = Leaving { at: now, cause: None, author: Author::default() };
        self.left = Some(Leaving { at: now, ..self.left.take().unwrap_or(unknown) });
        self.version.stamps = Stamps::at(self.version.stamps.written_at.min(now));
    }

    /// When step 2 comes, unless the rules change.
    pub fn due_at(&self, rules: &Rules) -> Option<Stamp> {
        self.left.as_ref().map(|left| left.at).or_else(|| rules.gone_from(&self.version))
    }

    /// What another store is to have of it, if that may get no value to set one by. A version that
    /// has outlived a released hold is dead, though its pins stay until the release's job comes by.
    pub fn for_an_heir(mut self, rules: &Rules, now: Stamp) -> Option<Self> {
        if self.due_at(rules).is_none() && rules.is_dead(&self.version, now) {
            self.left = Some(Leaving { at: now, cause: None, author: Author::default() });
        }
        self.due_at(rules).map(|_| self)
    }

    /// Step 3. Every write and Touch from before `quiet` had reached the holders when they were read.
    pub fn fate(&self, evidence: &Evidence, rules: &Rules, quiet: Stamp) -> Fate {
        let (dot, majority) = (self.version.dot, Quorum::Majority.of(evidence.replicas));
        let heads = || evidence.primaries.iter().chain(&evidence.others);
        let holds = |head: &&Object| head.sibling(dot).is_some_and(|it| !rules.is_gone(it, quiet));
        // A copy that has let the value expire may since have heard of a Touch.
        let revives = |head: &Object| {
            let mut expired = head.hollows.iter().filter(|hollow| hollow.expired_at.is_some());
            expired.any(|it| it.sibling.dot == dot && !rules.is_dead(&it.sibling, quiet))
        };
        let cause = self.left.as_ref().and_then(|left| left.cause);
        let is_quiet = self.due_at(rules).is_some_and(|due| due <= quiet);
        if heads().any(|head| holds(&head) || revives(head)) {
            let is_watched = evidence.primaries.iter().filter(holds).count() >= majority
                && !evidence.at_source.iter().any(|head| holds(&head));
            let is_settled = is_watched && (is_quiet || cause.is_none());
            return if is_settled { Fate::Elsewhere } else { Fate::Doubtful };
        }
        // Whoever has yet to get the removal would offer a watch of its own after the strike.
        let is_removed = evidence.primaries.len() >= majority
            && evidence.primaries.iter().all(|head| head.removes(dot));
        let ended = if self.left.is_some() { None } else { rules.ends_at(&self.version) };
        let stands_in = |other: &Sibling| {
            other.dot != dot
                && other.is_repeat_of(&self.version)
                && !rules.is_gone(other, quiet)
                && ended.is_none_or(|ended| other.stamps.written_at < ended)
        };
        if !(is_removed || (is_quiet && evidence.have_all_answered)) {
            Fate::Doubtful
        } else if cause.is_none() && heads().flat_map(standing).any(stands_in) {
            Fate::Repeated
        } else {
            Fate::Gone
        }
    }

    /// Why and when a version went, whose fate is [`Fate::Gone`].
    pub fn ending(&self, evidence: &Evidence, rules: &Rules, quiet: Stamp) -> (Cause, Stamp) {
        let version = &self.version;
        let by_the_rules = |cause| (cause, rules.ends_at(version).unwrap_or(quiet));
        let is_later = |other: &Sibling| other.stamps.written_at > version.stamps.written_at;
        let has_successor = || evidence.primaries.iter().flat_map(Object::versions).any(is_later);
        match &self.left {
            Some(Leaving { cause: Some(cause @ (Cause::Expired | Cause::Dropped)), .. }) => {
                by_the_rules(*cause)
            }
            Some(Leaving { cause: Some(cause), at, .. }) => (*cause, *at),
            Some(Leaving { at, .. }) if !rules.is_dead(version, quiet) => {
                (if has_successor() { Cause::Replaced } else { Cause::Deleted }, *at)
            }
            _ => by_the_rules(cause_by_the_rules(version, rules)),
        }
    }

    /// Of the replicas' watches on one version, the highest tells most.
    pub fn detail(&self) -> (bool, bool) {
        let told = self.left.as_ref().filter(|left| left.cause.is_some());
        (told.is_some(), told.is_some_and(|left| left.author != Author::default()))
    }
}
