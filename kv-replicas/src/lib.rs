//! Operations on replicas, which any service may carry out: batches, folds over the ring, repair,
//! comparisons of trees, and calls to peer clusters.

mod batches;
mod confirmations;
pub mod coverage;
mod debts;
pub mod errands;
mod feeds;
mod lane;
mod lanes;
pub mod peers;
mod pipe;
mod primaries;
pub mod reconcile;
mod replicas;
pub mod trees;

pub use batches::{BATCH_BYTES, by_holder};
pub use feeds::StoredPage;
pub use lane::Haste;
pub use lanes::Lanes;
pub use replicas::{HasReplicas, Replicas};
