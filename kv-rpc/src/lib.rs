//! What every service needs to be part of a cluster: connections, the view, the clock, the
//! other members' health, and the clients for replicas and for the control plane.

mod blockers;
mod clock;
mod control;
pub mod coverage;
mod debts;
mod gossip;
mod lanes;
mod link;
mod listener;
mod members;
mod membership;
mod metrics;
mod node;
pub mod peers;
mod pipe;
pub mod planted;
mod primaries;
pub mod reconcile;
pub mod release;
mod reload;
mod replicas;
pub mod server;
mod tls;
pub mod trees;
mod worker;

pub use clock::Clock;
pub use control::ControlReply;
pub use link::{Dialer, Link, endpoint, secure_endpoint};
pub use listener::{Connection, Listener, Protocol};
pub use members::Contact;
pub use metrics::Metrics;
pub use node::{Identity, Node};
pub use reload::Reloading;
pub use replicas::BATCH_BYTES;
pub use tls::Tls;
pub use worker::Worker;
