//! Stores: the engine that they run on, the one owner that writes to each, and their scans.

mod batch;
mod db;
mod disk;
mod engine;
pub mod files;
pub mod fold;
mod litter;
mod owner;
mod page;
mod pool;
mod rocks;

pub use batch::{Batch, Change};
pub use db::{Db, pardon};
pub use disk::{Disk, Duty, Threads, Work};
pub use engine::{
    Engine, Family, FamilySpec, Flow, LogDamage, META, Reach, Removes, Scrubbed, Thoroughness,
    Visit,
};
pub use litter::{Litter, Places};
pub use owner::{Command, Owner, Queue, State};
pub use page::{Seen, clipped};
pub use pool::{Pool, on_disk};
pub use rocks::{LocalDisk, OPEN_TABLES_MAX, inspect};
