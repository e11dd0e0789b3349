//! What a storage node is asked to do with a repository. No other member reaches one.

use std::collections::BTreeSet;

use crate::cluster::backup::{Part, TrailCopy};
use crate::cluster::job::{Counts, JobId, Spot};
use crate::cluster::place::{Place, WhichLedger};
use crate::layout::ring::Partition;
use crate::policy::scope::Scope;

/// Each can be repeated, and says what it sets of its [`Findings`].
#[derive(Clone, Debug)]
pub enum Errand {
    /// Takes a backup's place for it, and makes its ledger if need be.
    Claim { job: JobId, first_purge: u64 },
    /// Backs up one part; `part`.
    Write { job: JobId, n_val: u32, partition: Partition },
    /// Backs up the audit trail; `trail`.
    WriteTrail(JobId),
    /// Writes the manifest.
    Finish { job: JobId, parts: Vec<Part>, trail: TrailCopy },
    /// Brings a ledger up to date; `has_ledger`, and in `places` those of its backups that are gone.
    Record(Place),
    /// Removes old backups; `counts`, and in `places` all that are gone.
    Prune(JobId),
    /// Opens a backup and its ledger, to restore from; in `places`, the backup.
    Open { source: Place, ledger: WhichLedger, scope: Scope },
    /// Reads all of a backup and its ledger; `counts`, and in `places` the backup.
    Verify { source: Place, ledger: WhichLedger },
    /// Restores a few keys; `counts` and `next`.
    Restore { job: JobId, from: Spot, keys: usize },
}

#[derive(Clone, Debug, Default)]
pub struct Findings {
    pub part: Part,
    pub trail: TrailCopy,
    pub has_ledger: bool,
    pub places: BTreeSet<Place>,
    pub counts: Counts,
    pub next: Option<Spot>,
}
