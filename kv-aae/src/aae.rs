//! What the service and its workers share.

use std::sync::Arc;
use std::time::Duration;

use kv_cluster::Node;
use kv_core::{Name, Result};
use kv_store::{Db, Owner};
use proto::internal::LogPosition;
use tokio::sync::{Notify, watch};

use crate::heads::Heads;

#[derive(Clone, Debug)]
pub struct Settings {
    /// The storage node that this store belongs to.
    pub vnode: Name,
    pub exchange_interval: Duration,
    pub rebuild_interval: Duration,
}

/// What calls need to know of the follower.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Standing {
    pub position: LogPosition,
    pub catalog_version: u64,
    /// Whether every head that should be here is.
    pub has_all_heads: bool,
    /// Whether, besides, no other is, and the trees are loaded.
    pub has_exact_trees: bool,
    /// Rises when a scan begins.
    pub scans: u64,
}

pub struct Aae {
    pub(crate) node: Arc<Node>,
    pub(crate) settings: Settings,
    pub(crate) db: Arc<Db>,
    pub(crate) owner: Arc<Owner<Heads>>,
    pub(crate) standing: watch::Sender<Standing>,
    /// A call is waiting for the follower.
    pub(crate) hurry: Notify,
    pub(crate) scrubs: Arc<kv_scrub::Requests>,
}

impl Aae {
    pub async fn close(&self) -> Result<()> {
        let condemned = self.owner.read(Db::condemn_if_corrupt).await;
        condemned.and(self.owner.close().await)
    }
}
