//! The life of a job in the control plane.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::command::Steer;

use super::state::State;
use crate::base::limits;
use crate::cluster::job::{Counts, Job, JobId, JobQuery, JobSpec, JobState, Progress, Task};
use crate::{Name, Reason, Result, Stamp, ensure};

/// Ended jobs are kept by class, so that routine sweeps never push out a purge's receipt.
#[derive(Clone, Copy, PartialEq)]
enum History {
    Sweeps = 200,
    Requests = 2000,
    Receipts = 10_000,
}

impl History {
    fn of(job: &Job) -> Self {
        match job.spec.task {
            Task::Erase { purge: true } => Self::Receipts,
            task if task.is_sweep() => Self::Sweeps,
            _ => Self::Requests,
        }
    }
}

/// What the lists of all active jobs may hold together, as every member has those.
const LISTED_WHILE_ACTIVE: usize = 5 * limits::LISTED;
/// And those of the ended jobs, which are in every snapshot.
const LISTED_IN_HISTORY: usize = 20 * limits::LISTED;

/// A page that a cancelled job was working on has been written by then.
const IN_FLIGHT: Duration = Duration::from_secs(3);

fn listed(jobs: &BTreeMap<JobId, Arc<Job>>) -> usize {
    jobs.values().map(|job| job.spec.filter.listed()).sum()
}

impl State {
    pub(super) fn job(&self, id: JobId) -> Option<&Arc<Job>> {
        self.view.jobs.get(&id).or_else(|| self.ended_jobs.get(&id))
    }

    pub fn find_jobs(&self, query: &JobQuery) -> Vec<Arc<Job>> {
        if query.request_id.is_some() {
            return Vec::from_iter(self.job_of_request(&query.request_id).cloned());
        }
        let ids = match query.id {
            Some(id) => id..id.saturating_add(1),
            None => 0..query.before.unwrap_or(JobId::MAX),
        };
        let ended_limit = if query.active_only { 0 } else { query.limit };
        let ended = self.ended_jobs.range(ids.clone()).rev().take(ended_limit);
        let mut jobs: Vec<_> =
            self.view.jobs.range(ids).chain(ended).map(|(_, job)| job.clone()).collect();
        jobs.sort_by_key(|job| std::cmp::Reverse(job.id));
        jobs.truncate(query.limit);
        jobs
    }

    fn job_of_request(&self, request_id: &Option<String>) -> Option<&Arc<Job>> {
        let mut jobs = self.view.jobs.values().chain(self.ended_jobs.values());
        jobs.find(|job| job.spec.request_id == *request_id)
    }

    /// The job that an earlier call with the same `request_id` started.
    pub(super) fn repeated_job(&self, spec: &JobSpec) -> Result<Option<JobId>> {
        let job = spec.request_id.as_ref().and_then(|_| self.job_of_request(&spec.request_id));
        job.map(|job| job.repeated_by(spec)).transpose()
    }

    pub(super) fn start_job(&mut self, spec: JobSpec) -> Result<JobId> {
        if let Some(id) = self.repeated_job(&spec)? {
            return Ok(id);
        }
        let scope = &spec.filter.scope;
        spec.filter
            .bucket_types()
            .try_for_each(|name| self.view.catalog.bucket_type(name).map(drop))?;
        if let Some(job) = self.view.jobs.values().find(|job| job.forestalls(spec.task, scope)) {
            return Ok(job.id);
        }
        ensure!(
            self.view.jobs.len() < limits::ACTIVE_JOBS
                || spec.task.is_sweep()
                || spec.task == Task::Transfer,
            Overloaded,
            "{} jobs are active; wait for some to end, or cancel them",
            limits::ACTIVE_JOBS
        );
        ensure!(
            spec.filter.listed() == 0 || listed(&self.view.jobs) < LISTED_WHILE_ACTIVE,
            Overloaded,
            "the active jobs list {LISTED_WHILE_ACTIVE} keys and terms; wait for some to end"
        );
        Ok(self.add_job(spec))
    }

    fn add_job(&mut self, spec: JobSpec) -> JobId {
        let id = self.view.version;
        if spec.task.is_purge() {
            self.view.times.last_purge = id;
        }
        let (state, updated_at, progress) = (JobState::Running, spec.start, Progress::default());
        self.store_job(Job {
            id,
            spec,
            state,
            updated_at,
            holder: None,
            lease: 0,
            progress,
            changed_at: None,
            salt: None,
        });
        id
    }

    /// Whoever proposes it may have an old view.
    pub(super) fn start_hold_job(&mut self, spec: JobSpec) -> Result<JobId> {
        let is_due = self
            .view
            .holds_without_a_job()
            .any(|hold| (Some(hold.id), hold.since) == (spec.task.hold(), spec.start));
        ensure!(is_due, Conflict, "the hold {:?} needs no job", spec.hold);
        self.start_job(spec)
    }

    pub(super) fn set_counts(&mut self, id: JobId, changed: u64, held: u64) {
        if let Some(mut job) = self.view.jobs.get(&id).map(|job| Job::clone(job)) {
            job.progress.counts =
                Counts { matched: changed + held, changed, held, ..Counts::default() };
            self.store_job(job);
        }
    }

    pub(super) fn claim_job(&mut self, id: JobId, lease: u64, holder: Name) -> Result<()> {
        let job = self.leased_job(id, lease)?;
        self.store_job(Job { holder: Some(holder), lease: lease + 1, ..job });
        Ok(())
    }

