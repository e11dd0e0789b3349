//! Errors, limits, time and quorums.

pub mod error;
pub mod limits;
pub mod pace;
pub mod quorum;
pub mod shell;
pub mod signing;
pub mod stamp;

/// The name of a member.
pub type Name = std::sync::Arc<str>;
