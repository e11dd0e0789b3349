//! Reads of many keys: folds and queries.

pub mod filter;
pub mod fold;
pub mod posting;
pub mod query;
pub mod stats;
