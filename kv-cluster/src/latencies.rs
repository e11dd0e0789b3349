//! A histogram that is emptied as it is read.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

const BINS_PER_DOUBLING: f64 = 4.0;

/// How long the calls of the present period took.
pub struct Latencies([AtomicU64; 112]);

impl Default for Latencies {
    fn default() -> Self {
        Self(std::array::from_fn(|_| AtomicU64::new(0)))
    }
}

impl Latencies {
    pub fn observe(&self, took: Duration) {
        let bin = ((took.as_micros().max(1) as f64).log2() * BINS_PER_DOUBLING).ceil() as usize;
        self.0[bin.min(self.0.len() - 1)].fetch_add(1, Ordering::Relaxed);
    }

    /// Their number and their p99, which is up to a fifth too high. A new period begins.
    pub(crate) fn take(&self) -> (u64, u64) {
        let counts = self.0.each_ref().map(|count| count.swap(0, Ordering::Relaxed));
        let (all, mut slower) = (counts.iter().sum::<u64>(), 0);
        let bin = counts.iter().rposition(|count| {
            slower += count;
            slower > all / 100
        });
        (all, bin.map_or(0, |bin| (bin as f64 / BINS_PER_DOUBLING).exp2() as u64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_slow_call_in_a_hundred_is_beyond_the_p99_and_two_are_not() {
        let latencies = Latencies::default();
        for (slow, p99) in [(1, 1024), (2, 65_536)] {
            let micros = (0..100).map(|call| if call < slow { 60_000 } else { 1000 });
            micros.for_each(|micros| latencies.observe(Duration::from_micros(micros)));
            assert_eq!(latencies.take(), (100, p99));
        }
        assert_eq!(latencies.take(), (0, 0));
    }
}
