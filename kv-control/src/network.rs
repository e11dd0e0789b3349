//! Sends openraft's messages.

use std::sync::Arc;
use std::time::Duration;

use kv_cluster::Node;
use kv_core::Name;
use kv_core::control::State;
use kv_rpc::{Link, unlimited};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::{SnapshotOf, VoteOf};
use openraft::{BasicNode, OptionalSend, RaftNetworkFactory, RaftNetworkV2};
use proto::internal::raft_client::RaftClient;
use tonic::{Response, Status};

use crate::types::Types;
use crate::wire;

const CALL_LIMIT: Duration = Duration::from_secs(10);

pub(crate) struct Network(pub Arc<Node>);

pub(crate) struct Connection {
    node: Arc<Node>,
    target: u64,
    member: Name,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Connection;

    async fn new_client(&mut self, target: u64, member: &BasicNode) -> Connection {
        Connection { node: self.0.clone(), target, member: member.addr.as_str().into() }
    }
}

impl Connection {
    async fn send<T, M, F>(
        &self,
        call: impl FnOnce(RaftClient<Link>) -> F,
        take: impl FnOnce(M) -> kv_core::Result<T>,
    ) -> Result<T, Unreachable<Types>>
    where
        F: Future<Output = Result<Response<M>, Status>>,
    {
        let call = |link| call(unlimited!(RaftClient::new(link)));
        let reply = self.node.call(&self.member, CALL_LIMIT, call).await;
        reply.and_then(take).map_err(|error| Unreachable::new(&error))
    }
}

impl RaftNetworkV2<Types> for Connection {
    type SnapshotData = State;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendEntriesResponse<Types>, RPCError<Types>> {
        let message = wire::put_append(self.target, &request);
        Ok(self
            .send(|mut raft| async move { raft.append(message).await }, wire::take_appended)
            .await?)
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let (message, take) =
            (wire::put_vote(self.target, &request), |voted| Ok(wire::take_voted(voted)));
        Ok(self.send(|mut raft| async move { raft.vote(message).await }, take).await?)
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let (message, take) =
            (wire::put_vote(self.target, &request), |voted| Ok(wire::take_voted(voted)));
        Ok(self.send(|mut raft| async move { raft.pre_vote(message).await }, take).await?)
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        snapshot: SnapshotOf<Types, State>,
        cancel: impl Future<Output = ReplicationClosed> + OptionalSend + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let message = wire::put_snapshot(self.target, vote, &snapshot);
        let take = |ballot| Ok(SnapshotResponse { vote: wire::vote(Some(ballot)) });
        let send = self.send(|mut raft| async move { raft.install_snapshot(message).await }, take);
        tokio::select! {
            sent = send => Ok(sent?),
            closed = cancel => Err(closed.into()),
        }
    }
}
