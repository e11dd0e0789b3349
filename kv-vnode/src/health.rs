//! What a store does when it is broken, or its disk is nearly full.

use std::sync::atomic::Ordering;

use kv_core::control::IfRestored;
use kv_core::policy::space::{Space, ration_bytes};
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
        *self.space.lock() >= Space::Low
    }

    pub fn check_room_for_values(&self) -> Result<()> {
        ensure!(
            !self.is_disk_low(),
            DiskFull,
            "{} has less free disk than storage.reserve, or than its compactions need; \
             delete data or add space",
            self.node.name
        );
        Ok(())
    }

    pub fn check_room_for_removals(&self) -> Result<()> {
        ensure!(
            *self.space.lock() < Space::Exhausted || self.ration.load(Ordering::Relaxed) > 0,
            DiskFull,
            "{} has too little free disk for more deletes until it has compacted; retry",
            self.node.name
        );
        Ok(())
    }

    pub fn renew_ration(&self) -> Result<()> {
        let ration = ration_bytes(self.db.free_bytes()?);
        self.ration.store(ration.try_into().unwrap_or(i64::MAX), Ordering::Relaxed);
        Ok(())
    }

    /// The heartbeat measures the disk once a second, in which much can be written.
    pub fn note_written(&self, bytes: usize) -> Result<()> {
        let left = self.until_measured.fetch_sub(bytes as i64, Ordering::Relaxed);
        if left < bytes as i64 { self.check_disk() } else { Ok(()) }
    }

    pub fn check_disk(&self) -> Result<()> {
        let (free, working) = (self.db.free_bytes()?, self.db.working_bytes()?);
        let (space, kept) = Space::judge(free, self.settings.reserve_bytes, working);
        let gauge = |bytes: u64| bytes.try_into().unwrap_or(i64::MAX);
        self.until_measured.store(gauge(working / 32), Ordering::Relaxed);
        self.node.metrics.disk_free_bytes.set(gauge(free));
        self.node.metrics.disk_reserve_bytes.set(gauge(kept));
        *self.space.lock() = space;
        if space >= Space::Low {
            let reason = "its free disk is below storage.reserve, or below what its compactions \
                          need, so it refuses new values"
                .to_owned();
            self.node.report_trouble("disk", reason, "erase or drop data, or add space");
        } else {
            self.node.clear_trouble("disk");
        }
        Ok(())
    }
}
