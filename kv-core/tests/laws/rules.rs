//! The ring, quorums, the clock guard and the janitor's estimates.

use std::collections::BTreeSet;
use std::time::Duration;

use kv_core::base::quorum::{ReadTally, Votes};
use kv_core::cluster::clock_guard::{Reading, Verdict, agreed_time, judge};
use kv_core::policy::expiry::{Agreed, Cut, Cuts};
use kv_core::policy::garbage::{AFTER_A_CUT, Ledger};
use kv_core::policy::props::Props;
use kv_core::records::object::Stamps;
use kv_core::replication::replica::{Guard, Replica, accept};
use kv_core::{Name, Object, Rules, Sibling, Stamp};
use proptest::prelude::*;

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_ring_is_even_and_puts_no_two_replicas_on_a_node(nodes in 1..10usize, n_val in 1..6u32) {
        let names: Vec<Name> = (0..nodes).map(|node| node.to_string().into()).collect();
        let ring = kv_core::cluster::plan::first_ring(64, names.iter().map(|name| (name, "")));
        for partition in ring.partitions() {
            let (primaries, fallbacks) = (ring.primaries(partition, n_val), ring.fallbacks(partition, n_val));
            prop_assert_eq!(primaries.len(), nodes.min(n_val as usize));
            prop_assert_eq!(primaries.iter().chain(fallbacks).collect::<BTreeSet<_>>().len(), nodes);
        }
        let firsts: Vec<_> = names.iter().map(|name| ring.owned_by(name, 1).len()).collect();
        prop_assert!(firsts.iter().max().unwrap() - firsts.iter().min().unwrap() <= 1);
    }

    #[test]
    fn one_wrong_clock_cannot_move_the_agreed_time_ahead(right in prop::collection::vec(0..100i64, 2..5), wrong: i64) {
        let clocks: Vec<_> = right.iter().chain([&wrong]).copied().map(Stamp).collect();
        let voters = clocks.len();
        prop_assert!(agreed_time(clocks, voters).unwrap() <= Stamp(*right.iter().max().unwrap()));
        prop_assert_eq!(agreed_time(vec![Stamp(wrong)], voters), None);
    }
}

#[test]
fn replicas_are_spread_over_zones() {
    let nodes: Vec<(Name, &str)> = ["a", "a", "b", "b", "c", "c"]
        .iter()
        .enumerate()
        .map(|(node, zone)| (node.to_string().into(), *zone))
        .collect();
    let ring =
        kv_core::cluster::plan::first_ring(64, nodes.iter().map(|(name, zone)| (name, *zone)));
    let zone = |name: &Name| nodes.iter().find(|(own, _)| own == name).unwrap().1;
    assert!(
        ring.partitions().all(|p| ring
            .primaries(p, 3)
            .iter()
            .map(zone)
            .collect::<BTreeSet<_>>()
            .len()
            == 3)
    );
}

#[test]
fn empty_fallbacks_wait_for_the_primary() {
    let mut tally = ReadTally::new(Votes { replicas: 2, primaries: 0 }, true, 1);
    tally.answer(false, false);
    tally.answer(false, false);
    assert!(!tally.is_met());
    tally.answer(true, true);
    assert!(tally.is_met());
}

#[test]
fn a_clock_is_trusted_by_majority_and_a_tie_changes_nothing() {
    use Verdict::*;
    let reading = |seconds: i64, verdict| Reading {
        offset: seconds * 1_000_000,
        uncertainty: Duration::ZERO,
        verdict,
    };
    let (near, far) = (reading(0, Trusted), reading(60, Trusted));
    for (readings, others, before, after) in [
        (vec![], 0, Unverified, Trusted),
        (vec![], 2, Unverified, Unverified),
        (vec![near, far], 2, Unverified, Trusted),
        (vec![far, far], 2, Trusted, Skewed),
        (vec![far], 2, Unverified, Unverified),
        (vec![far], 2, Trusted, Trusted),
        (vec![reading(60, Skewed)], 2, Unverified, Trusted),
        (vec![reading(60, Skewed), reading(60, Skewed)], 2, Skewed, Skewed),
        (vec![reading(0, Skewed), reading(0, Skewed)], 2, Skewed, Trusted),
        (vec![Reading { uncertainty: Duration::from_secs(90), ..far }; 2], 2, Trusted, Trusted),
    ] {
        assert_eq!(
            judge(&readings, others, before, Duration::from_millis(500)),
            after,
            "{readings:?}, {before:?}"
        );
    }
}

#[test]
fn a_ledger_finds_what_has_expired_until_it_is_compacted() {
    let props = Props { backend_object_ttl: Some(Duration::from_secs(100)), ..Props::default() };
    let (rules, at) =
        (Rules::new(&props, &Props::default(), Default::default()), |seconds: i64| {
            Stamp(seconds * 1_000_000)
        });
    let mut ledger = Ledger::default();
    for second in 0..100 {
        ledger.stored(Stamps::at(at(second)), 1000);
        ledger.close_intake();
    }
    let at = |seconds| Agreed { time: at(seconds), spread: at(seconds) };
    assert_eq!(ledger.garbage_bytes(&rules, at(99)), 0);
    assert!((47_000..54_000).contains(&ledger.garbage_bytes(&rules, at(150))));
    ledger.compacted(&ledger.clone(), &rules, at(150));
    assert_eq!(ledger.garbage_bytes(&rules, at(150)), 0);
    assert!((46_000..53_000).contains(&ledger.garbage_bytes(&rules, at(200))));
}

