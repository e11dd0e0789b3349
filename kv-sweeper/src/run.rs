//! One job, from its claim to its end.
//!
//! 1. Go round every primary that can be reached.
//! 2. If that left anything out, wait, blocked by name, and go round again.
//! 3. Have the clusters that its links lead to do their parts.
//! 4. For a purge, reap and have each store scrubbed; for a change, see that each member has it.
//!
//! Progress is saved once a second. Invariant: every step can be repeated, so a job may go on
//! from any saved point; and it is done only after a round that left nothing out.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use kv_cluster::Node;
use kv_core::base::pace::{until_blind_retry, until_next_look};
use kv_core::cluster::blocker::Blocker;
use kv_core::cluster::job::{Job, JobId, JobSpec, JobState, Progress, Task};
use kv_core::cluster::peer::ClusterId;
use kv_core::control::Command;
use kv_core::{Error, Name, Reason, Result, Stamp, View};
use kv_replicas::HasReplicas;
use parking_lot::Mutex;
use tokio::sync::{RwLock, Semaphore, watch};
use tokio::time::Instant;

use crate::outlook::Outlook;
use crate::pace::Pace;

pub const SAVE_INTERVAL: Duration = Duration::from_secs(1);
pub const POLL: Duration = Duration::from_millis(200);
/// For a call that rewrites or copies a whole store.
pub const LONG_CALL: Duration = Duration::from_secs(24 * 3600);

/// How long a job that is stopped waits for the counts of the pages in hand.
const LAST_PAGES: Duration = Duration::from_secs(5);

pub async fn wait_longer(since: Instant) {
    tokio::time::sleep(until_next_look(since.elapsed())).await;
}

pub struct Run {
    pub node: Arc<Node>,
    pub id: JobId,
    pub spec: JobSpec,
    pub progress: Mutex<Progress>,
    pub pace: Pace,
    /// What went wrong on each node in the current round.
    pub failures: Mutex<Vec<(Name, Error)>>,
    /// The job's part in each peer cluster.
    pub parts: Mutex<BTreeMap<ClusterId, JobId>>,
    /// The keys that its scans have turned up, on any replica, and the tombstones that it has reaped.
    pub found: AtomicUsize,
    /// No tombstone that it is to reap was written after this.
    pub reaps_until: Mutex<Stamp>,
    /// Shared by the pages in hand, each until it is counted. A stop takes it whole.
    pub pages: RwLock<()>,
    lease: u64,
    outlook: watch::Receiver<Outlook>,
}

impl Run {
    pub fn new(
        node: Arc<Node>,
        job: &Job,
        turns: Arc<Semaphore>,
        outlook: watch::Receiver<Outlook>,
    ) -> Self {
        Self {
            node,
            id: job.id,
            spec: job.spec.clone(),
            progress: Mutex::new(job.progress.clone()),
            pace: Pace::new(job.spec.rate_limit, turns),
            failures: Mutex::default(),
            parts: Mutex::default(),
            found: AtomicUsize::new(0),
            reaps_until: Mutex::new(job.spec.start),
            pages: RwLock::default(),
            lease: job.lease,
            outlook,
        }
    }

    pub async fn until_over(self) {
        let is_stopped = |view: &View| {
            view.jobs
                .get(&self.id)
                .is_none_or(|job| job.lease != self.lease || !job.state.needs_sweeper())
        };
        let stop = async {
            self.node.view_where(is_stopped).await;
            tokio::time::timeout(LAST_PAGES, self.pages.write()).await
        };
        let state = tokio::select! {
            biased;
            _ = stop => JobState::Running,
            () = self.keep_saving() => JobState::Running,
            outcome = self.work() => outcome.map_or_else(|error| self.failed(&error), |()| JobState::Done),
        };
        while let Err(error) = self.save(state).await {
            if error.reason == Reason::Conflict {
                return;
            }
            tracing::warn!(job = self.id, %error, "cannot save the end of a job");
            tokio::time::sleep(SAVE_INTERVAL).await;
        }
        let counts = self.progress.lock().counts;
        let (job, task, scope) = (self.id, self.spec.task, &self.spec.filter.scope);
        if state.has_ended() && !task.is_sweep() {
            tracing::info!(
                job,
                ?task,
                scope = scope.to_string(),
                ?state,
                counts.changed,
                "a job has ended"
            );
        }
    }

    fn failed(&self, error: &Error) -> JobState {
        self.progress.lock().error = Some(error.to_string());
        JobState::Failed
    }

