//! A catalog that is edited a bucket at a time is what its records say.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use kv_core::Stamp;
use kv_core::policy::bucket_type::BucketType;
use kv_core::policy::catalog::{Catalog, Change, Edit};
use kv_core::policy::props::Props;
use kv_core::policy::scope::Scope;
use proptest::prelude::*;

const TYPE: &str = "default";
const BUCKETS: [&str; 6] = ["a", "b", "c", "d", "e", "f"];

fn changes() -> impl Strategy<Value = Vec<Change>> {
    let set = |set| Edit::Update { set, reset: Vec::new() };
    let ttl = |days: u64| Some(Duration::from_secs(days * 86_400));
    let edit = prop_oneof![
        Just(Edit::Drop),
        (0..3u64)
            .prop_map(move |days| set(Props { backend_object_ttl: ttl(days), ..Props::default() })),
        any::<bool>().prop_map(move |sync| set(Props { sync: Some(sync), ..Props::default() })),
        Just(Edit::Update { set: Props::default(), reset: vec!["sync".to_owned()] }),
    ];
    let change = |(bucket, edit): (Option<&str>, _)| Change {
        bucket_type: TYPE.to_owned(),
        bucket: bucket.map(str::to_owned),
        edit,
    };
    let bucket = prop::option::weighted(0.85, prop::sample::select(&BUCKETS[..]));
    prop::collection::vec((bucket, edit).prop_map(change), 0..12)
}

fn after(catalog: &Catalog, changes: &[Change], first_second: i64) -> Catalog {
    (first_second..).zip(changes).fold(catalog.clone(), |catalog, (second, change)| {
        catalog.changed(change, Stamp(second * 1_000_000)).unwrap()
    })
}

/// Built again from its record, so that it shares nothing.
fn rebuilt(catalog: &Catalog) -> Catalog {
    let record = catalog.bucket_type(TYPE).unwrap().record.clone();
    let types = [(TYPE.to_owned(), Arc::new(BucketType::from(record)))].into();
    Catalog { types, ..Catalog::default() }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn what_two_catalogs_share_hides_no_difference(
        first in changes(),
        then in changes(),
        instead in prop::option::of(changes()),
    ) {
        let old = after(&Catalog::default(), &first, 1_000_000);
        let new = after(&old, &then, 2_000_000);
        let old = after(&old, &instead.unwrap_or_default(), 3_000_000);
        let (old_apart, new_apart) = (rebuilt(&old), rebuilt(&new));
        prop_assert!(new.differences(&new_apart).is_empty());
        prop_assert_eq!(old.differences(&new), old_apart.differences(&new_apart));
        let (old, new) = (old.bucket_type(TYPE).unwrap(), new.bucket_type(TYPE).unwrap());
        prop_assert_eq!(old.shares_rules_with(new), old.digest() == new.digest());
    }

    #[test]
    fn each_bucket_of_a_scope_is_in_one_part_with_its_like(
        changes in changes(),
        named in prop::sample::subsequence(&BUCKETS[..], 0..=6),
        are_left_out: bool,
    ) {
        let catalog = after(&Catalog::default(), &changes, 1_000_000);
        let named = BTreeSet::from_iter(named.into_iter().map(str::to_owned));
        let scope = match are_left_out {
            true => Scope { except: named, ..Scope::new(TYPE, None) },
            false => Scope::of_each(TYPE, named),
        };
        let parts = catalog.parts_by(&scope, |of, bucket| of.rules(bucket).expiry.ttl).unwrap();
        prop_assert!(parts.len() <= 3);
        for bucket in BUCKETS {
            let holding = parts.iter().filter(|part| part.has(bucket));
            let ttls = Vec::from_iter(holding.map(|part| catalog.rules_in(part).unwrap().expiry.ttl));
            let own = catalog.rules(TYPE, Some(bucket)).unwrap().expiry.ttl;
            prop_assert_eq!(ttls, Vec::from_iter(scope.has(bucket).then_some(own)));
        }
    }
}

#[test]
fn a_deleted_type_frees_its_place() {
    let edit = |catalog: &Catalog, name: usize, edit| {
        catalog.changed(&Change { bucket_type: name.to_string(), bucket: None, edit }, Stamp(1))
    };
    let create = |catalog: &Catalog, name| edit(catalog, name, Edit::Create(Props::default()));
    let names = 1..kv_core::base::limits::TYPES;
    let full = names.fold(Catalog::default(), |so_far, name| create(&so_far, name).unwrap());
    assert!(create(&full, 0).is_err());
    let full_again = create(&edit(&full, 1, Edit::Delete).unwrap(), 0).unwrap();
    assert!(create(&full_again, 1).is_err());
}
