//! Drops and shorter TTLs, and their ends, in two clusters that hear of each other late.

use std::time::Duration;

use kv_core::policy::catalog::{Catalog, Change, Edit};
use kv_core::policy::expiry::Expiry;
use kv_core::policy::filter::Filter;
use kv_core::policy::props::Props;
use kv_core::policy::scope::Scope;
use kv_core::policy::window::{Decision, Ticket};
use kv_core::records::object::Stamps;
use kv_core::scans::fold::{Fold, Output, Select};
use kv_core::{Reason, Stamp};
use proptest::prelude::*;

const TYPE: &str = "default";
const BUCKETS: [&str; 3] = ["a", "b", "c"];

fn second(count: i64) -> Stamp {
    Stamp(count * 1_000_000)
}

fn ticket(cluster: usize, job: i64) -> Ticket {
    Ticket { origin: cluster.to_string(), job: job.cast_unsigned() }
}

fn change(bucket: Option<&str>, edit: Edit) -> Change {
    Change { bucket_type: TYPE.to_owned(), bucket: bucket.map(str::to_owned), edit }
}

fn ttl(seconds: u64) -> Edit {
    let set = Props { backend_object_ttl: Some(Duration::from_secs(seconds)), ..Props::default() };
    Edit::Update { set, reset: Vec::new() }
}

fn decide(
    catalog: &Catalog,
    of: &Ticket,
    decision: Decision,
    at: Stamp,
) -> kv_core::Result<Catalog> {
    let (ticket, scope) = catalog.open_changes().into_keys().find(|(it, _)| it == of).unwrap();
    catalog.changed(&change(scope.bucket.as_deref(), Edit::Decide { ticket, decision }), at)
}

fn expiry<'a>(catalog: &'a Catalog, bucket: &str) -> &'a Expiry {
    &catalog.rules(TYPE, Some(bucket)).unwrap().expiry
}

fn adopt(catalog: &Catalog, from: &Catalog, at: Stamp) -> Catalog {
    catalog.adopted(TYPE, from.bucket_type(TYPE).unwrap(), at).unwrap()
}

fn last_ttl_change(catalog: &Catalog, bucket: &str) -> Stamp {
    let record = &catalog.bucket_type(TYPE).unwrap().record;
    let own = record.buckets.get(bucket).map(|level| level.changed[0]);
    own.filter(|at| at.known().is_some()).unwrap_or(record.own.changed[0])
}

/// Writes of every age, between the times of the changes.
fn writes(before: i64) -> impl Iterator<Item = Stamps> {
    (-35..before).step_by(10).flat_map(|written| {
        [0, 22, 61].map(|age| Stamps {
            last_modified: second(written - age),
            ..Stamps::at(second(written))
        })
    })
}

#[derive(Clone, Debug)]
enum Step {
    Change {
        change: Change,
        is_undoable: bool,
    },
    /// Of the cluster's own changes that are open.
    Decide(prop::sample::Index, Decision),
    Adopt,
}

fn steps() -> impl Strategy<Value = Vec<(usize, Step)>> {
    let edit = prop_oneof![1 => Just(Edit::Drop), 6 => prop::sample::select(&[0, 7, 18, 44, 90][..]).prop_map(ttl)];
    let bucket = prop::option::weighted(0.3, prop::sample::select(&BUCKETS[..2]));
    let decision = prop::sample::select(&[Decision::Undo, Decision::Undo, Decision::Finalize][..]);
    let step = prop_oneof![
        4 => (bucket, edit, prop::bool::weighted(0.85))
            .prop_map(|(bucket, edit, is_undoable)| Step::Change { change: change(bucket, edit), is_undoable }),
        3 => (any::<prop::sample::Index>(), decision).prop_map(|(at, decision)| Step::Decide(at, decision)),
        3 => Just(Step::Adopt),
    ];
    prop::collection::vec((0..2usize, step), 0..14)
}

