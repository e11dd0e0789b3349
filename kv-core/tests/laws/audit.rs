//! What the audit trail says, and what its chain proves.

use std::time::Duration;

use kv_core::Stamp;
use kv_core::base::limits::DAY;
use kv_core::cluster::audit::{Check, Event, Link};
use kv_core::cluster::job::{JobSpec, JobState, Progress, Task};
use kv_core::cluster::member::{Member, Role};
use kv_core::control::{Asked, CatalogChange, Command, Counted, Proposal, State, Steer, Tick};
use kv_core::policy::catalog::{Change, Edit};
use kv_core::policy::filter::Filter;
use kv_core::policy::props::Props;
use kv_core::policy::scope::Scope;

use crate::receipts::{formed, has_name, named};

struct Run {
    state: State,
    events: Vec<Event>,
}

impl Run {
    fn new() -> Self {
        Self { state: formed(), events: Vec::new() }
    }

    fn try_apply(&mut self, by: Option<&str>, command: Command) -> kv_core::Result<u64> {
        let id = self.state.view.version + 1;
        let asked = by.map(|by| Asked { by: by.to_owned(), at: Stamp(id as i64) });
        let proposal = Proposal { id, command, asked };
        self.state.apply_recording(id, proposal, &mut self.events).map(|_| id)
    }

    fn ask(&mut self, command: Command) -> u64 {
        self.try_apply(Some("ana"), command).unwrap()
    }

    fn end(&mut self, id: u64, buckets: &[&str]) {
        let mut progress = Box::<Progress>::default();
        progress.counts.changed = buckets.len() as u64;
        buckets.iter().for_each(|bucket| progress.count_in(bucket, 1));
        let (state, at) = (JobState::Done, Stamp(100));
        self.try_apply(None, Command::SaveJob { id, lease: 0, state, progress, at }).unwrap();
    }

    fn sweep(&mut self, task: Task, buckets: &[&str]) {
        let id = self.try_apply(None, start(task, Filter::over(Scope::new("", None)))).unwrap();
        self.end(id, buckets);
    }

    fn tick(&mut self, agreed: Stamp) {
        self.try_apply(None, Command::Tick(Tick { agreed, ..Tick::default() })).unwrap();
    }
}

fn start(task: Task, filter: Filter) -> Command {
    Command::StartJob(Box::new(JobSpec::new(task, filter, Stamp(0))))
}

fn change(task: Task, edit: Edit, counted: Counted) -> Command {
    let spec = JobSpec::new(task, Filter::over(Scope::new("", Some("b"))), Stamp(0));
    let request_id = Some(format!("{task:?}"));
    Command::ChangeCatalog(Box::new(CatalogChange {
        change: Change { bucket_type: "default".to_owned(), bucket: Some("b".to_owned()), edit },
        at: Stamp(0),
        confirmed: vec![(Scope::new("", Some("b")), DAY)],
        job: Some(JobSpec { reason: "ticket 9".to_owned(), request_id, ..spec }),
        counted: Some(counted),
        is_undoable: true,
    }))
}

fn busy_day() -> Run {
    let mut run = Run::new();
    let set = Props { backend_object_ttl: Some(DAY), ..Props::default() };
    let (update, counted) =
        (Edit::Update { set, reset: Vec::new() }, Counted { objects: 7, held: 0, is_whole: true });
    run.ask(change(Task::Apply { sweep: false }, update, counted));
    for _repeat in 0..2 {
        run.ask(change(
            Task::Drop,
            Edit::Drop,
            Counted { objects: 40_403, held: 0, is_whole: false },
        ));
    }
    let purge = run.ask(start(Task::Erase { purge: true }, named()));
    run.end(purge, &["b"]);
    let id = run.ask(start(Task::Reap, named()));
    run.ask(Command::SteerJob { id, steer: Steer::Cancel, at: Stamp(0) });
    run
}

fn check(start: Link, events: &[Event], end: &Link) -> kv_core::Result<()> {
    let mut check = Check::from(start);
    events.iter().try_for_each(|event| check.take(event)).and_then(|()| check.finish(end))
}

