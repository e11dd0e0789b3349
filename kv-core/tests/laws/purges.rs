//! A purge's hashes take what its filter would have, and a prune spares what is needed.

use std::collections::BTreeSet;
use std::sync::Arc;

use kv_core::cluster::backup::{Known, Register};
use kv_core::cluster::job::{JobSpec, Task};
use kv_core::cluster::pruning::{put_in_order, to_prune};
use kv_core::cluster::purges::Purges;
use kv_core::cluster::rewind::Rewound;
use kv_core::control::{BackupChange, Command};
use kv_core::policy::filter::Filter;
use kv_core::policy::scope::Scope;
use kv_core::records::index::{IndexEntry, Term};
use kv_core::{Address, Stamp};
use proptest::collection::{btree_set, vec};
use proptest::option;
use proptest::prelude::*;

use crate::receipts::{KEY, apply, formed, has_name, named};

const START: Stamp = Stamp(6);

/// Of few letters, so that they often share a prefix; two of them share a first byte.
fn key() -> impl Strategy<Value = String> {
    vec(proptest::sample::select(vec!['a', 'b', 'é', 'ê']), 1..4).prop_map(String::from_iter)
}

fn entry() -> impl Strategy<Value = IndexEntry> {
    (0..2i64, 0..2i64, any::<bool>()).prop_map(|(name, term, is_text)| IndexEntry {
        name: name.to_string(),
        term: if is_text { Term::Text(term.to_string()) } else { Term::Number(term) },
    })
}

fn filter() -> impl Strategy<Value = Filter> {
    let sometimes = || option::weighted(0.3, key());
    let lists = (option::weighted(0.3, btree_set(key(), 1..9)), option::weighted(0.3, entry()));
    let scope = option::of(proptest::sample::select(vec!["b", "c"]));
    ([sometimes(), sometimes(), sometimes()], lists, scope, option::weighted(0.3, 0..8i64))
        .prop_map(|([key_prefix, start_key, end_key], (keys, index), bucket, before)| Filter {
            key_prefix,
            start_key,
            end_key,
            listed_keys: keys.unwrap_or_default(),
            index,
            modified_before: before.map(Stamp),
            ..Filter::over(Scope::new("", bucket))
        })
}

fn recorded(filters: &[Filter]) -> Vec<Arc<kv_core::cluster::purges::Purge>> {
    let mut state = formed();
    apply(&mut state, Command::AdoptKey(KEY));
    for filter in filters {
        let spec = JobSpec::new(Task::Erase { purge: true }, filter.clone(), START);
        let job = apply(&mut state, Command::StartJob(spec.into()));
        for _ in 0..2 {
            apply(
                &mut state,
                Command::ChangeBackups(BackupChange::Record { job, has_met_holds: false }),
            );
        }
    }
    assert_eq!(state.register.purges, filters.len() as u64);
    state.purges_from(0)
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn hashes_match_exactly_what_their_filters_do(
        filters in vec(filter(), 1..4),
        values in vec((key(), btree_set(entry(), 0..3), 0..8i64), 20),
    ) {
        let purges = Purges::from_iter(recorded(&filters));
        for (key, entries, date) in values {
            let matches = |it: &Filter| {
                it.scope.has("b") && it.has_key(&key) && it.has_any_of(&entries) && it.times().contains(&Stamp(date))
            };
            let is_taken = purges.have_taken(&Address::new("", "b", &key).unwrap(), &entries, Stamp(date));
            prop_assert_eq!(is_taken, Stamp(date) <= START && filters.iter().any(matches), "{}", key);
        }
    }
}

#[test]
fn a_recorded_purge_names_nobody() {
    let text = serde_json::to_string(&recorded(&[named()])).unwrap();
    let in_hex = String::from_iter("Jo/".bytes().map(|byte| format!("{byte:02x}")));
    assert!(!has_name(&text) && !text.contains(&in_hex), "{text}");
}

fn backup((id, is_whole, began): (&str, bool, i64)) -> Known {
    let place = format!("/all/{id}").parse().unwrap();
    Known { id: id.to_owned(), place, is_whole, began: Stamp(began), ..Known::default() }
}

#[test]
fn a_prune_spares_the_latest_backup_and_the_base_of_any_that_runs() {
    let found = [
        ("a-1", true, 1),
        ("a-2", true, 2),
        ("b-1", false, 3),
        ("b-2", true, 4),
        ("b-3", true, 5),
        ("a-3", false, 6),
    ]
    .map(backup);
    let pruned = |before, running: &str| {
        BTreeSet::from_iter(
            to_prune(&found, Stamp(before), |it| it.id != running).into_iter().map(|it| &*it.id),
        )
    };
    assert_eq!(pruned(9, "a-3"), ["a-1", "b-1", "b-2"].into());
    assert_eq!(pruned(9, ""), ["a-1", "a-2", "a-3", "b-1", "b-2"].into());
    assert_eq!(pruned(2, "a-3"), ["a-1", "b-1"].into());
}

#[test]
fn a_prune_leaves_other_clusters_backups_and_parts_whose_manifest_is_on_other_nodes() {
    let known = [("old-1", true, 1), ("own-1", true, 5), ("own-3", true, 7)].map(backup);
    let register = Register { backups: known.into(), ..Register::default() };
    let found = [
        ("old-1", true, 1),
        ("old-2", true, 2),
        ("sister-1", false, 3),
        ("own-1", false, 5),
        ("own-2", false, 6),
        ("own-3", true, 7),
    ];
    let pruned = register.prunes("own", &found.map(backup), Stamp(4), |_| true);
    assert_eq!(Vec::from_iter(pruned.iter().map(|it| it.name())), ["old-1", "own-2"]);
}

#[test]
fn a_backup_that_is_dated_ahead_does_not_stay_the_latest() {
    let mut found =
        [("a-10", true, 5), ("a-9", true, 99), ("b-1", true, 4), ("a-8", true, 3)].map(backup);
    found[0].rewound = Rewound { version: 10, to: Stamp(5) };
    put_in_order(&mut found);
    assert_eq!(found.map(|it| it.id), ["a-8", "b-1", "a-9", "a-10"]);
}
