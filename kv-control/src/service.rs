//! The Control and Raft services.

use std::sync::Arc;
use std::time::Duration;

use kv_core::control::{Command, Proposal};
use kv_core::{Name, Reason, Result, ensure};
use kv_rpc::{ControlReply, Link, unlimited};
use openraft::async_runtime::WatchReceiver;
use openraft::{ReadPolicy, Snapshot};
use proto::internal::control_client::ControlClient;
use proto::internal::{ControlRequest, Document, RaftMessage, control_server, raft_server};
use proto::respond;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tonic::{Request, Response, Status};

use crate::{Control, Raft, raft_failed};

const FORWARD_LIMIT: Duration = Duration::from_secs(4);

pub(crate) struct Service(pub Arc<Control>);

type Reply = Result<Response<Document>, Status>;

impl Service {
    /// Passes a call on to the leader, unless this member is it.
    async fn forward<F>(
        &self,
        request: &ControlRequest,
        call: impl FnOnce(ControlClient<Link>, ControlRequest) -> F,
    ) -> Result<Option<Document>>
    where
        F: Future<Output = Reply>,
    {
        let raft = &self.0.running()?.raft;
        if raft.is_leader() {
            return Ok(None);
        }
        let leader = {
            let metrics = raft.metrics();
            let metrics = metrics.borrow_watched();
            let leader =
                metrics.current_leader.and_then(|id| metrics.membership_config.get_node(&id));
            leader.map(|node| Name::from(node.addr.as_str()))
        };
        let leader = leader.filter(|_| !request.forwarded);
        let leader = leader.ok_or_else(|| Reason::NoLeader.because("no member leads"))?;
        let request = ControlRequest { forwarded: true, ..request.clone() };
        let call = |link| call(unlimited!(ControlClient::new(link)), request);
        self.0.node.call(&leader, FORWARD_LIMIT, call).await.map(Some)
    }

    fn reply(&self, request: &ControlRequest, result: Result<impl Serialize>) -> Document {
        Document::of(&ControlReply {
            result,
            view: self.0.node.view().update_since(request.view_version),
        })
    }

    async fn commit(&self, request: ControlRequest) -> Result<Document> {
        let forwarded =
            self.forward(&request, |mut leader, r| async move { leader.propose(r).await });
        if let Some(reply) = forwarded.await? {
            return Ok(reply);
        }
        let (node, mut proposal): (_, Proposal) = (&self.0.node, Document::field(&request.body)?);
        // It may have waited for an election, during which the old TTL went on hiding objects.
        if let (Command::ChangeCatalog(change), Ok(now)) = (&mut proposal.command, node.clock.now())
        {
            change.at = change.at.max(now.plus(node.max_clock_offset()));
        }
        let written = self.0.running()?.raft.client_write(proposal).await;
        Ok(self.reply(&request, written.map_err(raft_failed)?.data))
    }

    async fn read_jobs(&self, request: ControlRequest) -> Result<Document> {
        let forwarded =
            self.forward(&request, |mut leader, r| async move { leader.find_jobs(r).await });
        if let Some(reply) = forwarded.await? {
            return Ok(reply);
        }
        let (running, query) = (self.0.running()?, Document::field(&request.body)?);
        running.raft.ensure_linearizable(ReadPolicy::ReadIndex).await.map_err(raft_failed)?;
        Ok(self.reply(&request, Ok(running.machine.read(|state| state.find_jobs(&query)))))
    }

    fn receive<T: DeserializeOwned>(
        &self,
        message: Request<RaftMessage>,
    ) -> Result<(&Raft, T), Status> {
        let open = || {
            let (running, message) = (self.0.running()?, message.get_ref());
            ensure!(message.target == running.id, NotReady, "that Raft id has been replaced");
            Ok((&running.raft, Document::field(&message.body)?))
        };
        open().map_err(proto::to_status)
    }
}

fn answer(result: Result<impl Serialize, impl std::fmt::Display>) -> Reply {
    respond(result.map(|response| Document::of(&response)).map_err(raft_failed))
}

#[tonic::async_trait]
impl control_server::Control for Service {
    async fn propose(&self, request: Request<ControlRequest>) -> Reply {
        respond(self.commit(request.into_inner()).await)
    }

    async fn find_jobs(&self, request: Request<ControlRequest>) -> Reply {
        respond(self.read_jobs(request.into_inner()).await)
    }
}

#[tonic::async_trait]
impl raft_server::Raft for Service {
    async fn append(&self, message: Request<RaftMessage>) -> Reply {
        let (raft, request) = self.receive(message)?;
        answer(raft.append_entries(request).await)
    }

    async fn vote(&self, message: Request<RaftMessage>) -> Reply {
        let (raft, request) = self.receive(message)?;
        answer(raft.vote(request).await)
    }

    async fn pre_vote(&self, message: Request<RaftMessage>) -> Reply {
        let (raft, request) = self.receive(message)?;
        answer(raft.pre_vote(request).await)
    }

    async fn install_snapshot(&self, message: Request<RaftMessage>) -> Reply {
        let (raft, (vote, meta, snapshot)) = self.receive(message)?;
        answer(raft.install_full_snapshot(vote, Snapshot { meta, snapshot }).await)
    }
}
