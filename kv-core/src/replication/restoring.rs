//! What becomes of a record on its way into a backup, and out of one into a running cluster.
//!
//! Restored values are new writes, or the drop that they are to undo would hide them. They keep
//! their dates, and say when they were first written, which is what a purge goes by.
//!
//! Invariant: a restore replaces no value that is later than those which it brings.

use crate::policy::expiry::Agreed;
use crate::replication::replica::{self, Replica};
use crate::replication::write::{Condition, Put, Restored};
use crate::{Address, Object, Result, Rules, Sibling, Stamp};

/// What a backup is to hold of a stored record: nothing that is dead by agreement.
pub fn to_back_up(
    stored: Object,
    address: &Address,
    rules: &Rules,
    agreed: Agreed,
) -> Result<Option<Object>> {
    let object = replica::expire(&stored, address, rules, agreed.time)?.unwrap_or(stored);
    let is_over = rules.is_dropped(&object)
        || (object.is_tombstone()
            && (object.purged_at.is_some() || rules.is_spent(&object, agreed)));
    Ok((!is_over).then_some(object))
}

/// For values that go to another bucket, which would keep them for longer than their own does.
pub fn keep_deadlines(values: &mut [Sibling], from: &Rules, to: &Rules) {
    let ttl = from.expiry.ttl.filter(|ttl| to.expiry.ttl.is_none_or(|longer| *ttl < longer));
    for value in values.iter_mut().filter(|it| it.pins.is_empty()) {
        value.ttl = value.ttl.into_iter().chain(ttl).min();
    }
}

fn is_same(live: &Sibling, old: &Sibling) -> bool {
    (live.first_written(), live.value_bytes) == (old.first_written(), old.value_bytes)
}

/// The Puts that bring back a key's values, given the heads of a majority of its primaries or more.
pub fn puts(
    values: &[Sibling],
    (heads, majority): (&[Replica], usize),
    rules: &Rules,
    now: Stamp,
    last_purge: u64,
) -> Vec<Put> {
    let current = &Replica::merged(heads.iter()).object;
    let is_restored = |live: &Sibling| values.iter().any(|old| is_same(live, old));
    let written = values.iter().map(|old| old.first_written()).max();
    let renewed = values.iter().map(|old| old.stamps.renewed_at()).max();
    let is_later = |live: &Sibling| {
        Some(live.first_written()) >= written || Some(live.stamps.renewed_at()) > renewed
    };
    let shown = Vec::from_iter(rules.visible(current, now));
    if shown.iter().any(|live| !is_restored(live) && is_later(live)) {
        return Vec::new();
    }
    let stays =
        |version: &Sibling| is_restored(version) && shown.iter().any(|it| it.dot == version.dot);
    let context = current.erased_but(stays, Stamp::MIN);
    // A head brings no values, so the coordinator is only told which versions there are.
    let mut seen = current.clone();
    seen.hollow_out(None, |_| true);
    let put = |old: &Sibling| Put {
        body: old.body.clone().unwrap_or_default(),
        value_bytes: old.value_bytes,
        context: context.clone(),
        ttl: old.ttl,
        last_modified: Some(old.stamps.renewed_at()),
        expires_at: None,
        condition: Condition::None,
        seen: seen.clone(),
        kept_date: None,
        restored: Some(Restored {
            first_written: old.first_written(),
            last_purge,
            is_from_a_backup: true,
        }),
    };
    // An attempt that failed may have left a value on too few.
    let is_safe = |live: &Sibling| {
        heads.iter().filter(|it| it.object.sibling(live.dot).is_some()).count() >= majority
    };
    let mut lacking = Vec::from_iter(
        values.iter().filter(|old| !shown.iter().any(|live| is_same(live, old) && is_safe(live))),
    );
    // Without `allow_mult`, the last one stays.
    lacking.sort_by_key(|old| old.stamps.renewed_at());
    lacking.into_iter().map(put).collect()
}
