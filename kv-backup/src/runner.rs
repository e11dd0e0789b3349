//! What every errand has to go by.

use std::sync::Arc;

use kv_cluster::Node;
use kv_core::cluster::job::{Job, JobId};
use kv_core::{Reason, Result};
use kv_repository::Storage;

pub struct Runner {
    pub node: Arc<Node>,
    pub storage: Arc<dyn Storage>,
}

impl Runner {
    pub fn job(&self, id: JobId) -> Result<Arc<Job>> {
        let ended = || Reason::Conflict.because(format!("job {id} has ended"));
        self.node.view().jobs.get(&id).cloned().ok_or_else(ended)
    }

    pub fn cluster(&self) -> &str {
        self.node.cluster_id().unwrap_or_default()
    }
}
