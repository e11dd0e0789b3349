//! When a janitor may work: soon after writes stop, and otherwise for a small share of the time.

use std::time::{Duration, Instant};

use kv_core::Result;

/// Under load, the janitor rests this many times as long as it has worked.
const REST_FACTOR: u32 = 9;
const BUSY_INTERVAL: Duration = Duration::from_secs(30);
const IDLE_INTERVAL: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug)]
pub struct Pace {
    commits: u64,
    ended: Instant,
    took: Duration,
}

impl Default for Pace {
    fn default() -> Self {
        Self { commits: 0, ended: Instant::now(), took: Duration::ZERO }
    }
}

impl Pace {
    /// How often [`Pace::run`] is to be called.
    pub const TICK: Duration = Duration::from_secs(2);

    /// Runs `work` if it is time. The store is idle if `commits` has not moved since the last call.
    pub fn run(&mut self, commits: u64, work: impl FnOnce(bool) -> Result<()>) -> Result<()> {
        let is_idle = std::mem::replace(&mut self.commits, commits) == commits;
        let rest = if is_idle {
            IDLE_INTERVAL.max(self.took)
        } else {
            BUSY_INTERVAL.max(self.took * REST_FACTOR)
        };
        if self.ended.elapsed() < rest {
            return Ok(());
        }
        let began = Instant::now();
        let worked = work(is_idle);
        (self.took, self.ended) = (began.elapsed(), Instant::now());
        worked
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_that_failed_is_followed_by_a_rest_too() {
        let mut pace = Pace { ended: Instant::now() - IDLE_INTERVAL, ..Pace::default() };
        let failing = |_| Err(kv_core::Reason::Internal.because("the disk is full"));
        assert!(pace.run(0, failing).is_err());
        assert!(pace.run(0, failing).is_ok());
    }
}
