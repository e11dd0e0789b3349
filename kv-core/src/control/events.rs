//! What the audit trail says of a command, and of the end of a job.
//!
//! Members of different releases must give a command the same words, or their chains part.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::command::{Applied, Asked, BackupChange, CatalogChange, Command, Counted, Steer};
use super::state::State;
use crate::base::stamp::time_text;
use crate::cluster::audit::{Event, TRIMMED_THROUGH, Texts};
use crate::cluster::job::{Job, JobSpec, JobState, Task};
use crate::cluster::peer::{Peer, PeerChange, Types};
use crate::cluster::place::WhichLedger;
use crate::policy::catalog::{Change, Edit};
use crate::policy::props::Props;
use crate::policy::scope::Scope;
use crate::policy::window::Decision;
use crate::{Name, View};

/// A peer can change every bucket of a type at once.
const SCOPES_MAX: usize = 100;

/// A command that has been applied, and what was before it.
pub(super) struct Deed {
    pub id: u64,
    pub asked: Asked,
    pub command: Command,
    pub view: View,
    pub trimmed: u64,
}

fn texts<const N: usize>(fields: [(&str, Option<String>); N]) -> Texts {
    let set = fields.into_iter().filter_map(|(name, text)| Some((name.to_owned(), text?)));
    set.collect()
}

fn joined<T: AsRef<str>>(names: impl IntoIterator<Item = T>) -> Option<String> {
    let names = BTreeSet::from_iter(names.into_iter().map(|name| name.as_ref().to_owned()));
    (!names.is_empty()).then(|| Vec::from_iter(names).join(","))
}

fn accepted(call: &str) -> Event {
    Event::of_call(call, "accepted").unwrap_or_default()
}

fn state_text(state: JobState) -> &'static str {
    match state {
        JobState::Running => "running",
        JobState::Blocked => "blocked",
        JobState::Paused => "paused",
        JobState::Done => "done",
        JobState::Cancelled => "cancelled",
        JobState::Failed => "failed",
    }
}

fn call_to(decision: Decision) -> &'static str {
    if decision == Decision::Undo { "UndoJob" } else { "FinalizeJob" }
}

fn call_of(spec: &JobSpec) -> &'static str {
    if let Some((_, decision)) = spec.decides {
        return call_to(decision);
    }
    match spec.task {
        Task::Erase { .. } | Task::SweepExpired => "EraseKeys",
        Task::Reap | Task::SweepTombstones => "ReapTombs",
        Task::Repair => "RepairKeysRange",
        Task::Replicate => "ReplKeysRange",
        Task::Apply { .. } if spec.filter.scope.bucket.is_some() => "UpdateBucket",
        Task::Apply { .. } => "UpdateType",
        Task::Drop => "DropBucket",
        Task::Transfer => "Commit",
        Task::Backup => "Backup",
        Task::Prune => "PruneBackups",
        Task::Restore => "Restore",
        Task::Pin(_) => "PlaceHold",
        Task::Unpin(_) => "ReleaseHold",
    }
}

fn about(scope: &Scope, event: Event) -> Event {
    let bucket = scope.bucket.clone().unwrap_or_default();
    Event { bucket_type: scope.bucket_type.clone(), bucket, ..event }
}

fn of_job(job: &Job, event: Event) -> Event {
    let event = Event { job_id: job.id.to_string(), ..event };
    if job.spec.bucket_type().is_none() { event } else { about(&job.spec.filter.scope, event) }
}

