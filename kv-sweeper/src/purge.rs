//! The end of a purge, after its erase.
//!
//! 1. Reap its tombstones, and any older ones of the keys that it was given.
//! 2. Wait until each feed has had its events acknowledged. Have each vnode and AAE store scrubbed.
//! 3. Erase and reap again, at every primary. If that finds anything, start over from step 2.
//! 4. Count the matching objects that were written since the purge began, and those that are held.
//! 5. Have it recorded, and written to the ledger of every backup.
//! 6. Once no active job has the same names, seal this one, which hashes the filters of it and of
//!    all that have ended. Have each control store scrubbed.
//!
//! Invariant: a receipt is given only after a whole round that found nothing to remove, and
//! once no restore can undo it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use kv_core::cluster::blocker::Blocker;
use kv_core::cluster::errand::Errand;
use kv_core::cluster::job::{Job, JobState, Task};
use kv_core::cluster::member::Role;
use kv_core::control::BackupChange;
use kv_core::policy::feeds::PAGES_TYPE;
use kv_core::policy::scope::Scope;
use kv_core::scans::fold::Select;
use kv_core::{Name, Result, View};
use kv_replicas::HasReplicas;

use crate::persisting::Setback;
use crate::run::{Run, SAVE_INTERVAL};

/// A sweep has dealt with a page of tombstones long before this.
const SWEEP_PATIENCE: Duration = Duration::from_secs(10);

impl Run {
    /// Step 1.
    pub async fn reap_own(&self) -> Result<()> {
        self.cover_again(Task::Reap).await?;
        // A sweep that has read one of them stores it again, before it too removes it.
        let version = self.node.view().version;
        let has_no_sweep = |view: &View| {
            let mut earlier = view.jobs.range(..=version).map(|(_, job)| job);
            !earlier.any(|job| job.spec.task == Task::SweepTombstones)
        };
        tokio::time::timeout(SWEEP_PATIENCE, self.node.view_where(has_no_sweep)).await.ok();
        Ok(())
    }

    pub async fn certify(&self) -> Result<()> {
        self.reap_own().await?;
        loop {
            self.outlast_feeds().await?;
            self.scrub_members(&[Role::Vnode, Role::Aae]).await;
            self.found.store(0, Ordering::Relaxed);
            self.cover_again(self.spec.task).await?;
            self.reap_own().await?;
            if self.found.load(Ordering::Relaxed) == 0 {
                break;
            }
        }
        let written_since = self.count_left(Select::WrittenAfter(self.spec.start)).await;
        let has_met_a_hold = !self.progress.lock().holds.is_empty();
        let held = if has_met_a_hold { self.count_left(Select::Held).await } else { 0 };
        self.persist(|| self.record(has_met_a_hold)).await?;
        self.outlast_namesakes().await;
        {
            let (progress, view) = (&mut *self.progress.lock(), self.node.view());
            // A hold keeps the names in its filter, even if it covers nothing.
            let names = BTreeSet::from_iter(self.spec.filter.names());
            let holds = view.catalog.holds().filter(|hold| {
                let has_its_type = |name| name == hold.filter.scope.bucket_type;
                hold.stands() && self.spec.filter.bucket_types().any(has_its_type)
            });
            let namesakes = holds.filter(|hold| hold.filter.names().any(|it| names.contains(&it)));
            progress.note_holds(namesakes.map(|hold| hold.name.clone()));
            // The count misses the objects that it has taken the term from; a blocked round, others.
            progress.counts.held = progress.counts.held.max(held);
            progress.written_since = written_since;
            progress.is_sealed = true;
        }
        self.forget_names().await;
        Ok(())
    }

