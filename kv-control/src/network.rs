//! Sends openraft's messages.

use std::sync::Arc;
use std::time::Duration;

use kv_core::Name;
use kv_core::control::State;
use kv_rpc::{Link, Node, unlimited};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::{SnapshotOf, VoteOf};
use openraft::{BasicNode, OptionalSend, RaftNetworkFactory, RaftNetworkV2};
use proto::internal::raft_client::RaftClient;
use proto::internal::{Document, RaftMessage};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tonic::{Response, Status};

use crate::Types;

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
    fn message(&self, body: &impl Serialize) -> RaftMessage {
        RaftMessage { target: self.target, body: Some(Document::of(body)) }
    }

    async fn send<T, F>(
        &self,
        call: impl FnOnce(RaftClient<Link>) -> F,
    ) -> Result<T, Unreachable<Types>>
    where
        T: DeserializeOwned,
        F: Future<Output = Result<Response<Document>, Status>>,
    {
        let call = |link| call(unlimited!(RaftClient::new(link)));
        let reply = self.node.call(&self.member, CALL_LIMIT, call).await;
        reply.and_then(|reply| reply.parse()).map_err(|error| Unreachable::new(&error))
    }
}

impl RaftNetworkV2<Types> for Connection {
    type SnapshotData = State;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendEntriesResponse<Types>, RPCError<Types>> {
        let message = self.message(&request);
        Ok(self.send(|mut raft| async move { raft.append(message).await }).await?)
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let message = self.message(&request);
        Ok(self.send(|mut raft| async move { raft.vote(message).await }).await?)
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let message = self.message(&request);
        Ok(self.send(|mut raft| async move { raft.pre_vote(message).await }).await?)
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        snapshot: SnapshotOf<Types, State>,
        cancel: impl Future<Output = ReplicationClosed> + OptionalSend + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let message = self.message(&(vote, snapshot.meta, snapshot.snapshot));
        tokio::select! {
            sent = self.send(|mut raft| async move { raft.install_snapshot(message).await }) => Ok(sent?),
            closed = cancel => Err(closed.into()),
        }
    }
}