    pub async fn save(&self, state: JobState) -> Result<()> {
        let progress = Box::new(self.progress.lock().clone());
        let is_blocked = state == JobState::Running && !progress.blockers.is_empty();
        let state = if is_blocked { JobState::Blocked } else { state };
        let (id, lease, at) = (self.id, self.lease, self.node.clock.unchecked());
        self.node.propose(Command::SaveJob { id, lease, state, progress, at }).await.map(drop)
    }

    async fn keep_saving(&self) {
        let mut saved = self.progress.lock().clone();
        loop {
            tokio::time::sleep(SAVE_INTERVAL).await;
            let progress = self.progress.lock().clone();
            if progress != saved {
                match self.save(JobState::Running).await {
                    Ok(()) => saved = progress,
                    Err(error) => tracing::debug!(job = self.id, %error, "cannot save progress"),
                }
            }
        }
    }

    async fn work(&self) -> Result<()> {
        let task = self.spec.task;
        match task {
            Task::Transfer => return self.transfer().await,
            Task::Backup => return self.back_up().await,
            Task::Prune => return self.prune().await,
            Task::Restore => return self.restore().await,
            Task::Pin(hold) | Task::Unpin(hold) => return self.see_hold_through(hold).await,
            _ if task.is_sweep() => return self.round(task, false).await.map(drop),
            _ if self.progress.lock().is_sealed => {
                self.forget_names().await;
                return Ok(());
            }
            _ => {}
        }
        self.cover(task).await?;
        if self.has_peers() && !matches!(task, Task::Repair | Task::Replicate) {
            self.align_peers().await;
            // Meanwhile the peers may have sent older writes, or cuts of their own.
            self.cover_again(task).await?;
            if task.is_purge() {
                // A reap stores its tombstones at the peers, so it must not follow their scrubs.
                self.reap_own().await?;
            }
            self.run_parts().await?;
            if task == (Task::Erase { purge: false }) && !self.progress.lock().holds.is_empty() {
                // A part that ran after a hold's release has taken what was passed over here.
                self.await_same_rules().await;
                self.cover_again(task).await?;
            }
        }
        match task {
            Task::Drop | Task::Apply { .. } => {
                self.wait_until(|view| self.lagging_members(view)).await
            }
            Task::Erase { purge: true } => self.certify().await?,
            _ => {}
        }
        Ok(())
    }

    pub async fn cover_again(&self, task: Task) -> Result<()> {
        self.progress.lock().covered = false;
        self.cover(task).await
    }

    /// Goes round until a round leaves nothing out. The task is the job's, but for a purge's reap.
    pub async fn cover(&self, task: Task) -> Result<()> {
        kv_cluster::planted!("hold-without-a-round", let task = if matches!(task, Task::Pin(_)) { Task::Drop } else { task });
        match task {
            Task::Drop | Task::Apply { sweep: false } => return Ok(()),
            // These start ahead of every clock, and a round moves the stores' clocks to its start.
            // Nor is what a change expired dead by agreement before then.
            Task::Apply { sweep: true } | Task::Pin(_) | Task::Unpin(_) => {
                drop(self.node.view_where(|view| view.times.agreed > self.spec.start).await)
            }
            _ => {}
        }
        while !self.progress.lock().covered {
            self.spec
                .peer
                .as_ref()
                .map_or(Ok(()), |peer| self.node.view().topology.peer(peer).map(drop))?;
            let mut obstacles = self.obstacles(task).await;
            while task == Task::Reap && obstacles.is_empty() && !self.is_settled() {
                self.block(Vec::new());
                tokio::time::sleep(POLL).await;
                obstacles = self.obstacles(task).await;
            }
            self.block(Vec::new());
            if self.round(task, obstacles.is_empty()).await? {
                self.progress.lock().covered = true;
                break;
            }
            self.await_change(task, obstacles).await;
        }
        Ok(())
    }

    /// A time that no member's clock has passed. One from a wrong clock would be waited for in vain,
    /// or not be waited for at all.
    pub async fn time_ahead_of_all(&self) -> Stamp {
        loop {
            match self.node.clock.now() {
                Ok(now) => return now.plus(self.node.max_clock_offset()),
                Err(error) => self.block(vec![self.failure_blocker(&self.node.name, &error)]),
            }
            tokio::time::sleep(POLL).await;
        }
    }

