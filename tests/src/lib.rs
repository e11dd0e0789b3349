//! Runs clusters of real `ebb` processes on loopback, and talks to them as a client would.
#![expect(clippy::unwrap_used, reason = "a harness that cannot go on should fail its test")]

mod audit;
mod browser;
mod bucket;
mod client;
mod cluster;
mod disk;
pub mod faults;
mod feeds;
mod holds;
mod output;
mod outside;
mod pki;
mod process;
mod proxy;
mod s3;
mod sockets;
mod wait;

pub use browser::Browser;
pub use bucket::{Bucket, entry, having, key, number, text, values};
pub use client::{Client, at, reason, seconds};
pub use cluster::{Builder, Cluster};
pub use disk::SmallDisk;
pub use feeds::Reader;
pub use output::Output;
pub use outside::{Python, checkout, rust_program};
pub use pki::{ADMIN, Authority, READER, TENANT, WRITER};
pub use process::{Process, binary, free_address, processor_time, tool};
pub use proxy::{LinkState, Proxy};
pub use s3::S3Server;
pub use wait::{CLOCK, PATIENCE, now, until};
