//! How the replicas of a key are written, repaired and forgotten.

pub mod claims;
pub mod context;
pub mod debt;
pub mod departures;
pub mod published;
pub mod reap;
pub mod repair;
pub mod replica;
pub mod restoring;
pub mod sparing;
pub mod spread;
pub mod write;
