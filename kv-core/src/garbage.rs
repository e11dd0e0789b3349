//! The janitor's arithmetic: how much of a bucket is garbage, and when that is worth a
//! compaction. It only estimates; what is removed is decided record by record.

use serde::{Deserialize, Serialize};

use crate::object::Stamps;
use crate::props::OFF;
use crate::{Rules, Stamp};

/// The garbage that a new cut makes is unknown, and may be everything.
pub const AFTER_A_CUT: u64 = u64::MAX;

/// Rewriting a range this small costs too little to weigh.
const SMALL_RANGE_BYTES: u64 = 32 << 20;

/// A compaction rewrites the whole range, so it has to win back a tenth of it.
pub fn is_worth_compacting(garbage_bytes: u64, range_bytes: u64) -> bool {
    garbage_bytes > 0 && (range_bytes <= SMALL_RANGE_BYTES || garbage_bytes >= range_bytes / 10)
}

/// Bytes that were stored in one stretch of time, taken to be spread evenly over their dates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Intake {
    oldest: Stamp,
    newest: Stamp,
    bytes: u64,
}

impl Intake {
    fn absorb(&mut self, other: Self) {
        self.oldest = self.oldest.min(other.oldest);
        self.newest = self.newest.max(other.newest);
        self.bytes += other.bytes;
    }

    fn bytes_before(self, horizon: Stamp) -> u64 {
        let span = self.newest.next().since(self.oldest).as_micros();
        let part = horizon.since(self.oldest).as_micros().min(span);
        (u128::from(self.bytes) * part).div_ceil(span.max(1)) as u64
    }
}

/// One bucket's account in one store.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ledger {
    intakes: Vec<Intake>,
    open: Option<Intake>,
    /// Bytes that were erased or reaped, and are still in files.
    removed: u64,
    /// The latest cut that a compaction has seen.
    cleaned_cut: Stamp,
}

impl Ledger {
    const INTAKES_MAX: usize = 32;

    pub fn stored(&mut self, stamps: Stamps, bytes: u64) {
        let intake = Intake { oldest: stamps.last_modified, newest: stamps.last_modified, bytes };
        match &mut self.open {
            Some(open) => open.absorb(intake),
            None => self.open = Some(intake),
        }
    }

    pub fn removed(&mut self, bytes: u64) {
        self.removed += bytes;
    }

    /// Ends the current stretch, merging the two smallest neighbours if there are too many.
    pub fn close_intake(&mut self) {
        self.intakes.extend(self.open.take());
        let sum = |at: &usize| self.intakes[at - 1].bytes + self.intakes[*at].bytes;
        if let Some(at) = (1..self.intakes.len()).min_by_key(sum)
            && self.intakes.len() > Self::INTAKES_MAX
        {
            let later = self.intakes.remove(at);
            self.intakes[at - 1].absorb(later);
        }
    }

    /// What a compaction would win back.
    pub fn garbage_bytes(&self, rules: &Rules, agreed: Stamp) -> u64 {
        if latest_cut(rules, agreed) > self.cleaned_cut {
            return AFTER_A_CUT;
        }
        let horizon = backend_horizon(rules, agreed);
        self.removed + self.intakes.iter().map(|intake| intake.bytes_before(horizon)).sum::<u64>()
    }

    /// Accounts for a compaction that began at `agreed`, when the ledger was `before`.
    pub fn compacted(&mut self, before: &Self, rules: &Rules, agreed: Stamp) {
        self.removed = self.removed.saturating_sub(before.removed);
        self.cleaned_cut = latest_cut(rules, agreed);
        let horizon = backend_horizon(rules, agreed);
        self.intakes.retain_mut(|intake| {
            intake.bytes = (intake.bytes - intake.bytes_before(horizon)).max(1);
            intake.oldest = intake.oldest.max(horizon);
            intake.oldest <= intake.newest
        });
    }
}

fn latest_cut(rules: &Rules, agreed: Stamp) -> Stamp {
    let cuts = rules.expiry.cuts.iter().map(|cut| cut.written_before);
    cuts.filter(|&written_before| written_before <= agreed).max().unwrap_or_default()
}

fn backend_horizon(rules: &Rules, agreed: Stamp) -> Stamp {
    if rules.props.backend_object_ttl == OFF { Stamp::MIN } else { rules.expiry.horizon(agreed) }
}
