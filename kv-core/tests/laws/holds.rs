//! Holds in two clusters that hear of each other late, and the index over them.

use std::collections::BTreeSet;
use std::time::Duration;

use kv_core::policy::catalog::{Catalog, Change, Edit};
use kv_core::policy::filter::Filter;
use kv_core::policy::holds::{Hold, HoldEdit};
use kv_core::policy::scope::Scope;
use kv_core::records::content::Content;
use kv_core::records::index::{IndexEntry, Term};
use kv_core::records::object::Stamps;
use kv_core::records::pins::HoldId;
use kv_core::replication::departures::Watch;
use kv_core::{Address, Sibling, Stamp};
use proptest::option::{self, weighted};
use proptest::prelude::*;

const TYPE: &str = "default";
const KEY: &str = "[aé]{1,3}";

fn edited(catalog: &Catalog, edit: HoldEdit, at: i64) -> Option<Catalog> {
    let change = Change { bucket_type: TYPE.to_owned(), bucket: None, edit: Edit::Hold(edit) };
    catalog.changed(&change, Stamp(at)).ok()
}

fn placing(name: usize, origin: usize, filter: Filter) -> HoldEdit {
    let id = HoldId { origin: origin as u64, ..HoldId::default() };
    HoldEdit::Place(Box::new(Hold {
        id,
        name: name.to_string(),
        filter: filter.into(),
        ..Hold::default()
    }))
}

fn entry(term: i64) -> IndexEntry {
    IndexEntry { name: "i".to_owned(), term: Term::Number(term) }
}

fn filter() -> impl Strategy<Value = Filter> {
    let keys = prop::collection::btree_set(KEY, 0..2);
    let bounds = (weighted(0.3, KEY), weighted(0.4, KEY), weighted(0.4, KEY));
    (option::of("[bc]"), bounds, keys, weighted(0.4, 0..3i64), weighted(0.3, 3..5i64)).prop_map(
        |(bucket, (key_prefix, start_key, end_key), listed_keys, term, more)| Filter {
            key_prefix,
            start_key,
            end_key,
            listed_keys,
            index: term.map(entry),
            more_terms: term.and(more).map(Term::Number).into_iter().collect(),
            ..Filter::over(Scope::new(TYPE, bucket.as_deref()))
        },
    )
}

fn standing(catalog: &Catalog) -> BTreeSet<HoldId> {
    catalog.holds().filter(|hold| hold.stands()).map(|hold| hold.id).collect()
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn the_index_finds_exactly_the_holds_whose_filters_match(
        filters in prop::collection::vec(filter(), 0..12),
        key in KEY,
        terms in prop::collection::btree_set(0..5i64, 0..3),
    ) {
        let add = |so_far: Catalog, (name, filter)| edited(&so_far, placing(name, 0, filter), 1).unwrap();
        let catalog = filters.into_iter().enumerate().fold(Catalog::default(), add);
        let (address, indexes) = (Address::new(TYPE, "b", &key).unwrap(), BTreeSet::from_iter(terms.into_iter().map(entry)));
        let matches = |it: &Filter| it.scope.has("b") && it.has_key(&key) && it.has_any_of(&indexes);
        let expected = BTreeSet::from_iter(catalog.holds().filter(|hold| matches(&hold.filter)).map(|hold| hold.id));
        let value = Sibling { body: Some(Content { indexes, ..Content::default() }.encode()), ..Sibling::default() };
        let holds = &catalog.rules_at(&address).unwrap().holds;
        prop_assert!(expected.is_empty() || holds.may_cover(&address));
        prop_assert_eq!(BTreeSet::from_iter(holds.covering(&address, &value).unwrap().iter().map(|hold| hold.id)), expected);
    }

    #[test]
    fn a_pin_is_void_only_after_a_release_and_peers_end_with_the_same_holds(
        steps in prop::collection::vec((0..2usize, 0..4u8, 0..3usize, 0..50i64), 0..30),
    ) {
        let adopt = |ours: &Catalog, theirs: &Catalog, at| {
            ours.adopted(TYPE, theirs.bucket_type(TYPE).unwrap(), Stamp(at)).unwrap()
        };
        let (mut clusters, mut placed, mut released) = (<[Catalog; 2]>::default(), BTreeSet::new(), BTreeSet::new());
        for (own, what, name, at) in steps {
            let catalog = clusters[own].clone();
            let settle = catalog.holds().nth(name).map(|it| HoldEdit::Settle { hold: it.id, since: it.since });
            let next = match what {
                0 => edited(&catalog, placing(name, own, Filter::over(Scope::new(TYPE, None))), at),
                1 => edited(&catalog, HoldEdit::Release(name.to_string()), at),
                2 => settle.and_then(|edit| edited(&catalog, edit, at)),
                _ => Some(adopt(&catalog, &clusters[1 - own], at)),
            };
            clusters[own] = next.unwrap_or(catalog.clone());
            placed.extend(standing(&clusters[own]));
            released.extend((&standing(&catalog) - &standing(&clusters[own])).into_iter().filter(|_| what == 1));
            for (cluster, &id) in clusters.iter().flat_map(|it| placed.iter().map(move |id| (it, id))) {
                prop_assert!(released.contains(&id) || cluster.rules(TYPE, None).unwrap().holds.stood(id, Stamp::MAX));
            }
        }
        let first = adopt(&clusters[0], &clusters[1], 60);
        let second = adopt(&clusters[1], &first, 60);
        prop_assert_eq!((standing(&first), first.digests()), (&placed - &released, second.digests()));
    }
}

#[test]
fn an_heir_gets_a_watch_on_what_has_outlived_a_released_hold() {
    let hold = placing(0, 1, Filter::over(Scope::new(TYPE, None)));
    let held = edited(&Catalog::default(), hold, 1).unwrap();
    let released = edited(&held, HoldEdit::Release("0".to_owned()), 2).unwrap();
    let mut version = Sibling {
        stamps: Stamps::at(Stamp(0)),
        ttl: Some(Duration::from_micros(10)),
        ..Sibling::default()
    };
    version.pins.holds.extend(standing(&held));
    let watch = Watch { address: String::new(), version, metadata: [].into(), left: None };
    let due = |catalog: &Catalog, now| {
        let rules = catalog.rules(TYPE, None).unwrap();
        watch.clone().for_an_heir(rules, Stamp(now))?.due_at(rules)
    };
    assert_eq!(
        [due(&held, 20), due(&released, 5), due(&released, 20)],
        [None, None, Some(Stamp(20))]
    );
}
