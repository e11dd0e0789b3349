//! RocksDB as Ebb uses it: options, one memory budget for all stores, and the scan under folds.

mod db;
pub mod files;
mod filter;
pub mod fold;
mod options;
mod pace;

pub use db::{Batch, Db, Family, Flow, on_disk, pardon, remove_dir};
pub use filter::Removes;
pub use options::{Budget, FamilySpec, LogDamage};

pub use pace::Pace;