/// Keys and terms are hashed for every job: the person may ask for a purge later.
fn job_details(spec: &JobSpec, salt: String) -> Texts {
    let filter = spec.filter.hashed(&salt);
    let salt = (filter != spec.filter).then_some(salt);
    let count = |count: usize| (count > 0).then(|| count.to_string());
    let terms = count(filter.terms().count()).filter(|_| !filter.more_terms.is_empty());
    let (index, term) = filter.index.map(|entry| (entry.name, entry.term.to_string())).unzip();
    texts([
        ("hold", Some(spec.hold.clone()).filter(|name| !name.is_empty())),
        ("salt", salt),
        ("index", index),
        ("term", term.filter(|_| terms.is_none())),
        ("terms", terms),
        ("keys", count(filter.listed_keys.len())),
        ("types", count(filter.types.len())),
        ("key_prefix", filter.key_prefix),
        ("start_key", filter.start_key),
        ("end_key", filter.end_key),
        ("modified_from", filter.modified_from.map(time_text)),
        ("modified_before", filter.modified_before.map(time_text)),
        ("segments", filter.segments.map(|segments| segments.ids.len().to_string())),
        ("purge", spec.task.is_purge().then(|| "true".to_owned())),
        ("rate_limit", spec.rate_limit.map(|rate| rate.to_string())),
        ("peer_id", spec.peer.clone()),
        ("directory", Some(spec.directory.clone()).filter(|path| !path.is_empty())),
        ("from", spec.from.as_ref().map(Scope::to_string)),
        (
            "ledger",
            match &spec.ledger {
                WhichLedger::Own => None,
                WhichLedger::At(place) => Some(place.to_string()),
                WhichLedger::Without => Some("none".to_owned()),
            },
        ),
        ("part_of", spec.request_id.clone().filter(|_| spec.is_part)),
    ])
}

pub(super) fn job_end(job: &Job) -> Event {
    let Job { spec, progress, .. } = job;
    let mut counts = vec![("changed", progress.counts.changed)];
    counts.extend((progress.counts.skipped > 0).then_some(("skipped", progress.counts.skipped)));
    counts.extend((progress.counts.held > 0).then_some(("held", progress.counts.held)));
    counts.extend((progress.counts.purged > 0).then_some(("purged", progress.counts.purged)));
    counts.extend(spec.task.is_purge().then_some(("written_since", progress.written_since)));
    let has_counts = !matches!(spec.task, Task::Backup | Task::Drop);
    let counts = counts.into_iter().filter(|_| has_counts);
    let event = Event {
        at: job.updated_at.max(spec.start),
        actor: spec.started_by.clone(),
        outcome: state_text(job.state).to_owned(),
        reason: spec.reason.clone(),
        details: texts([
            ("error", progress.error.as_ref().map(|text| format!("{text:.1024}"))),
            ("hold", Some(spec.hold.clone()).filter(|name| !name.is_empty())),
        ]),
        counts: counts.map(|(name, count)| (name.to_owned(), count)).collect(),
        ..accepted(call_of(spec))
    };
    of_job(job, event)
}

fn props_in(view: &View, scope: &Scope) -> Texts {
    view.catalog.rules_in(scope).map(|rules| Props::from(&rules.props).texts()).unwrap_or_default()
}

/// Leaves out what is the same before and after, unless it was `named`.
fn changing(mut before: Texts, mut after: Texts, named: &[&String], event: Event) -> Event {
    let same = before.iter().filter(|(name, text)| after.get(*name) == Some(text));
    let same = Vec::from_iter(same.map(|(name, _)| name.clone()));
    for name in same.iter().filter(|name| !named.contains(name)) {
        before.remove(name);
        after.remove(name);
    }
    Event { before, after, ..event }
}

fn peer_texts(peer: Option<&Peer>) -> Texts {
    let Some(peer) = peer else { return Texts::new() };
    let types = |types: &Types| joined(&types.0).unwrap_or_else(|| "*".to_owned());
    texts([
        ("addresses", joined(&peer.addresses)),
        ("sends", peer.sends.as_ref().map(types)),
        ("receives", peer.receives.as_ref().map(types)),
        ("paused", Some(peer.paused.to_string())),
    ])
}

fn feed_events(before: &View, after: &View) -> Vec<Event> {
    let mut events = Vec::new();
    for (call, has, lacks) in [("CreateFeed", after, before), ("DeleteFeed", before, after)] {
        for feed in has.catalog.feeds.values().filter(|it| lacks.catalog.feed(&it.name).is_err()) {
            let details = texts([
                ("feed", Some(feed.name.clone())),
                ("metadata_keys", joined(&feed.metadata_keys)),
                ("retention", Some(crate::base::stamp::span_text(feed.retention))),
            ]);
            let waiting = has.standing_of(feed).waiting_events();
            let counts = (waiting > 0).then(|| ("unacknowledged".to_owned(), waiting));
            let counts = counts.into_iter().collect();
            events.push(about(&feed.scope, Event { details, counts, ..accepted(call) }));
        }
    }
    events
}

