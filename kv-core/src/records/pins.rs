//! What a version carries of the holds on it. A head has no terms, so it could not tell otherwise.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::Stamp;

/// Names a hold in every cluster.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct HoldId {
    /// It rises with each hold that one cluster places in one type.
    pub placed_at: Stamp,
    /// A digest of that cluster's id.
    pub origin: u64,
}

/// They merge by union. No expiry and no drop destroys a version that has any.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pins {
    /// A released hold stays here until a store next writes the record.
    pub holds: BTreeSet<HoldId>,
    /// A purge has passed over it, so it is dead as soon as it is not held.
    pub awaits_purge: bool,
}

impl Pins {
    pub fn is_empty(&self) -> bool {
        self.holds.is_empty() && !self.awaits_purge
    }

    pub(crate) fn join(&mut self, other: &Self) {
        self.holds.extend(&other.holds);
        self.awaits_purge |= other.awaits_purge;
    }
}
