//! What every service needs to be part of a cluster: connections, the view, the clock, the
//! other members' health, and the clients for replicas and for the control plane.

mod blockers;
mod clock;
mod control;
pub mod coverage;
mod gossip;
mod lanes;
mod link;
mod members;
mod metrics;
mod node;
pub mod peers;
mod primaries;
pub mod reconcile;
mod replicas;
pub mod server;
pub mod trees;
mod worker;

pub use clock::Clock;
pub use control::ControlReply;
pub use link::{Link, endpoint};
pub use members::Contact;
pub use metrics::Metrics;
pub use node::{Identity, Node};
pub use replicas::BATCH_BYTES;
pub use worker::Worker;
