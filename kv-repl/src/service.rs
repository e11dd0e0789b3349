//! The Repl service.

use std::sync::Arc;

use kv_cluster::Node;
use kv_core::cluster::peer_rights::Grant;
use kv_rpc::Outsider;
use proto::Wire;
use proto::internal::{
    FullSyncRequest, PeerRequest, PeerResponse, RelayRequest, Synced, repl_server,
};
use proto::respond;
use tonic::{Request, Response, Status};

use crate::transport::Transport;

pub struct Service {
    node: Arc<Node>,
    transport: Transport,
}

impl Service {
    pub fn new(node: Arc<Node>) -> Self {
        Self { transport: Transport::new(node.clone()), node }
    }
}

#[tonic::async_trait]
impl repl_server::Repl for Service {
    async fn ask(&self, request: Request<PeerRequest>) -> Result<Response<PeerResponse>, Status> {
        let grant = match Outsider::of(request.extensions()) {
            Some(outsider) => {
                outsider.grant_as(&request.get_ref().from).map_err(proto::to_status)?
            }
            None => Grant::everything(),
        };
        respond(crate::answers::answer(&self.node, grant, request.into_inner()).await)
    }

    async fn relay(
        &self,
        request: Request<RelayRequest>,
    ) -> Result<Response<PeerResponse>, Status> {
        respond(self.transport.send(request.into_inner()).await)
    }

    async fn full_sync(
        &self,
        request: Request<FullSyncRequest>,
    ) -> Result<Response<Synced>, Status> {
        let synced = crate::full_sync::run(&self.node, &request.get_ref().peer_id, true).await;
        respond(synced.map(|synced| synced.to_wire()))
    }
}
