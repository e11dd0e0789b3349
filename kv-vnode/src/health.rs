//! What a store does when it is broken, or its disk is nearly full.

use std::sync::atomic::Ordering;

use kv_core::control::IfRestored;
use kv_core::{Reason, Result};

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

    pub fn note_written(&self, bytes: usize) -> Result<()> {
        let unmeasured = self.unmeasured_bytes.fetch_add(bytes as u64, Ordering::Relaxed);
        if unmeasured > self.settings.reserve_bytes / 16 { self.check_disk() } else { Ok(()) }
    }

    pub fn check_disk(&self) -> Result<()> {
        self.unmeasured_bytes.store(0, Ordering::Relaxed);
        let free = self.db.free_bytes()?;
        let reserve = self.settings.reserve_bytes;
        self.node.metrics.disk_free_bytes.set(free.try_into().unwrap_or(i64::MAX));
        self.node.metrics.disk_reserve_bytes.set(reserve.try_into().unwrap_or(i64::MAX));
        self.disk_is_low.store(free < reserve, Ordering::Relaxed);
        if free < reserve {
            let reason =
                "its free disk is below storage.reserve, so it refuses new values".to_owned();
            self.node.report_trouble("disk", reason, "erase or drop data, or add space");
        } else {
            self.node.clear_trouble("disk");
        }
        Ok(())
    }
}
