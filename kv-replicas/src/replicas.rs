//! The way from a node to its operations on replicas.

use std::sync::Arc;
use std::time::Duration;

use kv_cluster::Node;

pub(crate) const CALL_LIMIT: Duration = Duration::from_secs(30);

/// The cluster's replicas, as one member reaches them.
#[derive(Clone, Copy)]
pub struct Replicas<'a> {
    pub(crate) node: &'a Arc<Node>,
}

pub trait HasReplicas {
    fn replicas(&self) -> Replicas<'_>;
}

impl HasReplicas for Arc<Node> {
    fn replicas(&self) -> Replicas<'_> {
        Replicas { node: self }
    }
}
