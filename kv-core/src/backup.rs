//! What a backup holds besides its checkpoints.

use serde::{Deserialize, Serialize};

use crate::Stamp;
use crate::catalog::Catalog;
use crate::ring::Ring;

/// It is written last, so a directory that has it holds a whole backup.
pub const MANIFEST: &str = "manifest.json";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    pub format: u8,
    pub id: String,
    /// Every write acknowledged before this is in the backup.
    pub began: Stamp,
    /// Each of its nodes has a checkpoint, in a directory of the node's name.
    pub ring: Ring,
    pub catalog: Catalog,
}

/// What a store is asked to add to a backup: its checkpoint or, when all have one, the manifest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    pub id: String,
    pub directory: String,
    pub manifest: Option<Manifest>,
}