    fn is_settled(&self) -> bool {
        let (view, until) = (self.node.view(), *self.reaps_until.lock());
        self.spec
            .filter
            .bucket_types()
            .all(|name| self.node.settled_with_peers(&view, name) > until)
    }

    /// What would keep a round that starts now from being the last.
    async fn obstacles(&self, task: Task) -> Vec<Blocker> {
        let view = self.node.view();
        if task == Task::Reap {
            if self.is_settled() && view.job_that_stops_reaping().is_none() {
                return self.node.store_blockers(&view);
            }
            return [self.node.reap_blockers(&view), self.peer_blockers()].concat();
        }
        let mut blockers = self.hints_before(&view, self.spec.start).await;
        blockers.extend(self.node.transfer_blocker(&view));
        blockers
    }

    /// The stores that cannot take part, or that hold a hint no later than `time`.
    pub async fn hints_before(&self, view: &View, time: Stamp) -> Vec<Blocker> {
        let mut blockers = Vec::new();
        // Asked directly: a report may be older than a write that was acknowledged before the job.
        for (name, answer) in self.node.replicas().advance_clocks(view, self.spec.start).await {
            match (self.node.store_blocker(&name, view), answer) {
                (Some(blocker), _) => blockers.push(blocker),
                (None, Err(error)) => blockers.push(self.failure_blocker(&name, &error)),
                (None, Ok(answer)) => {
                    let older =
                        answer.hints.into_iter().filter(|(_, oldest)| Stamp(*oldest) <= time);
                    blockers.extend(older.map(|(target, oldest)| {
                        Blocker::hints(&name, &target, Stamp(oldest).min(self.spec.start))
                    }));
                }
            }
        }
        blockers
    }

    pub fn failure_blocker(&self, name: &Name, error: &Error) -> Blocker {
        let remedy = format!("it is retried; if it lasts, see the log of {name}");
        Blocker::new(name, self.node.clock.unchecked(), error.to_string(), remedy)
    }

    /// Waits until one of the obstacles that a round began with has gone.
    async fn await_change(&self, task: Task, before: Vec<Blocker>) {
        let failures = std::mem::take(&mut *self.failures.lock());
        let began = Instant::now();
        loop {
            let (seen, now) = (Outlook::of(&self.node), self.obstacles(task).await);
            if now.is_empty() {
                self.block(
                    failures
                        .iter()
                        .map(|(name, error)| self.failure_blocker(name, error))
                        .collect(),
                );
                return tokio::time::sleep(if failures.is_empty() {
                    POLL
                } else {
                    SAVE_INTERVAL * 2
                })
                .await;
            }
            let has_gone = |old: &Blocker| now.iter().all(|blocker| blocker.holder != old.holder);
            let retry_at = began + until_blind_retry(self.node.view().jobs.len());
            let should_retry = before.iter().any(has_gone) || Instant::now() >= retry_at;
            self.block(now);
            if should_retry {
                return tokio::time::sleep(POLL).await;
            }
            wait_longer(began).await;
            if seen.lacks_a_store() {
                let mut outlook = self.outlook.clone();
                tokio::select! {
                    _ = outlook.wait_for(|outlook| *outlook != seen) => {}
                    () = tokio::time::sleep_until(retry_at) => {}
                }
            }
        }
    }

    /// Records the blockers. One that was there before keeps its date.
    pub fn block(&self, mut blockers: Vec<Blocker>) {
        let recorded = &mut self.progress.lock().blockers;
        blockers.dedup_by(|a, b| a.holder == b.holder && a.reason == b.reason);
        Blocker::keep_dates(&mut blockers, recorded);
        *recorded = blockers;
    }

    pub async fn wait_until(&self, blockers: impl Fn(&View) -> Vec<Blocker>) {
        loop {
            self.node.spread_view().await;
            self.block(blockers(&self.node.view()));
            if self.progress.lock().blockers.is_empty() {
                return;
            }
            tokio::time::sleep(POLL).await;
        }
    }

    /// The members that may still be serving by the rules from before this job.
    pub fn lagging_members(&self, view: &View) -> Vec<Blocker> {
        let lacks_change =
            |name: &&Name| self.node.contact(name).report.is_none_or(|r| r.view_version < self.id);
        let blocker = |name: &Name| {
            let behind =
                || Blocker::new(name, self.spec.start, "it has not got the change yet", "wait");
            self.node.member_blocker(name).unwrap_or_else(behind)
        };
        view.topology.members.keys().filter(lacks_change).map(blocker).collect()
    }
}
