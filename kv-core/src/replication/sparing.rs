//! How writes pass over what is held.
//!
//! A merge removes a held version like any other, so that a replica which missed a Delete cannot
//! bring the value back under a later hold. The holds are kept where a removal is made instead.
//!
//! Invariant: where a hold may apply, a version is removed only by one who has seen it, unheld.

use crate::{Address, Object, Reason, Result, Rules, Sibling, ensure};

/// Refuses a client's write that would take a held version out of `known`.
pub fn check_spares(removal: &Object, known: &Object, rules: &Rules) -> Result<()> {
    let is_lost = |version: &&Sibling| rules.is_held(version) && removal.takes_away(version);
    let lost = Vec::from_iter(known.versions().filter(is_lost));
    if lost.is_empty() {
        return Ok(());
    }
    let holds = match &rules.hold_names(lost)[..] {
        [] => "a hold that is being placed".to_owned(),
        [only] => format!("the hold {only:?}"),
        [first, others @ ..] => format!("the hold {first:?} and {} more", others.len()),
    };
    Err(Reason::Held.because(format!(
        "the key's value is under {holds}, and cannot be deleted or replaced before its release"
    )))
}

/// Refuses a context that reaches beyond what is known. The gateway then reads the other replicas.
pub fn check_inspected(
    context: &Object,
    known: &Object,
    address: &Address,
    rules: &Rules,
) -> Result<()> {
    ensure!(
        known.vector.descends(&context.vector) || !rules.holds.may_cover(address),
        MissingValue,
        "the context covers a value that may be held"
    );
    Ok(())
}

/// What one store is to merge of an erase's tombstone, and the held versions that this passes over.
pub fn spare(
    mut tombstone: Object,
    is_purge: bool,
    stored: &Object,
    address: &Address,
    rules: &Rules,
) -> Result<(Object, Vec<Sibling>)> {
    if !rules.holds.may_cover(address) && !stored.is_pinned() {
        return Ok((tombstone, Vec::new()));
    }
    let mut spared = stored.clone();
    rules.pin(address, &mut spared)?;
    spared.retain(|version| rules.is_held(version));
    tombstone.narrow_to(stored);
    let mut held = Vec::new();
    for version in spared.versions_mut().filter(|version| tombstone.removes(version.dot)) {
        version.pins.awaits_purge |= is_purge;
        held.push(version.clone());
    }
    spared.retain(|version| tombstone.removes(version.dot));
    spared.hollow_out(None, |_| true);
    tombstone.hollows.extend(spared.hollows);
    tombstone.hollows.sort_by_key(|hollow| hollow.sibling.dot);
    Ok((tombstone, held))
}