fn take(catalogs: &[Catalog; 2], (cluster, step): &(usize, Step), time: i64) -> Option<Catalog> {
    let (catalog, own, at) = (&catalogs[*cluster], ticket(*cluster, time), second(time));
    match step {
        Step::Change { change, is_undoable } => {
            Some(catalog.changed_under(is_undoable.then_some(&own), change, at).unwrap())
        }
        Step::Decide(index, decision) => {
            let open = catalog.open_changes().into_keys().map(|(ticket, _)| ticket);
            let open = Vec::from_iter(open.filter(|ticket| ticket.origin == own.origin));
            let decided =
                decide(catalog, (!open.is_empty()).then(|| index.get(&open))?, *decision, at);
            decided.inspect_err(|error| assert_eq!(error.reason, Reason::NoUndo)).ok()
        }
        Step::Adopt => Some(adopt(catalog, &catalogs[1 - cluster], at)),
    }
}

proptest! {
    #![proptest_config(proptest::test_runner::Config { cases: 30_000, max_global_rejects: 30_000, ..crate::seeded()})]

    #[test]
    fn what_was_gone_stays_dead_and_the_clusters_come_to_agree(steps in steps()) {
        let mut catalogs = [Catalog::default(), Catalog::default()];
        let healing = [0, 1, 0, 1, 0].map(|cluster| (cluster, Step::Adopt));
        let mut gone = [Vec::new(), Vec::new()];
        for (time, step) in (10..).step_by(10).zip(steps.iter().chain(&healing)) {
            let (cluster, agreed) = (step.0, second(time).previous().previous());
            for bucket in BUCKETS {
                let is_gone = |it: &Stamps| expiry(&catalogs[cluster], bucket).is_gone(*it, agreed);
                gone[cluster].extend(writes(time).filter(is_gone).map(|stamps| (bucket, stamps)));
            }
            if let Step::Adopt = step.1 {
                // What was written after a peer's change is promised that TTL.
                gone[cluster].retain(|(bucket, it)| it.written_at < last_ttl_change(&catalogs[1 - cluster], bucket));
            }
            let Some(next) = take(&catalogs, step, time) else { continue };
            for (bucket, stamps) in &gone[cluster] {
                prop_assert!(expiry(&next, bucket).is_dead(*stamps, second(time)), "{bucket} {stamps:?}");
            }
            catalogs[cluster] = next;
        }
        let [ours, theirs] = catalogs.map(|catalog| catalog.digests());
        prop_assert_eq!(ours, theirs);
    }

    /// Whatever came before it, and whether or not the TTL is switched off first.
    #[test]
    fn an_undo_leaves_the_earlier_writes_as_if_nothing_had_been_done(
        steps in steps(),
        bucket in prop::option::of(prop::sample::select(&BUCKETS[..2])),
        drops: bool,
        panics: bool,
        peer_hears in any::<[bool; 2]>(),
    ) {
        let mut catalogs = [Catalog::default(), Catalog::default()];
        let healing = [0, 1, 0, 1, 0].map(|cluster| (cluster, Step::Adopt));
        for (time, step) in (10..).step_by(10).zip(steps.iter().chain(&healing)) {
            catalogs[step.0] = take(&catalogs, step, time).unwrap_or_else(|| catalogs[step.0].clone());
        }
        let ([untouched, mut peer], own) = (catalogs, ticket(0, 200));
        let mistake = change(bucket, if drops { Edit::Drop } else { ttl(2) });
        let mut ours = untouched.changed_under(Some(&own), &mistake, second(200)).unwrap();
        prop_assume!(ours.open_in(&Scope::new(TYPE, bucket)).contains_key(&own));
        let check_nothing_is_gone = |catalog: &Catalog, time| {
            BUCKETS.into_iter().all(|bucket| writes(200).all(|stamps| {
                let (was, is) = (expiry(&untouched, bucket), expiry(catalog, bucket));
                !is.is_gone(stamps, second(time)) || was.is_gone(stamps, second(time))
            }))
        };
        peer = if peer_hears[0] { adopt(&peer, &ours, second(203)) } else { peer };
        prop_assert!(check_nothing_is_gone(&ours, 204) && check_nothing_is_gone(&peer, 204));
        if panics && !drops {
            ours = ours.changed(&change(bucket, ttl(0)), second(210)).unwrap();
        }
        peer = if peer_hears[1] { adopt(&peer, &ours, second(213)) } else { peer };
        prop_assert!(check_nothing_is_gone(&ours, 214) && check_nothing_is_gone(&peer, 214));

        ours = decide(&ours, &own, Decision::Undo, second(220)).unwrap();
        peer = adopt(&peer, &ours, second(220));
        ours = adopt(&ours, &peer, second(220));
        for (catalog, bucket) in [&ours, &peer].into_iter().flat_map(|it| BUCKETS.map(|bucket| (it, bucket))) {
            let (was, is) = (expiry(&untouched, bucket), expiry(catalog, bucket));
            for stamps in writes(200) {
                let (was_dead, is_dead) = (was.is_dead(stamps, second(220)), is.is_dead(stamps, second(220)));
                prop_assert!(is_dead == was_dead || (panics && was_dead), "{bucket} {stamps:?}");
            }
            prop_assert!(panics || was.ttl == is.ttl);
        }
    }

    #[test]
    fn a_sweep_passes_over_no_date_at_which_something_is_gone(steps in steps()) {
        let (mut catalogs, time) = ([Catalog::default(), Catalog::default()], 150);
        for (time, step) in (10..).step_by(10).zip(&steps) {
            catalogs[step.0] = take(&catalogs, step, time).unwrap_or_else(|| catalogs[step.0].clone());
        }
        let (select, now) = (Select::Expired { cuts: true }, second(time));
        let fold = Fold { filter: Filter::default(), select, output: Output::Count, now };
        let rules = catalogs[0].rules(TYPE, Some("a")).unwrap();
        let times = fold.times(rules, now);
        prop_assert!(times.is_sorted_by(|a, b| a.end <= b.start));
        for stamps in writes(time).filter(|it| it.written_at == it.last_modified) {
            let is_due = stamps.last_modified < rules.expiry.horizon(now) && !rules.expiry.is_dropped(stamps);
            let is_read = times.iter().any(|times| times.contains(&stamps.last_modified));
            prop_assert!(is_read || !is_due || !rules.expiry.is_gone(stamps, now), "{stamps:?}");
        }
    }
}

