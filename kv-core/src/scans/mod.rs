//! Reads of many keys: folds and queries.

pub mod fold;
pub(crate) mod hashing;
pub mod posting;
pub mod query;
pub mod stats;
