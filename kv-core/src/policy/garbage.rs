//! The janitor's arithmetic: how much of a bucket is garbage, and when that is worth a
//! compaction. It only estimates; what is removed is decided record by record.

use serde::{Deserialize, Serialize};

use crate::policy::expiry::Agreed;
use crate::policy::props::OFF;
use crate::records::object::Stamps;
use crate::{Rules, Stamp};

/// The garbage that a new cut makes is unknown, and may be everything.
pub const AFTER_A_CUT: u64 = u64::MAX;

/// Rewriting a range this small costs too little to weigh.
const SMALL_RANGE_BYTES: u64 = 32 << 20;

/// The spread normally trails the agreed time by less than this.
const SPREAD_PATIENCE: std::time::Duration = std::time::Duration::from_secs(40);

/// Whether a replica is out of touch. Compaction then keeps the records that it has missed, so the
/// janitor has to take their expired values out itself.
pub fn is_spread_stalled(agreed: Agreed) -> bool {
    agreed.time.since(agreed.spread) > SPREAD_PATIENCE
}

/// A compaction rewrites the whole range, so it has to win back a tenth of it.
pub fn is_worth_compacting(garbage_bytes: u64, range_bytes: u64) -> bool {
    garbage_bytes > 0 && (range_bytes <= SMALL_RANGE_BYTES || garbage_bytes >= range_bytes / 10)
}

/// A compaction rewrites whole files, so two ranges with this little between them would each
/// rewrite the other.
pub fn is_worth_bridging(gap_bytes: u64) -> bool {
    gap_bytes <= SMALL_RANGE_BYTES
}

/// Bytes that were stored in one stretch of time, taken to be spread evenly over their dates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Intake {
    oldest: Stamp,
    newest: Stamp,
    /// The latest of the writes.
    #[serde(default)]
    written_at: Stamp,
    bytes: u64,
}

impl Intake {
    fn absorb(&mut self, other: Self) {
        self.oldest = self.oldest.min(other.oldest);
        self.newest = self.newest.max(other.newest);
        self.written_at = self.written_at.max(other.written_at);
        self.bytes += other.bytes;
    }

    /// What is dated before this can be won back.
    fn horizon(self, rules: &Rules, agreed: Agreed) -> Stamp {
        let can_go = self.written_at < agreed.spread || is_spread_stalled(agreed);
        if can_go && rules.props.backend_object_ttl != OFF {
            rules.expiry.horizon(agreed.time)
        } else {
            Stamp::MIN
        }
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
        let (date, written_at) = (stamps.renewed_at(), stamps.written_at);
        let intake = Intake { oldest: date, newest: date, written_at, bytes };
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

    pub fn set_back(&mut self, to: Stamp) {
        self.cleaned_cut = self.cleaned_cut.min(to);
        for intake in self.intakes.iter_mut().chain(&mut self.open) {
            for date in [&mut intake.oldest, &mut intake.newest, &mut intake.written_at] {
                *date = to.min(*date);
            }
        }
    }

    /// What a compaction would win back.
    pub fn garbage_bytes(&self, rules: &Rules, agreed: Agreed) -> u64 {
        if latest_cut(rules, agreed) > self.cleaned_cut {
            return AFTER_A_CUT;
        }
        let expired = |intake: &Intake| intake.bytes_before(intake.horizon(rules, agreed));
        self.removed + self.intakes.iter().map(expired).sum::<u64>()
    }

    /// Accounts for a compaction that began at `agreed`, when the ledger was `before`.
    pub fn compacted(&mut self, before: &Self, rules: &Rules, agreed: Agreed) {
        self.removed = self.removed.saturating_sub(before.removed);
        self.cleaned_cut = latest_cut(rules, agreed);
        self.intakes.retain_mut(|intake| {
            let horizon = intake.horizon(rules, agreed);
            intake.bytes = (intake.bytes - intake.bytes_before(horizon)).max(1);
            intake.oldest = intake.oldest.max(horizon);
            intake.oldest <= intake.newest
        });
    }
}

/// Compaction takes what a TTL's cut covers only when that has spread.
fn latest_cut(rules: &Rules, agreed: Agreed) -> Stamp {
    let is_due = |cut: &crate::policy::expiry::Cut| match cut.is_drop() || is_spread_stalled(agreed)
    {
        true => cut.written_before <= agreed.time,
        false => cut.written_before <= agreed.spread,
    };
    rules.expiry.cuts.iter().filter(is_due).map(|cut| cut.written_before).max().unwrap_or_default()
}
