//! Applies commands in the order that Raft gives them. A command that fails changes nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::command::{Applied, CatalogChange, Command, Counted, Founding, Proposal};
use super::events::{Deed, job_end};
use super::state::State;
use crate::cluster::audit::Event;
use crate::cluster::job::{Job, JobId, JobSpec};
use crate::cluster::topology::{Store, Topology};
use crate::cluster::view::Section;
use crate::layout::ring::Ring;
use crate::policy::catalog::Edit;
use crate::policy::journal::Step;
use crate::policy::scope::Scope;
use crate::{Result, View, ensure};

/// Stores destroy data by a view's times, so those must hold in every later view.
fn assert_sound_step(before: &View, after: &View, is_applied: bool) {
    assert!(is_applied || before == after, "a command that fails changes nothing");
    let (old, new) = (&before.times, &after.times);
    let has_kept_up = new.agreed >= old.agreed
        && new.settled >= old.settled
        && new.fence.includes(old.fence)
        && new.spread.includes(old.spread);
    assert!(
        has_kept_up || after.rewind_version() > before.rewind_version(),
        "only a rewind takes times back"
    );
}

impl State {
    /// Far more proposals than fit in the few seconds for which one is retried.
    const RECENT_MAX: usize = 1024;

    /// Applies the entry at `version` of the Raft log, for a caller that stores no events.
    pub fn apply(&mut self, version: u64, proposal: Proposal) -> Result<Applied> {
        self.apply_recording(version, proposal, &mut Vec::new())
    }

    /// Also gives the events that the entry adds to the audit trail.
    pub fn apply_recording(
        &mut self,
        version: u64,
        proposal: Proposal,
        events: &mut Vec<Event>,
    ) -> Result<Applied> {
        self.view.version = version;
        if let Some((_, applied)) = self.recent.iter().find(|(id, _)| *id == proposal.id) {
            return Ok(*applied);
        }
        let before = cfg!(debug_assertions).then(|| self.view.clone());
        let Proposal { id, command, asked } = proposal;
        let (active, trimmed) = (self.view.jobs.value.clone(), self.trail.span.start.sequence);
        let deed = asked.map(|asked| Deed {
            id,
            asked,
            command: command.clone(),
            view: self.view.clone(),
            trimmed,
        });
        let applied = self.execute(command);
        before.inspect(|before| assert_sound_step(before, &self.view, applied.is_ok()));
        let applied = applied?;
        if self.recent.len() == Self::RECENT_MAX {
            self.recent.pop_front();
        }
        self.recent.push_back((id, applied));
        let mut new = deed.map(|deed| self.events_of(deed, applied)).unwrap_or_default();
        if self.trail.has_begun() {
            new.extend(self.unasked_events(&active));
        }
        events.extend(new.into_iter().map(|event| self.trail.span.append(event)));
        Ok(applied)
    }

    /// The ends of jobs, and of days.
    fn unasked_events(&mut self, active_before: &BTreeMap<JobId, Arc<Job>>) -> Vec<Event> {
        let mut events = self.trail.turn_day(self.view.times.agreed);
        if self.view.last_ending == Some(self.view.version) {
            for job in active_before.keys().filter_map(|id| self.ended_jobs.get(id)) {
                match job.spec.task.is_sweep() {
                    true => self.trail.count_sweep(job),
                    false => events.push(job_end(job)),
                }
            }
        }
        events
    }

    fn execute(&mut self, command: Command) -> Result<Applied> {
        let formed = self.view.topology.cluster_id.is_some();
        let is_forming = matches!(command, Command::Form(_));
        ensure!(formed || is_forming, NotReady, "the cluster has not formed yet");
        match command {
            Command::Form(_) if formed => {}
            Command::Form(founding) => self.form(founding)?,
            Command::Register { name, member } => self.register(name, member)?,
            Command::Forget(name) => self.forget(&name),
            Command::CommitPlan(commit) => {
                return self.commit_plan(commit.0, commit.1).map(Applied::Job);
            }
            Command::AdvanceTransfer { topology, answers } => {
                self.advance_transfer(topology, &answers)?
            }
            Command::Tick(tick) => self.tick(tick),
            Command::Rewind(to) => self.rewind(to)?,
            Command::OpenStore(opening) => return Ok(Applied::Store(self.open_store(opening))),
            Command::StoreFilled { node, epoch } => self.store_filled(&node, epoch)?,
            Command::CommitFence { topology, fence, answers, among } => {
                self.commit_fence(topology, fence, &answers)?;
                self.share_reap(among, |shared| shared.joined = shared.joined.max(fence.clock));
            }
            Command::ConfirmFence { fence, among } => self.share_reap(among, |shared| {
                shared.confirmed = shared.confirmed.max(fence.clock.min(shared.joined))
            }),
            Command::ChangeBackups(change) => self.change_backups(change)?,
            Command::ChangeCatalog(change) => return self.change_catalog(*change),
            Command::ChangeFeeds(change) => self.change_feeds(change)?,
            Command::ChangePeers(change) => self.change_peers(change)?,
            Command::StartJob(spec) if spec.task.hold().is_some() => {
                return self.start_hold_job(*spec).map(Applied::Job);
            }
            Command::StartJob(spec) => return self.start_job(*spec).map(Applied::Job),
            Command::ClaimJob { id, lease, holder } => self.claim_job(id, lease, holder)?,
            Command::SaveJob { id, lease, state, progress, at } => {
                self.save_job(id, lease, state, *progress, at)?;
            }
            Command::SteerJob { id, steer, at } => self.steer_job(id, steer, at)?,
            Command::AdoptKey(key) => self.adopt_key(key)?,
            Command::Record(_) => {}
            Command::TrimTrail(through) => self.trail.trim(through, &self.view)?,
        }
        Ok(Applied::Done)
    }