#[test]
fn a_cut_is_garbage_only_where_it_covers_something() {
    let second = |seconds: i64| Stamp(seconds * 1_000_000);
    let garbage = |siblings: &[i64], is_backend: bool, cut: Cut| {
        let (mut ledger, mut record) = (Ledger::of_an_empty_bucket(), Object::default());
        for &at in siblings {
            record.stamps = Stamps::at(second(at));
            let (dot, stamps) = (record.vector.mint(1), record.stamps);
            record.siblings.push(Sibling { dot, stamps, ..Sibling::default() });
            ledger.stored(stamps, 1000);
            ledger.close_intake();
        }
        ledger.takes(&record);
        let backend_object_ttl = is_backend.then_some(Duration::from_secs(5000));
        let props = Props { backend_object_ttl, ..Props::default() };
        let rules = Rules::new(&props, &Props::default(), Cuts(vec![cut]));
        ledger.garbage_bytes(&rules, Agreed { time: second(2000), spread: second(2000) })
    };
    // It covers what was modified up to second 900.
    let raised = Cut::replacing(Duration::from_secs(100), second(1000));
    for is_backend in [false, true] {
        assert_eq!(garbage(&[950], is_backend, raised), 0);
        assert_eq!(garbage(&[950, 960], is_backend, raised), 0);
        assert_eq!(garbage(&[800], is_backend, raised), if is_backend { 1000 } else { 0 });
        assert_eq!(garbage(&[800, 950], is_backend, raised), AFTER_A_CUT);
        assert_eq!(garbage(&[950], is_backend, Cut::dropping(second(1000))), AFTER_A_CUT);
        assert_eq!(garbage(&[1001], is_backend, Cut::dropping(second(1000))), 0);
    }
}

#[test]
fn a_cluster_of_three_or_more_never_falls_back_on_one_voter() {
    let counts = [(1, 1), (2, 2), (3, 2), (4, 2), (4, 4), (5, 4), (9, 9)]
        .map(|(members, able)| kv_core::control::voter_count(members, able));
    assert_eq!(counts, [1, 1, 2, 2, 3, 3, 5]);
}

#[test]
fn the_janitor_sheds_only_the_cut_siblings_that_nothing_else_would() {
    let is_shed = |cut: Cut, written: &[i64], latest: i64| {
        let mut cuts = Cuts::default();
        cuts.add(cut);
        let mut head = Object { stamps: Stamps::at(Stamp(latest)), ..Object::default() };
        for &at in written {
            let (dot, stamps) = (head.vector.mint(1), Stamps::at(Stamp(at)));
            head.siblings.push(Sibling { dot, stamps, ..Sibling::default() });
        }
        Rules::new(&Props::default(), &Props::default(), cuts).outlives_a_cut_sibling(&head)
    };
    let (dropping, expiring) =
        (Cut::dropping(Stamp(10)), Cut::replacing(Duration::from_micros(90), Stamp(100)));
    for cut in [dropping, expiring] {
        assert!(is_shed(cut, &[5, 15], 15));
        assert!(!is_shed(cut, &[12, 15], 15) && !is_shed(cut, &[], 15));
        assert!(!is_shed(cut, &[3, 5], 5), "compaction or a sweep takes the whole record");
    }
    // A later delete raised the record's stamps. No sweep follows a drop.
    assert!(is_shed(dropping, &[5], 15) && !is_shed(expiring, &[5], 15));
}

#[test]
fn a_tombstone_from_before_a_drop_is_not_stored_again() {
    let none = Props::default();
    let rules = Rules::new(&none, &none, Cuts(vec![Cut::dropping(Stamp(100))]));
    let tombstone = |at, actor| {
        let mut tombstone = Object { stamps: Stamps::at(Stamp(at)), ..Object::default() };
        tombstone.vector.mint(actor);
        tombstone
    };
    let is_stored = |stored: Option<&Object>, copy| {
        let guard = Guard::Primary { reaped: Default::default(), spread: Default::default() };
        let agreed = Agreed { time: Stamp(200), spread: Stamp(200) };
        accept(stored, &Replica::unproven(copy), guard, &crate::address(), &rules, agreed)
            .unwrap()
            .is_some()
    };
    assert!(!is_stored(None, tombstone(99, 1)));
    assert!(!is_stored(Some(&tombstone(98, 2)), tombstone(99, 1)));
    assert!(is_stored(None, tombstone(100, 1)));
    assert!(is_stored(Some(&tombstone(98, 2)), tombstone(100, 1)));
}

#[test]
fn under_first_write_a_coordinator_that_lacks_the_value_keeps_the_date_that_was_read() {
    use kv_core::replication::write::{Coordinator, Outcome, Put};

    let ttl_from = Some(kv_core::policy::props::TtlFrom::FirstWrite);
    let props = Props { ttl_from, allow_mult: Some(false), ..Props::default() };
    let rules = &Rules::new(&props, &Props::default(), Cuts::default());
    let write = |put: &Put, actor, now| {
        let coordinator = Coordinator {
            address: &crate::address(),
            rules,
            actor,
            now,
            agreed: Agreed::default(),
        };
        match coordinator.put(&Object::default(), put).unwrap() {
            Outcome::Stored(object, _) => object,
            other => panic!("{other:?}"),
        }
    };
    let mut put = Put::plain("first".into(), 0);
    let mut object = write(&put, 1, Stamp(10));
    put.body = "second".into();
    put.kept_date = put.date_to_keep(&object, rules, Stamp(20));
    object.merge(&write(&put, 2, Stamp(20)));
    let shown =
        rules.visible(&object, Stamp(30)).map(|it| (it.stamps.written_at, it.stamps.last_modified));
    assert_eq!(Vec::from_iter(shown), [(Stamp(20), Stamp(10))]);
}
