//! What a store does with a copy from elsewhere: replication, repair, handoff, refill or erasure.
//!
//! 1. Merge it, pin what is held, and shed what is dead by agreement.
//! 2. A primary refuses it if it would add a sibling that may have been deleted and forgotten
//!    meanwhile, or pinned. A fallback leaves such a sibling hollow.
//!
//! Invariant: no stamp changes, and nothing that a reaped tombstone covered gets back in.

use crate::policy::expiry::Agreed;
use crate::replication::reap::Fence;
use crate::{Address, Object, Reason, Result, Rules, Sibling, Stamp, ensure};

/// An object in flight.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Replica {
    pub object: Object,
    /// The source primary's clock just before it read the object. A fallback takes no part in
    /// reaps, so its clock proves nothing and it gives [`Stamp::MIN`].
    pub read_at: Stamp,
}

impl Replica {
    /// A tombstone adds no sibling, so it needs no proof of age.
    pub fn unproven(object: Object) -> Self {
        Self { object, read_at: Stamp::MIN }
    }

    /// Merges copies. The result is as fresh as its least fresh sibling.
    pub fn merged<'a>(copies: impl Iterator<Item = &'a Self> + Clone) -> Self {
        let mut object = Object::default();
        copies.clone().for_each(|copy| object.merge(&copy.object));
        let last_read = |dot| {
            let holders = copies.clone().filter(|copy| copy.object.sibling(dot).is_some());
            holders.map(|copy| copy.read_at).max().unwrap_or_default()
        };
        let read_at = object.siblings.iter().map(|sibling| last_read(sibling.dot)).min();
        Self { read_at: read_at.unwrap_or_default(), object }
    }
}

/// What protects a store from late copies.
#[derive(Clone, Copy, Debug)]
pub enum Guard {
    Primary {
        reaped: Fence,
        spread: Fence,
    },
    /// A fallback has promised to hold no sibling written at or before this.
    Fallback {
        closed: Stamp,
    },
}

/// The record to store after a copy arrives, or `None` if it stays as it is.
pub fn accept(
    stored: Option<&Object>,
    copy: &Replica,
    guard: Guard,
    address: &Address,
    rules: &Rules,
    agreed: Agreed,
) -> Result<Option<Object>> {
    let nothing = Object::default();
    let before = stored.unwrap_or(&nothing);
    let mut after = if rules.expiry.is_dropped(copy.object.stamps) {
        before.clone()
    } else {
        rules.as_base(before.clone())
    };
    after.merge(&copy.object);
    rules.pin(address, &mut after)?;
    check_pins_are_known(&after, before, copy, guard, address, rules)?;
    rules.shed(&mut after, agreed.time);
    match guard {
        Guard::Primary { reaped, spread } => {
            for gained in after.beyond(before) {
                let refuses = |fence: Fence| fence.refuses(copy.read_at, gained.stamps.written_at);
                let may_outlive_its_successor = gained.stamps.touched_at.is_some()
                    || !gained.pins.is_empty()
                    || gained.stamps.written_at < rules.expiry.spared_before();
                let is_stale = refuses(reaped) || (may_outlive_its_successor && refuses(spread));
                ensure!(
                    !is_stale,
                    StaleCopy,
                    "the copy is older than a reap that may have removed it"
                );
                ensure!(
                    gained.body.is_some(),
                    MissingValue,
                    "the copy lacks a value that the store needs"
                );
            }
        }
        Guard::Fallback { closed } => {
            let is_late = |s: &Sibling| s.stamps.written_at <= closed;
            // It counts towards the write's quorum, so it must keep the value that was written.
            let is_written = |s: &Sibling| {
                s.body.is_some() && s.stamps.written_at == copy.object.stamps.written_at
            };
            let loses_the_write = after.beyond(before).any(|s| is_written(s) && is_late(s));
            ensure!(!loses_the_write, TooLate, "the write took too long to reach a fallback");
            after.hollow_out(None, |s| {
                before.sibling(s.dot).is_none() && (is_late(s) || s.body.is_none())
            });
        }
    }
    // No reap takes a dropped tombstone, and the drop's compaction may be over.
    let dead_on_arrival = rules.is_dropped(&after)
        || (stored.is_none() && !copy.object.is_tombstone() && rules.is_spent(&after, agreed));
    Ok((after != *before && !dead_on_arrival).then_some(after))
}

fn check_pins_are_known(
    after: &Object,
    before: &Object,
    Replica { object, read_at }: &Replica,
    guard: Guard,
    address: &Address,
    rules: &Rules,
) -> Result<()> {
    // A write's copy is made as it is dated. A hint's hollows are no reason to give its value up.
    let made_at = object.stamps.written_at.max(object.stamps.renewed_at()).max(*read_at);
    let (reason, count) = match guard {
        Guard::Primary { .. } => (Reason::StaleCopy, after.siblings.len()),
        Guard::Fallback { .. } => (Reason::TooLate, usize::MAX),
    };
    for new in after.versions().take(count).filter(|it| before.sibling(it.dot).is_none()) {
        if rules.may_lack_a_pin(address, new, made_at)? {
            return Err(reason.because("the copy is older than a hold that may cover it"));
        }
    }
    Ok(())
}

/// The record to store when a job names a key: the store itself tests what is held and what is dead.
pub fn expire(
    stored: &Object,
    address: &Address,
    rules: &Rules,
    agreed: Stamp,
) -> Result<Option<Object>> {
    let mut after = stored.clone();
    rules.pin(address, &mut after)?;
    rules.shed(&mut after, agreed);
    Ok((after.siblings != stored.siblings).then_some(after))
}

/// What a hint is to merge, if the key's primaries have removed one of its values. A write that
/// only one of them has may yet be lost with that disk, and so takes nothing from a hint.
pub fn outdating<'a>(hint: &Object, primaries: &'a [Object]) -> Option<&'a Object> {
    let outdates = |head: &Object| {
        let mut lost = hint.siblings.iter().filter(|sibling| head.takes_away(sibling)).peekable();
        let witnesses = |sibling| primaries.iter().filter(|head| head.takes_away(sibling)).count();
        lost.peek().is_some() && (head.is_tombstone() || lost.all(|it| witnesses(it) > 1))
    };
    primaries.iter().find(|head| outdates(head))
}
