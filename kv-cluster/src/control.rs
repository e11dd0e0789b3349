//! The client of the control plane.

use std::sync::Arc;
use std::time::Duration;

use kv_core::cluster::audit::{Page, Query};
use kv_core::cluster::backup::Register;
use kv_core::cluster::job::{Job, JobId, JobQuery, JobSpec};
use kv_core::cluster::member::Role;
use kv_core::cluster::purges::Purge;
use kv_core::control::{Applied, Asked, Command, Proposal};
use kv_core::{Name, Reason, Result, View};
use kv_rpc::unlimited;
use proto::Wire;
use proto::internal::control_client::ControlClient;
use proto::internal::control_request::Kind;
use proto::internal::{ControlRequest, ControlResponse};
use tokio::time::Instant;

use crate::node::Node;

/// Long enough for an election.
const PATIENCE: Duration = Duration::from_secs(8);
const ATTEMPT: Duration = Duration::from_secs(4);
const RETRY: Duration = Duration::from_millis(50);

impl Node {
    /// Commits a command. When this returns, the node's view includes it.
    pub async fn propose(&self, command: Command) -> Result<Applied> {
        self.propose_as(None, command).await
    }

    /// With an asker, the command goes into the audit trail.
    pub async fn propose_as(&self, asked: Option<Asked>, command: Command) -> Result<Applied> {
        self.submit(&Proposal { id: self.random.number(), command, asked }).await
    }

    /// Submitting one proposal again is harmless.
    pub async fn submit(&self, proposal: &Proposal) -> Result<Applied> {
        Applied::from_wire(self.ask_leader(Kind::Propose(proposal.to_wire())).await?.applied)
    }

    /// A member whose clock is not trusted dates its events by the cluster's.
    pub fn asked_by(&self, by: String) -> Asked {
        let at = self.clock.now().ok().or_else(|| self.view().times.agreed.known());
        Asked { by, at: at.unwrap_or_else(|| self.clock.unchecked()) }
    }

    pub async fn start_job(&self, asked: Option<Asked>, spec: JobSpec) -> Result<JobId> {
        // Proposing it again would put a finished purge's names back into the Raft log.
        if spec.task.is_purge() && spec.request_id.is_some() {
            let query = JobQuery { request_id: spec.request_id.clone(), ..JobQuery::default() };
            if let Some(job) = self.find_jobs(&query).await?.pop() {
                return job.repeated_by(&spec);
            }
        }
        match self.propose_as(asked, Command::StartJob(Box::new(spec))).await? {
            Applied::Job(id) => Ok(id),
            other => Err(Reason::Internal.because(format!("starting a job gave {other:?}"))),
        }
    }

    pub async fn find_jobs(&self, query: &JobQuery) -> Result<Vec<Job>> {
        Vec::from_wire(self.ask_leader(Kind::FindJobs(query.to_wire())).await?.jobs)
    }

    /// One that has all that was committed before the call.
    pub async fn current_view(&self) -> Result<Arc<View>> {
        self.find_jobs(&JobQuery::default()).await.map(|_| self.view())
    }

    pub async fn events(&self, query: &Query) -> Result<Page> {
        Page::from_wire(self.ask_leader(Kind::Events(query.to_wire())).await?.events)
    }

    pub async fn receipt(&self, purge: JobId) -> Result<String> {
        Ok(self.ask_leader(Kind::Receipt(purge)).await?.receipt)
    }

    pub async fn backups(&self) -> Result<Register> {
        Register::from_wire(self.ask_leader(Kind::Register(true)).await?.register)
    }

    /// This cluster's recorded purges from a number on or, from 0, all that it remembers.
    pub async fn purges_from(&self, number: u64) -> Result<Vec<Arc<Purge>>> {
        Vec::from_wire(self.ask_leader(Kind::PurgesFrom(number)).await?.purges)
    }

    pub async fn public_key(&self) -> Result<String> {
        Ok(self.ask_leader(Kind::PublicKey(true)).await?.public_key)
    }

    /// The control members that are up: this node first, and any with a stalled store last.
    fn control_members(&self) -> Vec<Name> {
        let view = self.view();
        let known = view.topology.members.keys().chain(self.seeds.keys()).chain([&self.name]);
        let controls = |name: &&Name| {
            self.contact(name)
                .current()
                .is_some_and(|report| report.member.roles.contains(&Role::Control))
        };
        let mut members: Vec<_> = known.filter(controls).cloned().collect();
        let is_stalled = |name: &Name| {
            self.contact(name).current().is_some_and(|of| of.stalled.contains(&Role::Control))
        };
        members.sort_by_cached_key(|name| (is_stalled(name), *name != self.name, name.clone()));
        members.dedup();
        members
    }

    async fn ask_leader(&self, kind: Kind) -> Result<ControlResponse> {
        let started = Instant::now();
        let mut cause = Reason::NoLeader.because("no control member is up");
        while started.elapsed() < PATIENCE {
            for member in self.control_members() {
                let view_version = self.view().version;
                let request =
                    ControlRequest { kind: Some(kind.clone()), view_version, forwarded: false };
                let ask =
                    |link| async move { unlimited!(ControlClient::new(link)).ask(request).await };
                match self.call(&member, ATTEMPT, ask).await {
                    Ok(mut reply) => {
                        self.update_view(Wire::from_wire(reply.view.take())?);
                        return reply
                            .refusal
                            .take()
                            .map_or(Ok(reply), |refusal| Err(refusal.into()));
                    }
                    Err(error) => cause = error,
                }
            }
            tokio::time::sleep(RETRY).await;
        }
        tracing::info!(%cause, "the control plane does not answer");
        Err(Reason::NoLeader.because(
            "the control plane has no quorum; bring a majority of its members back. \
             Reads and writes need only their own quorums, and a change that failed this way may still apply",
        ))
    }

    /// Waits until this node may serve.
    pub async fn until_serving(&self) {
        while self.serving().is_err() {
            tokio::time::sleep(RETRY).await;
        }
    }
}
