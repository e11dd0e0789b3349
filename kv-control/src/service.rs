//! The Control and Raft services.

use std::sync::Arc;
use std::time::Duration;

use kv_core::base::signing::SigningKey;
use kv_core::control::{Command, Proposal, State};
use kv_core::{Name, Reason, Result, ensure};
use kv_rpc::unlimited;
use openraft::async_runtime::WatchReceiver;
use proto::internal::control_client::ControlClient;
use proto::internal::control_request::Kind;
use proto::internal::{
    AppendRequest, AppendResponse, Ballot, ControlRequest, ControlResponse, Done, ScrubRequest,
    SnapshotRequest, StockRequest, VoteRequest, VoteResponse, control_server, raft_server,
};
use proto::v1::AuditLink;
use proto::{Wire, respond, to_status};
use tonic::{Request, Response, Status};

use crate::control::{Control, Raft};
use crate::types::raft_failed;
use crate::wire;

const FORWARD_LIMIT: Duration = Duration::from_secs(4);

struct Service(Arc<Control>);

impl Control {
    pub fn add_services(
        self: &Arc<Self>,
        routes: tonic::service::Routes,
    ) -> tonic::service::Routes {
        routes
            .add_service(unlimited!(control_server::ControlServer::new(Service(self.clone()))))
            .add_service(unlimited!(raft_server::RaftServer::new(Service(self.clone()))))
    }
}

type Reply<T> = Result<Response<T>, Status>;

impl Service {
    async fn forward(&self, raft: &Raft, request: ControlRequest) -> Result<ControlResponse> {
        let leader = {
            let metrics = raft.metrics();
            let metrics = metrics.borrow_watched();
            let leader =
                metrics.current_leader.and_then(|id| metrics.membership_config.get_node(&id));
            leader.map(|node| Name::from(node.addr.as_str()))
        };
        let leader = leader.filter(|_| !request.forwarded);
        let leader = leader.ok_or_else(|| Reason::NoLeader.because("no member leads"))?;
        let request = ControlRequest { forwarded: true, ..request };
        let call = |link| async move { unlimited!(ControlClient::new(link)).ask(request).await };
        self.0.node.call(&leader, FORWARD_LIMIT, call).await
    }

    async fn answer(&self, request: ControlRequest) -> Result<ControlResponse> {
        let (running, node) = (self.0.running()?, &self.0.node);
        if !running.raft.is_leader() {
            return self.forward(&running.raft, request).await;
        }
        let mut response = ControlResponse::default();
        match request.kind.ok_or_else(|| proto::unknown("control request"))? {
            Kind::Propose(proposal) => {
                let mut proposal = Proposal::from_wire(proposal)?;
                // It may have waited for an election, during which the old TTL went on hiding objects.
                if let (Command::ChangeCatalog(change), Ok(now)) =
                    (&mut proposal.command, node.clock.now())
                {
                    change.at = change.at.max(now.plus(node.max_clock_offset()));
                }
                match running.raft.client_write(proposal).await.map_err(raft_failed)?.data {
                    Ok(applied) => response.applied = applied.to_wire(),
                    Err(refusal) => response.refusal = Some(refusal.into()),
                }
            }
            Kind::FindJobs(query) => {
                let query = Wire::from_wire(query)?;
                response.jobs = running.read(|state| state.find_jobs(&query)).await?.to_wire();
            }
            Kind::Events(query) => {
                response.events = running.events(Wire::from_wire(query)?).await?.to_wire();
            }
            Kind::Receipt(id) => {
                // A key that is missing is worth waiting for, and so is no refusal.
                let sign = |state: &State| state.key().map(|key| state.receipt(id, key));
                match running.read(sign).await?? {
                    Ok(receipt) => response.receipt = receipt,
                    Err(refusal) => response.refusal = Some(refusal.into()),
                }
            }
            Kind::Register(_) => {
                response.register = running.read(|state| state.register.to_wire()).await?;
            }
            Kind::PurgesFrom(number) => {
                response.purges = running.read(|state| state.purges_from(number)).await?.to_wire();
            }
            Kind::PublicKey(_) => {
                let key = running.read(|state| state.key().map(SigningKey::public)).await??;
                response.public_key = key.to_string();
            }
        }
        response.view = node.view().update_since(request.view_version).to_wire();
        Ok(response)
    }

    fn raft(&self, target: u64) -> Result<&Raft, Status> {
        let find = || {
            let running = self.0.running()?;
            ensure!(target == running.id, NotReady, "that Raft id has been replaced");
            Ok(&running.raft)
        };
        find().map_err(to_status)
    }
}

#[tonic::async_trait]
impl control_server::Control for Service {
    async fn ask(&self, request: Request<ControlRequest>) -> Reply<ControlResponse> {
        respond(self.answer(request.into_inner()).await)
    }

    async fn scrub(&self, request: Request<ScrubRequest>) -> Reply<Done> {
        let running = self.0.running().map_err(to_status)?;
        respond(running.scrub(request.get_ref().view_version).await.map(|()| Done {}))
    }
}

#[tonic::async_trait]
impl raft_server::Raft for Service {
    async fn append(&self, request: Request<AppendRequest>) -> Reply<AppendResponse> {
        let raft = self.raft(request.get_ref().target)?;
        let request = wire::take_append(request.into_inner()).map_err(to_status)?;
        respond(raft.append_entries(request).await.map(wire::put_appended).map_err(raft_failed))
    }

    async fn vote(&self, request: Request<VoteRequest>) -> Reply<VoteResponse> {
        let voted =
            self.raft(request.get_ref().target)?.vote(wire::take_vote(request.into_inner()));
        respond(voted.await.map(wire::put_voted).map_err(raft_failed))
    }

    async fn pre_vote(&self, request: Request<VoteRequest>) -> Reply<VoteResponse> {
        let voted =
            self.raft(request.get_ref().target)?.pre_vote(wire::take_vote(request.into_inner()));
        respond(voted.await.map(wire::put_voted).map_err(raft_failed))
    }

    async fn stock(&self, request: Request<StockRequest>) -> Reply<AuditLink> {
        let StockRequest { target, events } = request.into_inner();
        self.raft(target)?;
        let stored = async { self.0.running()?.log.stock(Wire::from_wire(events)?).await };
        respond(stored.await.map(Into::into))
    }

    async fn install_snapshot(&self, request: Request<SnapshotRequest>) -> Reply<Ballot> {
        let (raft, vote) =
            (self.raft(request.get_ref().target)?, wire::vote(request.get_ref().vote));
        let snapshot = wire::take_snapshot(request.into_inner()).map_err(to_status)?;
        let installed = raft.install_full_snapshot(vote, snapshot).await;
        respond(installed.map(|response| wire::ballot(response.vote)).map_err(raft_failed))
    }
}
