//! All that the control plane knows.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::command::Applied;
use super::trail::Trail;
use crate::base::signing::SigningKey;
use crate::cluster::backup::Register;
use crate::cluster::job::{Job, JobId};
use crate::cluster::purges::Purge;
use crate::cluster::topology::Topology;
use crate::{Stamp, View};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State {
    pub view: View,
    pub ended_jobs: BTreeMap<JobId, Arc<Job>>,
    /// The latest proposals, by id.
    pub recent: VecDeque<(u64, Applied)>,
    /// The first leader makes it.
    #[serde(default)]
    pub signing_key: Option<SigningKey>,
    #[serde(default)]
    pub trail: Trail,
    #[serde(default)]
    pub register: Register,
    /// Oldest first.
    #[serde(default)]
    pub purges: VecDeque<Arc<Purge>>,
}

/// What a snapshot may cost for each log entry that it replaces, in buckets and jobs written.
const ITEMS_PER_ENTRY: u64 = 4;

impl State {
    /// A snapshot holds everything, so the larger the state, the more entries it waits for.
    pub fn is_worth_a_snapshot(&self, entries_since_last: u64) -> bool {
        let types = self.view.catalog.types();
        let levels: usize = types.map(|(_, it)| 1 + it.record.buckets.size()).sum();
        let items = levels
            + self.view.jobs.len()
            + self.ended_jobs.len()
            + self.trail.swept.len()
            + self.register.backups.len()
            + self.purges.len();
        entries_since_last.saturating_mul(ITEMS_PER_ENTRY) >= items as u64
    }

    pub(super) fn topology(&mut self) -> &mut Topology {
        self.view.topology.edit(self.view.version)
    }

    /// A cut must include whatever an earlier view allowed to be destroyed.
    pub(super) fn cut_time(&self, proposed: Stamp) -> Stamp {
        proposed.max(self.view.times.agreed.next().next())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::catalog::{Change, Edit};
    use crate::records::address::DEFAULT_TYPE;

    #[test]
    fn a_large_state_is_stored_seldom() {
        let mut state = State::default();
        assert!(state.is_worth_a_snapshot(1));
        for bucket in 1..4000 {
            let (bucket_type, bucket) = (DEFAULT_TYPE.to_owned(), Some(bucket.to_string()));
            let catalog = state.view.catalog.edit(0);
            let change = Change { bucket_type, bucket, edit: Edit::Drop };
            *catalog = catalog.changed(&change, Stamp(1)).unwrap();
        }
        assert!(!state.is_worth_a_snapshot(999));
        assert!(state.is_worth_a_snapshot(1000));
    }
}
