//! The control plane's state machine. Raft orders the commands; this decides what they do.

mod apply;
mod command;
mod jobs;
mod members;
mod peers;
mod state;
mod stores;

pub use self::command::{
    Applied, CatalogChange, Command, Founding, IfRestored, Opening, Proposal, Steer, StoreVerdict,
    Tick,
};
pub use self::members::voter_count;
pub use self::state::State;
