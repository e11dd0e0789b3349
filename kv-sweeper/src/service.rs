//! The Sweeper service.

use std::sync::Arc;

use proto::internal::{
    ListSweepsRequest, ListSweepsResponse, WorkRequest, WorkResponse, sweeper_server,
};
use proto::{Wire, respond};
use tonic::{Request, Response, Status};

use crate::scans::Scans;
use crate::schedule::Schedule;

pub struct Service {
    pub schedule: Schedule,
    pub scans: Arc<Scans>,
}

#[tonic::async_trait]
impl sweeper_server::Sweeper for Service {
    async fn list_sweeps(
        &self,
        _: Request<ListSweepsRequest>,
    ) -> Result<Response<ListSweepsResponse>, Status> {
        Ok(Response::new(ListSweepsResponse { sweeps: self.schedule.list().to_wire() }))
    }

    async fn work(&self, request: Request<WorkRequest>) -> Result<Response<WorkResponse>, Status> {
        respond(self.scans.step(request.into_inner()).await)
    }
}
