//! What the services and the workers of a control member share.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use kv_cluster::Node;
use kv_core::cluster::audit::{Page, Query};
use kv_core::cluster::report::Report;
use kv_core::control::{IfRestored, State};
use kv_core::replication::reap::Fence;
use kv_core::{Name, Reason, Result};
use kv_store::{Db, Disk};
use openraft::ReadPolicy;
use parking_lot::Mutex;

use crate::log_store::LogStore;
use crate::machine::Machine;
use crate::types::{Types, raft_failed};

pub(crate) type Raft = openraft::Raft<Types, Machine>;

#[derive(Clone, Debug)]
pub struct Settings {
    /// These three count only if this member forms the cluster.
    pub restored: Option<kv_core::cluster::backup::Seed>,
    pub ring_size: u16,
    pub max_clock_offset: Duration,
    pub if_restored: IfRestored,
}

pub struct Control {
    pub(crate) node: Arc<Node>,
    pub(crate) settings: Settings,
    pub(crate) disk: Arc<dyn Disk>,
    pub(crate) path: PathBuf,
    pub(crate) log: Mutex<Option<LogStore>>,
    pub(crate) running: OnceLock<Running>,
    /// For the next tick, with the rewind that it was worked out under.
    pub(crate) spread: Mutex<(u64, Fence)>,
}

#[derive(Clone)]
pub(crate) struct Running {
    pub id: u64,
    pub raft: Raft,
    pub machine: Machine,
    pub log: LogStore,
    pub scrubs: Arc<kv_scrub::Requests>,
}

impl Running {
    /// A linearizable read, at the leader.
    pub async fn read<T>(&self, read: impl FnOnce(&State) -> T) -> Result<T> {
        self.raft.ensure_linearizable(ReadPolicy::ReadIndex).await.map_err(raft_failed)?;
        Ok(self.machine.read(read))
    }

    pub async fn events(&self, query: Query) -> Result<Page> {
        loop {
            let span = self.read(|state| state.trail.span.clone()).await?;
            let page = self.log.events(span, query.clone()).await?;
            // Or a trim has taken events from under the read.
            if self.machine.read(|state| state.trail.span.start == page.span.start) {
                return Ok(page);
            }
        }
    }
}

impl Control {
    pub(crate) fn running(&self) -> Result<&Running> {
        self.running.get().ok_or_else(|| Reason::NoLeader.because("the control member is starting"))
    }

    /// The reports of the initial members, once all of them are up.
    pub(crate) fn founders(&self) -> Option<BTreeMap<Name, Report>> {
        let report = |name: &Name| Some((name.clone(), self.node.contact(name).current()?.clone()));
        self.node.seeds.keys().map(report).collect()
    }

    pub async fn close(&self) -> Result<()> {
        let Some(log) = self.log.lock().clone() else { return Ok(()) };
        log.owner.read(Db::condemn_if_corrupt).await?;
        let stopped = match self.running.get() {
            Some(running) => running.raft.shutdown().await.map_err(raft_failed),
            None => Ok(()),
        };
        stopped.and(log.owner.close().await)
    }
}
