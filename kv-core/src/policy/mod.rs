//! What users have asked for: properties, expiry and access.

pub mod access;
mod adoption;
pub mod bucket_type;
pub mod catalog;
pub mod deadlines;
mod edits;
mod endings;
pub mod erasure;
pub mod expiry;
mod feed_list;
pub mod feeds;
pub mod filter;
pub mod garbage;
pub mod hold_index;
pub mod holds;
pub mod journal;
pub mod lifecycle;
mod lives;
mod pinning;
mod placing;
pub mod props;
pub mod rules;
pub mod scope;
pub mod space;
pub mod suspects;
mod undo;
pub mod window;
