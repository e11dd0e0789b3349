//! The simulator: the shipped services of three clusters, the workload and the faults, all in one
//! thread under turmoil, on simulated time, networks and disks. docs/testing.md has the method.

#![expect(clippy::unwrap_used, reason = "a simulation that cannot go on should fail its seed")]

mod deadline;
mod disasters;
mod drive;
mod engine;
mod events;
mod links;
mod machines;
mod network;
mod platter;
mod remains;
mod run;
mod tables;
mod trace;
mod vault;

pub use drive::Drive;
pub use network::Port;
pub use platter::Health;
pub use run::{SEED_HOURS, Verdict, conclude, run};
