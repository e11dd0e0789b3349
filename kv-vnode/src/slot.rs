//! Where a record is kept, and what is kept there.

use kv_core::layout::keys;
use kv_core::records::vector::Actor;
use kv_core::{Address, Name, Object, Result, View};
use kv_store::Family;

use crate::schema::{EXPIRING, HINTS, MAIN};

/// A place for a record: a replica, or a hint for another member.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Slot {
    pub address: Address,
    pub hint_for: Option<Name>,
}

impl Slot {
    pub fn parse(address: &str, hint_for: Option<&str>) -> Result<Self> {
        Ok(Self { address: Address::from_joined(address)?, hint_for: hint_for.map(Name::from) })
    }

    /// From a key that was read in these families.
    pub fn of_key(families: &[Family], key: &[u8]) -> Result<Self> {
        if families != [HINTS] {
            return Ok(Self { address: keys::parse_object(key)?, hint_for: None });
        }
        keys::parse_hint(key)
            .map(|(member, address)| Self { address, hint_for: Some(member.into()) })
    }

    pub fn key(&self, view: &View) -> Vec<u8> {
        match &self.hint_for {
            Some(member) => keys::hint(member, &self.address),
            None => keys::object(&self.address, view.ring().partition(&self.address)),
        }
    }

    /// Where it may be, the family that it would be written to first.
    pub fn families(&self, view: &View) -> Result<&'static [Family]> {
        let expires = !view.catalog.rules_at(&self.address)?.props.backend_object_ttl.is_zero();
        Ok(match (&self.hint_for, expires) {
            (Some(_), _) => &[HINTS],
            (None, true) => &[EXPIRING, MAIN],
            (None, false) => &[MAIN, EXPIRING],
        })
    }
}

#[derive(Clone, Debug)]
pub struct Record {
    pub object: Object,
    pub actor: Option<Actor>,
    pub family: Family,
}
