//! Chooses each partition's order of preference. In order of importance: a key's replicas lie in
//! as many zones as they can, every node holds an equal share, and little moves.
//!
//! The sets of primaries are chosen first, for each `n_val` in use, because only they move data.
//! Each set is then put in order, one rank at a time.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::Name;
use crate::base::limits;
use crate::layout::ring::Ring;

/// For each partition, nodes by their place in the list of nodes.
type Lists = Vec<Vec<usize>>;

/// The ring that follows `old` for these nodes, each with its zone.
pub fn place(
    size: u16,
    old: &Ring,
    nodes: &BTreeMap<Name, String>,
    n_vals: &BTreeSet<u32>,
) -> Ring {
    let names: Vec<_> = nodes.keys().collect();
    let zone_of = |zone| nodes.values().position(|first| first == zone).unwrap_or_default();
    let zones: Vec<_> = nodes.values().map(zone_of).collect();
    let leaders = |count: usize| -> Lists {
        let still_here = |name| names.binary_search(&name).ok();
        let of = |p| old.primaries(p, count as u32).iter().filter_map(still_here).collect();
        (0..size).map(of).collect()
    };
    let all: Lists = vec![(0..names.len()).collect(); size.into()];
    let mut orders: Lists = vec![Vec::new(); size.into()];
    let counts = n_vals.iter().map(|&n_val| names.len().min(n_val as usize)).chain([names.len()]);
    for count in counts {
        let placed = orders.first().map_or(0, Vec::len);
        let mut sets = orders.clone();
        Step { zones: &zones, among: &all, had: &leaders(count) }.extend(&mut sets, count);
        for rank in placed + 1..=count {
            Step { zones: &zones, among: &sets, had: &leaders(rank) }.extend(&mut orders, rank);
        }
    }
    let named = |order: Vec<usize>| order.into_iter().map(|node| names[node].clone()).collect();
    Ring { preferences: orders.into_iter().map(named).collect() }
}

#[derive(Clone, Copy)]
struct Swap {
    partition: usize,
    place: usize,
    from: usize,
    to: usize,
}

struct Step<'a> {
    zones: &'a [usize],
    /// What each list may take.
    among: &'a Lists,
    /// What each list can take without moving anything.
    had: &'a Lists,
}

impl Step<'_> {
    /// Makes every list `length` long, leaving what it starts with in place.
    fn extend(&self, lists: &mut Lists, length: usize) {
        let (fixed, mut load) = (lists.first().map_or(0, Vec::len), vec![0; self.zones.len()]);
        lists.iter().flatten().for_each(|&node| load[node] += 1);
        // What stays is counted before anything new is dealt out.
        for only_had in [true, false] {
            for (partition, list) in lists.iter_mut().enumerate() {
                while let Some(node) = self.best(partition, list, &load)
                    && list.len() < length
                    && (!only_had || self.had[partition].contains(&node))
                {
                    list.push(node);
                    load[node] += 1;
                }
            }
        }
        // Later ranks are only ever fallbacks, whose balance matters little.
        while length <= limits::N_VAL as usize
            && let Some(swaps) = self.evening_swaps(lists, fixed, &load)
        {
            for Swap { partition, place, from, to } in swaps {
                lists[partition][place] = to;
                load[from] -= 1;
                load[to] += 1;
            }
        }
    }

    fn in_zone_of(&self, node: usize, list: &[usize]) -> usize {
        list.iter().filter(|&&other| self.zones[other] == self.zones[node]).count()
    }

    fn outside(&self, partition: usize, list: &[usize]) -> impl Iterator<Item = usize> {
        self.among[partition].iter().copied().filter(|node| !list.contains(node))
    }

    fn best(&self, partition: usize, list: &[usize], load: &[usize]) -> Option<usize> {
        self.outside(partition, list).min_by_key(|&node| {
            let is_new = !self.had[partition].contains(&node);
            // Ties are broken at random, so that a node shares its partitions with many others.
            let lot = xxhash_rust::xxh3::xxh3_64_with_seed(&[node as u8], partition as u64);
            (self.in_zone_of(node, list), is_new, load[node], lot)
        })
    }

    /// Every exchange for a node with less load that crowds no zone.
    fn swaps(&self, lists: &Lists, fixed: usize, load: &[usize]) -> Vec<Swap> {
        let mut swaps = Vec::new();
        for (partition, list) in lists.iter().enumerate() {
            for (place, &from) in list.iter().enumerate().skip(fixed) {
                for to in self.outside(partition, list).filter(|&to| load[from] > load[to]) {
                    if self.zones[to] == self.zones[from]
                        || self.in_zone_of(to, list) < self.in_zone_of(from, list)
                    {
                        swaps.push(Swap { partition, place, from, to });
                    }
                }
            }
        }
        swaps
    }

    /// The exchange that evens the load out most and moves least. Where zones allow none, a
    /// partition may still be passed on through a third node.
    fn evening_swaps(&self, lists: &Lists, fixed: usize, load: &[usize]) -> Option<Vec<Swap>> {
        let swaps = self.swaps(lists, fixed, load);
        let gain = |swap: &Swap| load[swap.from] - load[swap.to];
        let merit = |swap: &&Swap| {
            let is_new = |node: &usize| !self.had[swap.partition].contains(node);
            let moved = lists[swap.partition].iter().filter(|node| is_new(node)).count();
            (gain(swap), is_new(&swap.from), !is_new(&swap.to), Reverse(moved))
        };
        if let Some(best) = swaps.iter().filter(|swap| gain(swap) > 1).max_by_key(merit) {
            return Some(vec![*best]);
        }
        let onward: BTreeMap<_, _> = swaps.iter().map(|swap| (swap.from, *swap)).collect();
        swaps.iter().find_map(|first| {
            let second = onward.get(&first.to).filter(|next| next.partition != first.partition)?;
            Some(vec![*first, *second])
        })
    }
}
