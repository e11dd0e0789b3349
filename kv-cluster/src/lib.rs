//! A process as a member of its cluster: the view, the clock, the other members' health, the
//! client of the control plane, and how background work runs.

mod background;
mod blockers;
mod clock;
mod contact;
mod control;
mod fsync;
mod garbage;
mod gossip;
mod latencies;
mod links;
mod members;
mod membership;
mod metrics;
mod node;
mod pace;
pub mod planted;
mod port;
mod purges;
mod random;
pub mod release;
mod vitals;
mod watchdog;
mod worker;

pub use clock::{Clock, system_time};
pub use contact::Contact;
pub use fsync::Fsync;
pub use metrics::Metrics;
pub use node::{Identity, Node, Surroundings};
pub use pace::Tidying;
pub use port::serve_cluster;
pub use random::Random;
pub use vitals::VitalsMeter;
pub use worker::Worker;
