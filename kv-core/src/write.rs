//! What a coordinator does under its store's write lock: Put and Touch.
//!
//! 1. Take in what the client and any quorum read have seen.
//! 2. Check the condition, and for an import its date.
//! 3. Drop what the write supersedes, and add a sibling with a new dot.
//!
//! Invariant: a dot is never reused, and a new sibling's stamps are at least those of everything
//! that it supersedes.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::object::Stamps;
use crate::vector::Dot;
use crate::{Object, Result, Rules, Sibling, Stamp, ensure, index, limits};

/// Who a store writes one record as. It is stored beside the object and never sent, so it goes
/// when the record goes; and it is void in a later epoch, whose store may have lost writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Actor {
    pub epoch: u64,
    pub id: u64,
}

impl Actor {
    pub fn current(stored: Option<Self>, epoch: u64, random: impl FnOnce() -> u64) -> Self {
        stored.filter(|actor| actor.epoch == epoch).unwrap_or_else(|| Self { epoch, id: random() })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    None,
    IfNoneMatch,
    IfNotModified,
}

#[derive(Clone, Debug)]
pub struct Put {
    pub body: Bytes,
    pub value_bytes: u32,
    /// The history that the client has seen.
    pub context: Object,
    pub ttl: Option<Duration>,
    pub last_modified: Option<Stamp>,
    pub condition: Condition,
    /// The head that a quorum read gave, for a condition.
    pub seen: Object,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Stored(Object, Dot),
    /// An import that would be dead on arrival.
    Expired,
    /// An import of something that is there already, or has been replaced.
    NewerExists,
}

/// The circumstances of a coordinated write.
#[derive(Clone, Copy, Debug)]
pub struct Coordinator<'a> {
    pub rules: &'a Rules,
    pub actor: u64,
    /// From the hybrid clock.
    pub now: Stamp,
    pub agreed: Stamp,
}

/// Checks a write's own TTL against its bucket's.
pub fn check_ttl(ttl: Duration, rules: &Rules) -> Result<()> {
    let Some(longest) = rules.expiry.ttl else {
        return Err(crate::Reason::InvalidArgument.because(
            "ttl can only shorten the bucket's TTL, and this bucket has none; \
             set backend_object_ttl or sweeper_object_ttl on it first",
        ));
    };
    ensure!(
        (limits::TTL_MIN..=longest).contains(&ttl),
        InvalidArgument,
        "ttl must be from 1s to the bucket's TTL of {}",
        crate::stamp::span_text(longest)
    );
    Ok(())
}

impl Coordinator<'_> {
    pub fn put(&self, stored: &Object, put: &Put) -> Result<Outcome> {
        let mut object = self.rules.as_base(stored);
        object.merge(&put.seen);
        self.check_condition(&object, put)?;
        self.rules.shed(&mut object, self.agreed);

        let replaces_all = !self.rules.props.allow_mult || put.condition != Condition::None;
        let mut superseded = put.context.stamps;
        if replaces_all && !self.rules.is_spent(&object, self.agreed) {
            superseded.raise(object.stamps);
        }
        let written_at = self.stamp_after(&object).max(put.context.stamps.written_at.next());
        let last_modified = put.last_modified.unwrap_or(written_at);
        let stamps = Stamps { written_at: written_at.max(last_modified), last_modified };
        if put.last_modified.is_some() {
            let own_ttl_passed = put.ttl.is_some_and(|ttl| last_modified.plus(ttl) <= self.now);
            if own_ttl_passed || self.rules.expiry.is_dead(stamps, self.now) {
                return Ok(Outcome::Expired);
            }
            let is_repeat = |sibling: &Sibling| {
                sibling.stamps.last_modified == last_modified
                    && sibling.body.as_ref() == Some(&put.body)
            };
            if last_modified < superseded.last_modified || object.siblings.iter().any(is_repeat) {
                return Ok(Outcome::NewerExists);
            }
        }

        crate::context::check_growth(&object, &put.context)?;
        object.merge(&put.context);
        // Siblings that their own TTL has hidden for good would only pile up.
        let is_hidden =
            |s: &Sibling| s.ttl.is_some_and(|ttl| s.stamps.last_modified.plus(ttl) <= self.agreed);
        object.siblings.retain(|sibling| !replaces_all && !is_hidden(sibling));
        let (ttl, value_bytes, body) = (put.ttl, put.value_bytes, Some(put.body.clone()));
        let dot = object.vector.mint(self.actor);
        add(&mut object, Sibling { dot, stamps, ttl, value_bytes, body });
        check_size(&object)?;
        Ok(Outcome::Stored(object, dot))
    }

    /// Replaces each live sibling with a fresh copy; `None` if there is none.
    pub fn touch(&self, current: &Object) -> Option<Object> {
        let stamps = Stamps::at(self.stamp_after(current));
        let mut touched = current.history();
        for live in self.rules.visible(current, self.now) {
            let dot = touched.vector.mint(self.actor);
            add(&mut touched, Sibling { dot, stamps, ..live.clone() });
        }
        (!touched.is_tombstone()).then_some(touched)
    }

    fn stamp_after(&self, object: &Object) -> Stamp {
        self.now.max(object.reach().written_at.next())
    }

    fn check_condition(&self, object: &Object, put: &Put) -> Result<()> {
        let mut live = self.rules.visible(object, self.now).peekable();
        let exists = live.peek().is_some();
        match put.condition {
            Condition::None => {}
            Condition::IfNoneMatch => {
                ensure!(!exists, KeyExists, "if_none_match failed: the key has a value");
            }
            Condition::IfNotModified => {
                ensure!(exists, Modified, "if_not_modified failed: the key has no value");
                ensure!(
                    live.all(|sibling| put.context.vector.covers(sibling.dot)),
                    Modified,
                    "if_not_modified failed: the key was written since; read it again"
                );
            }
        }
        Ok(())
    }
}

fn add(object: &mut Object, sibling: Sibling) {
    object.stamps.raise(sibling.stamps);
    let at = object.siblings.partition_point(|other| other.dot < sibling.dot);
    object.siblings.insert(at, sibling);
}

fn check_size(object: &Object) -> Result<()> {
    let too_large = |what: &str, found: usize, limit: usize| {
        ensure!(
            found <= limit,
            ObjectTooLarge,
            "the object would have {found} {what}, over the limit of {limit}; \
             read it and write with its context to merge the siblings"
        );
        Ok(())
    };
    too_large("siblings", object.siblings.len(), limits::SIBLINGS)?;
    too_large("bytes", object.body_bytes(), limits::OBJECT_BYTES)?;
    if object.siblings.len() > 1 {
        too_large("index entries", index::carriers(object)?.len(), limits::INDEX_ENTRIES)?;
    }
    Ok(())
}

/// The tombstone of a delete without a context: it erases what a read returned, and whatever
/// else every correct clock would date before the call.
pub fn delete_all(seen: &Object, wall: Stamp, max_clock_offset: Duration) -> Object {
    let mut tombstone = seen.erased(wall);
    tombstone.deleted_before = tombstone.deleted_before.max(wall.minus(max_clock_offset));
    tombstone
}

/// Whether a Put may return the object's context. It may not if that would let the caller
/// overwrite a live sibling that it neither wrote nor is shown.
pub fn caller_knows_all(object: &Object, written: Option<Dot>, rules: &Rules, now: Stamp) -> bool {
    rules.visible(object, now).all(|sibling| Some(sibling.dot) == written)
}
