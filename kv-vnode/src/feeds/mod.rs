//! A store's part in feeds; [`kv_core::replication::departures`] has the protocol.

mod bequest;
mod edits;
mod lister;
mod offers;

pub use self::lister::Lister;
