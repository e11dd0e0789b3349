//! The real disk, and RocksDB, which is the only engine that ships.

#![expect(clippy::disallowed_methods, reason = "the one place for real disks and their threads")]

mod backpressure;
mod compaction;
mod courtesy;
mod disk;
mod engine;
mod failure;
mod filter;
mod handle;
mod options;
mod scrub;
mod turns;

pub use disk::{LocalDisk, OPEN_TABLES_MAX, inspect};
