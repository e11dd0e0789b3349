//! The control plane's state machine. Raft orders the commands; this decides what they do.

mod apply;
mod backups;
mod command;
mod decisions;
mod events;
mod feeds;
mod jobs;
mod members;
mod peers;
mod receipts;
mod recovery;
mod state;
mod stores;
mod trail;

pub use self::command::{
    Applied, Asked, BackupChange, CatalogChange, Command, Counted, FeedChange, Founding,
    IfRestored, Opening, Proposal, Steer, StoreVerdict, Tick,
};
pub use self::members::{needs_another_voter, voter_count};
pub use self::state::State;
pub use self::trail::{Swept, Trail};
