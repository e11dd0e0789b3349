//! The jobs that place and release a hold.
//!
//! 1. Have every primary pin, or unpin, each record.
//! 2. After a placing, wait until each has had every earlier write. After a release, have a purge take
//!    what earlier ones had to leave.
//! 3. Once no backup is under way, commit that the hold's phase is over.
//! 4. Wait until every linked cluster has done as much. After a placing, send them what they may have
//!    let expire before they knew, and wait until that has arrived.
//! 5. Wait until every member has it.
//!
//! Invariant: a backup has a hold as it was in all of its parts, or with its job still to do.

use kv_core::cluster::blocker::Blocker;
use kv_core::cluster::job::{JobSpec, Task};
use kv_core::control::{CatalogChange, Command};
use kv_core::policy::catalog::{Change, Edit};
use kv_core::policy::filter::Filter;
use kv_core::policy::holds::HoldEdit;
use kv_core::records::pins::HoldId;
use kv_core::scans::fold::Select;
use kv_core::{Result, View};
use kv_replicas::HasReplicas;

use crate::run::{POLL, Run, SAVE_INTERVAL};

impl Run {
    pub async fn see_hold_through(&self, hold: HoldId) -> Result<()> {
        let task = self.spec.task;
        self.cover(task).await?;
        match task {
            Task::Pin(_) => self.await_earlier_writes().await,
            _ => self.insist(|| self.purge_what_was_left()).await,
        }
        self.wait_until(|view| self.backups(view)).await;
        self.insist(|| self.settle(hold)).await;
        if self.has_peers() {
            self.await_same_rules().await;
        }
        if self.has_peers() && task == Task::Pin(hold) {
            self.await_group(|group| group.iter().all(|(_, it)| !it.placing.contains(&hold))).await;
            self.cover_again(task).await?;
            self.align_peers().await;
        }
        self.wait_until(|view| self.lagging_members(view)).await;
        Ok(())
    }

    async fn await_earlier_writes(&self) {
        while self.node.view().shared() <= self.spec.start {
            self.block(self.node.reap_blockers(&self.node.view()));
            tokio::time::sleep(POLL).await;
        }
    }

    /// Repeats a step until it says that it is done.
    async fn insist<F: Future<Output = Result<bool>>>(&self, step: impl Fn() -> F) {
        loop {
            match step().await {
                Ok(true) => return self.block(Vec::new()),
                Ok(false) => self.block(Vec::new()),
                Err(error) => self.block(vec![self.failure_blocker(&self.node.name, &error)]),
            }
            tokio::time::sleep(SAVE_INTERVAL).await;
        }
    }

    /// Says whether nothing is left. A cluster that only follows gets the purge from upstream.
    async fn purge_what_was_left(&self) -> Result<bool> {
        let filter = Filter { left_by_holds: true, ..self.spec.filter.clone() };
        let (left, _) = self.node.replicas().count(filter.clone(), Select::ALL_VALUES).await?;
        let (view, now) = self.node.serving()?;
        let is_running = view.jobs.values().any(|job| job.spec.filter == filter);
        if left > 0 && !is_running && view.check_writable(&filter.scope.bucket_type).is_ok() {
            let JobSpec { hold, started_by, .. } = self.spec.clone();
            let reason = format!("what purges had to leave to the hold {hold}");
            let asked = self.node.asked_by(started_by.clone());
            let purge = JobSpec::new(Task::Erase { purge: true }, filter, now);
            self.node.start_job(Some(asked), JobSpec { hold, started_by, reason, ..purge }).await?;
        }
        Ok(left == 0)
    }

    fn backups(&self, view: &View) -> Vec<Blocker> {
        let backups = view.jobs.values().filter(|job| job.spec.task == Task::Backup);
        let blocker = |id| {
            let remedy = format!("let job {id} end, or cancel it");
            Blocker::new(&self.node.name, self.spec.start, "a backup is under way", remedy)
        };
        backups.map(|job| blocker(job.id)).collect()
    }

    async fn settle(&self, hold: HoldId) -> Result<bool> {
        let edit = Edit::Hold(HoldEdit::Settle { hold, since: self.spec.start });
        let bucket_type = self.spec.filter.scope.bucket_type.clone();
        // A change that was made before now is dated no later.
        let at = self.node.clock.now()?.plus(2 * self.node.max_clock_offset());
        let change = CatalogChange::new(Change { bucket_type, bucket: None, edit }, at);
        self.node.propose(Command::ChangeCatalog(Box::new(change))).await.map(|_| true)
    }
}
