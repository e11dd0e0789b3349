//! Object storage: replicas, indexes, hints, the change log, and the work that keeps them tidy.

mod backup;
mod comparison;
mod courier;
mod handoff;
mod health;
mod indexes;
mod janitor;
mod ledgers;
mod log;
mod marks;
mod notes;
mod opening;
mod outbox;
mod preload;
mod query;
mod reads;
mod refill;
mod rewind;
mod schema;
mod sending;
mod service;
mod step;
mod store;
mod tallies;
mod transfer;
mod txn;
mod writes;

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use kv_core::control::IfRestored;
use kv_core::{Reason, Result};
use kv_rpc::{Node, unlimited};
use kv_store::Budget;
use proto::internal::vnode_server::VnodeServer;
use tonic::service::Routes;

pub use crate::backup::check_format_1;
use crate::store::Store;

#[derive(Clone, Debug)]
pub struct Settings {
    /// Whether an AAE service follows the change log.
    pub aae_enabled: bool,
    /// Past this size the log is trimmed, whatever its readers still need.
    pub log_bytes_max: u64,
    /// Below this much free disk, new values are refused.
    pub reserve_bytes: u64,
    pub if_restored: IfRestored,
}

pub struct Vnode {
    node: Arc<Node>,
    settings: Settings,
    path: PathBuf,
    budget: Budget,
    confirmed: OnceLock<Arc<Store>>,
}

impl Vnode {
    /// Opens the store, which serves once the control plane has confirmed it.
    pub fn start(
        node: &Arc<Node>,
        path: &Path,
        budget: &Budget,
        settings: Settings,
    ) -> Result<Arc<Self>> {
        let (path, budget) = (path.to_owned(), budget.clone());
        let vnode = Arc::new(Self {
            node: node.clone(),
            settings,
            path,
            budget,
            confirmed: OnceLock::new(),
        });
        let (starting, store) = (vnode.clone(), vnode.open()?);
        node.spawn(async move {
            if let Err(error) = starting.confirm(store).await {
                starting.node.fail(error);
            }
        });
        Ok(vnode)
    }

    pub fn add_services(self: &Arc<Self>, routes: Routes) -> Routes {
        routes.add_service(unlimited!(VnodeServer::new(service::Service(self.clone()))))
    }

    /// The store, if it may serve.
    fn store(&self) -> Result<Arc<Store>> {
        self.node.clock.now()?;
        let opening =
            || Reason::NotReady.because(format!("the store of {} is opening", self.node.name));
        let store = self.confirmed.get().cloned().ok_or_else(opening)?;
        store.serving_view().map(|_| store)
    }

    pub fn close(&self) -> Result<()> {
        self.confirmed.get().map_or(Ok(()), |store| store.close())
    }
}
