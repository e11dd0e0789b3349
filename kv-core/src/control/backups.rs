//! The control plane's record of backups, and of the purges that their ledgers are to have.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::command::BackupChange;
use super::state::State;
use crate::base::limits;
use crate::cluster::backup::{Known, Legacy, cluster_of};
use crate::cluster::job::{Found, Job, JobId, Task};
use crate::cluster::place::Place;
use crate::cluster::purges::Purge;
use crate::{Result, Stamp, ensure};

/// Every salt of a job is another.
const OF_THE_LEDGER: u64 = 0;

impl State {
    pub(super) fn change_backups(&mut self, change: BackupChange) -> Result<()> {
        match change {
            BackupChange::Begin { backup, first_purge } => {
                self.begin_backup(backup, first_purge)?
            }
            BackupChange::Complete(id) => self.complete_backup(&id),
            BackupChange::Gone(places) => {
                self.register.backups.retain(|it| !places.contains(&it.place))
            }
            BackupChange::Forget { ledger, .. } => self.forget_ledger(&ledger)?,
            BackupChange::Record { job, has_met_holds } => self.record_purge(job, has_met_holds)?,
            BackupChange::Found { job, keys } => self.keep_found(job, keys),
            BackupChange::Remember { purges } => self.remember(purges),
        }
        Ok(())
    }

    fn begin_backup(&mut self, backup: Known, first_purge: u64) -> Result<()> {
        let register = &mut self.register;
        if register.backups.iter().all(|known| known.id != backup.id) {
            let ledgers = register.ledgers.len()
                + usize::from(!register.ledgers.contains_key(&backup.ledger));
            limits::at_most("the number of ledgers", ledgers, limits::LEDGERS).map_err(
                |error| error.and("forget some with ForgetBackups or `ebb backup forget`"),
            )?;
            limits::at_most("the number of backups", register.backups.len() + 1, limits::BACKUPS)
                .map_err(|error| error.and("prune some with PruneBackups or `ebb backup prune`"))?;
            register.ledgers.entry(backup.ledger.clone()).or_insert(first_purge);
            // Its place was empty, so whatever was there has gone.
            register.backups.retain(|known| known.place != backup.place);
            register.backups.push(Known { purges: register.purges, is_whole: false, ..backup });
        }
        Ok(())
    }

    fn complete_backup(&mut self, id: &str) {
        let Some(backup) = self.register.backups.iter_mut().find(|it| it.id == id) else { return };
        backup.is_whole = true;
        if self.view.backup_schedule().is_none_or(|it| it.repository == backup.place.parent()) {
            self.view.times.last_backup = backup.began;
        }
    }

    fn forget_ledger(&mut self, ledger: &Place) -> Result<()> {
        let uses_it = |job: &&Arc<Job>| {
            job.spec.task == Task::Backup && job.spec.ledger_place().is_ok_and(|it| it == *ledger)
        };
        let running = self.view.jobs.values().find(uses_it).map(|job| job.id);
        ensure!(
            running.is_none(),
            Conflict,
            "job {} is writing a backup that uses this ledger; cancel it first",
            running.unwrap_or_default()
        );
        self.register.ledgers.remove(ledger);
        self.register.backups.retain(|backup| backup.ledger != *ledger);
        Ok(())
    }

    /// It is harmless to repeat.
    pub(super) fn record_purge(&mut self, id: JobId, has_met_holds: bool) -> Result<()> {
        let (job, own) =
            (self.job(id).ok_or_else(|| Job::unknown(id))?, self.view.topology.own_id());
        if job.salt.is_some() || self.purges.iter().any(|it| it.job == id && it.cluster == own) {
            return Ok(());
        }
        let (filter, mut holds) = (&job.spec.filter, BTreeSet::new());
        if has_met_holds || filter.left_by_holds {
            let types =
                filter.bucket_types().filter_map(|it| self.view.catalog.bucket_type(it).ok());
            holds.extend(types.flat_map(|it| it.record.holds.standing()).map(|hold| hold.id));
        }
        let purge = Purge::of(job, own, &self.key()?.salt(OF_THE_LEDGER));
        self.register.purges += 1;
        let (number, rewound) = (self.register.purges, self.view.rewound());
        self.purges.push_back(Arc::new(Purge { number, holds, rewound, ..purge }));
        self.forget_the_oldest_purges();
        Ok(())
    }

    fn keep_found(&mut self, id: JobId, keys: Found) {
        let keys = self.view.newly_found(id, keys);
        if let Some(mut job) = self.view.jobs.get(&id).map(|it| Job::clone(it)) {
            job.spec.found.extend(keys);
            self.store_job(job);
        }
    }

    /// They have no number, as they took nothing here and so belong in no ledger. They are the first
    /// to be forgotten.
    fn remember(&mut self, theirs: Vec<Arc<Purge>>) {
        let name = |it: &Purge| {
            (
                it.cluster.clone(),
                it.job,
                it.start,
                Vec::from_iter(it.filter.scopes().map(|it| it.bucket_type)),
            )
        };
        let mut known = BTreeSet::from_iter(self.purges.iter().map(|it| name(it)));
        for purge in theirs.into_iter().rev() {
            if purge.cluster != self.view.topology.own_id() && known.insert(name(&purge)) {
                self.purges
                    .push_front(Arc::new(Purge { number: 0, ..Arc::unwrap_or_clone(purge) }));
            }
        }
        self.forget_the_oldest_purges();
        self.view.times.last_purge = self.view.version;
    }

    /// What is dated at the rewind has outlived these purges, so they come just before it.
    pub(super) fn rewind_backups(&mut self, to: Stamp) {
        self.register.backups.iter_mut().for_each(|it| it.began = it.began.min(to));
        for purge in self.purges.iter_mut().filter(|it| it.start >= to) {
            Arc::make_mut(purge).start = Stamp(to.0 - 1);
        }
    }

    fn forget_the_oldest_purges(&mut self) {
        let mut weight: usize = self.purges.iter().map(|purge| purge.weight()).sum();
        while weight > limits::PURGED_NAMES {
            weight -= self.purges.pop_front().map_or(0, |purge| purge.weight());
        }
    }

    /// This cluster's own from a number on or, from 0, also those of the clusters before it.
    pub fn purges_from(&self, number: u64) -> Vec<Arc<Purge>> {
        let is_wanted = |it: &&Arc<Purge>| {
            number == 0 || (it.number >= number && it.cluster == self.view.topology.own_id())
        };
        self.purges.iter().filter(is_wanted).cloned().collect()
    }

    pub(super) fn inherit(&mut self, backup: &str, Legacy { register, purges, kin }: Legacy) {
        (self.register, self.purges) = (register, purges.into());
        self.forget_the_oldest_purges();
        self.topology().kin = kin.into_iter().chain([cluster_of(backup).to_owned()]).collect();
    }
}
