//! Jobs, sweeps, backups and blockers.

use kv_core::cluster::backup::Known;
use kv_core::cluster::blocker::Blocker;
use kv_core::cluster::job::{Job, JobState, Sweep, Task};
use kv_core::cluster::schedule::Schedule;
use kv_core::policy::window::Decision;

use crate::time::{from_duration, timestamp};
use crate::v1;

impl From<Task> for v1::JobKind {
    fn from(task: Task) -> Self {
        match task {
            Task::Erase { .. } | Task::SweepExpired => Self::EraseKeys,
            Task::Reap | Task::SweepTombstones => Self::ReapTombs,
            Task::Repair => Self::RepairKeys,
            Task::Replicate => Self::ReplKeys,
            Task::Apply { .. } => Self::UpdateProps,
            Task::Drop => Self::DropBucket,
            Task::Transfer => Self::Transfer,
            Task::Backup => Self::Backup,
            Task::Prune => Self::PruneBackups,
            Task::Restore => Self::Restore,
            Task::Pin(_) => Self::PlaceHold,
            Task::Unpin(_) => Self::ReleaseHold,
        }
    }
}

impl From<JobState> for v1::JobState {
    fn from(state: JobState) -> Self {
        match state {
            JobState::Running => Self::Running,
            JobState::Blocked => Self::Blocked,
            JobState::Paused => Self::Paused,
            JobState::Done => Self::Done,
            JobState::Cancelled => Self::Cancelled,
            JobState::Failed => Self::Failed,
        }
    }
}

impl v1::JobState {
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Done | Self::Cancelled | Self::Failed)
    }
}

impl From<Blocker> for v1::Blocker {
    fn from(Blocker { holder, reason, since, remedy }: Blocker) -> Self {
        Self { holder: holder.to_string(), reason, since: timestamp(since), remedy }
    }
}

impl From<&Job> for v1::Job {
    fn from(job: &Job) -> Self {
        let Job { spec, progress, .. } = job.clone();
        let origin = spec.origin().map(|(id, cluster)| (id.to_owned(), cluster.to_owned()));
        let (origin_job_id, origin_cluster) = origin.unwrap_or_default();
        let (from, update) = (spec.from.unwrap_or_default(), spec.update.unwrap_or_default());
        let clean = progress.clean.into_iter();
        let (is_erase, left_by_holds) = (spec.task.hold().is_none(), spec.filter.left_by_holds);
        let kind = match spec.decides {
            Some((_, Decision::Undo)) => v1::JobKind::Undo,
            Some(_) => v1::JobKind::Finalize,
            None => spec.task.into(),
        };
        Self {
            job_id: job.id.to_string(),
            kind: kind.into(),
            of_job_id: spec.decides.map(|(id, _)| id.to_string()).unwrap_or_default(),
            // The catalog has that.
            undo_until: None,
            state: v1::JobState::from(job.state).into(),
            filter: (!spec.task.is_of_whole_cluster()).then(|| spec.filter.into()),
            started_by: spec.started_by,
            directory: spec.directory,
            reason: spec.reason,
            started_at: timestamp(spec.start),
            updated_at: timestamp(job.updated_at),
            finished_at: timestamp(job.updated_at.max(job.spec.start))
                .filter(|_| job.state.has_ended()),
            matched: progress.counts.matched,
            changed: progress.counts.changed,
            skipped: progress.counts.skipped,
            held: progress.counts.held,
            holds: Some(spec.hold)
                .filter(|name| !name.is_empty() && !is_erase)
                .into_iter()
                .chain(progress.holds)
                .collect(),
            left_by_holds,
            purged_keys: progress.counts.purged,
            bytes: progress.counts.bytes,
            bytes_sent: progress.counts.bytes_sent,
            examined: progress.counts.examined,
            blockers: progress.blockers.into_iter().map(Into::into).collect(),
            rate_limit: spec.rate_limit,
            automatic: spec.task.is_sweep(),
            purge: spec.task.is_purge(),
            purged: clean
                .map(|(node, at)| v1::Purged { holder: node.to_string(), clean_at: timestamp(at) })
                .collect(),
            written_since: progress.written_since,
            salt: job.salt.clone().unwrap_or_default(),
            error: progress.error.unwrap_or_default(),
            sweeper: job.holder.as_deref().unwrap_or_default().to_owned(),
            request_id: spec.request_id.unwrap_or_default(),
            origin_cluster,
            origin_job_id,
            undone_by_job_id: String::new(),
            from_bucket_type: from.bucket_type,
            from_bucket: from.bucket.unwrap_or_default(),
            props_before: update.before.into_iter().collect(),
            props_after: update.after.into_iter().collect(),
            expired: update.expired,
        }
    }
}

impl v1::Backup {
    pub fn new(backup: &Known, schedule: Option<&Schedule>) -> Self {
        Self {
            id: backup.id.clone(),
            place: backup.place.to_string(),
            began_at: timestamp(backup.began),
            whole: backup.is_whole,
            expires_at: schedule.and_then(|it| it.expiry(backup)).and_then(timestamp),
            ledger: backup.ledger.to_string(),
        }
    }
}

impl From<Sweep> for v1::Sweep {
    fn from(sweep: Sweep) -> Self {
        Self {
            bucket_type: sweep.scope.bucket_type,
            bucket: sweep.scope.bucket.unwrap_or_default(),
            kind: v1::JobKind::from(sweep.task).into(),
            period: Some(from_duration(sweep.period)),
            last: sweep.last.and_then(timestamp),
            next: timestamp(sweep.next),
            backlog: sweep.backlog,
            examined: sweep.examined,
            job_id: sweep.job.map(|id| id.to_string()).unwrap_or_default(),
            sweeper: sweep.sweeper.to_string(),
            blocked: Some(0),
        }
    }
}
