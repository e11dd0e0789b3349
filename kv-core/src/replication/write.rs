//! What a coordinator does in one step of its store's owner: Put and Touch.
//!
//! 1. Take in what the client and any quorum read have seen.
//! 2. Check the condition, and for an import its date.
//! 3. Drop what the write supersedes or repeats, unless it is held, and add a sibling with a new dot.
//!
//! A Touch mints no dot. It dates the siblings that are there, so whatever removes them still does.
//!
//! Invariant: a dot is never reused, a new sibling is written after everything that it supersedes,
//! and it is dated no earlier than any of that which is live.

use std::time::Duration;

use bytes::Bytes;

use crate::base::limits;
use crate::policy::expiry::Agreed;
use crate::policy::props::TtlFrom;
use crate::records::content;
use crate::records::object::{Hollow, Stamps};
use crate::records::vector::Dot;
use crate::replication::sparing;
use crate::{Address, Object, Result, Rules, Sibling, Stamp, ensure};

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
    /// In place of `ttl`.
    pub expires_at: Option<Stamp>,
    pub condition: Condition,
    /// The head that a quorum read gave, for a condition or a hold.
    pub seen: Object,
    /// [`Put::date_to_keep`] of a quorum read, as the coordinator may lack what is replaced.
    pub kept_date: Option<Stamp>,
    pub restored: Option<Restored>,
}

/// What a value from a backup or an export comes with.
#[derive(Clone, Copy, Debug)]
pub struct Restored {
    pub first_written: Stamp,
    /// The latest purge that it has been tested against.
    pub last_purge: u64,
    /// Then the key takes all its siblings again, though merges had taken it past its limits.
    pub is_from_a_backup: bool,
}

impl Put {
    /// One that has no context, condition or date.
    pub fn plain(body: Bytes, value_bytes: u32) -> Self {
        Self {
            body,
            value_bytes,
            context: Object::default(),
            ttl: None,
            last_modified: None,
            expires_at: None,
            condition: Condition::None,
            seen: Object::default(),
            kept_date: None,
            restored: None,
        }
    }

    fn digest(&self) -> u64 {
        let seed =
            crate::records::encoding::subject(&(self.ttl, self.last_modified, self.expires_at));
        xxhash_rust::xxh3::xxh3_64_with_seed(&self.body, seed)
    }

    fn replaces_all(&self, rules: &Rules) -> bool {
        !rules.props.allow_mult || self.condition != Condition::None
    }

    fn replaces(&self, live: &Sibling, rules: &Rules) -> bool {
        self.replaces_all(rules) || self.context.removes(live.dot)
    }

    /// Whether it does the same at a primary that has yet to get the key's last writes: it replaces
    /// only what its context names, and is tested against nothing.
    pub fn suits_any_coordinator(&self, address: &Address, rules: &Rules) -> bool {
        !self.replaces_all(rules)
            && self.last_modified.is_none()
            && !self.keeps_date(rules)
            && !rules.holds.may_cover(address)
    }

    /// Whether it takes its date from what it replaces.
    pub fn keeps_date(&self, rules: &Rules) -> bool {
        rules.props.ttl_from == TtlFrom::FirstWrite && self.last_modified.is_none()
    }

    /// Of several values that it replaces or repeats, the latest date, so that none goes early.
    pub fn date_to_keep(&self, object: &Object, rules: &Rules, now: Stamp) -> Option<Stamp> {
        let digest = Some(self.keeps_date(rules).then(|| self.digest())?);
        let live = rules.visible(object, now);
        let replaced = live.filter(|live| self.replaces(live, rules) || live.digest == digest);
        replaced.map(|live| live.stamps.renewed_at()).chain(self.kept_date).max()
    }

    /// Whether this import would replace a live value with a later date. One that was deleted or has
    /// expired does not count, or the answer would change when it is forgotten.
    pub fn is_outdated_by(&self, object: &Object, rules: &Rules, now: Stamp) -> bool {
        let is_later = |live: &Sibling| match rules.props.ttl_from {
            TtlFrom::LastWrite => {
                self.last_modified.is_some_and(|date| date < live.stamps.renewed_at())
            }
            // A correction has the date of what it replaced.
            TtlFrom::FirstWrite => {
                let written = self.restored.map_or(Stamp::MIN, |it| it.first_written);
                let theirs = (live.stamps.renewed_at(), live.first_written());
                self.last_modified.is_some_and(|date| (date, written) <= theirs)
            }
        };
        rules.visible(object, now).any(|live| self.replaces(live, rules) && is_later(live))
    }