#[test]
fn an_event_says_who_did_what_and_names_no_key_or_term() {
    let Run { events, state } = busy_day();
    let said = Vec::from_iter(events.iter().map(|it| format!("{} {}", it.call, it.outcome)));
    assert_eq!(
        said.join(", "),
        "UpdateBucket accepted, DropBucket accepted, EraseKeys accepted, EraseKeys done, \
         ReapTombs accepted, CancelJob accepted, ReapTombs cancelled"
    );
    let [update, drop, ..] = &events[..] else { unreachable!() };
    assert_eq!((&*update.actor, &*update.reason, update.counts["expired"]), ("ana", "ticket 9", 7));
    let ttls = [&update.before, &update.after].map(|props| &*props["backend_object_ttl"]);
    assert_eq!((ttls, update.after.contains_key("n_val")), (["0s", "1d"], false));
    assert_eq!(drop.counts["dropped_at_least"], 40_403);
    assert_eq!(state.view.jobs[&drop.job_id.parse().unwrap()].progress.counts.changed, 40_403);
    assert!(events.iter().all(|event| !has_name(&event.to_json())));
}

/// Members of two releases replay one log, and stored chains are checked for years.
#[test]
fn the_same_commands_give_the_same_chain_in_every_release() {
    assert_eq!(
        busy_day().state.trail.span.end.hash,
        "5f6f006d494c93547cbfef360c5c03f60313820c948a82e28ae6d0a598e30280"
    );
}

#[test]
fn any_changed_byte_and_any_missing_or_moved_event_breaks_the_chain() {
    let Run { events, state } = busy_day();
    let holds = |events: &[Event]| check(Link::default(), events, &state.trail.span.end).is_ok();
    assert!(holds(&events));
    for (at, event) in events.iter().enumerate() {
        for byte in 0..event.to_json().len() {
            let (mut json, mut changed) = (event.to_json().into_bytes(), events.clone());
            json[byte] ^= 1;
            if let Ok(event) = Event::from_json(str::from_utf8(&json).unwrap()) {
                changed[at] = event;
                assert!(!holds(&changed), "byte {byte} of event {at}");
            }
        }
        assert!(!holds(&[&events[..at], &events[at + 1..]].concat()));
        let mut moved = events.clone();
        moved.swap(at, (at + 1) % events.len());
        assert!(!holds(&moved));
    }
}

#[test]
fn only_a_trim_explains_a_missing_start_and_a_backup_holds_it_up() {
    let mut run = busy_day();
    let through = run.events[2].link();
    let holds = |run: &Run| check(through.clone(), &run.events[3..], &run.state.trail.span.end);
    assert!(holds(&run).unwrap_err().message.contains("no trim says so"));

    let backup = run.ask(start(Task::Backup, Filter::over(Scope::new("", None))));
    assert!(run.try_apply(Some(""), Command::TrimTrail(through.clone())).is_err());
    run.end(backup, &[]);
    run.ask(Command::TrimTrail(through.clone()));
    assert_eq!((holds(&run), run.events.last().unwrap().counts["events"]), (Ok(()), 3));
}

#[test]
fn sweeps_make_one_line_a_bucket_and_day() {
    let mut run = busy_day();
    let before = run.events.len();
    run.tick(Stamp(1));
    for _ in 0..300 {
        run.sweep(Task::SweepExpired, &["a", "a", "b"]);
        run.sweep(Task::SweepTombstones, &["a"]);
    }
    run.tick(Stamp(0).plus(DAY).previous());
    assert_eq!(run.events.len(), before);
    (1..4).for_each(|days| run.tick(Stamp(0).plus(days * DAY)));
    let lines = run.events[before..].iter();
    let lines = lines.map(|line| (&*line.bucket, line.counts["expired"], line.counts["reaped"]));
    assert_eq!(Vec::from_iter(lines), [("a", 600, 300), ("b", 300, 0)]);
}

#[test]
fn a_log_of_format_1_makes_no_event_wherever_its_replay_starts() {
    let mut run = Run::new();
    let id = run.try_apply(None, start(Task::Reap, named())).unwrap();
    run.end(id, &["a"]);
    run.sweep(Task::SweepExpired, &["a"]);
    run.tick(Stamp(1));
    assert_eq!((run.events, run.state.trail), Default::default());
}

#[test]
fn the_longest_retention_of_the_control_members_holds() {
    let mut run = Run::new();
    let mut with = |name: &str, role, seconds: Option<u64>| {
        let audit_retention = seconds.map(Duration::from_secs);
        let member = Member { roles: [role].into(), audit_retention, ..Member::default() };
        run.try_apply(None, Command::Register { name: name.into(), member }).unwrap();
        run.state.view.audit_retention().map(|retention| retention.as_secs())
    };
    assert_eq!(with("a", Role::Control, Some(60)), Some(60));
    assert_eq!(with("b", Role::Control, Some(10)), Some(60));
    assert_eq!(with("c", Role::Gateway, Some(90)), Some(60));
    assert_eq!(with("d", Role::Control, None), None);
}
