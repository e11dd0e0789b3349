//! What is kept of a purge, and what its receipt proves.

use std::collections::BTreeSet;
use std::time::Duration;

use kv_core::base::limits;
use kv_core::base::signing::SigningKey;
use kv_core::cluster::job::{JobSpec, JobState, Progress, Task};
use kv_core::cluster::member::{Member, Role};
use kv_core::cluster::receipt::{Forgery, Receipt};
use kv_core::control::{Command, Founding, Proposal, State, Tick};
use kv_core::policy::filter::Filter;
use kv_core::policy::scope::Scope;
use kv_core::records::index::{IndexEntry, Term};
use kv_core::{Reason, Stamp};

pub const KEY: SigningKey = SigningKey { seed: [1, 2, 3, 4] };
const OTHER_KEY: SigningKey = SigningKey { seed: [1, 2, 3, 5] };

fn by_term(name: &str, term: Term) -> Filter {
    let index = Some(IndexEntry { name: name.to_owned(), term });
    Filter { index, ..Filter::over(Scope::new("", None)) }
}

pub fn named() -> Filter {
    Filter {
        key_prefix: Some("Jo/".to_owned()),
        start_key: Some("Jo/1".to_owned()),
        end_key: Some("Jo/9".to_owned()),
        modified_from: Some(Stamp(-1)),
        ..by_term("email", Term::Text("Jo@example.com".to_owned()))
    }
}

pub fn has_name(text: &str) -> bool {
    text.contains("Jo/") || text.contains("Jo@")
}

pub fn apply(state: &mut State, command: Command) -> u64 {
    let version = state.view.version + 1;
    state.apply(version, Proposal { id: version, command, asked: None }).unwrap();
    version
}

pub fn formed() -> State {
    let founding = Founding {
        cluster_id: "c".to_owned(),
        ring_size: 8,
        max_clock_offset: Duration::from_millis(500),
        members: [("n1".into(), Member::default())].into(),
        store_ids: [("n1".into(), 1)].into(),
        restored: None,
    };
    let mut state = State::default();
    apply(&mut state, Command::Form(founding));
    state
}

fn run(state: &mut State, purge: bool, filter: Filter, until: JobState) -> u64 {
    let spec = JobSpec::new(Task::Erase { purge }, filter, Stamp(1_000_000));
    let id = apply(state, Command::StartJob(Box::new(spec)));
    let mut progress = Progress { clean: [("n1".into(), Stamp(2))].into(), ..Progress::default() };
    progress.counts.changed = 3;
    progress.count_in("b", 1);
    let (progress, at) = (Box::new(progress), Stamp(3_000_000));
    apply(state, Command::SaveJob { id, lease: 0, state: until, progress, at });
    id
}

fn document(filter: Filter) -> String {
    let mut state = formed();
    apply(&mut state, Command::AdoptKey(KEY));
    let id = run(&mut state, true, filter, JobState::Done);
    state.receipt(id, &KEY).unwrap()
}

#[test]
fn no_purge_that_has_ended_keeps_a_name_whenever_the_key_was_made() {
    for end in [JobState::Done, JobState::Cancelled, JobState::Failed] {
        let mut state = formed();
        let early = run(&mut state, true, named(), end);
        apply(&mut state, Command::AdoptKey(KEY));
        let late = run(&mut state, true, named(), end);
        apply(&mut state, Command::AdoptKey(OTHER_KEY));
        assert!(!has_name(&serde_json::to_string(&state).unwrap()));
        assert_eq!(state.key().unwrap().seed, KEY.seed);
        let [early, late] = [early, late].map(|id| &state.ended_jobs[&id]);
        assert_ne!(early.spec.filter, late.spec.filter, "nothing links two purges");
        assert_eq!(early.spec.filter, named().hashed(early.salt.as_ref().unwrap()));
    }
}

#[test]
fn any_other_job_loses_its_names_by_the_deadline_or_with_the_next_purge() {
    let names = |state: &State| has_name(&serde_json::to_string(state).unwrap());
    let mut state = formed();
    apply(&mut state, Command::AdoptKey(KEY));
    let (roles, erase_within) = ([Role::Control].into(), Some(Duration::from_secs(100)));
    let member = Member { roles, erase_within, ..Member::default() };
    apply(&mut state, Command::Register { name: "n2".into(), member });
    let listed = || Filter { listed_keys: ["Jo/2".to_owned()].into(), ..named() };
    run(&mut state, false, listed(), JobState::Done);
    for (agreed, keeps_names) in [(12_999_999, true), (13_000_000, false)] {
        apply(&mut state, Command::Tick(Tick { agreed: Stamp(agreed), ..Tick::default() }));
        assert_eq!(names(&state), keeps_names);
    }

    run(&mut state, false, listed(), JobState::Cancelled);
    let id = run(&mut state, true, listed(), JobState::Running);
    let before = state.view.clone();
    let progress = Box::new(Progress { is_sealed: true, ..Progress::default() });
    let running = JobState::Running;
    apply(&mut state, Command::SaveJob { id, lease: 0, state: running, progress, at: Stamp(0) });
    assert!(!names(&state));
    let update = state.view.update_since(before.version).unwrap();
    assert_eq!(before.updated(update).unwrap().jobs, state.view.jobs);
}

