//! All that the control plane knows.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::command::Applied;
use crate::cluster::job::{Job, JobId};
use crate::cluster::topology::Topology;
use crate::{Stamp, View};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State {
    pub view: View,
    pub ended_jobs: BTreeMap<JobId, Arc<Job>>,
    /// The latest proposals, by id.
    pub recent: VecDeque<(u64, Applied)>,
}

impl State {
    pub(super) fn topology(&mut self) -> &mut Topology {
        self.view.topology.edit(self.view.version)
    }

    /// A cut must include whatever an earlier view allowed to be destroyed.
    pub(super) fn cut_time(&self, proposed: Stamp) -> Stamp {
        proposed.max(self.view.times.agreed.next().next())
    }
}
