//! Opens the store, and starts the workers.

use std::path::Path;
use std::sync::Arc;

use kv_cluster::Node;
use kv_core::cluster::member::Role;
use kv_core::{Reason, Result};
use kv_scrub::Scrubber;
use kv_store::{Disk, Owner};

use crate::aae::{Aae, Settings};
use crate::exchange::Exchanges;
use crate::follower::Follower;
use crate::heads::Heads;
use crate::janitor::Janitor;
use crate::scrubbing::Scrubbing;

impl Aae {
    pub fn start(
        node: &Arc<Node>,
        disk: &Arc<dyn Disk>,
        path: &Path,
        settings: Settings,
    ) -> Result<Arc<Self>> {
        match Self::open(node, disk, path, settings.clone()) {
            // It holds nothing that cannot be read from the vnode again.
            Err(error) if error.reason == Reason::Corrupt => {
                tracing::error!(%error, "the AAE store cannot be used, and is built again");
                disk.remove_store(path)?;
                Self::open(node, disk, path, settings)
            }
            started => started,
        }
    }

    fn open(
        node: &Arc<Node>,
        disk: &Arc<dyn Disk>,
        path: &Path,
        settings: Settings,
    ) -> Result<Arc<Self>> {
        let (heads, (standing, hurry, scrubs)) = (Heads::open(disk, path)?, Default::default());
        let db = heads.db.clone();
        let owner = Owner::start(&db, heads)?;
        let aae =
            Arc::new(Self { node: node.clone(), settings, db, owner, standing, hurry, scrubs });
        node.spawn_worker(Follower::open(aae.clone())?);
        node.spawn_worker(Exchanges::new(aae.clone()));
        node.spawn_worker(Janitor::new(aae.clone()));
        node.spawn_worker(Scrubber::new(node, Scrubbing(aae.owner.clone()), &aae.scrubs));
        node.watch_store(Role::Aae, aae.owner.probe());
        Ok(aae)
    }
}
