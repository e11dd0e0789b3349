//! How replicas are compared: by the siblings that they hold, as the trees do. A tombstone
//! against nothing is no difference, so reaping never causes repair.

use crate::replication::replica::Replica;
use crate::{Object, Rules, Stamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    Nothing,
    /// It holds a sibling that was erased or is dead. A head settles that, and it is no repair.
    Erasure,
    /// It lacks a sibling that should be there, or a Touch of one.
    Repair,
}

/// What every primary should hold.
pub fn target<'a>(
    copies: impl Iterator<Item = &'a Replica> + Clone,
    rules: &Rules,
    agreed: Stamp,
) -> Replica {
    let mut merged = Replica::merged(copies);
    rules.shed(&mut merged.object, agreed);
    merged
}

pub fn need(held: &Object, target: &Object) -> Need {
    if target.ahead_of(held).next().is_some() {
        Need::Repair
    } else if held.ahead_of(target).next().is_some() {
        Need::Erasure
    } else {
        Need::Nothing
    }
}

/// Whether the replicas hold the same siblings. If they do, the dead ones are the sweeper's.
pub fn agree<'a>(mut held: impl Iterator<Item = &'a Object>) -> bool {
    held.next().is_none_or(|first| held.all(|other| need(other, first) == Need::Nothing))
}
