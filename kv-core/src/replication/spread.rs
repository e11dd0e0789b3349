//! When an expired record may be forgotten without a reap.
//!
//! A record that replaced or deleted a value must outlast it, and a Touch can keep that value
//! alive for as long as some replica has not heard of the record. So can the undo of a shorter
//! TTL, and a hold; what those spare counts as touched here.
//!
//! 1. Each store publishes a shared time: all that it took before then is at the other replicas.
//! 2. A round ends when the least of those, in all connected clusters, has passed the end of the
//!    round before. One round brings a record to its own cluster's replicas, and two more to each
//!    further cluster's. A last one shows that every store has fsynced a mark since.
//! 3. The control plane commits the spread: a fence against touched copies from before then.
//!
//! Invariant: every replica has had each record that was written before the spread's settled
//! time, and refuses a touched copy that was read before it did.

use std::collections::VecDeque;

use crate::Stamp;
use crate::replication::reap::Fence;

#[derive(Clone, Copy, Debug)]
struct Sample {
    shared: Stamp,
    /// No correct clock was past this when the sample was taken.
    taken_by: Stamp,
}

/// The recent shared times, oldest first.
#[derive(Clone, Debug, Default)]
pub struct Rounds(VecDeque<Sample>);

impl Rounds {
    const SAMPLES_MAX: usize = 1024;

    /// Takes the least shared time of this cluster and `others` more, and gives the spread.
    pub fn observe(&mut self, shared: Stamp, taken_by: Stamp, others: usize) -> Option<Fence> {
        if self.0.back().is_none_or(|last| last.shared < shared) {
            self.0.push_back(Sample { shared, taken_by });
        }
        if self.0.len() > Self::SAMPLES_MAX {
            self.0.pop_front();
        }
        let round_before =
            |at: usize| self.0.range(..at).rposition(|s| s.taken_by < self.0[at].shared);
        let last = round_before(self.0.len() - 1)?;
        let first = (0..2 * others).try_fold(last, |at, _| round_before(at))?;
        let spread = Fence { clock: self.0[last].taken_by, settled: self.0[first].shared };
        self.0.drain(..first);
        Some(spread)
    }
}
