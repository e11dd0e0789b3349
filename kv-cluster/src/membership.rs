//! This process's own place among the members.

use std::sync::Arc;
use std::time::Duration;

use kv_core::control::Command;
use kv_core::{Name, Reason, Result, View};

use crate::node::Node;

const RETRY: Duration = Duration::from_millis(500);
const FAREWELL_LIMIT: Duration = Duration::from_secs(1);

impl Node {
    /// Registers this process. That proves its view current, which it must be before it serves.
    pub(crate) async fn stay_registered(self: Arc<Self>) {
        self.view_where(|view| view.topology.cluster_id.is_some()).await;
        while !self.draining.is_cancelled() {
            match self.register().await {
                Ok(()) => {}
                Err(error) if error.reason == Reason::InvalidArgument => return self.fail(error),
                Err(error) => {
                    tracing::warn!(%error, "waiting to join the cluster");
                    tokio::time::sleep(RETRY).await;
                    continue;
                }
            }
            self.edit_report(|report| report.joined = true);
            self.ping_all();
            tracing::info!(cluster = self.cluster_id(), "joined the cluster");

            // An earlier registration, such as one with another Raft id, may be committed late.
            let is_outdated =
                |view: &View| view.topology.members.get(&self.name) != Some(&self.report().member);
            if self.view_where(is_outdated).await.topology.members.contains_key(&self.name) {
                continue;
            }
            self.edit_report(|report| report.joined = false);
            // If it exited, its supervisor would start it again, and it would join as a new node.
            if self.report().member.has_state() {
                return tracing::warn!("this node is no longer a member, and can be stopped");
            }
        }
    }

    async fn register(&self) -> Result<()> {
        let (name, member) = (self.name.clone(), self.report().member);
        if let Some(known) = self.view().topology.members.get(&name)
            && known.address != member.address
            && self.report_at(&known.address).await.is_ok_and(|answer| answer.name == name)
        {
            return Err(Reason::InvalidArgument.because(format!(
                "a member named {name} is running at {}; give this node another --name",
                known.address
            )));
        }
        self.propose(Command::Register { name, member }).await.map(drop)
    }

    /// A member that keeps no data takes its leave as it stops, so that no job waits for it.
    pub async fn deregister(&self) {
        let report = self.report();
        if report.joined && !report.member.has_state() {
            let forget = self.propose(Command::Forget(self.name.clone()));
            if !matches!(tokio::time::timeout(FAREWELL_LIMIT, forget).await, Ok(Ok(_))) {
                tracing::info!("the control plane will forget this member by itself");
            }
        }
    }

    /// The initial members matter only until this node has joined: they may have left since.
    pub fn sought_seeds(&self) -> impl Iterator<Item = &Name> {
        let has_joined = self.report.read().joined;
        self.seeds.keys().filter(move |_| !has_joined)
    }
}