#[test]
fn what_became_final_does_not_come_back_with_an_earlier_change() {
    let old = Stamps::at(second(0));
    for (edit, later) in [(Edit::Drop, Edit::Drop), (ttl(90), ttl(7))] {
        let first =
            Catalog::default().changed_under(Some(&ticket(0, 1)), &change(None, edit), second(10));
        let (first, later) = (first.unwrap(), change(None, later));
        let second_one = first.changed_under(Some(&ticket(0, 2)), &later, second(20)).unwrap();
        let finalized = decide(&second_one, &ticket(0, 2), Decision::Finalize, second(30)).unwrap();
        for catalog in [finalized, first.changed(&later, second(20)).unwrap()] {
            assert!(expiry(&catalog, "a").is_cut(old));
        }
    }
}

#[test]
fn each_bucket_lapses_at_the_end_of_its_own_window() {
    let window = |seconds| {
        let set = Props { undo_window: Some(Duration::from_secs(seconds)), ..Props::default() };
        Edit::Update { set, reset: Vec::new() }
    };
    let mut catalog = Catalog::default();
    for (bucket, edit) in [("a", window(0)), ("b", window(100))] {
        catalog = catalog.changed(&change(Some(bucket), edit), second(1)).unwrap();
    }
    let own = ticket(0, 1);
    catalog = catalog.changed_under(Some(&own), &change(None, Edit::Drop), second(10)).unwrap();
    let gone = |catalog: &Catalog| {
        BUCKETS.map(|it| expiry(catalog, it).is_gone(Stamps::at(second(5)), Stamp::MAX))
    };
    assert_eq!(gone(&catalog), [true, false, false]);
    assert!(decide(&catalog, &own, Decision::Lapse, second(109)).is_err());
    catalog = decide(&catalog, &own, Decision::Lapse, second(110)).unwrap();
    assert_eq!(gone(&catalog), [true, true, false]);
    assert_eq!(Vec::from_iter(catalog.open_changes().into_values()), [second(86_410)]);
}

#[test]
fn past_the_limit_the_oldest_drop_becomes_final() {
    let drop = |catalog: Catalog, job| {
        catalog
            .changed_under(Some(&ticket(0, job)), &change(Some("a"), Edit::Drop), second(job))
            .unwrap()
    };
    let catalog = (1..=103).fold(Catalog::default(), drop);
    assert_eq!(catalog.open_changes().len(), 100);
    assert_eq!(expiry(&catalog, "a").cuts.dropped_before(), second(3));
}
