//! Sends openraft's messages.

use std::sync::Arc;
use std::time::Duration;

use kv_cluster::Node;
use kv_core::Name;
use kv_core::base::limits::PAGE_SIZE;
use kv_core::cluster::audit::{self, Event, Query, Span};
use kv_core::control::{Command, Proposal, State};
use kv_rpc::{Link, unlimited};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::{EntryOf, SnapshotOf, VoteOf};
use openraft::{BasicNode, EntryPayload, OptionalSend, RaftNetworkFactory, RaftNetworkV2};
use proto::Wire;
use proto::internal::StockRequest;
use proto::internal::raft_client::RaftClient;
use tonic::{Response, Status};

use crate::log_store::LogStore;
use crate::types::Types;
use crate::wire;

const CALL_LIMIT: Duration = Duration::from_secs(10);

pub(crate) struct Network(pub Arc<Node>, pub LogStore);

pub(crate) struct Connection {
    node: Arc<Node>,
    log: LogStore,
    target: u64,
    member: Name,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Connection;

    async fn new_client(&mut self, target: u64, member: &BasicNode) -> Connection {
        Connection {
            node: self.0.clone(),
            log: self.1.clone(),
            target,
            member: member.addr.as_str().into(),
        }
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

    async fn stock(&self, events: Vec<Event>) -> Result<audit::Link, Unreachable<Types>> {
        let message = StockRequest { target: self.target, events: events.to_wire() };
        self.send(|mut raft| async move { raft.stock(message).await }, Wire::from_wire).await
    }

    /// Step 2 of [`crate::trail`]. An attempt that is cut short is not wasted.
    async fn send_trail(&self, span: &Span) -> Result<(), Unreachable<Types>> {
        let unread = |error: kv_core::Error| Unreachable::new(&error);
        let held = self.stock(Vec::new()).await?;
        let is_ours = self.log.has_event(held.clone()).await.map_err(unread)?;
        let mut next = Some(if is_ours { held.sequence } else { 0 });
        while let Some(after) = next {
            let query = Query { after, limit: PAGE_SIZE, ..Query::default() };
            let page = self.log.events(span.clone(), query).await.map_err(unread)?;
            self.stock(page.events).await?;
            next = page.next;
        }
        Ok(())
    }
}

fn restored_trail(entry: &EntryOf<Types>) -> Option<&Span> {
    match &entry.payload {
        EntryPayload::Normal(Proposal { command: Command::Form(founding), .. }) => {
            founding.restored.as_ref().map(|seed| &seed.audit)
        }
        _ => None,
    }
}

impl RaftNetworkV2<Types> for Connection {
    type SnapshotData = State;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendEntriesResponse<Types>, RPCError<Types>> {
        for span in request.entries.iter().filter_map(restored_trail) {
            self.send_trail(span).await?;
        }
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
        let send = async {
            self.send_trail(&snapshot.snapshot.trail.span).await?;
            self.send(|mut raft| async move { raft.install_snapshot(message).await }, take).await
        };
        tokio::select! {
            sent = send => Ok(sent?),
            closed = cancel => Err(closed.into()),
        }
    }
}
