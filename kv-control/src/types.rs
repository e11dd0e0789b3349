//! What Ebb's Raft group is made of.

use kv_core::control::{Applied, Proposal};
use kv_core::{Error, Reason, Result};

openraft::declare_raft_types!(
    /// A Raft node's `addr` is its member's name; addresses come from the view.
    pub(crate) Types: D = Proposal, R = Result<Applied>
);

pub fn raft_failed(error: impl std::fmt::Display) -> Error {
    Reason::NoLeader.because(format!("Raft: {error}"))
}
