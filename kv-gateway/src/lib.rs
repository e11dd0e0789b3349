//! The public services. A gateway holds no data: it turns each call into calls on replicas.

mod buckets;
mod deadline;
mod delete;
mod door;
mod folds;
mod get;
mod jobs;
mod key_streams;
mod key_value;
mod membership;
mod page;
mod peers;
mod put;
mod query;
mod read;
mod read_repair;
mod removals;
mod replicate;
mod rewind;
mod route;
mod status;
mod tokens;
mod touch;

use std::sync::Arc;

use kv_core::limits;
use kv_rpc::{Node, Reloading};
use proto::v1::aae_fold_server::AaeFoldServer;
use proto::v1::buckets_server::BucketsServer;
use proto::v1::cluster_server::ClusterServer;
use proto::v1::jobs_server::JobsServer;
use proto::v1::key_value_server::KeyValueServer;
use proto::v1::peers_server::PeersServer;
use tokio::sync::Semaphore;
use tonic::service::Routes;

pub use crate::door::Door;
use crate::door::Rooms;
use crate::read_repair::RepairQueue;
pub use crate::tokens::Tokens;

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

pub struct Settings {
    /// With none, anyone may do anything.
    pub tokens: Option<Arc<Reloading<Tokens>>>,
    /// KeyValue calls in progress.
    pub calls_max: usize,
    /// The bytes of all requests in progress.
    pub request_bytes_max: usize,
}

#[derive(Clone)]
pub struct Gateway {
    tokens: Option<Arc<Reloading<Tokens>>>,
    rooms: Arc<Rooms>,
    node: Arc<Node>,
    repairs: RepairQueue,
    admission: Arc<Semaphore>,
}

impl Gateway {
    pub fn start(node: &Arc<Node>, settings: Settings) -> Self {
        key_value::register_series(&node.metrics);
        Self {
            rooms: Arc::new(Rooms::new(&settings)),
            tokens: settings.tokens,
            node: node.clone(),
            repairs: RepairQueue::start(node),
            admission: Arc::new(Semaphore::new(REQUESTS_MAX)),
        }
    }

    /// The public services and these others, behind their door.
    pub fn serve_with(&self, others: Routes) -> Door {
        let routes = others
            .add_service(KeyValueServer::new(self.clone()).max_decoding_message_size(MESSAGE_BYTES))
            .add_service(BucketsServer::new(self.clone()))
            .add_service(AaeFoldServer::new(self.clone()))
            .add_service(JobsServer::new(self.clone()))
            .add_service(ClusterServer::new(self.clone()))
            .add_service(PeersServer::new(self.clone()));
        Door(Arc::new((self.clone(), routes.prepare())))
    }
}