    /// Step 5.
    async fn record(&self, has_met_holds: bool) -> Result<(), Setback> {
        self.change_backups(BackupChange::Record { job: self.id, has_met_holds }).await?;
        let (register, mut blockers) = (self.node.backups().await?, Vec::new());
        self.progress.lock().recorded_as = register.purges;
        kv_cluster::planted!("purge-in-no-ledger", let register = kv_core::cluster::backup::Register::default());
        for ledger in register.ledgers.keys() {
            let (found, failures) =
                self.node.replicas().run_at(ledger, &Errand::Record(ledger.clone())).await;
            let cause = match failures.first() {
                Some((name, error)) => format!("{name} cannot write it: {error}"),
                None if found.iter().all(|it| !it.has_ledger) => {
                    "no storage node finds it".to_owned()
                }
                None => {
                    self.note_gone(found).await?;
                    continue;
                }
            };
            let reason = format!("the purge must be in this erasure ledger, and {cause}");
            let remedy = format!(
                "bring it back, with the key that it was written with; or, if its backups are gone for good, run `ebb backup forget {ledger}`"
            );
            blockers.push(Blocker::new(
                &ledger.to_string().into(),
                self.node.clock.unchecked(),
                reason,
                remedy,
            ));
        }
        if blockers.is_empty() { Ok(()) } else { Err(Setback::Blocked(blockers)) }
    }

    async fn count_left(&self, select: Select) -> u64 {
        loop {
            match self.node.replicas().count(self.spec.filter.clone(), select.clone()).await {
                Ok((count, _)) => return count,
                Err(error) => self.block(vec![self.failure_blocker(&self.node.name, &error)]),
            }
            tokio::time::sleep(SAVE_INTERVAL).await;
        }
    }

    async fn outlast_namesakes(&self) {
        let names = BTreeSet::from_iter(self.spec.filter.names());
        loop {
            let view = self.node.view();
            let others =
                view.jobs.values().filter(|job| job.id != self.id && job.keeps_any_of(&names));
            let blocker = |job: &Arc<Job>| {
                let reason = format!("the filter of job {} has one of its keys or terms", job.id);
                let remedy = format!("let job {} end, or cancel it", job.id);
                Blocker::new(&self.node.name, self.spec.start, reason, remedy)
            };
            self.block(others.map(blocker).collect());
            if self.progress.lock().blockers.is_empty() {
                return;
            }
            self.node.view_where(|next| next.jobs.changed_at != view.jobs.changed_at).await;
        }
    }

    /// Step 6. A sweeper that takes a sealed job over has no filter left to do the others with.
    pub async fn forget_names(&self) {
        self.block(Vec::new());
        while self.node.view().jobs.get(&self.id).is_none_or(|job| job.salt.is_none()) {
            if let Err(error) = self.save(JobState::Running).await {
                tracing::debug!(job = self.id, %error, "cannot seal a purge");
                tokio::time::sleep(SAVE_INTERVAL).await;
            }
        }
        self.scrub_members(&[Role::Control]).await;
    }

    async fn scrub_members(&self, roles: &[Role]) {
        let mut clean = Vec::<Name>::new();
        loop {
            let (view, mut blockers) = (self.node.view(), Vec::new());
            let scopes = self.spec.filter.scopes().chain([Scope::new(PAGES_TYPE, None)]);
            let prefixes = Vec::from_iter(scopes.map(|scope| scope.prefix()));
            // One at a time, so that the other replicas serve at full speed.
            for (name, member) in &view.topology.members {
                let has = |role: &&Role| match role {
                    Role::Vnode => view.topology.is_storage_node(name),
                    _ => member.roles.contains(role),
                };
                let stores = Vec::from_iter(roles.iter().filter(has).copied());
                if !stores.is_empty() && !clean.contains(name) {
                    match self.scrub_stores(name, &stores, &prefixes, &view).await {
                        Some(blocker) => blockers.push(blocker),
                        None => clean.push(name.clone()),
                    }
                }
            }
            self.block(blockers);
            if self.progress.lock().blockers.is_empty() {
                return;
            }
            tokio::time::sleep(SAVE_INTERVAL).await;
        }
    }
}