fn nodes(names: &[Name]) -> Texts {
    texts([("storage_nodes", joined(names))])
}

impl State {
    pub(super) fn events_of(&self, deed: Deed, applied: Applied) -> Vec<Event> {
        let Deed { id, asked: Asked { by, at }, command, view: before, trimmed } = deed;
        let started = match applied {
            // The call was a repeat, and did nothing.
            Applied::Job(job) if job != self.view.version => return Vec::new(),
            Applied::Job(job) => self.job(job).map(|job| {
                let details = job_details(&job.spec, format!("{id:016x}"));
                let reason = job.spec.reason.clone();
                of_job(job, Event { reason, details, ..accepted(call_of(&job.spec)) })
            }),
            _ => None,
        };
        let own = |details| Event { details, ..Event::new("cluster", "done") };
        let mut events = match command {
            Command::Record(events) => return events,
            Command::StartJob(_) => Vec::from_iter(started),
            Command::ChangeCatalog(change) => vec![self.catalog_event(*change, &before, started)],
            Command::ChangeFeeds(_) => feed_events(&before, &self.view),
            Command::ChangePeers(change) => self.peer_events(change, &before),
            Command::CommitPlan(commit) => {
                let Some((plan, event)) = commit.0.zip(started) else { return Vec::new() };
                let mut details = event.details.clone();
                details.extend(texts([
                    ("leaving", joined(&plan.leaving)),
                    ("evicted", joined(&plan.evicted)),
                ]));
                let (before, after) = (nodes(before.ring().nodes()), nodes(plan.ring.nodes()));
                vec![Event { details, before, after, ..event }]
            }
            Command::SteerJob { id, steer, .. } => {
                let state = |job: &Arc<Job>| texts([("state", Some(state_text(job.state).into()))]);
                let event = accepted(match steer {
                    Steer::Pause => "PauseJob",
                    Steer::Resume => "ResumeJob",
                    Steer::Cancel => "CancelJob",
                });
                let steered = before.jobs.get(&id).zip(self.job(id));
                Vec::from_iter(steered.map(|(old, new)| {
                    of_job(new, Event { before: state(old), after: state(new), ..event })
                }))
            }
            Command::ChangeBackups(BackupChange::Forget { ledger, reason }) => {
                let details = texts([("ledger", Some(ledger.to_string()))]);
                vec![Event { details, reason, ..accepted("ForgetBackups") }]
            }
            Command::Rewind(to) => {
                let time = |stamp| texts([("time", Some(time_text(stamp)))]);
                let from = before.time_ahead_of(to).unwrap_or(to);
                vec![Event { before: time(from), after: time(to), ..accepted("Rewind") }]
            }
            Command::Form(founding) if before.topology.cluster_id.is_none() => {
                let backup = founding.restored.map(|seed| seed.id);
                let details = texts([("formed", Some(founding.cluster_id)), ("backup", backup)]);
                vec![Event { after: nodes(self.view.ring().nodes()), ..own(details) }]
            }
            Command::AdoptKey(_) => {
                let key = self.signing_key.as_ref().map(|key| key.public().to_string());
                vec![own(texts([("public_key", key)]))]
            }
            Command::TrimTrail(through) => {
                let counts = [("events".to_owned(), through.sequence - trimmed)].into();
                vec![Event { counts, ..own(texts([(TRIMMED_THROUGH, Some(through.hash))])) }]
            }
            _ => Vec::new(),
        };
        events.iter_mut().for_each(|event| (event.actor, event.at) = (by.clone(), at));
        events
    }

