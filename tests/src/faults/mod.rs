//! Tries to break the promises: a workload runs against three clusters while a seed's faults strike,
//! and a checker then judges the history. docs/testing.md has the method.

mod calm;
mod checker;
mod gateway;
mod healing;
mod history;
mod kinds;
pub mod machines;
mod nemesis;
mod processes;
mod readers;
mod reports;
mod schedule;
mod trial;
mod workload;

pub use trial::{Coverage, Trial};
pub use workload::Archive;
