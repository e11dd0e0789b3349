use std::time::Duration;

use kv_core::Stamp;
use kv_core::cluster::job::{Cursor, JobSpec, JobState, Progress, Task};
use kv_core::cluster::member::{Member, Role};
use kv_core::control::{CatalogChange, Command, Founding, Proposal, State};
use kv_core::policy::catalog::{Change, Edit};
use kv_core::policy::filter::Filter;
use kv_core::policy::props::Props;
use kv_core::policy::scope::Scope;
use kv_core::records::index::{IndexEntry, Term};
use kv_core::scans::fold::{Order, Position};
use prost::Message;

use super::Wire;
use crate::internal;

fn sent<T: Wire<M>, M: Message + Default>(value: &T) -> T {
    T::from_wire(M::decode(&*value.to_wire().encode_to_vec()).unwrap()).unwrap()
}

fn change(bucket: Option<String>, edit: Edit) -> Command {
    let change = Change { bucket_type: "t".to_owned(), bucket, edit };
    let change = CatalogChange { is_undoable: true, ..CatalogChange::new(change, Stamp(0)) };
    Command::ChangeCatalog(Box::new(change))
}

fn dropping(bucket: usize) -> Command {
    change(Some(bucket.to_string()), Edit::Drop)
}

/// They have what protobuf leaves out unless told otherwise: zeros and empty texts that are set.
fn commands() -> Vec<Command> {
    let member = Member { roles: Role::ALL.into(), raft_id: Some(0), ..Member::default() };
    let founding = Founding {
        cluster_id: "c".to_owned(),
        ring_size: 8,
        max_clock_offset: Duration::from_millis(500),
        members: [("n1".into(), member)].into(),
        store_ids: [("n1".into(), u64::MAX)].into(),
        restored: None,
    };
    let props = Props {
        pr: "0".parse().ok(),
        w: "1".parse().ok(),
        sync: Some(false),
        sweeper_object_ttl: Some(Duration::ZERO),
        backend_object_ttl: Some(Duration::new(1, 1)),
        ..Props::default()
    };
    let filter = Filter {
        key_prefix: Some(String::new()),
        modified_from: Some(Stamp(0)),
        index: Some(IndexEntry { name: "i".to_owned(), term: Term::Number(0) }),
        ..Filter::over(Scope::new("t", None))
    };
    let lanes = [("n1".into(), None), ("n2".into(), Some(Position::start(Order::Time)))].into();
    let progress =
        Progress { cursor: Some(Cursor { lanes, ..Cursor::default() }), ..Progress::default() };
    vec![
        Command::Form(founding),
        change(None, Edit::Create(props)),
        dropping(0),
        Command::StartJob(Box::new(JobSpec::new(Task::Erase { purge: false }, filter, Stamp::MAX))),
        Command::SaveJob {
            id: 4,
            lease: 0,
            state: JobState::Running,
            progress: progress.into(),
            at: Stamp::MIN,
        },
    ]
}

#[test]
fn a_follower_ends_with_the_view_of_its_leader() {
    let (mut leader, mut follower, mut listener) = <(State, State, kv_core::View)>::default();
    for (id, command) in (1..).zip(commands()) {
        let proposal = Proposal { id, command, asked: None };
        follower.apply(id, sent::<_, internal::Proposal>(&proposal)).unwrap();
        leader.apply(id, proposal).unwrap();
        let update = leader.view.update_since(listener.version).unwrap();
        listener = listener.updated(sent::<_, internal::ViewUpdate>(&update)).unwrap();
        let snapshot = sent::<_, internal::State>(&leader);
        assert_eq!([&follower.view, &listener, &snapshot.view], [&leader.view; 3]);
        assert_eq!(snapshot.recent, leader.recent);
    }
}

#[test]
fn an_update_is_as_large_as_what_changed() {
    let (mut leader, mut version) = (State::default(), 0);
    let mut apply = |command| {
        version += 1;
        leader.apply(version, Proposal { id: version, command, asked: None }).unwrap();
        leader.view.clone()
    };
    let commands: [Command; 5] = commands().try_into().unwrap();
    let [form, create, _, Command::StartJob(mut job), save] = commands else {
        panic!("the fourth command starts a job")
    };
    job.filter.key_prefix = Some("k".repeat(4000));
    let mut views =
        Vec::from_iter([form, create, dropping(0), Command::StartJob(job.clone())].map(&mut apply));
    let waiting = (0..900).map(|_| Command::StartJob(job.clone()));
    views.extend(waiting.map(&mut apply).last());
    let (state, progress, at) = (JobState::Done, Box::default(), Stamp::MIN);
    views.push(apply(Command::SaveJob { id: 5, lease: 0, state, progress, at }));
    views.extend((1..300).map(dropping).chain([save]).map(&mut apply));

    let latest = views.last().unwrap();
    for (behind, view) in views.iter().rev().enumerate().skip(1) {
        let update: internal::ViewUpdate = latest.update_since(view.version).unwrap().to_wire();
        assert!(behind > 100 || update.encoded_len() < 200 + 60 * behind, "{behind} behind");
        let updated = view.updated(Wire::from_wire(update).unwrap()).unwrap();
        assert_eq!((&updated.catalog, &updated.jobs), (&latest.catalog, &latest.jobs));
    }
}

#[test]
fn a_later_release_may_add_fields_but_its_commands_are_not_guessed_at() {
    let unknown_field = [0xa0, 0x06, 1];
    let scope = Scope::new("t", Some("b"));
    let mut bytes = Wire::<internal::Scope>::to_wire(&scope).encode_to_vec();
    bytes.extend(unknown_field);
    assert_eq!(Scope::from_wire(internal::Scope::decode(&*bytes).unwrap()), Ok(scope));
    let command = internal::Command::decode(&unknown_field[..]).unwrap();
    assert!(Command::from_wire(command).unwrap_err().message.contains("this release lacks"));
}

#[test]
fn a_snapshot_carries_the_signing_key() {
    let key = kv_core::base::signing::SigningKey { seed: [0, 1, 2, u64::MAX] };
    let state = State { signing_key: Some(key.clone()), ..State::default() };
    assert_eq!(sent::<_, internal::State>(&state).key().unwrap().seed, key.seed);
    assert!(sent::<_, internal::State>(&State::default()).signing_key.is_none());
}
