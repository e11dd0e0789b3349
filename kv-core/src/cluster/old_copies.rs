//! Keeps out a cluster that may hold what has been deleted and reaped since.
//!
//! 1. Each cluster in a reap commits, with the fence, that it has joined one with each of the others.
//! 2. When all have, those that remove tombstones first commit that the others' parts are confirmed.
//! 3. Each call between two clusters carries the caller's marks. One that has joined less than the
//!    other has confirmed is an old copy, and neither takes a call from the other.
//!
//! Invariant: no value passes between two clusters, of which one has lost a tombstone that the other
//! has reaped.

use serde::{Deserialize, Serialize};

use crate::{Result, Stamp, ensure};

/// The clocks of the last fences that a cluster has shared with another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SharedReaps {
    pub joined: Stamp,
    pub confirmed: Stamp,
}

impl SharedReaps {
    /// Step 3, for the cluster that has these marks.
    pub fn check_against(self, theirs: Self, id: &str) -> Result<()> {
        ensure!(
            self.joined >= theirs.confirmed,
            OldCopy,
            "the cluster {id} has been put back from an old copy, and may hold data that has been \
             deleted since"
        );
        Ok(())
    }
}
