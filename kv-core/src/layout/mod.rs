//! Where a record lies: on the ring, in a tree and in a store.

pub mod keys;
pub mod placement;
pub mod ring;
pub mod tree;
pub mod watches;
