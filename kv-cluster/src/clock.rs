//! This process's clock, and whether it may be used.

use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, SystemTime};

use kv_core::base::stamp::{HybridClock, micros};
use kv_core::cluster::clock_guard::Verdict;
use kv_core::{Reason, Result, Stamp};
use parking_lot::RwLock;
use tokio::time::Instant;

#[expect(clippy::disallowed_methods, reason = "the one place that reads the system clock")]
pub fn system_time() -> Stamp {
    let since_epoch = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH);
    Stamp(since_epoch.map_or_else(|before| -micros(before.duration()), micros))
}

#[derive(Clone, Copy, Debug, Default)]
struct Judgement {
    verdict: Verdict,
    /// The wall clock minus the monotonic one, when it was judged. It moves if the clock is set.
    base: i64,
    tolerance: Duration,
}

#[derive(Debug)]
pub struct Clock {
    wall: fn() -> Stamp,
    started: Instant,
    offset_micros: AtomicI64,
    hybrid: HybridClock,
    judgement: RwLock<Judgement>,
}

impl Clock {
    pub fn new(wall: fn() -> Stamp) -> Self {
        Self {
            wall,
            started: Instant::now(),
            offset_micros: AtomicI64::new(0),
            hybrid: HybridClock::default(),
            judgement: RwLock::default(),
        }
    }

    /// Makes the clock wrong, for tests.
    pub fn set_offset(&self, micros: i64) {
        self.offset_micros.store(micros, Ordering::Relaxed);
    }

    /// The wall clock, right or wrong. Nothing is stamped, hidden or destroyed by it.
    pub fn unchecked(&self) -> Stamp {
        Stamp((self.wall)().0.saturating_add(self.offset_micros.load(Ordering::Relaxed)))
    }

    /// The wall clock, if the other members vouch for it.
    pub fn now(&self) -> Result<Stamp> {
        let wall = self.unchecked();
        match self.verdict_at(wall) {
            Verdict::Trusted => Ok(wall),
            Verdict::Skewed => Err(Reason::ClockSkew.because(
                "this node's clock is further than max_clock_offset from the other members'; \
                 use another node, and correct the clock",
            )),
            Verdict::Unverified => Err(Reason::NotReady.because(
                "no majority of members vouches for this node's clock yet; use another node",
            )),
        }
    }

    /// The next reading of the hybrid clock.
    pub fn stamp(&self) -> Result<Stamp> {
        Ok(self.hybrid.tick(self.now()?))
    }

    pub fn observe(&self, seen: Stamp) {
        self.hybrid.observe(seen);
    }

    pub fn set_back(&self, to: Stamp) {
        self.hybrid.set_back(to);
    }

    pub fn uptime(&self) -> Duration {
        self.started.elapsed()
    }

    pub fn verdict(&self) -> Verdict {
        self.verdict_at(self.unchecked())
    }

    /// A clock that was set since it was judged is distrusted at once, not at the next ping.
    fn verdict_at(&self, wall: Stamp) -> Verdict {
        let Judgement { verdict, base, tolerance } = *self.judgement.read();
        let jumped = |wall| Duration::from_micros(self.base(wall).abs_diff(base)) > tolerance;
        // A thread that was descheduled between reading the two clocks also sees a jump, once.
        if verdict == Verdict::Trusted && jumped(wall) && jumped(self.unchecked()) {
            return Verdict::Skewed;
        }
        verdict
    }

    fn base(&self, wall: Stamp) -> i64 {
        wall.minus(self.uptime()).0
    }

    /// Records the verdict that `judge` gives of the wall clock and the standing verdict.
    pub(crate) fn judge(&self, tolerance: Duration, judge: impl FnOnce(Stamp, Verdict) -> Verdict) {
        let wall = self.unchecked();
        let base = self.base(wall);
        let verdict = judge(wall, self.verdict_at(wall));
        *self.judgement.write() = Judgement { verdict, base, tolerance };
    }
}
