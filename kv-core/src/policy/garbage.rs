//! The janitor's arithmetic: how much of a bucket is garbage, and when that is worth a
//! compaction. It only estimates; what is removed is decided record by record.

use serde::{Deserialize, Serialize};

use crate::policy::expiry::{Agreed, Cut, Cuts};
use crate::policy::props::OFF;
use crate::records::encoding;
use crate::records::object::Stamps;
use crate::{Object, Rules, Stamp};

/// What a drop leaves is unknown, and may be everything. So is where a cut has killed siblings.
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

/// A compaction rewrites the whole range, so it has to win back a tenth of it, unless nothing else
/// would make room.
pub fn is_worth_compacting(garbage_bytes: u64, range_bytes: u64, disk_is_low: bool) -> bool {
    garbage_bytes > 0
        && (disk_is_low || range_bytes <= SMALL_RANGE_BYTES || garbage_bytes >= range_bytes / 10)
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
            let is_over_it = |cut: &Cut| {
                !cut.is_drop() && (cut.written_from..cut.written_before).contains(&self.written_at)
            };
            let over_it = due_cuts(rules, agreed).filter(is_over_it);
            let by_ttl = rules.expiry.horizon_for(self.oldest, agreed.time);
            over_it.map(|cut| cut.modified_before).fold(by_ttl, Stamp::max)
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
    /// The values of records that were written again. Ordinary compaction keeps up with those.
    #[serde(default)]
    superseded: u64,
    /// The cuts that a compaction has seen.
    #[serde(alias = "cleaned_cut", deserialize_with = "cuts_or_the_latest")]
    cleaned: Cuts,
    /// Nothing in the bucket was written before this. The default is for a ledger that cannot tell.
    #[serde(default)]
    first_written: Stamp,
    /// Nor was any record dated before this.
    #[serde(default)]
    first_dated: Stamp,
    /// A digest of the cuts whose garbage a scrub has been told of.
    #[serde(default)]
    reported_cuts: u64,
    /// The same, of those whose values a scrub has taken out.
    #[serde(default)]
    shed_cuts: u64,
    /// No sibling that has others beside it was renewed before this.
    #[serde(default)]
    oldest_rival: Stamp,
    /// The same, of those that were stored since a scan began.
    #[serde(skip)]
    oldest_new_rival: Stamp,
}

/// Format 1 kept only the time of the latest.
fn cuts_or_the_latest<'a, D: serde::Deserializer<'a>>(from: D) -> Result<Cuts, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Stored {
        All(Cuts),
        Latest(Stamp),
    }
    Ok(match Stored::deserialize(from)? {
        Stored::All(cuts) => cuts,
        Stored::Latest(at) => Cuts(vec![Cut::dropping(at)]),
    })
}

/// The earliest date of the siblings that can expire, if the object has several.
pub fn oldest_rival(object: &Object) -> Stamp {
    let unpinned = object.siblings.iter().filter(|sibling| sibling.pins.is_empty());
    let dates = unpinned.map(|sibling| sibling.stamps.renewed_at());
    dates.min().filter(|_| object.siblings.len() > 1).unwrap_or(Stamp::MAX)
}

impl Ledger {
    const INTAKES_MAX: usize = 32;

    pub fn of_an_empty_bucket() -> Self {
        let [first_written, first_dated, oldest_rival] = [Stamp::MAX; 3];
        Self { first_written, first_dated, oldest_rival, ..Self::default() }
    }

    /// Says whether the ledger must be stored together with the record, since a crash would
    /// otherwise make it overlook a cut, or all that has expired.
    pub fn takes(&mut self, record: &Object) -> bool {
        let firsts = |of: &Self| (of.first_written, of.first_dated, of.oldest_rival);
        let (before, rival) = (firsts(self), oldest_rival(record));
        self.first_dated = self.first_dated.min(record.fold_time());
        let written = record.siblings.iter().map(|sibling| sibling.stamps.written_at);
        self.first_written = written.fold(record.stamps.written_at, Stamp::min).min(before.0);
        self.oldest_rival = self.oldest_rival.min(rival);
        self.oldest_new_rival = self.oldest_new_rival.min(rival);
        let is_first_intake = self.intakes.is_empty() && self.open.is_some();
        is_first_intake || before != firsts(self)
    }

    pub fn begin_scan(&mut self) {
        self.oldest_new_rival = Stamp::MAX;
    }

    /// Takes the least [`oldest_rival`] of all the records that a scan has met.
    pub fn end_scan(&mut self, found: Stamp) {
        self.oldest_rival = found.min(self.oldest_new_rival);
    }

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

    pub fn superseded(&mut self, bytes: u64) {
        self.superseded += bytes;
    }

    /// What a compaction might win back too, on a disk that is too low to wait.
    pub fn superseded_bytes(&self) -> u64 {
        self.superseded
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
        self.cleaned.forget_after(to);
        let Self { first_written, first_dated, oldest_rival, .. } = self;
        for date in [first_written, first_dated, oldest_rival] {
            *date = to.min(*date);
        }
        for intake in self.intakes.iter_mut().chain(&mut self.open) {
            for date in [&mut intake.oldest, &mut intake.newest, &mut intake.written_at] {
                *date = to.min(*date);
            }
        }
    }

