//! Ebb's rules, as plain functions over plain data. Time and randomness are passed in.

pub mod access;
pub mod address;
pub mod backup;
pub mod catalog;
pub mod clock_guard;
pub mod content;
pub mod context;
pub mod control;
pub mod debt;
pub mod encoding;
pub mod error;
pub mod expiry;
pub mod filter;
pub mod fold;
pub mod format1;
pub mod garbage;
pub mod index;
pub mod job;
pub mod keys;
pub mod limits;
pub mod links;
pub mod object;
pub mod peer;
pub mod placement;
pub mod plan;
pub mod props;
pub mod quorum;
pub mod reap;
pub mod repair;
pub mod replica;
pub mod report;
pub mod rewind;
pub mod ring;
pub mod rules;
pub mod spread;
pub mod stamp;
pub mod stats;
pub mod transfer;
pub mod tree;
pub mod vector;
pub mod view;
pub mod write;

pub use address::Address;
pub use error::{Error, Reason, Result};
pub use object::{Object, Sibling};
pub use rules::Rules;
pub use stamp::Stamp;
pub use view::View;

/// The name of a member.
pub type Name = std::sync::Arc<str>;
