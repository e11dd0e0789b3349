//! The merge laws and the order of stamps, over objects that real histories produce.

use std::collections::BTreeMap;
use std::time::Duration;

use kv_core::base::stamp::HybridClock;
use kv_core::layout::tree;
use kv_core::policy::props::Props;
use kv_core::records::content::Content;
use kv_core::records::object::Stamps;
use kv_core::replication::write::{self, Coordinator, Outcome, Put};
use kv_core::{Address, Object, Rules, Stamp};
use proptest::prelude::*;

#[derive(Clone, Debug)]
pub enum Action {
    /// With the other replica's context, and as an import of this date.
    Put {
        with_context: bool,
        date: Option<i64>,
    },
    Touch,
    /// The replica does without its oldest value.
    Expire,
    Erase,
    DeleteAll,
    Merge,
}

/// An action, the replica that takes it, another replica, and a wall clock that may run backwards.
pub type History = Vec<(Action, usize, usize, i64)>;

pub fn history() -> impl Strategy<Value = History> {
    let action = prop_oneof![
        4 => (any::<bool>(), prop::option::weighted(0.3, -50..50i64)).prop_map(|(with_context, date)| Action::Put { with_context, date }),
        1 => Just(Action::Touch),
        1 => Just(Action::Expire),
        1 => Just(Action::Erase),
        1 => Just(Action::DeleteAll),
        3 => Just(Action::Merge),
    ];
    prop::collection::vec((action, 0..3usize, 0..3usize, 0..100i64), 0..30)
}

fn merged(a: &Object, b: &Object) -> Object {
    let mut merged = a.clone();
    merged.merge(b);
    merged
}

/// The three replicas after a history. Each step checks the order of stamps.
pub fn replay(history: &History, allow_mult: bool) -> [Object; 3] {
    let rules = Rules::new(
        &Props { allow_mult: Some(allow_mult), ..Props::default() },
        &Props::default(),
        Default::default(),
    );
    let (mut replicas, mut written) = (<[Object; 3]>::default(), BTreeMap::new());
    for (step, &(ref action, own, other, now)) in history.iter().enumerate() {
        let (before, now) = (replicas[own].clone(), Stamp(now));
        let coordinator = Coordinator {
            address: &crate::address(),
            rules: &rules,
            actor: own as u64,
            now,
            agreed: Default::default(),
        };
        let mut superseded = Object::default();
        let after = match *action {
            Action::Put { with_context, date } => {
                let context = if with_context {
                    Object { deleted_before: Stamp::MIN, ..replicas[other].history() }
                } else {
                    Object::default()
                };
                superseded = if allow_mult { context.clone() } else { merged(&context, &before) };
                let body =
                    Content { value: step.to_string().into(), ..Content::default() }.encode();
                let put = Put { context, last_modified: date.map(Stamp), ..Put::plain(body, 1) };
                let Outcome::Stored(object, dot) = coordinator.put(&before, &put).unwrap() else {
                    continue;
                };
                let stored = object.sibling(dot).unwrap().stamps.last_modified;
                assert!(
                    date.is_none_or(|date| stored == Stamp(date)),
                    "an import's date was changed"
                );
                object
            }
            Action::Touch => coordinator.touch(&before).unwrap_or(before.clone()),
            Action::Expire => {
                let (mut after, oldest) =
                    (before.clone(), before.siblings.iter().map(|s| s.stamps.written_at).min());
                after.hollow_out(Some(now), |sibling| Some(sibling.stamps.written_at) == oldest);
                after
            }
            Action::Erase => merged(&before, &replicas[other].erased(now)),
            Action::DeleteAll => merged(
                &before,
                &write::delete_all(&replicas[other], now, Duration::from_micros(20)),
            ),
            Action::Merge => merged(&before, &replicas[other]),
        };
        for sibling in &after.siblings {
            let stamps = Stamps { touched_at: None, ..sibling.stamps };
            if let Some(known) = written.insert(sibling.dot, stamps) {
                assert_eq!(known, stamps, "a stamp changed");
                continue;
            }
            for (dot, old) in written.iter().filter(|(dot, _)| superseded.vector.covers(**dot)) {
                let was_live = rules.visible(&before, now).any(|live| live.dot == *dot);
                assert!(stamps.written_at > old.written_at);
                assert!(!was_live || stamps.last_modified >= old.last_modified);
            }
            assert!(
                stamps.last_modified <= stamps.written_at
                    && stamps.written_at >= after.deleted_before
            );
        }
        for (_, covered) in written.iter().filter(|(dot, _)| after.vector.covers(**dot)) {
            assert!(
                after.stamps.written_at >= covered.written_at
                    && after.stamps.last_modified >= covered.last_modified
            );
        }
        replicas[own] = after;
    }
    replicas
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn merge_is_commutative_associative_and_idempotent(history in history(), allow_mult: bool) {
        let [a, b, c] = replay(&history, allow_mult);
        prop_assert_eq!(merged(&a, &b), merged(&b, &a));
        prop_assert_eq!(merged(&merged(&a, &b), &c), merged(&a, &merged(&b, &c)));
        prop_assert_eq!(&merged(&a, &a), &a);
        prop_assert_eq!(&merged(&a, &Object::default()), &a);
        prop_assert_eq!(&merged(&a.clone().into_head(), &a), &a);
    }

    #[test]
    fn an_erasure_removes_exactly_what_it_inspected(history in history()) {
        let [inspected, current, _] = replay(&history, true);
        let both = merged(&current, &inspected);
        let unseen: Vec<_> = both.siblings.iter().filter(|s| inspected.sibling(s.dot).is_none()).cloned().collect();
        prop_assert_eq!(merged(&current, &inspected.erased(Stamp(1000))).siblings, unseen);
    }

    #[test]
    fn trees_see_siblings_and_nothing_else(history in history()) {
        let ([a, b, _], address) = (replay(&history, true), Address::new("t", "b", "k").unwrap());
        let hash = |object: &Object| tree::hash(&address, object, 0);
        prop_assert_eq!(hash(&a) == hash(&b), kv_core::replication::repair::agree([&a, &b].into_iter()));
        prop_assert_eq!(hash(&a.erased(Stamp(1000))), hash(&Object::default()));
    }

    #[test]
    fn the_hybrid_clock_only_rises(readings in prop::collection::vec((0..1000i64, any::<bool>()), 0..50)) {
        let (clock, mut highest) = (HybridClock::default(), Stamp::MIN);
        for (time, is_observed) in readings.into_iter().map(|(time, is_observed)| (Stamp(time), is_observed)) {
            if is_observed {
                clock.observe(time);
            } else {
                let stamp = clock.tick(time);
                prop_assert!(stamp > highest && stamp >= time);
                highest = stamp;
            }
            highest = highest.max(time);
        }
    }
}
