//! The public services. A gateway holds no data: it turns each call into calls on replicas.

mod buckets;
mod delete;
mod folds;
mod get;
mod jobs;
mod key_streams;
mod key_value;
mod peers;
mod put;
mod query;
mod read;
mod read_repair;
mod replicate;
mod route;
mod status;

use std::sync::Arc;

use kv_core::limits;
use kv_rpc::Node;
use proto::v1::aae_fold_server::AaeFoldServer;
use proto::v1::buckets_server::BucketsServer;
use proto::v1::cluster_server::ClusterServer;
use proto::v1::jobs_server::JobsServer;
use proto::v1::key_value_server::KeyValueServer;
use proto::v1::peers_server::PeersServer;
use tokio::sync::Semaphore;
use tonic::service::Routes;

use crate::read_repair::RepairQueue;

/// Above every limit of the API, so that a request that is too large gets an error that names it.
const MESSAGE_BYTES: usize = 2 * limits::BATCH_BYTES;
/// Requests in progress, counting each of a batch.
const REQUESTS_MAX: usize = 32_768;

/// The names under which gRPC health reports on the public services.
pub const SERVICES: &[&str] = &[
    proto::v1::key_value_server::SERVICE_NAME,
    proto::v1::buckets_server::SERVICE_NAME,
    proto::v1::aae_fold_server::SERVICE_NAME,
    proto::v1::jobs_server::SERVICE_NAME,
    proto::v1::cluster_server::SERVICE_NAME,
    proto::v1::peers_server::SERVICE_NAME,
];

type Reply<T> = Result<tonic::Response<T>, tonic::Status>;

#[derive(Clone)]
pub struct Gateway {
    node: Arc<Node>,
    repairs: RepairQueue,
    admission: Arc<Semaphore>,
}

impl Gateway {
    pub fn start(node: &Arc<Node>) -> Self {
        Self {
            node: node.clone(),
            repairs: RepairQueue::start(node),
            admission: Arc::new(Semaphore::new(REQUESTS_MAX)),
        }
    }

    pub fn add_services(&self, routes: Routes) -> Routes {
        routes
            .add_service(KeyValueServer::new(self.clone()).max_decoding_message_size(MESSAGE_BYTES))
            .add_service(BucketsServer::new(self.clone()))
            .add_service(AaeFoldServer::new(self.clone()))
            .add_service(JobsServer::new(self.clone()))
            .add_service(ClusterServer::new(self.clone()))
            .add_service(PeersServer::new(self.clone()))
    }
}
