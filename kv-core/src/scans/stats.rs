//! What ObjectStats adds up.

use std::time::Duration;

use crate::policy::rules::State;
use crate::{Object, Rules, Stamp};

const HOUR: u64 = 3600;
const DAY: u64 = 24 * HOUR;
const YEAR: u64 = 365 * DAY;

/// Where each bin of a histogram starts. The last has no end.
pub const SIZE_BINS: [u64; 8] = [0, 10, 100, 1000, 10_000, 100_000, 1_000_000, 10_000_000];
pub const SIBLING_BINS: [u64; 9] = [1, 2, 3, 4, 5, 10, 25, 50, 100];
pub const AGE_BINS: [u64; 14] = [
    0,
    10,
    60,
    600,
    HOUR,
    6 * HOUR,
    DAY,
    7 * DAY,
    30 * DAY,
    90 * DAY,
    YEAR,
    2 * YEAR,
    5 * YEAR,
    10 * YEAR,
];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    pub live: u64,
    pub live_bytes: u64,
    pub expired: u64,
    pub tombstones: u64,
    pub sizes: [u64; SIZE_BINS.len()],
    pub siblings: [u64; SIBLING_BINS.len()],
    pub ages: [u64; AGE_BINS.len()],
    /// The age of the oldest live object.
    pub oldest: Duration,
}

/// What a read would show of an object.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Measure {
    pub siblings: u64,
    pub value_bytes: u64,
}

impl Measure {
    pub fn of(head: &Object, rules: &Rules, now: Stamp) -> Self {
        rules.visible(head, now).fold(Self::default(), |sum, sibling| Self {
            siblings: sum.siblings + 1,
            value_bytes: sum.value_bytes + u64::from(sibling.value_bytes),
        })
    }
}

fn count(counts: &mut [u64], bins: &[u64], value: u64) {
    counts[bins.partition_point(|&start| start <= value).saturating_sub(1)] += 1;
}

impl Stats {
    pub fn observe(&mut self, head: &Object, rules: &Rules, now: Stamp) {
        match rules.state(head, now) {
            State::Absent | State::Kept => {}
            State::Expired => self.expired += 1,
            State::Tombstone => self.tombstones += 1,
            State::Live => {
                let measure = Measure::of(head, rules, now);
                let age: Duration = now.since(head.fold_time());
                self.live += 1;
                self.live_bytes += measure.value_bytes;
                count(&mut self.sizes, &SIZE_BINS, measure.value_bytes);
                count(&mut self.siblings, &SIBLING_BINS, measure.siblings);
                count(&mut self.ages, &AGE_BINS, age.as_secs());
                self.oldest = self.oldest.max(age);
            }
        }
    }

    /// Counts into `ages` alone, as bins of one width.
    pub fn observe_age(&mut self, head: &Object, width: Duration, now: Stamp) {
        let bin = now.since(head.fold_time()).as_micros() / width.as_micros().max(1);
        self.ages[bin.min(AGE_BINS.len() as u128 - 1) as usize] += 1;
    }

    pub fn add(&mut self, other: &Self) {
        self.live += other.live;
        self.live_bytes += other.live_bytes;
        self.expired += other.expired;
        self.tombstones += other.tombstones;
        self.oldest = self.oldest.max(other.oldest);
        let ours = self.sizes.iter_mut().chain(&mut self.siblings).chain(&mut self.ages);
        let theirs = other.sizes.iter().chain(&other.siblings).chain(&other.ages);
        ours.zip(theirs).for_each(|(ours, theirs)| *ours += theirs);
    }
}