#[test]
fn lists_take_bounded_room_in_the_view_and_in_the_history() {
    let listed_keys = BTreeSet::from_iter((0..limits::LISTED).map(|key| key.to_string()));
    let (mut state, list) =
        (formed(), Filter { listed_keys, ..Filter::over(Scope::new("", None)) });
    let plain = run(&mut state, true, named(), JobState::Done);
    (0..25).for_each(|_| _ = run(&mut state, true, list.clone(), JobState::Done));
    assert!(state.ended_jobs.len() == 21 && state.ended_jobs.contains_key(&plain));
    (0..5).for_each(|_| _ = run(&mut state, true, list.clone(), JobState::Running));
    let command = Command::StartJob(Box::new(JobSpec::new(Task::Reap, list, Stamp(1))));
    let refusal = state.apply(1000, Proposal { id: 1000, command, asked: None });
    assert_eq!(refusal.unwrap_err().reason, Reason::Overloaded);
}

#[test]
fn only_a_purge_that_is_done_has_a_receipt() {
    let mut state = formed();
    apply(&mut state, Command::AdoptKey(KEY));
    for (purge, until) in [
        (false, JobState::Done),
        (true, JobState::Running),
        (true, JobState::Cancelled),
        (true, JobState::Failed),
    ] {
        let id = run(&mut state, purge, named(), until);
        assert_eq!(state.receipt(id, &KEY).unwrap_err().reason, Reason::NoReceipt);
    }
}

#[test]
fn a_changed_byte_fails_a_receipt() {
    let compact = document(named()).parse::<serde_json::Value>().unwrap().to_string();
    let key = KEY.public();
    let is_valid = |text: &str| Receipt::verify(text, &key).is_ok_and(|verdict| verdict.is_ok());
    assert!(is_valid(&compact));
    for (at, bit) in (0..compact.len()).flat_map(|at| [1, 2, 32].map(|bit| (at, bit))) {
        let mut bytes = compact.clone().into_bytes();
        bytes[at] ^= bit;
        assert!(!is_valid(std::str::from_utf8(&bytes).unwrap()), "{at} ^ {bit}");
    }
    for (part, edited) in [
        (r#""erased":3"#, r#""erased":30,"erased":3"#),
        (r#""erased":3"#, r#""erased":3,"backups":"clean""#),
        (r#""bucket":null,"#, ""),
    ] {
        assert!(compact.contains(part) && !is_valid(&compact.replace(part, edited)), "{edited}");
    }
    assert_eq!(Receipt::verify(&compact, &OTHER_KEY.public()), Ok(Err(Forgery::OtherKey)));
}

#[test]
fn a_receipt_is_about_exactly_what_its_purge_was_given() {
    let read = |filter| Receipt::verify(&document(filter), &KEY.public()).unwrap().unwrap();
    let (number, text) = (|| Term::Number(42), || Term::Text("42".to_owned()));
    let receipt = read(by_term("id", number()));
    assert_eq!((receipt.erased, receipt.erased_in_other_buckets), (3, 2));
    assert_eq!(receipt.done_at, "1970-01-01T00:00:03Z");
    assert!(receipt.filter.has(&by_term("id", number())));
    for other in [by_term("id", text()), by_term("age", number()), by_term("id", Term::Number(4))] {
        assert!(!receipt.filter.has(&other), "{other:?}");
    }
    let starting = |key: &str| Filter { start_key: Some(key.to_owned()), ..Filter::default() };
    assert!(!receipt.filter.has(&starting("Jo/1")));
    let filter = read(named()).filter;
    assert!(
        filter.has(&named()) && filter.has(&starting("Jo/1")) && !filter.has(&starting("Jo/9"))
    );
}

#[test]
fn a_hash_is_what_sha256sum_gives() {
    let hashed = named().hashed("00");
    assert_eq!(
        hashed.key_prefix.unwrap(),
        "sha256:b53d4bf40ae492a4690a464b4af37d355158dc4170a42c98b9a7463588ae41fd"
    );
    assert_eq!(
        hashed.index.unwrap().term,
        Term::Text(
            "sha256:29f9619f5ab13553e6e9019e472878e27b26e89ddc53e35d47865fa3bac520ef".to_owned()
        )
    );
}

#[test]
fn counts_by_bucket_are_bounded() {
    let mut progress = Progress::default();
    (0..1000).chain(0..1000).for_each(|bucket| progress.count_in(&bucket.to_string(), 1));
    assert_eq!((progress.by_bucket.len(), progress.by_bucket["99"]), (100, 2));
}
