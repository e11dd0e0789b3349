//! The public limits.

use std::time::Duration;

use crate::{Result, ensure};

pub const MIB: usize = 1 << 20;
pub const NAME_BYTES: usize = 255;
pub const KEY_BYTES: usize = 4096;
pub const TERM_BYTES: usize = 4096;
pub const VALUE_BYTES: usize = 16 * MIB;
pub const METADATA_BYTES: usize = 64 * 1024;
pub const CONTEXT_BYTES: usize = MIB;
/// What contexts may grow a version vector to. That many still fit in a context.
pub const ACTORS: usize = 50_000;
pub const OBJECT_BYTES: usize = 64 * MIB;
pub const SIBLINGS: usize = 100;
/// The expired versions that an object remembers while some replica is out of touch.
pub const HOLLOWS: usize = 1000;
pub const INDEX_ENTRIES: usize = 1000;
pub const BATCH_REQUESTS: usize = 1000;
pub const BATCH_BYTES: usize = 32 * MIB;
pub const PAGE_SIZE: usize = 10_000;
/// Well under the 4 MiB that gRPC clients accept by default.
pub const PAGE_BYTES: usize = 2 * MIB;
pub const N_VAL: u32 = 16;
pub const TYPES: usize = 1000;
/// Their names, unless they have been used again.
pub const DELETED_TYPES: usize = 10_000;
/// Buckets of one type that have properties of their own or were dropped.
pub const CONFIGURED_BUCKETS: usize = 10_000;
/// The changes of one bucket that can be undone at a time.
pub const WINDOWS: usize = 100;
/// The holds of a cluster, and their texts in all.
pub const HOLDS: usize = 10_000;
pub const HOLD_BYTES: usize = 8 * MIB;
/// The backups and ledgers that a cluster keeps track of.
pub const BACKUPS: usize = 10_000;
pub const LEDGERS: usize = 1000;
/// The purged keys and terms that it remembers for imports. A ledger keeps them all.
pub const PURGED_NAMES: usize = 500_000;
/// Those whose reaps a cluster keeps marks of, besides its peers.
pub const CONNECTED_CLUSTERS: usize = 256;
pub const PEERS: usize = 8;
pub const FEEDS: usize = 100;
pub const FEED_METADATA_KEYS: usize = 32;
pub const ACTIVE_JOBS: usize = 1000;
pub const REASON_BYTES: usize = 1024;
/// The keys that a purge keeps of those that it finds by a term or a date, and all active ones together.
pub const FOUND: usize = 10_000;
pub const FOUND_WHILE_ACTIVE: usize = 100_000;
/// The keys and terms that one filter may list, in number and in all.
pub const LISTED: usize = 10_000;
pub const LISTED_BYTES: usize = MIB / 2;

pub const DAY: Duration = Duration::from_secs(86_400);
pub const TTL_MIN: Duration = Duration::from_secs(1);
/// A hundred years, with every leap day.
pub const TTL_MAX: Duration = Duration::from_secs(36_525 * 86_400);

pub fn at_most(what: &str, found: usize, limit: usize) -> Result<()> {
    ensure!(found <= limit, LimitExceeded, "{what} is {found}, over the limit of {limit}");
    Ok(())
}

/// It also names a directory.
pub fn check_member_name(name: &str) -> Result<()> {
    check_name("node.name", name)?;
    ensure!(
        !name.contains('/') && !name.starts_with('.'),
        InvalidArgument,
        "node.name may not contain a slash or start with a dot"
    );
    Ok(())
}

pub fn check_reason(reason: &str) -> Result<()> {
    at_most("the reason's length in bytes", reason.len(), REASON_BYTES)
}

/// Checks the name of a type, bucket, index or member. NUL ends a name in a stored key.
pub fn check_name(what: &str, name: &str) -> Result<()> {
    ensure!(!name.is_empty(), InvalidArgument, "{what} is empty; give it a name");
    ensure!(
        name.len() <= NAME_BYTES,
        LimitExceeded,
        "{what} is {} bytes long, over the limit of {NAME_BYTES}",
        name.len()
    );
    ensure!(!name.contains('\0'), InvalidArgument, "{what} may not contain a NUL character");
    Ok(())
}

/// What is left of one page of a scan.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    entries: usize,
    bytes: usize,
    passes: usize,
}

impl Room {
    /// Keeps one call short, however little of a range is wanted.
    const PASSES: usize = 8192;

    /// Every page has room for one entry, of any size.
    pub fn new(entries: usize, bytes: usize) -> Self {
        Self { entries: entries.max(1), bytes: bytes.max(1), passes: Self::PASSES }
    }

    pub fn take(&mut self, bytes: usize) {
        (self.entries, self.bytes) =
            (self.entries.saturating_sub(1), self.bytes.saturating_sub(bytes));
    }

    /// Counts an entry that was read and left out.
    pub fn pass(&mut self) {
        self.passes = self.passes.saturating_sub(1);
    }

    pub fn is_full(&self) -> bool {
        self.entries == 0 || self.bytes == 0 || self.passes == 0
    }
}
