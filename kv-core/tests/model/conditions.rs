//! Conditional writes race over three primaries, in any order and beside any repair.

use kv_core::policy::expiry::Agreed;
use kv_core::policy::props::Props;
use kv_core::replication::write::{Condition, Coordinator, Outcome, Put, has_rival};
use kv_core::{Object, Rules, Stamp};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

enum Racer {
    Reading(Object, Vec<usize>),
    Proposing(Object, Vec<usize>),
    Ended { is_acknowledged: bool },
}

fn put(value: u8, condition: Condition, context: &Object, seen: &Object) -> Put {
    let body =
        kv_core::records::content::Content { value: vec![value].into(), ..Default::default() }
            .encode();
    let (context, seen) = (context.history(), seen.clone().into_head());
    Put { context, condition, seen, ..Put::plain(body, 1) }
}

/// How many of three racers are acknowledged.
fn race(seed: u64, has_rival: fn(&Object, &Object) -> bool) -> usize {
    let mut rng = StdRng::seed_from_u64(seed);
    let props = Props { allow_mult: Some(rng.random()), ..Props::default() };
    let rules = Rules::new(&props, &Props::default(), Default::default());
    let address = crate::world::address();
    let at = |node: usize, now| Coordinator {
        address: &address,
        rules: &rules,
        actor: node as u64,
        now: Stamp(now),
        agreed: Agreed::default(),
    };
    let nothing = Object::default();
    let (condition, first) =
        match at(0, 0).put(&nothing, &put(9, Condition::None, &nothing, &nothing)) {
            Ok(Outcome::Stored(first, _)) if rng.random() => (Condition::IfNotModified, first),
            _ => (Condition::IfNoneMatch, Object::default()),
        };
    let mut stores = [first.clone(), first.clone(), first.clone()];
    let mut racers = [(); 3].map(|()| Racer::Reading(Object::default(), Vec::new()));

    for now in 1..60 {
        let (racer, node) = (rng.random_range(0..4), rng.random_range(0..3));
        match racers.get_mut(racer) {
            Some(Racer::Reading(seen, read)) if read.len() == 2 => {
                racers[racer] = match at(node, now)
                    .put(&stores[node], &put(racer as u8, condition, &first, seen))
                {
                    Ok(Outcome::Stored(object, _)) => {
                        stores[node] = object.clone();
                        Racer::Proposing(object, vec![node])
                    }
                    _ => Racer::Ended { is_acknowledged: false },
                }
            }
            Some(Racer::Reading(seen, read)) if !read.contains(&node) => {
                seen.merge(&stores[node]);
                read.push(node);
            }
            Some(Racer::Proposing(object, asked)) if !asked.contains(&node) => {
                let agrees = !has_rival(&stores[node], object);
                stores[node].merge(object);
                asked.push(node);
                if agrees {
                    racers[racer] = Racer::Ended { is_acknowledged: true };
                }
            }
            None if rng.random_bool(0.2) => {
                let copy = stores[rng.random_range(0..3)].clone();
                stores[node].merge(&copy);
            }
            _ => {}
        }
    }
    racers.iter().filter(|racer| matches!(racer, Racer::Ended { is_acknowledged: true })).count()
}

#[test]
fn at_most_one_of_racing_conditional_writes_is_acknowledged() {
    let winners: Vec<_> = crate::seeds().map(|seed| race(seed, has_rival)).collect();
    assert_eq!(winners.iter().max(), Some(&1));
    assert!(winners.iter().sum::<usize>() > winners.len() / 2);
}

#[test]
fn without_the_test_for_rivals_several_are() {
    assert!(crate::seeds().any(|seed| race(seed, |_, _| false) > 1));
}
