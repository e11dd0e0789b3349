//! How background work gives way to clients. While they use a node, it goes in small pieces, rests
//! after each, and lets go of its core at short intervals. Each of those has a floor, so that no
//! load stops it.

use std::num::NonZeroU32;
use std::time::Duration;

use crate::base::limits::Room;

/// A client's call within this time means that clients are using the node.
pub const BUSY_WINDOW: Duration = Duration::from_millis(200);
/// Clients that wait no longer than this for a store are not being held up.
const HARMLESS_WAIT: Duration = Duration::from_micros(500);
/// A piece that takes longer has been waiting for a core itself.
const PIECE_WORK: Duration = Duration::from_millis(2);
const SHORTEST_RUN: Duration = Duration::from_micros(100);
/// A flush then has a tenth of a core that one other thread wants too.
pub const FLUSH_NICENESS: i32 = 10;
/// How long a commit may wait for flushes and compactions before the disk is suspected. With the
/// three seconds that follow, that is half of what a caller waits.
pub const BACKPRESSURE_PATIENCE: Duration = Duration::from_secs(12);
/// After this many steps for clients, a store's owner takes one for the background.
pub const STEPS_AHEAD: u32 = 3;

/// The rest after a piece of a scan or of a job's writes, given how long clients have lately waited
/// for the store. The work gets from a half of the time to a fifth.
pub fn rest_after_piece(took: Duration, clients_wait: Duration) -> Duration {
    let pressure = clients_wait.div_duration_f64(HARMLESS_WAIT).clamp(1.0, 4.0) - 1.0;
    took + took.min(PIECE_WORK).mul_f64(pressure)
}

/// The rest after a janitor's round, which rewrites files. It waits for garbage to gather, too.
pub fn rest_after_tidying(took: Duration, is_busy: bool) -> Duration {
    let (factor, least_seconds) = if is_busy { (9, 30) } else { (1, 4) };
    (took * factor).max(Duration::from_secs(least_seconds))
}

/// Whether another thread took a core that was offered, by how soon that came back.
pub fn core_was_wanted(away: Duration) -> bool {
    away >= Duration::from_micros(20)
}

/// How long a background thread keeps its core, after others have had it for some time.
pub fn run_after(away: Duration) -> Duration {
    (away / 4).clamp(SHORTEST_RUN, 20 * SHORTEST_RUN)
}

/// What a compaction's run on a core that others want takes from the time of all the compactions of
/// its process. Together they get a twentieth of the cores.
pub fn cost_of_compacting(run: Duration, cores: NonZeroU32) -> Duration {
    run * 20 / cores.get()
}

/// Whether compactions must stop resting. RocksDB slows writes down at 20 files, or at 64 GiB.
pub fn compactions_are_behind(newest_files: u64, pending_bytes: u64) -> bool {
    newest_files >= 8 || pending_bytes >= 16 << 30
}

/// How many background writes a store applies at once. A client's write waits behind them.
pub fn slice_writes(is_busy: bool) -> usize {
    if is_busy { 48 } else { 512 }
}

/// A page is built and sent by threads that serve clients too.
pub fn page_entries(on_an_idle_node: usize, is_busy: bool) -> usize {
    if is_busy { on_an_idle_node.min((on_an_idle_node / 8).max(256)) } else { on_an_idle_node }
}

pub fn page_room(entries: usize, bytes: usize, is_busy: bool) -> Room {
    Room::new(page_entries(entries, is_busy), if is_busy { bytes.min(128 << 10) } else { bytes })
}

/// An AAE store writes a page of the change log without a break. It never rests, and takes larger
/// pages the further behind it is.
pub fn log_page_bytes(backlog_bytes: u64, is_busy: bool) -> usize {
    const MOST: u64 = 512 << 10;
    (if is_busy { (backlog_bytes / 8).clamp(MOST / 32, MOST) } else { MOST }) as usize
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

/// When a feed looks again at a version that it is not sure has gone.
pub fn until_next_judging(waited: Duration) -> Duration {
    (waited / 4).clamp(Duration::from_millis(500), Duration::from_secs(20))
}
