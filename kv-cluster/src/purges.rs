//! The purges that an old value is tested against, before it is restored or imported.

use std::sync::Arc;

use kv_core::cluster::purges::{Purge, Purges};
use kv_core::{Result, View};

use crate::node::Node;

impl Node {
    /// All that have begun by `view`, but for any that ended early.
    pub async fn purges(&self, view: &View) -> Result<Arc<Purges>> {
        let edition = (
            view.times.last_purge,
            view.open_purges().map(|job| (job.id, job.spec.found.len())).collect(),
        );
        let mut remembered = self.purges.lock().await;
        if let Some((_, purges)) = remembered.as_ref().filter(|(known, _)| *known == edition) {
            return Ok(purges.clone());
        }
        // A purge is recorded before it is sealed, so none falls between these two.
        let open = view.open_purges().map(|job| Purge::of(job, view.topology.own_id(), "").into());
        let purges = Arc::new(self.purges_from(0).await?.into_iter().chain(open).collect());
        Ok(remembered.insert((edition, purges)).1.clone())
    }
}
