//! What the control plane keeps and signs of purges.
//!
//! Invariant: once the cluster has its key, no purge that has ended has a key or a term in its record.

use std::sync::Arc;

use super::state::State;
use crate::base::signing::SigningKey;
use crate::cluster::job::{Job, JobId};
use crate::cluster::receipt::Receipt;
use crate::{Reason, Result};

impl Job {
    pub(super) fn forget_names(&mut self, key: &SigningKey) {
        if self.spec.task.is_purge() && self.salt.is_none() {
            let salt = self.salt.insert(key.salt(self.id));
            self.spec.filter = self.spec.filter.hashed(salt);
        }
    }
}

impl State {
    /// The first key stays, since receipts are checked against it.
    pub(super) fn adopt_key(&mut self, proposed: SigningKey) {
        let key = self.signing_key.get_or_insert(proposed);
        self.ended_jobs.values_mut().for_each(|job| Arc::make_mut(job).forget_names(key));
    }

    pub fn key(&self) -> Result<&SigningKey> {
        let missing = || Reason::NotReady.because("the cluster has yet to make its signing key");
        self.signing_key.as_ref().ok_or_else(missing)
    }

    pub fn receipt(&self, id: JobId, key: &SigningKey) -> Result<String> {
        let job = self.ended_jobs.get(&id).or_else(|| self.view.jobs.get(&id));
        let cluster = self.view.topology.cluster_id.as_deref().unwrap_or_default();
        Receipt::issue(job.ok_or_else(|| Job::unknown(id))?, cluster, key)
    }
}
