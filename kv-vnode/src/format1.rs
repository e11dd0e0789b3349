//! Checks a store in a backup of format 1, which lists no files.

use std::path::Path;
use std::time::Duration;

use kv_core::cluster::backup::Manifest;
use kv_core::layout::keys;
use kv_core::records::encoding::decode_head;
use kv_core::replication::reap::Marks;
use kv_core::{Reason, Result, ensure};
use kv_store::Flow;

use crate::schema::{EXPIRING, HINTS, INDEX, LEDGERS, LOG, MAIN, OBJECTS, TOMBSTONES};

/// A store saves its clock every second, so its checkpoint is hardly older than the backup.
const MARK_AGE_MAX: Duration = Duration::from_secs(60);

/// Reads the whole of a checkpoint, and gives its store's id.
pub fn check_format_1(path: &Path, name: &str, manifest: &Manifest) -> Result<u64> {
    let others = [INDEX, TOMBSTONES, HINTS, LOG, LEDGERS];
    let db = kv_store::inspect(path, &[&[MAIN, EXPIRING], &others[..]].concat(), true)?;
    let lost = || Reason::Corrupt.because("it has lost its own settings");
    let (id, marks): (u64, Marks) = db.meta("id")?.zip(db.meta("marks")?).ok_or_else(lost)?;
    ensure!(
        manifest.began.since(marks.durable) <= MARK_AGE_MAX,
        Corrupt,
        "it is of an earlier backup"
    );

    db.scan(OBJECTS, &keys::everything(), |key, value| {
        let (address, ring) = (keys::parse_object(key)?, &manifest.ring);
        let (partition, head) = (ring.partition(&address), decode_head(value)?);
        let is_own = manifest.catalog.rules_at(&address).is_ok_and(|rules| {
            head.is_tombstone() || ring.is_primary(name, partition, rules.props.n_val)
        });
        ensure!(
            is_own && keys::object(&address, partition) == key,
            Corrupt,
            "it is of another node or cluster"
        );
        Ok(Flow::Continue)
    })?;
    for family in others {
        db.scan(&[family], &keys::everything(), |_, _| Ok(Flow::Continue))?;
    }
    Ok(id)
}