    /// Whether a sibling is what this import stored before, touched since or not.
    fn has_stored(&self, sibling: &Sibling) -> bool {
        let dates = sibling.stamps.last_modified..=sibling.stamps.renewed_at();
        self.last_modified.is_some_and(|date| dates.contains(&date))
            && sibling.body.as_ref() == Some(&self.body)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Stored(Object, Dot),
    /// An import, or a value with a deadline, that would be dead on arrival.
    Expired,
    /// An import of something that is there already, or has been replaced.
    NewerExists,
}

/// The circumstances of a coordinated write.
#[derive(Clone, Copy, Debug)]
pub struct Coordinator<'a> {
    pub address: &'a Address,
    pub rules: &'a Rules,
    pub actor: u64,
    /// From the hybrid clock.
    pub now: Stamp,
    pub agreed: Agreed,
}

/// The times that a Put asks for.
#[derive(Clone, Copy, Debug)]
pub struct Lifetime {
    pub last_modified: Option<Stamp>,
    pub ttl: Option<Duration>,
    pub expires_at: Option<Stamp>,
}

impl Lifetime {
    pub fn check(self, bucket_ttl: Option<Duration>, now: Stamp) -> Result<()> {
        let (date, longest) =
            (self.last_modified.unwrap_or(now), bucket_ttl.unwrap_or(limits::TTL_MAX));
        let limit = || match bucket_ttl {
            Some(ttl) => format!("the bucket's TTL of {}", crate::base::stamp::span_text(ttl)),
            None => "100 years".to_owned(),
        };
        ensure!(date <= now, InvalidArgument, "last_modified lies in the future");
        ensure!(
            self.ttl.and(self.expires_at).is_none(),
            InvalidArgument,
            "give ttl or expires_at, not both"
        );
        ensure!(
            self.ttl.is_none_or(|ttl| (limits::TTL_MIN..=longest).contains(&ttl)),
            InvalidArgument,
            "ttl must be from 1s to {}",
            limit()
        );
        ensure!(
            self.expires_at.is_none_or(|at| at <= now.max(date.plus(longest))),
            InvalidArgument,
            "expires_at cannot be kept, as it is further from last_modified than {}",
            limit()
        );
        Ok(())
    }

    /// When the value expires, if it is written now.
    pub fn deadline(self, bucket_ttl: Option<Duration>, now: Stamp) -> Option<Stamp> {
        let ttls = self.ttl.into_iter().chain(bucket_ttl);
        ttls.map(|ttl| self.last_modified.unwrap_or(now).plus(ttl)).chain(self.expires_at).min()
    }
}

