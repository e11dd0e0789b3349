//! Object storage: replicas, indexes, hints, the change log, and the work that keeps them tidy.

mod backup;
mod changes;
mod comparison;
mod courier;
mod debts;
mod expirer;
mod handle;
mod handoff;
mod health;
mod heartbeat;
mod indexes;
mod janitor;
mod opening;
mod outbox;
mod query;
mod reads;
mod refill;
mod rewind;
mod rewrites;
mod schema;
mod sending;
mod service;
mod settings;
mod shedding;
mod slot;
mod state;
mod step;
mod store;
mod stripes;
mod transfer;
mod txn;
mod vnode;
mod writes;

pub use crate::backup::check_format_1;
pub use crate::settings::Settings;
pub use crate::vnode::Vnode;
