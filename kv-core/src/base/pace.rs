//! How background work gives way to clients: after each piece it rests, in proportion to how long
//! that took.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// A page that a store reads or writes for anything but a client's key or a peer's write.
    Page,
    /// A janitor's round, which rewrites files. It waits for garbage to gather, too.
    Tidying,
}

/// `is_busy` says whether others are using the stores that the work runs on.
pub fn rest(work: Work, took: Duration, is_busy: bool) -> Duration {
    let (factor, least_seconds) = match (work, is_busy) {
        (Work::Page, false) => (0, 0),
        (Work::Page, true) => (1, 0),
        (Work::Tidying, false) => (1, 4),
        (Work::Tidying, true) => (9, 30),
    };
    (took * factor).max(Duration::from_secs(least_seconds))
}

/// When work that waits for others asks them again: the longer it has waited, the more seldom.
pub fn until_next_look(waited: Duration) -> Duration {
    (waited / 2).clamp(Duration::from_millis(200), Duration::from_secs(2))
}

/// When a blocked job goes round again although its blockers look the same. However many jobs
/// there are, that comes to ten rounds a minute.
pub fn until_blind_retry(active_jobs: usize) -> Duration {
    Duration::from_secs(6 * active_jobs.max(10) as u64)
}

/// How many keys of a page to write at once. A client's write waits behind them.
pub fn turn_keys(is_busy: bool) -> usize {
    if is_busy { 96 } else { usize::MAX }
}
