//! The AAE store: a copy of one vnode's heads, by segment and by time, with a tree for each
//! `n_val`. It answers folds, and finds the keys on which primaries differ.

mod aae;
mod exchange;
mod follower;
mod heads;
mod janitor;
mod scrubbing;
mod service;
mod starting;
mod trees;

pub use crate::aae::{Aae, Settings};