impl Coordinator<'_> {
    pub fn put(&self, stored: &Object, put: &Put) -> Result<Outcome> {
        let mut object = stored.clone();
        self.rules.pin(self.address, &mut object)?;
        let mut object = self.rules.as_base(object);
        object.merge(&put.seen);
        self.check_condition(&object, put)?;
        sparing::check_inspected(&put.context, &object, self.address, self.rules)?;
        self.rules.shed(&mut object, self.agreed.time);

        let written_at = self.stamp_after(&object).max(put.context.stamps.written_at.next());
        let kept_date = put.date_to_keep(&object, self.rules, self.now);
        ensure!(
            kept_date.zip(put.ttl).is_none_or(|(date, ttl)| date.plus(ttl) > self.now),
            InvalidArgument,
            "ttl counts from the key's first write in this bucket, and has passed; give a longer \
             one, or expires_at; nothing was written"
        );
        let last_modified = put.last_modified.or(kept_date).unwrap_or(written_at);
        let stamps = Stamps { last_modified, ..Stamps::at(written_at.max(last_modified)) };
        let shortened = |ttl: &Duration| self.rules.expiry.ttl.is_none_or(|longest| *ttl < longest);
        let ttl = put.ttl.or(put.expires_at.map(|at| at.since(last_modified)).filter(shortened));
        if ttl.is_some_and(|ttl| last_modified.plus(ttl) <= self.now)
            || (put.last_modified.is_some() && self.rules.expiry.is_dead(stamps, self.now))
        {
            return Ok(Outcome::Expired);
        }
        // As when a value is exported again after a Touch.
        let differs_only_in_date = |old: &Sibling| {
            put.last_modified.is_some()
                && old.body.as_ref() == Some(&put.body)
                && old.ttl.filter(shortened) == ttl.filter(shortened)
        };
        let is_there =
            |old: &Sibling| differs_only_in_date(old) && last_modified <= old.stamps.renewed_at();
        if put.is_outdated_by(&object, self.rules, self.now)
            || self.rules.visible(&object, self.now).any(is_there)
        {
            return Ok(Outcome::NewerExists);
        }
        let has_pins = object.versions().any(|version| !version.pins.is_empty());
        let before = has_pins.then(|| object.clone());
        object.retain(|old| !put.has_stored(old) && !differs_only_in_date(old));

        crate::replication::context::check_growth(&object, &put.context)?;
        object.merge(&put.context);
        let new = Sibling {
            dot: object.vector.mint(self.actor),
            stamps,
            ttl,
            value_bytes: put.value_bytes,
            digest: Some(put.digest()),
            pins: Default::default(),
            restored_from: put.restored.map(|it| it.first_written),
            body: Some(put.body.clone()),
        };
        self.make_way(&mut object, &new, put.replaces_all(self.rules));
        let dot = new.dot;
        debug_assert!(!stored.vector.covers(dot), "a dot is never reused");
        debug_assert!(
            stamps.written_at >= object.reach().written_at.next(),
            "a write follows all that it has seen"
        );
        object.stamps.raise(stamps);
        object.hold(new);
        before.map_or(Ok(()), |before| sparing::check_spares(&object, &before, self.rules))?;
        self.rules.pin(self.address, &mut object)?;
        if !put.restored.is_some_and(|it| it.is_from_a_backup) {
            self.check_size(&object)?;
        }
        Ok(Outcome::Stored(object, dot))
    }

    /// Removes what a new sibling replaces, and what is past any Touch and would only pile up.
    fn make_way(&self, object: &mut Object, new: &Sibling, replaces_all: bool) {
        let spread = self.agreed.spread;
        // The writer could not see it, and must win if it comes back.
        let is_kept = |old: &Sibling| {
            old.stamps.written_at < self.rules.expiry.hidden_before
                || (self.rules.keeps(old, spread) && spread > self.rules.expiry.spared_before())
        };
        object.retain(|old| {
            let is_over = old.pins.is_empty() && (old.is_past_own_ttl(spread) || is_kept(old));
            self.rules.props.allow_mult && !is_over && !old.is_repeat_of(new)
        });
        object.siblings.retain(|_| !replaces_all);
        let is_dead = |hollow: &Hollow| self.rules.is_dead(&hollow.sibling, self.now);
        let is_final = |hollow: &Hollow| hollow.expired_at.is_some_and(|at| at < spread);
        object.hollows.retain(|hollow| !(is_dead(hollow) && (replaces_all || is_final(hollow))));

        let excess = object.hollows.len().saturating_sub(limits::HOLLOWS);
        let mut dates: Vec<_> = object.hollows.iter().filter_map(|h| h.expired_at).collect();
        dates.sort_unstable();
        if let Some(&latest) = dates.iter().take(excess).next_back() {
            object.hollows.retain(|hollow| hollow.expired_at.is_none_or(|at| at > latest));
        }
    }

    /// Restarts the TTL of each live sibling, if that counts from the last write; `None` if there is
    /// no such sibling.
    pub fn touch(&self, current: &Object) -> Option<Object> {
        let mut touched = current.clone();
        let extends = self.rules.props.ttl_from == TtlFrom::LastWrite;
        for live in self.rules.visible(current, self.now).filter(|_| extends) {
            let stamps = Stamps { touched_at: Some(self.now), ..live.stamps };
            touched.stamps.raise(stamps);
            touched.hold(Sibling { stamps, ..live.clone() });
        }
        self.rules.is_live(current, self.now).then_some(touched)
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
                    live.all(|sibling| put.context.removes(sibling.dot)),
                    Modified,
                    "if_not_modified failed: the key was written since; read it again"
                );
            }
        }
        Ok(())
    }

    fn check_size(&self, object: &Object) -> Result<()> {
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
            too_large("index entries", content::carriers(object)?.len(), limits::INDEX_ENTRIES)?;
        }
        Ok(())
    }
}

/// Whether a primary has seen a write that the coordinator of a conditional one had not. A later
/// write by that same coordinator followed it, and is no rival.
pub fn has_rival(stored: &Object, conditional: &Object) -> bool {
    let is_own = |dot: Dot| conditional.siblings.iter().any(|own| own.dot.actor == dot.actor);
    stored.vector.dots().any(|dot| !conditional.vector.covers(dot) && !is_own(dot))
}

/// The tombstone of a delete without a context: it erases what a read returned, and whatever
/// else every correct clock would date before the call.
pub fn delete_all(seen: &Object, wall: Stamp, max_clock_offset: Duration) -> Object {
    let mut tombstone = seen.history().erased(wall);
    tombstone.deleted_before = tombstone.deleted_before.max(wall.minus(max_clock_offset));
    tombstone
}

/// Whether a Put may return the object's context. It may not if that would let the caller
/// overwrite a live sibling that it neither wrote nor is shown.
pub fn caller_knows_all(object: &Object, written: Option<Dot>, rules: &Rules, now: Stamp) -> bool {
    let own = written.and_then(|dot| object.sibling(dot));
    rules
        .visible(object, now)
        .all(|it| own.is_some_and(|own| it.dot == own.dot || it.is_repeat_of(own)))
}

/// Whether a replica that has merged a write knows of a version, or of a removal, that its
/// coordinator did not.
pub fn knows_more(merged: &Object, copy: &Object) -> bool {
    !copy.vector.descends(&merged.vector) || copy.siblings.iter().any(|it| merged.removes(it.dot))
}
