//! The property chain, and what changes to it do to expiry.

use std::time::Duration;

use kv_core::Stamp;
use kv_core::base::quorum::Quorum;
use kv_core::policy::catalog::{Catalog, Change, Edit};
use kv_core::policy::props::{self, OFF, Props, Source};
use kv_core::records::object::Stamps;
use proptest::option;
use proptest::prelude::*;

fn seconds(count: i64) -> Stamp {
    Stamp(count * 1_000_000)
}

fn props() -> impl Strategy<Value = Props> {
    let ttl = || option::of(prop_oneof![Just(OFF), (1..40u64).prop_map(Duration::from_secs)]);
    let flag = || option::of(any::<bool>());
    let all =
        (ttl(), ttl(), flag(), flag(), flag(), option::of((1..=3u32).prop_map(Quorum::Count)));
    all.prop_map(
        |(
            sweeper_object_ttl,
            backend_object_ttl,
            aae_tree_exclude,
            allow_mult,
            last_write_wins,
            w,
        )| Props {
            sweeper_object_ttl,
            backend_object_ttl,
            aae_tree_exclude,
            allow_mult,
            last_write_wins,
            w,
            ..Props::default()
        },
    )
}

pub fn change() -> impl Strategy<Value = Change> {
    let reset = prop::sample::subsequence(props::NAMES, 0..props::NAMES.len());
    let edit = prop_oneof![
        4 => props().prop_map(|set| Edit::Update { set, reset: Vec::new() }),
        2 => reset.prop_map(|names| Edit::Update { set: Props::default(), reset: names.into_iter().map(Into::into).collect() }),
        1 => Just(Edit::Drop),
    ];
    (option::of("[ab]"), edit).prop_map(|(bucket, edit)| Change {
        bucket_type: "default".to_owned(),
        bucket,
        edit,
    })
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn resolution_follows_the_chain_and_leaves_no_contradiction(
        of_type in props().prop_filter("valid", |props| props.validate_as_type().is_ok()),
        of_bucket in props().prop_filter("valid", |props| props.validate(3).is_ok()),
    ) {
        let (effective, sources) = props::resolve(&of_type, &of_bucket);
        prop_assert_eq!(Props::from(&effective).validate_as_type(), Ok(()));
        let json = |props: &Props| serde_json::to_value(props).unwrap();
        let built_in = Props::from(&props::resolve(&Props::default(), &Props::default()).0);
        let chain = [(Source::Bucket, json(&of_bucket)), (Source::Type, json(&of_type)), (Source::BuiltIn, json(&built_in))];
        for &name in props::NAMES {
            let (source, inherited) = chain.iter().find_map(|(source, level)| Some((*source, level.get(name)?))).unwrap();
            let is_inherited = json(&Props::from(&effective))[name] == *inherited;
            prop_assert_eq!(sources[name], if is_inherited { source } else { Source::Implied }, "{}", name);
            prop_assert!(is_inherited || !["w", "allow_mult"].contains(&name));
        }
        let own_ttl = of_bucket.sweeper_object_ttl.max(of_bucket.backend_object_ttl).filter(|&ttl| ttl != OFF);
        prop_assert!(own_ttl.is_none() || effective.ttl() == own_ttl);
    }

    #[test]
    fn an_update_changes_only_what_it_sets(before in props(), set in props()) {
        let mut after = before.clone();
        after.update(&set, &[]).unwrap();
        let [before, set, after] = [before, set, after].map(|props| serde_json::to_value(props).unwrap());
        for &name in props::NAMES {
            prop_assert_eq!(after.get(name), set.get(name).or(before.get(name)));
        }
    }

    /// An object is dead exactly if its bucket was dropped, or if it outlived a TTL in force.
    #[test]
    fn no_change_revives_anything_or_kills_what_no_rule_did(
        changes in prop::collection::vec(change(), 0..12),
        written in 0..130i64,
        age in 0..40i64,
        bucket in "[abc]",
    ) {
        let stamps = Stamps { written_at: seconds(written).next(), last_modified: seconds(written - age).next(), touched_at: None };
        let (mut catalog, mut is_dead) = (Catalog::default(), false);
        for (step, change) in (1..).zip(&changes) {
            let (at, rules) = (seconds(10 * step), catalog.rules("default", Some(&bucket)).unwrap().clone());
            let Ok(next) = catalog.changed(change, at) else { continue };
            catalog = next;
            let is_dropped = change.edit == Edit::Drop && change.bucket.as_ref().is_none_or(|name| *name == bucket);
            let has_outlived = |ttl: Option<Duration>| ttl.is_some_and(|ttl| stamps.last_modified.plus(ttl) <= at);
            let expiry = &catalog.rules("default", Some(&bucket)).unwrap().expiry;
            if stamps.written_at < at {
                is_dead |= is_dropped || has_outlived(rules.expiry.ttl) || has_outlived(expiry.ttl);
                prop_assert_eq!(expiry.is_dead(stamps, at), is_dead);
            } else {
                prop_assert!(!expiry.is_gone(stamps, at), "a view destroyed what was written after it");
            }
        }
    }
}
