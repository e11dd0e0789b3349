//! Starts the backups and the prunes that the settings ask for.

use std::sync::Arc;
use std::time::Duration;

use kv_cluster::{Node, Worker};
use kv_core::cluster::backup::place_in;
use kv_core::cluster::job::{JobSpec, Task};
use kv_core::cluster::member::Role;
use kv_core::cluster::pruning::to_prune;
use kv_core::cluster::schedule::Schedule;
use kv_core::policy::filter::Filter;
use kv_core::{Result, Stamp, View};

const LOOK_MIN: Duration = Duration::from_secs(1);
const LOOK_MAX: Duration = Duration::from_secs(60);
/// A job that has failed is started again after this many looks.
const LOOKS_PER_ATTEMPT: u32 = 10;

pub struct BackupSchedule(pub Arc<Node>);

impl Worker for BackupSchedule {
    const NAME: &'static str = "backup schedule";

    async fn step(&mut self) -> Result<Duration> {
        let node = &self.0;
        node.view_where(|view| view.backup_schedule().is_some()).await;
        let (view, now) = node.serving()?;
        let Some(schedule) = view.backup_schedule() else { return Ok(LOOK_MIN) };
        let shortest = if schedule.every.is_zero() {
            schedule.keep
        } else {
            schedule.every.min(schedule.keep)
        };
        let look = (shortest / 100).clamp(LOOK_MIN, LOOK_MAX);
        if node.responsible(view.topology.with_role(Role::Sweeper), 0) == Some(&node.name) {
            for spec in self.due(&view, schedule, now).await? {
                // Two sweepers that both take themselves to be responsible start one job.
                let attempt = now.0
                    / kv_core::base::stamp::micros(shortest.clamp(look, look * LOOKS_PER_ATTEMPT));
                let request_id =
                    Some(format!("scheduled {:?} {attempt}", spec.task).to_lowercase());
                let spec = JobSpec { request_id, reason: "the backup schedule".to_owned(), ..spec };
                node.start_job(Some(node.asked_by(String::new())), spec).await?;
            }
        }
        Ok(look)
    }
}

impl BackupSchedule {
    async fn due(&self, view: &View, schedule: &Schedule, now: Stamp) -> Result<Vec<JobSpec>> {
        let Schedule { repository, every, keep } = schedule;
        let mut backups = self.0.backups().await?.backups;
        backups.retain(|backup| backup.place.parent() == *repository);
        let is_idle = |task| {
            let is_its = |spec: &JobSpec| {
                spec.place().is_ok_and(|it| it == *repository || it.parent() == *repository)
            };
            !self.0.view().jobs.values().any(|job| job.spec.task == task && is_its(&job.spec))
        };
        let (mut due, filter) = (Vec::new(), Filter::whole_cluster());
        let last = backups.iter().filter(|it| it.is_whole).map(|it| it.began).max();
        if !every.is_zero()
            && last.is_none_or(|last| now.since(last) >= *every)
            && is_idle(Task::Backup)
        {
            let directory = place_in(repository, now, self.0.random.number()).to_string();
            due.push(JobSpec { directory, ..JobSpec::new(Task::Backup, filter.clone(), now) });
        }
        // Like all that is destroyed, by the agreed time.
        let before = view.times.agreed.minus(*keep);
        if !to_prune(&backups, before, |it| it.began < before && is_idle(Task::Backup)).is_empty()
            && is_idle(Task::Prune)
        {
            let filter = Filter { modified_before: Some(before), ..filter };
            due.push(JobSpec {
                directory: repository.to_string(),
                ..JobSpec::new(Task::Prune, filter, now)
            });
        }
        Ok(due)
    }
}