    fn form(&mut self, founding: Founding) -> Result<()> {
        let Founding { cluster_id, ring_size, max_clock_offset, members, store_ids, restored } =
            founding;
        Ring::check_size(ring_size)?;
        ensure!(!store_ids.is_empty(), InvalidArgument, "no initial member has the vnode role");
        let storing = members.iter().filter(|(name, _)| store_ids.contains_key(*name));
        let ring = match &restored {
            None => crate::cluster::plan::first_ring(
                ring_size,
                storing.map(|(name, member)| (name, member.zone.as_str())),
            ),
            Some(seed) => {
                let mut nodes = seed.ring.nodes().to_vec();
                nodes.sort();
                ensure!(
                    nodes.iter().eq(store_ids.keys()),
                    InvalidArgument,
                    "the backup was restored for the storage nodes {}; give exactly those in \
                     --initial-members, or restore it again with --nodes",
                    nodes.join(", ")
                );
                seed.ring.clone()
            }
        };
        let filled = |id| Store { id: Some(id), epoch: 0, unfilled_since: None, is_orphan: false };
        let stores = store_ids.into_iter().map(|(name, id)| (name, filled(id))).collect();
        *self.topology() = Topology {
            cluster_id: Some(cluster_id),
            max_clock_offset,
            members,
            ring,
            stores,
            ..Topology::default()
        };
        if let Some(seed) = restored {
            *self.view.catalog.edit(self.view.version) = seed.catalog;
            self.trail.span = seed.audit;
            self.inherit(&seed.id, seed.legacy);
            self.break_feeds();
        }
        Ok(())
    }

    fn change_catalog(&mut self, request: CatalogChange) -> Result<Applied> {
        let CatalogChange { change, at, confirmed, job, counted, is_undoable } = request;
        if let Some(id) = job.as_ref().map(|spec| self.repeated_job(spec)).transpose()?.flatten() {
            return Ok(Applied::Job(id));
        }
        let (at, ticket) =
            (self.cut_time(at), is_undoable.then(|| self.view.ticket(self.view.version)));
        let next = self.view.catalog.changed_under(ticket.as_ref(), &change, at)?;
        if let Edit::Update { .. } = change.edit {
            let scope = Scope::new(&change.bucket_type, change.bucket.as_deref());
            let shortened = self.view.catalog.shortened(&next, &scope)?;
            let confirmed = BTreeSet::from_iter(confirmed);
            ensure!(
                shortened.iter().all(|part| confirmed.contains(part)),
                Conflict,
                "the TTLs of {scope} changed while this change was checked; try again"
            );
        }
        let job = match change.edit {
            Edit::Hold(_) => job.and_then(|asked| {
                let holds = &next.bucket_type(&change.bucket_type).ok()?.record.holds.holds;
                let its = holds.iter().max_by_key(|hold| hold.since)?.job()?;
                Some(JobSpec { reason: asked.reason, started_by: asked.started_by, ..its })
            }),
            _ => job,
        };
        let job = job.map(|spec| self.start_job(spec)).transpose()?;
        if let Some((id, Counted { objects, held, .. })) = job.zip(counted) {
            self.set_counts(id, if change.edit == Edit::Drop { objects } else { 0 }, held);
        }
        let View { catalog, journal, version, .. } = &mut self.view;
        if change.is_quick_to_repeat(catalog) {
            journal.add(Arc::new(Step {
                after: catalog.changed_at,
                version: *version,
                change,
                at,
                ticket,
            }));
        }
        *catalog = Section { changed_at: *version, value: Arc::new(next) };
        Ok(job.map_or(Applied::Done, Applied::Job))
    }
}