    fn catalog_event(&self, request: CatalogChange, old: &View, started: Option<Event>) -> Event {
        let CatalogChange { change: Change { bucket_type, bucket, edit }, counted, .. } = request;
        let scope = Scope::new(&bucket_type, bucket.as_deref());
        let counts = |name: &str| {
            let named = |Counted { objects, held, is_whole }| {
                let each =
                    [(name, objects)].into_iter().chain((held > 0).then_some(("held", held)));
                let bound = if is_whole { "" } else { "_at_least" };
                each.map(move |(name, count)| (format!("{name}{bound}"), count))
            };
            counted.into_iter().flat_map(named).collect()
        };
        let call = match edit {
            Edit::Decide { decision, .. } => call_to(decision),
            Edit::Delete => "DeleteType",
            _ => "CreateType",
        };
        let mut event = started.unwrap_or_else(|| about(&scope, accepted(call)));
        let undo_until = self.view.undo_until(self.view.version, &scope);
        let (mut ended, open) = (old.catalog.open_in(&scope), self.view.catalog.open_in(&scope));
        ended.retain(|its, _| {
            !open.contains_key(its)
                && !matches!(&edit, Edit::Decide { ticket, .. } if ticket == *its)
        });
        let ended = joined(ended.keys().take(SCOPES_MAX).map(|ticket| ticket.job.to_string()));
        event
            .details
            .extend(texts([("undo_until", undo_until.map(time_text)), ("also_final", ended)]));
        match edit {
            Edit::Decide { ticket, decision } => {
                let has_lapsed = (decision == Decision::Lapse).then(|| "true".to_owned());
                let of_job = Some(ticket.job.to_string());
                event.details.extend(texts([("of_job", of_job), ("lapsed", has_lapsed)]));
                changing(props_in(old, &scope), props_in(&self.view, &scope), &[], event)
            }
            Edit::Hold(_) | Edit::Delete => event,
            Edit::Create(props) => Event { after: props.texts(), ..event },
            Edit::Drop => Event { counts: counts("dropped"), ..event },
            Edit::Update { set, reset } => {
                let (set, event) = (set.texts(), Event { counts: counts("expired"), ..event });
                let named = Vec::from_iter(set.keys().chain(&reset));
                changing(props_in(old, &scope), props_in(&self.view, &scope), &named, event)
            }
        }
    }

    fn peer_events(&self, change: PeerChange, old: &View) -> Vec<Event> {
        let (call, ids) = match change {
            PeerChange::Send { id, .. } | PeerChange::Receive { id, .. } => {
                ("AddPeer", [id].into())
            }
            PeerChange::Pause { id, paused: true } => ("PausePeer", [id].into()),
            PeerChange::Pause { id, paused: false } => ("ResumePeer", [id].into()),
            PeerChange::Remove(ids) => ("RemovePeer", ids),
            PeerChange::Adopt { name, .. } | PeerChange::Follow { name, .. } => {
                return self.shared_rule_events(&name, old);
            }
            PeerChange::Learn(_) => return Vec::new(),
        };
        let event = |id: String| {
            let (before, after) = (old.topology.peers.get(&id), self.view.topology.peers.get(&id));
            let name = after.or(before).filter(|_| before != after)?.name.to_string();
            let details = texts([("peer", Some(name)), ("peer_id", Some(id))]);
            let event = Event { details, ..accepted(call) };
            Some(changing(peer_texts(before), peer_texts(after), &[], event))
        };
        ids.into_iter().filter_map(event).collect()
    }

    /// A peer's drops come as jobs, which have their own events.
    fn shared_rule_events(&self, name: &str, old: &View) -> Vec<Event> {
        let Ok(new) = self.view.catalog.bucket_type(name) else { return Vec::new() };
        let (whole, mut events) = (Scope::new(name, None), Vec::new());
        if new.record.is_deleted() {
            let event = about(&whole, accepted("DeleteType"));
            return Vec::from_iter(old.catalog.existing(name).is_ok().then_some(event));
        }
        let buckets = match old.catalog.existing(name) {
            Ok(old) => Vec::from_iter(old.buckets_apart(new)),
            Err(_) => new.special_buckets().collect(),
        };
        let call = if old.catalog.existing(name).is_ok() { "UpdateType" } else { "CreateType" };
        let of_buckets = buckets.into_iter().map(|it| ("UpdateBucket", Scope::new(name, Some(it))));
        let mut unlisted = 0;
        for (call, scope) in std::iter::once((call, whole)).chain(of_buckets) {
            let (before, after) = (props_in(old, &scope), props_in(&self.view, &scope));
            if before != after && events.len() == SCOPES_MAX {
                unlisted += 1;
            } else if before != after {
                events.push(changing(before, after, &[], about(&scope, accepted(call))));
            }
        }
        if let Some(last) = events.last_mut().filter(|_| unlisted > 0) {
            last.counts.insert("further_buckets".to_owned(), unlisted);
        }
        events
    }
}
