//! Looks after what a repository holds: it records purges, prunes and verifies.

use std::collections::{BTreeMap, BTreeSet};

use kv_core::cluster::backup::{Known, cluster_of, job_of};
use kv_core::cluster::errand::Findings;
use kv_core::cluster::job::{Counts, JobId, Task};
use kv_core::cluster::place::{Place, WhichLedger};
use kv_core::{Reason, Result};
use kv_repository::ledger::Ledger;
use kv_repository::{Backup, survey};

use crate::runner::Runner;

impl Runner {
    /// Where this node cannot look, it takes a backup to be there.
    async fn missing(&self, backups: impl Iterator<Item = &Known>) -> BTreeSet<Place> {
        let (mut by_repository, mut missing) = (BTreeMap::<_, Vec<_>>::new(), BTreeSet::new());
        backups.for_each(|it| {
            by_repository.entry(it.place.parent()).or_default().push(it.place.clone())
        });
        for (repository, places) in by_repository {
            let look =
                async { survey::missing_from(&self.storage.open(&repository)?, places).await };
            missing.extend(look.await.unwrap_or_default());
        }
        missing
    }

    /// A ledger that is not there is not made: its volume may be away.
    pub async fn record(&self, place: &Place) -> Result<Findings> {
        let register = self.node.backups().await?;
        let ledger = Ledger::at(&self.storage.open(place)?, register.lineage(self.cluster()));
        let has_ledger = ledger.exists().await?;
        if let Some(&first) = register.ledgers.get(place).filter(|_| has_ledger) {
            ledger
                .bring_up_to_date(self.cluster(), first, &self.node.purges_from(0).await?)
                .await?;
        }
        // Of a backup in S3, files can outlast its directory.
        let own = Vec::from_iter(
            register.backups.iter().filter(|it| it.ledger == *place && !it.place.is_in_s3()),
        );
        Ok(Findings {
            has_ledger,
            places: self.missing(own.into_iter()).await,
            ..Findings::default()
        })
    }

    pub async fn prune(&self, id: JobId) -> Result<Findings> {
        let (job, register, own) = (self.job(id)?, self.node.backups().await?, self.cluster());
        let (repository, before, view) =
            (job.spec.place()?, job.spec.filter.times().end, self.node.view());
        let has_ended =
            |backup: &Known| match job_of(&backup.id).filter(|_| cluster_of(&backup.id) == own) {
                Some(job) => job <= view.version && !view.jobs.contains_key(&job),
                None => backup.began < before,
            };
        let choose = |found: &[Known]| {
            let mut chosen = register.prunes(own, found, before, has_ended);
            let jobs = self.node.view().jobs.clone();
            for restore in jobs.values().filter(|job| job.spec.task == Task::Restore) {
                chosen.retain(|place| restore.spec.place().ok().as_ref() != Some(place));
            }
            chosen
        };
        let known =
            Vec::from_iter(register.backups.iter().filter(|it| it.place.parent() == repository));
        let folder = self.storage.open(&repository)?;
        let is_awaited = view.jobs.values().any(|job| {
            job.spec.task == Task::Backup
                && job.spec.place().is_ok_and(|it| it.parent() == repository)
        });
        if !(is_awaited && known.is_empty()) && survey::is_empty(&folder).await? {
            // Its volume may be away, and then its backups have not gone.
            let reason = if known.is_empty() {
                Reason::InvalidArgument
            } else {
                Reason::RepositoryUnavailable
            };
            return Err(reason.because(format!("there is nothing in {repository}")));
        }
        let removed = kv_repository::prune(&folder, register.lineage(own), choose).await?;
        let counts = Counts { changed: removed.len() as u64, ..Counts::default() };
        let places = self.missing(known.into_iter()).await.into_iter().chain(removed).collect();
        Ok(Findings { counts, places, ..Findings::default() })
    }

    pub async fn verify(&self, source: &Place, ledger: &WhichLedger) -> Result<Findings> {
        let backup = Backup::open(&*self.storage, source).await?;
        let verified = backup.verify().await?;
        backup.purges(&*self.storage, ledger).await?;
        let counts =
            Counts { matched: verified.objects, bytes: verified.bytes, ..Counts::default() };
        Ok(Findings { counts, places: [backup.folder.place].into(), ..Findings::default() })
    }
}
