//! What the control plane keeps of the keys and terms in jobs' filters, and signs of purges.
//!
//! Invariant: once the cluster has its key, a purge that is sealed or has ended has only their
//! hashes, and so has every job that had ended before it was sealed.

use std::sync::Arc;

use super::state::State;
use crate::base::signing::SigningKey;
use crate::cluster::job::{Job, JobId, JobState};
use crate::cluster::receipt::Receipt;
use crate::{Reason, Result, Stamp};

impl Job {
    pub(super) fn forget_names(&mut self, key: &SigningKey) {
        if self.salt.is_none() {
            let salt = self.salt.insert(key.salt(self.id));
            self.spec.filter = self.spec.filter.hashed(salt);
            self.spec.found.clear();
        }
    }
}

impl State {
    /// The first key stays, since receipts are checked against it.
    pub(super) fn adopt_key(&mut self, proposed: SigningKey) -> Result<()> {
        let key = &self.signing_key.get_or_insert(proposed).clone();
        // Those of format 1, whose exports may still be imported.
        let done = self.ended_jobs.values().filter(|job| job.state == JobState::Done);
        for id in Vec::from_iter(done.filter(|job| job.spec.task.is_purge()).map(|job| job.id)) {
            self.record_purge(id, false)?;
        }
        for purge in self.ended_jobs.values_mut().filter(|job| job.spec.task.is_purge()) {
            Arc::make_mut(purge).forget_names(key);
            self.view.last_ending = Some(self.view.version);
        }
        Ok(())
    }

    /// Hashes the filters of the jobs that ended by a time.
    pub(super) fn forget_names_until(&mut self, time: Stamp) {
        let Some(key) = &self.signing_key else { return };
        for job in self.ended_jobs.values_mut() {
            if job.salt.is_none() && job.updated_at <= time && job.spec.filter.has_names() {
                Arc::make_mut(job).forget_names(key);
                self.view.last_ending = Some(self.view.version);
            }
        }
    }

    pub fn key(&self) -> Result<&SigningKey> {
        let missing = || Reason::NotReady.because("the cluster has yet to make its signing key");
        self.signing_key.as_ref().ok_or_else(missing)
    }

    pub fn receipt(&self, id: JobId, key: &SigningKey) -> Result<String> {
        let job = self.job(id).ok_or_else(|| Job::unknown(id))?;
        Receipt::issue(job, &self.view, &self.register.backups, key)
    }
}
