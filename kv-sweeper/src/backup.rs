//! Takes a backup.
//!
//! 1. Wait for earlier backups into the same repository, as this one builds on the last of them.
//! 2. Claim its place and make its ledger. Commit that it has begun, so that purges go to that ledger.
//! 3. Have each partition written by one primary that is owed nothing there, as a fold would read it.
//! 4. Have the audit trail written, and then the manifest.
//!
//! Invariant: each key is read once, from a store that has every write and delete from before the job.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::join_all;
use kv_core::cluster::backup::{Known, Part};
use kv_core::cluster::blocker::Blocker;
use kv_core::cluster::errand::Errand;
use kv_core::cluster::job::{Counts, Job, Task};
use kv_core::cluster::place::Place;
use kv_core::control::BackupChange;
use kv_core::layout::ring::Partition;
use kv_core::{Name, Reason, Result, View};
use kv_replicas::HasReplicas;
use kv_replicas::errands::Failure;
use parking_lot::Mutex;

use crate::persisting::Setback;
use crate::run::Run;

type Parts = Mutex<BTreeMap<(u32, Partition), Part>>;

impl Run {
    pub async fn back_up(&self) -> Result<()> {
        let place = self.spec.place()?;
        self.wait_until(|view| self.earlier_backups(view, &place)).await;
        let backup = self.persist(|| self.begin(&place)).await?;
        if backup.is_whole {
            return Ok(());
        }
        let parts = Parts::default();
        for n_val in self.node.view().catalog.n_vals() {
            self.persist(|| self.write_parts(n_val, &parts)).await?;
        }
        let parts =
            Vec::from_iter(parts.into_inner().into_values().filter(|part| part.objects > 0));
        self.persist(|| self.finish(&backup, &parts)).await
    }

    fn earlier_backups(&self, view: &View, place: &Place) -> Vec<Blocker> {
        let is_beside = |job: &&Arc<Job>| {
            job.spec.task == Task::Backup
                && job.spec.place().is_ok_and(|it| it.parent() == place.parent())
        };
        let blocker = |job: &Arc<Job>| {
            let remedy = format!("let job {} end, or cancel it", job.id);
            Blocker::new(
                &self.node.name,
                self.spec.start,
                "an earlier backup into its repository is under way",
                remedy,
            )
        };
        view.jobs.range(..self.id).map(|(_, job)| job).filter(is_beside).map(blocker).collect()
    }

    async fn begin(&self, place: &Place) -> Result<Known, Setback> {
        let register = self.node.backups().await?;
        let backup = Known::of(self.id, &self.spec, &self.node.view(), &register)?;
        if let Some(begun) = register.backups.iter().find(|it| it.id == backup.id) {
            return Ok(begun.clone());
        }
        if register.ledgers.contains_key(&backup.ledger) {
            self.check_ledger(&backup.ledger).await?;
        }
        let first_purge =
            register.ledgers.get(&backup.ledger).copied().unwrap_or(register.purges + 1);
        let claim = Errand::Claim { job: self.id, first_purge };
        Setback::unless_any(self.node.replicas().run_at(place, &claim).await)?;
        self.change_backups(BackupChange::Begin { backup: backup.clone(), first_purge }).await?;
        Ok(backup)
    }

    /// A new ledger in the place of one whose volume is away would let purges end without the real one.
    async fn check_ledger(&self, ledger: &Place) -> Result<(), Setback> {
        let (found, failures) =
            self.node.replicas().run_at(ledger, &Errand::Record(ledger.clone())).await;
        if found.iter().any(|it| it.has_ledger) {
            return Ok(());
        }
        if !failures.is_empty() {
            return Setback::unless_any((Vec::new(), failures)).map(drop);
        }
        Err(Reason::NoLedger.because(format!(
            "the erasure ledger at {ledger} is missing; bring it back or, if its backups are gone for \
             good, run `ebb backup forget {ledger}`"
        )).into())
    }

    /// A node that fails leaves its partitions to the others, until some partition has none left.
    async fn write_parts(&self, n_val: u32, parts: &Parts) -> Result<(), Setback> {
        let (replicas, mut failures) = (self.node.replicas(), Vec::new());
        let exclusions = replicas.exclusions(&self.node.view(), n_val).await;
        let mut exclusions =
            exclusions.map_err(|error| self.lacking_stores(error, n_val, Vec::new()))?;
        loop {
            let view = self.node.view();
            let left = Vec::from_iter(
                view.ring().partitions().filter(|&it| !parts.lock().contains_key(&(n_val, it))),
            );
            if left.is_empty() {
                return Ok(());
            }
            let shares = replicas.cover(&view, n_val, left, &exclusions);
            let shares =
                shares.map_err(|error| self.lacking_stores(error, n_val, failures.clone()))?;
            let lanes = Vec::from_iter(
                shares.into_iter().map(|(name, own)| self.write_share(name, n_val, own, parts)),
            );
            for (name, error) in join_all(lanes).await.into_iter().filter_map(Result::err) {
                exclusions.add(name.clone(), error.clone());
                failures.push((name, error));
            }
        }
    }

    async fn write_share(
        &self,
        name: Name,
        n_val: u32,
        partitions: Vec<Partition>,
        parts: &Parts,
    ) -> Result<(), Failure> {
        for partition in partitions {
            let errand = Errand::Write { job: self.id, n_val, partition };
            let written = self.node.replicas().run_errand(&name, &errand).await;
            let (part, mut parts) =
                (written.map_err(|error| (name.clone(), error))?.part, parts.lock());
            parts.insert((n_val, partition), part);
            let sum = |of: fn(&Part) -> u64| parts.values().map(of).sum();
            let (objects, bytes, bytes_sent) =
                (sum(|it| it.objects), sum(|it| it.bytes), sum(|it| it.bytes_sent));
            self.progress.lock().counts = Counts {
                matched: objects,
                changed: objects,
                bytes,
                bytes_sent,
                ..Counts::default()
            };
            self.block(Vec::new());
        }
        Ok(())
    }

    fn lacking_stores(
        &self,
        error: kv_core::Error,
        n_val: u32,
        mut failures: Vec<Failure>,
    ) -> Setback {
        let view = self.node.view();
        let mut blockers = self.node.store_blockers(&view);
        if let Some((name, _)) = view.catalog.existing_types().find(|(_, it)| it.n_val() == n_val) {
            let why = format!(
                "; the type {name}, with n_val {n_val}, has no other replica of some partitions"
            );
            blockers.iter_mut().for_each(|it| it.reason += &why);
        }
        if blockers.is_empty() && failures.is_empty() {
            failures.push((self.node.name.clone(), error));
        }
        blockers.extend(failures.iter().map(|(name, error)| self.failure_blocker(name, error)));
        Setback::Blocked(blockers)
    }

    async fn finish(&self, backup: &Known, parts: &[Part]) -> Result<(), Setback> {
        let replicas = self.node.replicas();
        let trail = replicas
            .run_anywhere(&Errand::WriteTrail(self.id), None)
            .await
            .map_err(Setback::Passing)?
            .1
            .trail;
        // The manifest's catalog must be as late as that of every part.
        self.node.current_view().await?;
        let finish = Errand::Finish { job: self.id, parts: parts.to_vec(), trail };
        Setback::unless_any(replicas.run_at(&backup.place, &finish).await)?;
        Ok(self.change_backups(BackupChange::Complete(backup.id.clone())).await?)
    }
}
