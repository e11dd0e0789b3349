//! The invariant of `storage.erase_within`: a machine that has served on a sound disk for that
//! long holds nothing that has been dead for that long, whatever the network and the others do.
//!
//! What was deleted or overwritten is known from [`crate::remains`]. A value that dies in its record
//! is looked for, unless only a sweep can remove it, since that needs other members.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use ebb_tests::faults::machines::NAMES;
use kv_core::layout::keys;
use kv_core::policy::props::OFF;
use kv_core::records::encoding::decode_head;
use kv_core::records::vector::Dot;
use kv_core::{Result, Sibling, Stamp, View};
use kv_store::Family;

use crate::machines::{Machine, Park, store_path};
use crate::remains::RECORDS;
use crate::tables::Tables;
use crate::trace::{TRACE, now};

const LOOK: Duration = Duration::from_millis(500);
const LOOKS_PER_SEARCH: u32 = 4;

/// Each with when it was first found dead.
type Values = BTreeMap<(Family, Bytes, Dot), Stamp>;

pub async fn watch(park: Park) {
    let mut dead = vec![Values::new(); NAMES.len()];
    for look in 0u32.. {
        tokio::time::sleep(LOOK).await;
        for (machine, dead) in dead.iter_mut().enumerate() {
            let searches = look.is_multiple_of(LOOKS_PER_SEARCH);
            if let Some(what) = overdue(&mut park.at(machine), dead, searches) {
                TRACE.lock().violations.push(format!("{}: P6: it holds {what}", NAMES[machine]));
            }
        }
    }
}

fn overdue(machine: &mut Machine, dead: &mut Values, searches: bool) -> Option<String> {
    let node = machine.node.clone()?;
    if !machine.drive.is_sound() || node.report().store.is_some_and(|store| !store.is_open) {
        machine.troubled_at = now();
    }
    if let Some(tables) = machine.drive.store(&store_path("vnode")).filter(|_| searches) {
        *dead = dead_values(&tables.read(), &node.view(), dead).unwrap_or_default();
    }
    let is_late = |died: Stamp| now().since(died.max(machine.troubled_at)) > node.deadline().0;
    let describe = |store: &str, family: Family, key: &[u8], died: Stamp| {
        let (key, age) = (key.escape_ascii(), now().since(died));
        is_late(died).then(|| format!("{key} in {store}/{family}, which has been dead for {age:?}"))
    };
    let of_store = |store: &str| {
        let tables = machine.drive.store(&store_path(store))?;
        let tables = tables.read();
        let ((family, key), died) = tables.remains.oldest()?;
        describe(store, family, key, *died)
    };
    let mut values = dead.iter().filter(|(_, died)| is_late(**died));
    let value = values.find_map(|((family, key, _), died)| describe("vnode", family, key, *died));
    value.or_else(|| ["vnode", "aae"].into_iter().find_map(of_store))
}

fn dead_values(tables: &Tables, view: &View, known: &Values) -> Result<Values> {
    let (mut dead, agreed) = (Values::new(), view.times.agreed);
    for family in RECORDS {
        for (key, record) in tables.range(family, &keys::everything()) {
            let is_hint = family == "hints";
            let address = if is_hint { keys::parse_hint(key)?.1 } else { keys::parse_object(key)? };
            let rules = view.catalog.rules_at(&address)?;
            let needs_no_sweep = is_hint || rules.props.backend_object_ttl != OFF;
            let head = decode_head(record)?;
            let is_dead = |sibling: &&Sibling| match needs_no_sweep {
                _ if !sibling.pins.is_empty() => false,
                _ if rules.may_come_to_be_pinned(address.bucket(), &head) => false,
                true => rules.is_gone(sibling, agreed),
                false => sibling.is_past_own_ttl(agreed) || rules.expiry.is_cut(sibling.stamps),
            };
            for sibling in head.siblings.iter().filter(is_dead) {
                let value = (family, key.clone(), sibling.dot);
                dead.insert(value.clone(), known.get(&value).copied().unwrap_or_else(now));
            }
        }
    }
    Ok(dead)
}
