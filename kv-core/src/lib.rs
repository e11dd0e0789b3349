//! Ebb's rules, as plain functions over plain data. Time and randomness are passed in.
//!
//! The modules are layers, lowest first: each uses only those before it.

pub mod base;

pub mod records;

pub mod layout;

pub mod policy;

pub mod replication;

pub mod scans;

pub mod cluster;

pub mod control;

pub use base::Name;
pub use base::error::{Error, Reason, Result};
pub use base::stamp::Stamp;
pub use cluster::view::View;
pub use policy::rules::Rules;
pub use records::address::Address;
pub use records::object::{Object, Sibling};
