//! Brings a cluster's time back after all of its clocks have run ahead and been corrected.
//!
//! 1. The control plane sets its times back, forgets the cuts that lie ahead, and records them here.
//! 2. Each store, before it serves again, removes what those cuts covered, and dates everything
//!    else that lies ahead at the time of the rewind.
//!
//! Invariant: a key shows the same values afterwards, and none expires sooner than a whole TTL
//! after it was really written.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::records::object::Stamps;
use crate::{Object, Reason, Result, Rules, Stamp, View, ensure};

/// When a rewind was, by the version of the view, and where it went. Version 0 means none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rewound {
    pub version: u64,
    pub to: Stamp,
}

/// What is to be stored in place of a record, under the rules from before the rewind.
pub fn redate(stored: &Object, rules: &Rules, to: Stamp) -> Option<Object> {
    if rules.is_dropped(stored) {
        return None;
    }
    let mut object = stored.clone();
    object.retain(|sibling| !sibling.pins.is_empty() || !rules.expiry.is_cut(sibling.stamps));
    if !rules.props.allow_mult && stored.stamps.written_at > to {
        // Equal dates could not keep the order of concurrent writes.
        let winner = rules.visible(stored, Stamp::MIN).next().map(|sibling| sibling.dot);
        object.retain(|sibling| !sibling.pins.is_empty() || Some(sibling.dot) == winner);
    }
    let set_back = |stamps: &mut Stamps| {
        *stamps = Stamps {
            written_at: stamps.written_at.min(to),
            last_modified: stamps.last_modified.min(to),
            touched_at: stamps.touched_at.min(Some(to)),
        }
    };
    set_back(&mut object.stamps);
    object.deleted_before = object.deleted_before.min(to);
    for sibling in &mut object.siblings {
        set_back(&mut sibling.stamps);
        sibling.restored_from = sibling.restored_from.min(Some(to));
    }
    for hollow in &mut object.hollows {
        set_back(&mut hollow.sibling.stamps);
        hollow.expired_at = hollow.expired_at.min(Some(to));
    }
    Some(object)
}

/// No date from a correct clock is further ahead than this.
pub(crate) const AHEAD_MAX: Duration = Duration::from_secs(60);

impl Object {
    pub fn latest_date(&self) -> Stamp {
        self.reach().written_at.max(self.stamps.renewed_at())
    }
}

impl View {
    /// The cluster's own time, if that is further ahead of a trusted clock than clocks may differ.
    pub fn time_ahead_of(&self, now: Stamp) -> Option<Stamp> {
        let marks = self.times.marks.values().map(|marks| marks.durable);
        let latest = marks.fold(self.times.agreed, Stamp::max);
        Some(latest).filter(|latest| latest.since(now) > 4 * self.topology.max_clock_offset)
    }

    /// The time that a rewind would go back from, unless there can be none.
    pub fn check_rewind(&self, to: Stamp) -> Result<Stamp> {
        let from = self.time_ahead_of(to).ok_or_else(|| {
            Reason::InvalidArgument.because(
                "the cluster's time is not ahead of its clocks, so there is nothing to rewind",
            )
        })?;
        ensure!(
            self.topology.peers.is_empty(),
            PeerConflict,
            "peers would send the wrong dates back; remove them first"
        );
        ensure!(
            self.topology.transfer.is_none(),
            Conflict,
            "partitions are moving; wait for the transfer"
        );
        for (_, bucket_type) in self.catalog.types() {
            for (_, window) in bucket_type.windows(None) {
                let (cut, job) = (window.cut, window.ticket.job);
                ensure!(
                    cut.written_before <= to && (cut.is_drop() || cut.modified_before <= to),
                    Conflict,
                    "what job {job} keeps for an undo is told by dates that lie ahead; undo or \
                     finalize it first"
                );
            }
        }
        Ok(from)
    }

    pub fn rewind_version(&self) -> u64 {
        self.rewound().version
    }

    pub fn rewound(&self) -> Rewound {
        let last = self.topology.rewind.as_ref();
        last.map(|it| Rewound { version: it.version, to: it.to }).unwrap_or_default()
    }

    /// Refuses a copy that was read before a rewind, which would take a store's clock ahead again.
    pub fn check_not_ahead(&self, object: &Object, now: Stamp) -> Result<()> {
        ensure!(
            self.topology.rewind.is_none() || object.latest_date().since(now) <= AHEAD_MAX,
            ClockSkew,
            "the copy is from before the cluster's time was set back"
        );
        Ok(())
    }
}
