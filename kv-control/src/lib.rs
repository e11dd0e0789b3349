//! The control plane: kv-core's state machine, replicated by openraft.

mod leader;
mod log_store;
mod machine;
mod network;
mod service;
mod spread;
mod startup;

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use kv_core::control::{Applied, IfRestored, Proposal};
use kv_core::{Reason, Result};
use kv_rpc::{Node, unlimited};
use kv_store::Budget;
use parking_lot::Mutex;
use proto::internal::control_server::ControlServer;
use proto::internal::raft_server::RaftServer;
use tonic::service::Routes;

use crate::log_store::LogStore;
use crate::machine::Machine;
use crate::service::Service;
pub use crate::startup::company_on_disk;

openraft::declare_raft_types!(
    /// A Raft node's `addr` is its member's name; addresses come from the view.
    pub(crate) Types: D = Proposal, R = Result<Applied>
);

type Raft = openraft::Raft<Types, Machine>;

#[derive(Clone, Debug)]
pub struct Settings {
    /// These three count only if this member forms the cluster.
    pub restored: Option<kv_core::backup::Manifest>,
    pub ring_size: u16,
    pub max_clock_offset: Duration,
    pub if_restored: IfRestored,
}

pub struct Control {
    node: Arc<Node>,
    settings: Settings,
    path: PathBuf,
    budget: Budget,
    log: Mutex<Option<LogStore>>,
    running: OnceLock<Running>,
    /// For the next tick, with the rewind that it was worked out under.
    spread: Mutex<(u64, kv_core::reap::Fence)>,
}

struct Running {
    id: u64,
    raft: Raft,
    machine: Machine,
}

impl Control {
    /// Opens the store, and starts Raft once that is known to be safe.
    pub fn start(
        node: &Arc<Node>,
        path: &Path,
        budget: &Budget,
        settings: Settings,
    ) -> Result<Arc<Self>> {
        let control = Arc::new(Self {
            node: node.clone(),
            settings,
            path: path.to_owned(),
            budget: budget.clone(),
            log: Mutex::default(),
            running: OnceLock::new(),
            spread: Mutex::default(),
        });
        if control.settings.if_restored == IfRestored::Keep {
            kv_store::pardon(path)?;
        }
        let opened = match control.open() {
            Err(error) if error.reason == Reason::Corrupt => {
                tracing::error!(%error, "the control store cannot be used");
                None
            }
            opened => Some(opened?),
        };
        let starting = control.clone();
        node.spawn(async move {
            // Raft is stopped on purpose only after the node is.
            if let Err(error) = starting.run(opened).await
                && !starting.node.stopping.is_cancelled()
            {
                starting.node.fail(error);
            }
        });
        Ok(control)
    }

    pub fn add_services(self: &Arc<Self>, routes: Routes) -> Routes {
        routes
            .add_service(unlimited!(ControlServer::new(Service(self.clone()))))
            .add_service(unlimited!(RaftServer::new(Service(self.clone()))))
    }

    fn running(&self) -> Result<&Running> {
        self.running.get().ok_or_else(|| Reason::NoLeader.because("the control member is starting"))
    }

    pub async fn close(&self) -> Result<()> {
        self.log.lock().as_ref().map_or(Ok(()), |log| log.db.condemn_if_corrupt())?;
        let stopped = match self.running.get() {
            Some(running) => running.raft.shutdown().await.map_err(raft_failed),
            None => Ok(()),
        };
        stopped.and(self.log.lock().as_ref().map_or(Ok(()), |log| log.db.close()))
    }
}

fn raft_failed(error: impl std::fmt::Display) -> kv_core::Error {
    Reason::NoLeader.because(format!("Raft: {error}"))
}
