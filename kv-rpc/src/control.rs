//! The client of the control plane.

use std::time::{Duration, Instant};

use kv_core::control::{Applied, Command, Proposal};
use kv_core::job::{Job, JobId, JobQuery, JobSpec};
use kv_core::view::{Role, ViewUpdate};
use kv_core::{Name, Reason, Result};
use proto::internal::control_client::ControlClient;
use proto::internal::{ControlRequest, Document};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tonic::{Response, Status};

use crate::{Link, Node, unlimited};

/// Long enough for an election.
const PATIENCE: Duration = Duration::from_secs(8);
const ATTEMPT: Duration = Duration::from_secs(4);
const RETRY: Duration = Duration::from_millis(50);

/// The leader's answer, with the view in which it holds.
#[derive(Serialize, Deserialize)]
pub struct ControlReply<T> {
    pub result: Result<T>,
    pub view: Option<ViewUpdate>,
}

impl Node {
    /// Commits a command. When this returns, the node's view includes it.
    pub async fn propose(&self, command: Command) -> Result<Applied> {
        let proposal = Document::of(&Proposal { id: rand::random(), command });
        self.ask_leader(
            proposal,
            |mut client, request| async move { client.propose(request).await },
        )
        .await
    }

    pub async fn start_job(&self, spec: JobSpec) -> Result<JobId> {
        match self.propose(Command::StartJob(Box::new(spec))).await? {
            Applied::Job(id) => Ok(id),
            other => Err(Reason::Internal.because(format!("starting a job gave {other:?}"))),
        }
    }

    pub async fn find_jobs(&self, query: &JobQuery) -> Result<Vec<Job>> {
        let query = Document::of(query);
        self.ask_leader(query, |mut client, request| async move { client.find_jobs(request).await })
            .await
    }

    /// The control members that are up, this node first.
    fn control_members(&self) -> Vec<Name> {
        let view = self.view();
        let known = view.topology.members.keys().chain(self.seeds.keys()).chain([&self.name]);
        let controls = |name: &&Name| {
            self.contact(name)
                .current()
                .is_some_and(|report| report.member.roles.contains(&Role::Control))
        };
        let mut members: Vec<_> = known.filter(controls).cloned().collect();
        members.sort_by_key(|name| (*name != self.name, name.clone()));
        members.dedup();
        members
    }

    async fn ask_leader<T, F>(
        &self,
        body: Document,
        call: impl Fn(ControlClient<Link>, ControlRequest) -> F,
    ) -> Result<T>
    where
        T: DeserializeOwned,
        F: Future<Output = Result<Response<Document>, Status>>,
    {
        let started = Instant::now();
        let mut cause = Reason::NoLeader.because("no control member is up");
        while started.elapsed() < PATIENCE {
            for member in self.control_members() {
                let view_version = self.view().version;
                let request =
                    ControlRequest { body: Some(body.clone()), view_version, forwarded: false };
                let ask = |link| call(unlimited!(ControlClient::new(link)), request);
                match self.call(&member, ATTEMPT, ask).await {
                    Ok(reply) => {
                        let reply: ControlReply<T> = reply.parse()?;
                        self.update_view(reply.view);
                        return reply.result;
                    }
                    Err(error) => cause = error,
                }
            }
            tokio::time::sleep(RETRY).await;
        }
        Err(Reason::NoLeader.because(format!(
            "the control plane has no quorum ({cause}); bring a majority of its members back. \
             Reads and writes go on, and a change that failed this way may still apply"
        )))
    }

    /// Waits until this node may serve.
    pub async fn until_serving(&self) {
        while self.serving().is_err() {
            tokio::time::sleep(RETRY).await;
        }
    }
}
