//! Rings are balanced, spread over zones, and change little.

use std::collections::{BTreeMap, BTreeSet};

use kv_core::layout::placement::place;
use kv_core::layout::ring::Ring;
use kv_core::replication::debt::check_heard;
use kv_core::replication::reap::{Fence, PROOF_LEASE, proof};
use kv_core::{Name, Stamp};

const SIZE: u16 = 64;

fn nodes(count: usize, zones: usize) -> BTreeMap<Name, String> {
    (0..count).map(|node| (format!("n{node}").into(), (node % zones).to_string())).collect()
}

fn next(old: &Ring, nodes: &BTreeMap<Name, String>) -> Ring {
    place(SIZE, old, nodes, &[3].into())
}

fn spread(ring: &Ring, n_val: u32) -> usize {
    let shares = || ring.nodes().iter().map(|node| ring.owned_by(node, n_val).len());
    shares().max().unwrap() - shares().min().unwrap()
}

fn moves(from: &Ring, to: &Ring) -> usize {
    let gained = |p| to.primaries(p, 3).iter().filter(|node| !from.is_primary(node, p, 3)).count();
    to.partitions().map(gained).sum()
}

#[test]
fn growing_and_shrinking_keep_the_shares_equal_and_move_only_one_share() {
    let mut ring = next(&Ring::default(), &nodes(3, 1));
    for count in (4..=16).chain((3..16).rev()) {
        let after = next(&ring, &nodes(count, 1));
        let larger = if count > ring.nodes().len() { &after } else { &ring };
        let share = larger.owned_by(&format!("n{}", larger.nodes().len() - 1), 3).len();
        assert!(spread(&after, 3) <= 1, "{count} nodes");
        assert!((share..=share + 2).contains(&moves(&ring, &after)), "{count} nodes");
        assert_eq!(next(&after, &nodes(count, 1)), after);
        ring = after;
    }
}

#[test]
fn replicas_lie_in_as_many_zones_as_there_are() {
    for zones in 2..=4 {
        let mut ring = Ring::default();
        for count in 4..=12 {
            let nodes = nodes(count, zones);
            ring = next(&ring, &nodes);
            for partition in ring.partitions() {
                let used = BTreeSet::from_iter(
                    ring.primaries(partition, 3).iter().map(|node| &nodes[node]),
                );
                assert_eq!(used.len(), zones.min(3), "{count} nodes in {zones} zones");
            }
            assert!(count % zones != 0 || spread(&ring, 3) <= 1, "{count} nodes in {zones} zones");
        }
    }
}

#[test]
fn a_store_that_is_cut_off_cannot_vouch_beyond_its_lease() {
    let (agreed, later) = (Stamp(0), Stamp(0).plus(2 * PROOF_LEASE));
    let reap_without_it = Fence { clock: agreed.plus(PROOF_LEASE), settled: agreed };
    assert!(reap_without_it.refuses(proof(later, agreed, Fence::default()), agreed.previous()));
    assert!(!reap_without_it.refuses(proof(later, agreed, reap_without_it), agreed.previous()));
}

#[test]
fn a_fold_needs_to_hear_from_some_store_of_every_write_quorum() {
    let ring = next(&Ring::default(), &nodes(7, 1));
    let may_fold = |n_val, silent: &[&str], unfilled: &[&str]| {
        let silent = silent.iter().copied().map(Name::from).collect();
        check_heard(&silent, |name| !unfilled.contains(&&**name), &ring, n_val).is_ok()
    };
    assert!(may_fold(3, &["n1"], &[]) && may_fold(3, &["n1"], &["n1"]));
    assert!(!may_fold(3, &["n1", "n5"], &[]) && !may_fold(3, &["n1"], &["n5"]));
    assert!(may_fold(3, &[], &["n1", "n5"]), "what both have lost, nobody has");
    assert!(may_fold(5, &["n1", "n5"], &[]) && !may_fold(5, &["n1", "n2", "n5"], &[]));
    assert!(may_fold(1, &["n1"], &[]));
}
