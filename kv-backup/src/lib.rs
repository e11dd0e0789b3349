//! Writes backups and ledgers, and restores from them. It runs beside each vnode, on errands from
//! the jobs, and keeps no state of its own.

mod backing_up;
mod keeping;
mod restoring;
mod runner;
mod service;

pub use service::start;
