//! The AAE store: a copy of one vnode's heads, by segment and by time, with a tree for each
//! `n_val`. It answers folds, and finds the keys on which primaries differ.

mod exchange;
mod follower;
mod heads;
mod janitor;
mod service;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use kv_core::{Name, Reason, Result};
use kv_rpc::{Node, unlimited};
use kv_store::Budget;
use proto::internal::aae_server::AaeServer;
use tokio::sync::{Notify, watch};
use tonic::service::Routes;

use crate::follower::{Follower, Standing};
use crate::heads::Heads;

#[derive(Clone, Debug)]
pub struct Settings {
    /// The storage node that this store belongs to.
    pub vnode: Name,
    pub exchange_interval: Duration,
    pub rebuild_interval: Duration,
}

pub struct Aae {
    node: Arc<Node>,
    settings: Settings,
    heads: Heads,
    standing: watch::Sender<Standing>,
    /// A call is waiting for the follower.
    hurry: Notify,
}

impl Aae {
    pub fn start(
        node: &Arc<Node>,
        path: &Path,
        budget: &Budget,
        settings: Settings,
    ) -> Result<Arc<Self>> {
        match Self::open(node, path, budget, settings.clone()) {
            // It holds nothing that cannot be read from the vnode again.
            Err(error) if error.reason == Reason::Corrupt => {
                tracing::error!(%error, "the AAE store cannot be used, and is built again");
                kv_store::remove_dir(path)?;
                Self::open(node, path, budget, settings)
            }
            started => started,
        }
    }

    fn open(
        node: &Arc<Node>,
        path: &Path,
        budget: &Budget,
        settings: Settings,
    ) -> Result<Arc<Self>> {
        let aae = Arc::new(Self {
            node: node.clone(),
            settings,
            heads: Heads::open(path, budget)?,
            standing: watch::Sender::default(),
            hurry: Notify::new(),
        });
        node.spawn_worker(Follower::open(aae.clone())?);
        node.spawn_worker(exchange::Exchanges::new(aae.clone()));
        node.spawn_worker(janitor::Janitor::new(aae.clone()));
        Ok(aae)
    }

    pub fn add_services(self: &Arc<Self>, routes: Routes) -> Routes {
        routes.add_service(unlimited!(AaeServer::new(service::Service(self.clone()))))
    }

    pub fn close(&self) -> Result<()> {
        self.heads.db.condemn_if_corrupt().and(self.heads.db.close())
    }

    async fn on_disk<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Heads) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let aae = self.clone();
        kv_store::on_disk(move || work(&aae.heads)).await
    }
}