    /// Whether a record may have died with no write to say so. Unlike the sizes, this is never low.
    pub fn may_have_dead(&self, rules: &Rules, agreed: Agreed) -> bool {
        let is_expiring = rules.props.backend_object_ttl != OFF
            && self.first_dated < rules.expiry.horizon(agreed.time);
        is_expiring
            || self.unreported_cuts(rules).is_some()
            || self.unshed_cuts(rules).is_some()
            || self.may_have_unlisted_dead(rules, agreed)
    }

    /// See [`Rules::is_left_to_a_job`]. The digest is for [`Ledger::note_shed`].
    pub fn unshed_cuts(&self, rules: &Rules) -> Option<u64> {
        let cuts = &rules.expiry.cuts;
        let covers_some = |cut: Cut| !cut.is_drop() && cut.written_before > self.first_written;
        let needs_a_job = rules.props.backend_object_ttl == OFF && cuts.iter().any(covers_some);
        needs_a_job.then(|| encoding::subject(cuts)).filter(|digest| *digest != self.shed_cuts)
    }

    pub fn note_shed(&mut self, cuts: u64) {
        self.shed_cuts = cuts;
    }

    /// See [`Rules::has_unlisted_dead`].
    pub fn may_have_unlisted_dead(&self, rules: &Rules, agreed: Agreed) -> bool {
        !rules.expiry.reprieves.is_empty() && self.oldest_rival < rules.expiry.horizon(agreed.time)
    }

    /// About how much of what the bucket stores is kept for an undo, from 0 to 1.
    pub fn kept_share(&self, rules: &Rules, now: Stamp) -> f64 {
        let (expiry, mut stored, mut kept) = (&rules.expiry, 0, 0);
        for intake in self.intakes.iter().chain(&self.open) {
            let gone = intake.bytes_before(expiry.horizon_for(intake.oldest, now));
            let pending = expiry.reprieves.iter().map(|reprieve| reprieve.cut.modified_before);
            let hidden_before = pending.fold(expiry.horizon(now), Stamp::max);
            let hidden = intake.bytes_before(hidden_before.max(expiry.hidden_before));
            (stored, kept) = (stored + intake.bytes - gone, kept + hidden.saturating_sub(gone));
        }
        kept as f64 / stored.max(1) as f64
    }

    fn unreported_cuts(&self, rules: &Rules) -> Option<u64> {
        let cuts = &rules.expiry.cuts;
        let covers_some = cuts.iter().any(|cut| cut.written_before > self.first_written);
        covers_some.then(|| encoding::subject(cuts)).filter(|digest| *digest != self.reported_cuts)
    }

    /// The ledger after a scrub has been told of its cuts, once compaction takes all that they cover.
    pub fn with_cuts_reported(&self, rules: &Rules, agreed: Agreed) -> Option<Self> {
        let is_due = |cut: Cut| {
            cut.written_before <= if cut.is_drop() { agreed.time } else { agreed.spread }
        };
        let reported_cuts = self.unreported_cuts(rules)?;
        rules.expiry.cuts.iter().all(is_due).then(|| Self { reported_cuts, ..self.clone() })
    }

    /// What a compaction would win back.
    pub fn garbage_bytes(&self, rules: &Rules, agreed: Agreed) -> u64 {
        let is_new =
            |cut: &Cut| cut.written_before > self.first_written && !self.cleaned.includes(*cut);
        let new = Vec::from_iter(due_cuts(rules, agreed).filter(is_new));
        if new.iter().any(|cut| cut.is_drop() || self.oldest_rival < cut.modified_before) {
            return AFTER_A_CUT;
        }
        let expired = |intake: &Intake| {
            // An intake that went on past the cut can hold both what it covers and later imports.
            let may_cover = |cut: &&Cut| {
                rules.props.backend_object_ttl != OFF && cut.written_from <= intake.written_at
            };
            let cut_before = new.iter().filter(may_cover).map(|cut| cut.modified_before);
            intake.bytes_before(cut_before.fold(intake.horizon(rules, agreed), Stamp::max))
        };
        self.removed + self.intakes.iter().map(expired).sum::<u64>()
    }

    /// Accounts for a compaction that began at `agreed`, when the ledger was `before`.
    pub fn compacted(&mut self, before: &Self, rules: &Rules, agreed: Agreed) {
        self.removed = self.removed.saturating_sub(before.removed);
        self.superseded = self.superseded.saturating_sub(before.superseded);
        self.cleaned = Cuts(due_cuts(rules, agreed).collect());
        self.intakes.retain(|intake| intake.written_at >= self.cleaned.dropped_before());
        self.intakes.retain_mut(|intake| {
            let horizon = intake.horizon(rules, agreed);
            intake.bytes = (intake.bytes - intake.bytes_before(horizon)).max(1);
            intake.oldest = intake.oldest.max(horizon);
            intake.oldest <= intake.newest
        });
    }
}

/// Compaction takes what a TTL's cut covers only when that has spread.
fn due_cuts(rules: &Rules, agreed: Agreed) -> impl Iterator<Item = Cut> {
    rules.expiry.cuts.iter().filter(move |cut| match cut.is_drop() || is_spread_stalled(agreed) {
        true => cut.written_before <= agreed.time,
        false => cut.written_before <= agreed.spread,
    })
}
