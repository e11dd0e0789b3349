//! Drives the real merge, touch, expiry, erase, reap, fence and restore rules through random
//! schedules.
//!
//! There is one key, in up to three clusters of two primaries and a fallback. Messages are late,
//! lost and repeated; two reapers run at once and crash; stores restart, are wiped and are
//! restored from old copies; clocks differ; the key is touched as it expires; the bucket is dropped
//! and its TTL changed, and either is undone or made final; holds are placed and released.
//! Then everything heals. `MODEL_SEEDS` sets the number of schedules.
#![expect(clippy::unwrap_used, reason = "helpers of tests may fail them too")]

mod conditions;
mod debts;
mod healing;
mod holding;
mod reaper;
mod schedule;
mod world;

use world::{Flaw, Seen, Violation};

fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("MODEL_SEEDS").map_or(5000, |count| count.parse().unwrap())
}

fn holds(links: &'static [(usize, usize)]) {
    let mut seen = Seen::default();
    for seed in seeds() {
        seen.add(
            schedule::run(seed, links, None)
                .unwrap_or_else(|violation| panic!("seed {seed}: {violation:?}")),
        );
    }
    let Seen { reaps, refusals, set_asides, compactions, rescues, undos, overdue } = seen;
    assert!(
        reaps > 500
            && [refusals, set_asides, compactions, rescues, undos, overdue]
                .iter()
                .all(|&count| count > 20),
        "{seen:?}"
    );
}

fn first_violation(links: &'static [(usize, usize)], flaw: Flaw) -> Violation {
    (0..100_000)
        .find_map(|seed| schedule::run(seed, links, Some(flaw)).err())
        .expect("the flaw went unnoticed")
}

#[test]
fn one_cluster_keeps_its_promises() {
    holds(&[]);
}

#[test]
fn two_clusters_keep_them_with_a_one_way_link() {
    holds(&[(0, 1)]);
}

#[test]
fn two_clusters_keep_them_with_links_both_ways() {
    holds(&[(0, 1), (1, 0)]);
}

#[test]
fn three_clusters_keep_them_in_a_chain_and_in_a_ring() {
    holds(&[(0, 1), (1, 2)]);
    holds(&[(0, 1), (1, 2), (2, 0)]);
}

#[test]
fn without_the_closed_time_a_hinted_write_is_lost() {
    assert!(matches!(first_violation(&[], Flaw::NoClosedTime), Violation::Lost(_)));
}

#[test]
fn without_step_two_the_fence_or_the_restore_check_a_value_returns() {
    for flaw in [Flaw::NoStepTwo, Flaw::NoFence, Flaw::NoRestoreCheck] {
        assert!(matches!(first_violation(&[], flaw), Violation::Returned(_)), "{flaw:?}");
    }
}

#[test]
fn a_reap_that_leaves_out_an_upstream_cluster_lets_a_value_return() {
    assert!(matches!(first_violation(&[(0, 1)], Flaw::LocalReap), Violation::Returned(_)));
}

#[test]
fn an_expiry_that_removes_the_version_loses_a_touch() {
    assert!(matches!(first_violation(&[], Flaw::ExpiryRemoves), Violation::Lost(_)));
}

#[test]
fn without_the_spread_a_touch_outlives_a_removal() {
    let returns = |seed| {
        matches!(schedule::run(seed, &[], Some(Flaw::NoSpread)), Err(Violation::Returned(_)))
    };
    assert!((0..100_000).any(returns));
}

#[test]
fn a_reap_that_merges_upstream_costs_the_source_its_data() {
    assert!(matches!(first_violation(&[(0, 1)], Flaw::MergesUpstream), Violation::Lost(_)));
}

#[test]
fn without_notes_a_replica_stays_behind() {
    assert_eq!(first_violation(&[], Flaw::NoNotes), Violation::Behind);
}

#[test]
fn a_removal_that_reaches_past_what_its_store_has_seen_takes_a_held_value() {
    assert!(matches!(first_violation(&[], Flaw::NoInspection), Violation::NotHeld(_)));
}

#[test]
fn a_seed_replays() {
    assert_eq!(schedule::run(7, &[(0, 1)], None), schedule::run(7, &[(0, 1)], None));
}
