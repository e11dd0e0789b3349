//! The control plane: kv-core's state machine, replicated by openraft.

mod commands;
mod control;
mod hold_jobs;
mod lapses;
mod leader;
mod log_store;
mod machine;
mod network;
mod recovery;
mod retention;
mod scrubbing;
mod service;
mod spread;
mod startup;
mod trail;
mod types;
mod wire;

pub use crate::control::{Control, Settings};
pub use crate::recovery::Survivor;
pub use crate::startup::company_on_disk;
pub use crate::trail::restore_trail;
