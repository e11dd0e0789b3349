//! How `storage.erase_within` is shared among the steps that take dead data out of the files.
//!
//! Invariant: the longest wait before a store's scrub, and the scrub, fit in the deadline together.

use std::time::Duration;

use crate::policy::expiry::Agreed;

/// For the steps that take seconds whatever the deadline: the agreed time, a job, the next look.
const SLACK: Duration = Duration::from_secs(6);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Deadline(pub Duration);

impl Deadline {
    pub const LEAST: Duration = Duration::from_secs(10);

    /// How old a store's garbage gets before it is scrubbed. The later that is, the more garbage
    /// one rewrite takes. `chance`, from 0 to 1, keeps the replicas from all rewriting at once.
    pub fn scrub_after(self, last_took: Duration, chance: f64) -> Duration {
        let latest = self.0.mul_f64(0.65 + 0.1 * chance);
        latest.saturating_sub(SLACK + 2 * last_took).max(self.0 / 5)
    }

    /// The rest after a scrub that has failed.
    pub fn retry_after(self) -> Duration {
        (self.0 / 50).clamp(Duration::from_secs(1), Duration::from_secs(600))
    }

    /// How long a scrub waits for a reader of the change log, or for another node.
    pub fn patience(self) -> Duration {
        (self.0 / 10).clamp(Duration::from_secs(2), Duration::from_secs(30))
    }

    /// The longest that an expired value waits for its sweep.
    pub fn sweep_period(self) -> Duration {
        self.0 / 20
    }

    /// How long the record of an ended job shows the keys and terms of its filter.
    pub fn names_kept(self) -> Duration {
        self.0 / 10
    }

    /// Whether what compaction must keep for a replica that is out of touch could miss the deadline.
    pub fn outruns_the_spread(self, agreed: Agreed) -> bool {
        agreed.time.since(agreed.spread) > self.0 / 8
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_wait_and_a_scrub_fit_in_the_deadline() {
        for seconds in [10, 11, 30, 100, 3600, 7 * 86_400, 36_525 * 86_400] {
            let deadline = Deadline(Duration::from_secs(seconds));
            let before = deadline.sweep_period().max(deadline.names_kept());
            for took in [Duration::ZERO, deadline.0 / 10, deadline.0 / 5] {
                let scrubbed = deadline.scrub_after(took, 1.0) + deadline.patience() + took;
                assert!(before + scrubbed + SLACK / 2 <= deadline.0, "{seconds} s, {took:?}");
            }
        }
        let week = Deadline(Duration::from_secs(7 * 86_400));
        assert!(week.scrub_after(Duration::from_secs(3600), 0.0) > week.0 * 6 / 10);
    }
}