    pub(super) fn save_job(
        &mut self,
        id: JobId,
        lease: u64,
        state: JobState,
        progress: Progress,
        at: Stamp,
    ) -> Result<()> {
        let was_stopped =
            |job: &&mut Arc<Job>| (job.state, job.lease) == (JobState::Cancelled, lease);
        if let Some(cancelled) = self.ended_jobs.get_mut(&id).filter(was_stopped) {
            Arc::make_mut(cancelled).progress.counts = progress.counts;
            return Ok(());
        }
        let job = self.leased_job(id, lease)?;
        // A pause outlives the last save of the sweeper that it stopped.
        let state =
            if job.state == JobState::Paused && !state.has_ended() { job.state } else { state };
        self.store_job(Job { state, progress, updated_at: at, ..job });
        self.reap_what_is_left(id);
        Ok(())
    }

    pub(super) fn steer_job(&mut self, id: JobId, steer: Steer, at: Stamp) -> Result<()> {
        if let Some(ended) = self.ended_jobs.get(&id) {
            let is_repeat = steer == Steer::Cancel && ended.state == JobState::Cancelled;
            ensure!(is_repeat, JobEnded, "job {id} has ended; start a new one");
            return Ok(());
        }
        let job = self.view.jobs.get(&id).ok_or_else(|| Job::unknown(id))?;
        ensure!(
            (job.spec.task, steer) != (Task::Transfer, Steer::Cancel),
            InvalidArgument,
            "a transfer cannot be left half done; pause it, or commit another plan in its place"
        );
        ensure!(
            steer != Steer::Cancel || job.spec.hold.is_empty(),
            InvalidArgument,
            "the work of a hold cannot be left half done; pause it, or release the hold"
        );
        let state = match steer {
            Steer::Pause => JobState::Paused,
            Steer::Cancel => JobState::Cancelled,
            Steer::Resume if job.state == JobState::Paused => JobState::Running,
            Steer::Resume => return Ok(()),
        };
        self.store_job(Job { state, updated_at: at, ..Job::clone(job) });
        self.reap_what_is_left(id);
        Ok(())
    }

    /// No later purge could find the tombstones of one that has ended early.
    fn reap_what_is_left(&mut self, id: JobId) {
        let has_ended_early = |job: &&Arc<Job>| {
            job.spec.task.is_purge() && job.state != JobState::Done && !job.progress.is_sealed
        };
        // A purge that was never claimed has erased nothing, and a log of format 1 starts no such job.
        let was_run = |job: &&Arc<Job>| job.holder.is_some() && job.salt.is_some();
        if let Some(purge) = self.ended_jobs.get(&id).filter(has_ended_early).filter(was_run) {
            let filter = purge.spec.filter.left_by_a_purge(purge.spec.start);
            let start = purge.updated_at.max(purge.spec.start).plus(IN_FLIGHT);
            let reason = format!("the tombstones of purge {id}");
            self.add_job(JobSpec { reason, ..JobSpec::new(Task::Reap, filter, start) });
        }
    }

    pub(super) fn end_job(&mut self, id: JobId, state: JobState) {
        if let Some(job) = self.view.jobs.get(&id) {
            let updated_at = job.updated_at.max(self.view.times.agreed);
            self.store_job(Job { state, updated_at, ..Job::clone(job) });
        }
    }

    fn leased_job(&self, id: JobId, lease: u64) -> Result<Job> {
        let job = self.view.jobs.get(&id).filter(|job| job.lease == lease);
        let lost = || Reason::Conflict.because(format!("job {id} has ended or changed hands"));
        job.map(|job| Job::clone(job)).ok_or_else(lost)
    }

    pub(super) fn store_job(&mut self, mut job: Job) {
        if job.state != JobState::Blocked {
            job.progress.blockers.clear();
        }
        job.changed_at = Some(self.view.version);
        if job.progress.is_sealed && job.salt.is_none() {
            // An earlier erase may have been given the same names.
            self.forget_names_until(Stamp::MAX);
        }
        if job.spec.task.is_purge() && (job.progress.is_sealed || job.state.has_ended()) {
            self.signing_key.iter().for_each(|key| job.forget_names(key));
        }
        if job.state.has_ended() || self.view.last_ending.is_none() {
            self.view.last_ending = Some(self.view.version);
        }
        let active = self.view.jobs.edit(self.view.version);
        if !job.state.has_ended() {
            active.insert(job.id, Arc::new(job));
            return;
        }
        active.remove(&job.id);
        job.progress.cursor = None;
        while job.spec.filter.listed() > 0
            && listed(&self.ended_jobs) + job.spec.filter.listed() > LISTED_IN_HISTORY
        {
            let first = self.ended_jobs.values().find(|job| job.spec.filter.listed() > 0);
            let Some(id) = first.map(|job| job.id) else { break };
            self.ended_jobs.remove(&id);
        }
        let class = History::of(&job);
        let of_class = || self.ended_jobs.values().filter(|job| History::of(job) == class);
        if of_class().count() >= class as usize
            && let Some(first_ended) = of_class().min_by_key(|job| job.updated_at).map(|job| job.id)
        {
            self.ended_jobs.remove(&first_ended);
        }
        self.ended_jobs.insert(job.id, Arc::new(job));
    }
}

impl Job {
    /// Its id, if a call with its `request_id` asks for the same work.
    pub fn repeated_by(&self, spec: &JobSpec) -> Result<JobId> {
        ensure!(
            self.spec.fingerprint == spec.fingerprint,
            InvalidArgument,
            "request_id {:?} started job {}, which is other work; use a new one",
            spec.request_id.as_deref().unwrap_or_default(),
            self.id
        );
        Ok(self.id)
    }

    pub fn unknown(id: impl std::fmt::Display) -> crate::Error {
        Reason::UnknownJob.because(format!(
            "there is no job \"{id:.40}\"; ListJobs or `ebb job list` shows the known ones"
        ))
    }
}
