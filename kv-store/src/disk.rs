//! What a node needs of the disk that its data directory is on.

use std::any::Any;
use std::io;
use std::path::Path;

use kv_core::Result;

use crate::engine::{Engine, FamilySpec, LogDamage};

pub type Work = Box<dyn FnOnce() + Send>;

/// What some of a store's threads are for. No store shares a thread with another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Duty {
    Commit,
    Sync,
    Read,
    /// Compactions, scrubs and the like, which may take any length of time.
    Chore,
}

impl Duty {
    pub fn threads(self) -> usize {
        if self == Self::Read { 32 } else { 1 }
    }
}

/// Runs blocking work, starting it in the order in which it came.
pub trait Threads: Send + Sync {
    fn run(&self, work: Work);
}

/// A change that has returned survives a loss of power.
pub trait Disk: Send + Sync {
    /// Opens a store with exactly these families, or makes one.
    fn open(&self, path: &Path, specs: &[FamilySpec], damage: LogDamage)
    -> Result<Box<dyn Engine>>;

    fn threads(&self, duty: Duty) -> Result<Box<dyn Threads>>;

    /// Has [`Disk::give_way`] take effect for a while.
    fn note_client_call(&self);

    /// Lets the threads that serve clients run first. Long work calls it for each entry.
    fn give_way(&self);

    /// Makes a directory if need be, and keeps other processes from claiming it while the result
    /// lives. Fails with `WouldBlock` if one has.
    fn claim(&self, directory: &Path) -> io::Result<Box<dyn Any + Send + Sync>>;

    /// The name of something in a directory, unless it is as good as empty.
    fn first_content(&self, directory: &Path) -> io::Result<Option<String>>;

    fn read(&self, directory: &Path, name: &str) -> io::Result<Option<Vec<u8>>>;

    /// Replaces a file whole or not at all.
    fn write(&self, directory: &Path, name: &str, bytes: &[u8]) -> io::Result<()>;

    /// Removes a file, if it is there.
    fn remove(&self, directory: &Path, name: &str) -> io::Result<()>;

    fn has_store(&self, path: &Path) -> Result<bool>;

    /// Removes a store, if it is there.
    fn remove_store(&self, path: &Path) -> Result<()>;

    fn move_store(&self, from: &Path, to: &Path) -> Result<()>;

    fn free_bytes(&self, path: &Path) -> Result<u64>;
}
