//! The internal messages that mirror kv-core's types. A field that either side lacks fails to
//! compile.

mod backups;
mod cluster;
mod commands;
mod feeds;
mod jobs;
mod mirror;
mod peer_calls;
mod policy;
mod scans;
#[cfg(test)]
mod tests;
mod values;

pub use self::mirror::{Wire, unknown};
