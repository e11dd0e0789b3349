//! What the public services share.

use std::sync::Arc;

use kv_cluster::Node;
use kv_core::policy::access::Caller;
use kv_core::{Reason, Result};
use kv_replicas::Lanes;
use kv_rpc::Reloading;
use tokio::sync::Semaphore;

use crate::budget::Budget;
use crate::read_repair::RepairQueue;
use crate::recorder::Recorder;
use crate::rooms::Rooms;
use crate::tokens::Tokens;

/// Requests in progress, counting each of a batch.
const REQUESTS_MAX: usize = 32_768;

pub(crate) type Reply<T> = Result<tonic::Response<T>, tonic::Status>;

pub struct Settings {
    /// With none, anyone may do anything.
    pub tokens: Option<Arc<Reloading<Tokens>>>,
    /// KeyValue calls in progress.
    pub calls_max: usize,
    /// The bytes of all requests and replies in progress.
    pub request_bytes_max: usize,
}

#[derive(Clone)]
pub struct Gateway {
    pub(crate) tokens: Option<Arc<Reloading<Tokens>>>,
    pub(crate) rooms: Arc<Rooms>,
    pub(crate) budget: Arc<Budget>,
    pub(crate) node: Arc<Node>,
    pub(crate) lanes: Arc<Lanes>,
    pub(crate) repairs: RepairQueue,
    pub(crate) recorder: Arc<Recorder>,
    pub(crate) admission: Arc<Semaphore>,
}

impl Gateway {
    pub fn start(node: &Arc<Node>, settings: Settings) -> Self {
        register_series(&node.metrics);
        Self {
            rooms: Arc::new(Rooms::new(settings.calls_max)),
            budget: Budget::new(settings.request_bytes_max),
            tokens: settings.tokens,
            node: node.clone(),
            lanes: Lanes::start(node),
            repairs: RepairQueue::start(node),
            recorder: Recorder::start(node),
            admission: Arc::new(Semaphore::new(REQUESTS_MAX)),
        }
    }

    /// To be called when the public port has closed.
    pub async fn finish(&self) {
        self.recorder.finish().await;
    }

    pub(crate) fn count(&self, reason: Reason) {
        self.node.metrics.request_errors.get_or_create(&[("reason", reason.name())]).inc();
    }

    pub(crate) fn identify(&self, token: Option<&[u8]>) -> Result<Arc<Caller>> {
        match &self.tokens {
            Some(tokens) => tokens.get().identify(token),
            None => Ok(Arc::new(Caller::ANYONE)),
        }
    }
}

/// A series that appears only with its first event has no rate until its second.
fn register_series(metrics: &kv_cluster::Metrics) {
    for call in ["get", "put", "touch", "delete", "query", "batch_get", "batch_put", "batch_delete"]
    {
        drop(metrics.request_seconds.get_or_create(&[("call", call)]));
    }
    for reason in Reason::ALL {
        drop(metrics.request_errors.get_or_create(&[("reason", reason.name())]));
    }
}
