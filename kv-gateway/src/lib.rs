//! The public services. A gateway holds no data: it turns each call into calls on replicas.

mod audit;
mod backups;
mod buckets;
mod budget;
mod claim;
mod console;
mod deadline;
mod delete;
mod delete_type;
mod delivery;
mod denials;
mod door;
mod feeds;
mod folds;
mod gateway;
mod get;
mod holds;
mod inspection;
mod job_lists;
mod jobs;
mod key_streams;
mod key_value;
mod membership;
mod peers;
mod put;
mod query;
mod read;
mod read_repair;
mod recorder;
mod removals;
mod replicate;
mod rewind;
mod rooms;
mod route;
mod status;
mod tokens;
mod touch;
mod undo;

pub use crate::console::Console;
pub use crate::door::Door;
pub(crate) use crate::gateway::Reply;
pub use crate::gateway::{Gateway, Settings};
pub use crate::tokens::Tokens;

/// The names under which gRPC health reports on the public services.
pub const SERVICES: &[&str] = &[
    proto::v1::key_value_server::SERVICE_NAME,
    proto::v1::buckets_server::SERVICE_NAME,
    proto::v1::aae_fold_server::SERVICE_NAME,
    proto::v1::jobs_server::SERVICE_NAME,
    proto::v1::cluster_server::SERVICE_NAME,
    proto::v1::peers_server::SERVICE_NAME,
    proto::v1::audit_server::SERVICE_NAME,
    proto::v1::holds_server::SERVICE_NAME,
    proto::v1::feeds_server::SERVICE_NAME,
];
