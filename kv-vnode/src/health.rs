//! What a store does when it is broken, or its disk is nearly full.

use std::sync::atomic::Ordering;

use kv_core::control::IfRestored;
use kv_core::{Reason, Result, ensure};

use crate::store::Store;

impl Store {
    /// A node with a broken store stops, so that the others go round it and a restart mends it.
    pub fn check_faults(&self) -> Result<()> {
        let (node, Some(fault)) = (&self.node, self.db.fault()) else { return Ok(()) };
        let may_go = self.settings.if_restored == IfRestored::Discard
            || node.view().others_can_refill(&node.name);
        if fault.reason == Reason::Corrupt && !may_go {
            let reason =
                format!("its store is corrupt, and no other node can replace all of it: {fault}");
            node.report_trouble(
                "corruption",
                reason,
                "bring back any replica that is away; a type with n_val 1 has none. Or restore a backup; \
                 or restart it with storage.if_restored=discard, which loses what only it holds",
            );
            return Ok(());
        }
        let marked = self.db.condemn_if_corrupt();
        node.fail(fault.and("the node stops, and recovers when it is started again"));
        marked
    }

    pub fn is_disk_low(&self) -> bool {
        self.space.lock().is_low
    }

    pub fn check_room_for_values(&self, bytes: usize) -> Result<()> {
        ensure!(
            self.space.lock().admits_values(bytes),
            DiskFull,
            "{} would have less free disk than storage.reserve, or than its compactions need; \
             delete data or add space",
            self.node.name
        );
        Ok(())
    }

    pub fn check_room_for_rewrites(&self, bytes: usize) -> Result<()> {
        ensure!(
            self.space.lock().has_room_for_rewrites(bytes),
            DiskFull,
            "{} has too little free disk for more changes until it has compacted; retry",
            self.node.name
        );
        Ok(())
    }

    pub fn renew_ration(&self) -> Result<()> {
        let free = self.db.free_bytes()?;
        self.space.lock().renew_ration(free);
        Ok(())
    }

    /// Says whether the disk must be measured first. The heartbeat does that once a second, in
    /// which much can be written.
    pub fn note_written(&self, bytes: usize) -> bool {
        let left = self.until_measured.fetch_sub(bytes as i64, Ordering::Relaxed);
        let space = *self.space.lock();
        // No value is refused by an old measure.
        let is_near = !space.is_low && !space.has_room_for_values(2 * bytes);
        left < bytes as i64 || is_near
    }

    pub fn check_disk(&self) -> Result<()> {
        let before = *self.space.lock();
        let (free, working) = (self.db.free_bytes()?, self.db.working_bytes()?);
        let kept = self.space.lock().measured(before, free, self.settings.reserve_bytes, working);
        let gauge = |bytes: u64| bytes.try_into().unwrap_or(i64::MAX);
        self.until_measured.store(gauge(working / 32), Ordering::Relaxed);
        self.node.metrics.disk_free_bytes.set(gauge(free));
        self.node.metrics.disk_reserve_bytes.set(gauge(kept));
        if self.is_disk_low() {
            let reason = "its free disk is below storage.reserve, or below what its compactions \
                          need, so it refuses new values"
                .to_owned();
            let finalize = match self.kept_bytes.load(Ordering::Relaxed).div_ceil(1 << 20) {
                0 => String::new(),
                mebibytes => format!(
                    "end the undo windows in `ebb job list` with `ebb job finalize`, which frees \
                     about {mebibytes} MiB here; or "
                ),
            };
            let remedy = format!(
                "{finalize}erase data, drop it with `ebb bucket drop --no-undo BUCKET`, or add space"
            );
            self.node.report_trouble("disk", reason, &remedy);
        } else {
            self.node.clear_trouble("disk");
        }
        Ok(())
    }
}
