//! Instants, and the hybrid clock that issues them in order.

use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Microseconds since 1970. Signed, because imported records may be older.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Stamp(pub i64);

impl Stamp {
    /// Before everything: the value of a stamp that was never set.
    pub const MIN: Self = Self(i64::MIN);
    pub const MAX: Self = Self(i64::MAX);

    pub fn plus(self, span: Duration) -> Self {
        Self(self.0.saturating_add(micros(span)))
    }

    pub fn minus(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(micros(span)))
    }

    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }

    pub fn previous(self) -> Self {
        Self(self.0.saturating_sub(1))
    }

    /// The time from `earlier` to this instant, or zero if it is not earlier.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0).max(0).unsigned_abs())
    }

    /// The stamp, unless it was never set.
    pub fn known(self) -> Option<Self> {
        (self != Self::MIN).then_some(self)
    }
}

impl Default for Stamp {
    fn default() -> Self {
        Self::MIN
    }
}

pub fn micros(span: Duration) -> i64 {
    i64::try_from(span.as_micros()).unwrap_or(i64::MAX)
}

/// Follows the wall clock, but never repeats itself or falls behind a stamp that it has seen.
#[derive(Debug, Default)]
pub struct HybridClock(AtomicI64);

impl HybridClock {
    pub fn tick(&self, wall: Stamp) -> Stamp {
        let after = |last: i64| wall.max(Stamp(last).next());
        after(self.0.update(Ordering::SeqCst, Ordering::SeqCst, |last| after(last).0))
    }

    pub fn observe(&self, seen: Stamp) {
        self.0.fetch_max(seen.0, Ordering::SeqCst);
    }

    /// Only for a [`crate::cluster::rewind`].
    pub fn set_back(&self, to: Stamp) {
        self.0.fetch_min(to.0, Ordering::SeqCst);
    }
}

/// A span for people, such as `30d` or `1h 30m`. Months and years have no fixed length.
pub fn span_text(span: Duration) -> String {
    let days = span.as_secs() / crate::base::limits::DAY.as_secs();
    let rest = humantime::format_duration(
        span - Duration::from_secs(days * crate::base::limits::DAY.as_secs()),
    );
    match (days, rest.get_ref().is_zero()) {
        (0, _) => rest.to_string(),
        (_, true) => format!("{days}d"),
        (_, false) => format!("{days}d {rest}"),
    }
}

/// As in RFC 3339.
pub fn time_text(stamp: Stamp) -> String {
    let bound = if stamp.0 < 0 { jiff::Timestamp::MIN } else { jiff::Timestamp::MAX };
    jiff::Timestamp::from_microsecond(stamp.0).unwrap_or(bound).to_string()
}
