//! The client commands.

pub mod audit;
pub mod backup;
pub mod buckets;
pub mod cluster;
pub mod feeds;
pub mod filter;
pub mod folds;
pub mod holds;
mod job_lists;
pub mod jobs;
pub mod objects;
pub mod peers;
mod props;
pub mod receipt;
mod recover;
mod removals;
mod stats;
mod undo;
