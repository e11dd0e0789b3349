//! Lets a thread that has long work offer its core to those that serve clients.
//!
//! The kernel would let it keep the core for milliseconds. A lower priority would apply with no
//! client in sight too, so only flushes have one: they have no place at which to offer their core.

use std::cell::Cell;
use std::num::NonZeroU32;
use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use kv_core::base::pace::{
    BUSY_WINDOW, FLUSH_NICENESS, core_was_wanted, cost_of_compacting, run_after,
};
use parking_lot::Mutex;

/// Reading the clock costs a good part of what a small entry does.
const CALLS_PER_LOOK: u32 = 8;
/// How often a store that is written to looks whether its compactions are behind.
pub const BACKLOG_INTERVAL: Duration = Duration::from_secs(1);

thread_local! {
    static CALLS: Cell<u32> = const { Cell::new(0) };
    static RUNS_UNTIL: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Starts the one thread that flushes for all the stores of a process. It inherits its priority from
/// the thread that starts it, and only Linux has one for each thread.
pub fn start_flusher() {
    static STARTED: Once = Once::new();
    let start = || -> std::io::Result<()> {
        rustix::process::nice(FLUSH_NICENESS)?;
        let mut threads = rocksdb::Env::new().map_err(std::io::Error::other)?;
        threads.set_high_priority_background_threads(1);
        Ok(())
    };
    STARTED.call_once(|| {
        if cfg!(target_os = "linux")
            && let Ok(Err(error)) = std::thread::spawn(start).join()
        {
            tracing::warn!(%error, "flushes cannot give way to clients");
        }
    });
}

pub struct Courtesy {
    made_at: Instant,
    /// In milliseconds since then.
    busy_until: AtomicU64,
    cores: NonZeroU32,
    compactions: Mutex<Compactions>,
}

struct Compactions {
    rested_at: Instant,
    behind_until: Instant,
}

impl Courtesy {
    pub fn new() -> Self {
        let cores = std::thread::available_parallelism().ok().and_then(|it| it.try_into().ok());
        Self::on(cores.unwrap_or(NonZeroU32::MIN))
    }

    fn on(cores: NonZeroU32) -> Self {
        let made_at = Instant::now();
        let compactions = Mutex::new(Compactions { rested_at: made_at, behind_until: made_at });
        Self { made_at, busy_until: AtomicU64::new(0), cores, compactions }
    }

    fn millis(&self, time: Instant) -> u64 {
        time.duration_since(self.made_at).as_millis() as u64
    }

    pub fn note_client_call(&self) {
        self.busy_until.store(self.millis(Instant::now() + BUSY_WINDOW), Ordering::Relaxed);
    }

    pub fn is_busy(&self, now: Instant) -> bool {
        self.millis(now) < self.busy_until.load(Ordering::Relaxed)
    }

    pub fn note_backlog(&self, now: Instant) {
        self.compactions.lock().behind_until = now + 2 * BACKLOG_INTERVAL;
    }

    pub fn give_way(&self) {
        self.offer_core(|_, _| Duration::ZERO);
    }

    /// Threads that only offer their cores hand them to each other, so compactions rest as well.
    pub fn give_way_in_compaction(&self) {
        self.offer_core(|offered_at, away| self.book_compacting(offered_at, away));
    }

    fn offer_core(&self, rest: impl FnOnce(Instant, Duration) -> Duration) {
        if !CALLS.replace(CALLS.get().wrapping_add(1)).is_multiple_of(CALLS_PER_LOOK) {
            return;
        }
        let now = Instant::now();
        if RUNS_UNTIL.get() < Some(now) && self.is_busy(now) {
            std::thread::yield_now();
            let away = now.elapsed();
            std::thread::sleep(rest(now, away));
            RUNS_UNTIL.set(Some(Instant::now() + run_after(away)));
        }
    }

    /// The rest that is still due before a compaction's next run.
    fn book_compacting(&self, offered_at: Instant, away: Duration) -> Duration {
        let mut compactions = self.compactions.lock();
        if !core_was_wanted(away) || offered_at < compactions.behind_until {
            return Duration::ZERO;
        }
        let cost = cost_of_compacting(run_after(away), self.cores);
        compactions.rested_at = compactions.rested_at.max(offered_at) + cost;
        compactions.rested_at.saturating_duration_since(offered_at + away)
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use rustix::process::{Pid, getpriority_process};

    use super::*;
    use crate::rocks::handle::Rocks;
    use crate::{Batch, Engine, FamilySpec, LocalDisk, LogDamage};

    /// After which a thread runs for 0.1 ms.
    const AWAY: Duration = Duration::from_micros(400);

    #[test]
    fn compactions_share_a_twentieth_of_the_cores_that_others_want() {
        for (cores, micros) in [(1, [1600, 3600, 5600]), (2, [600, 1600, 2600]), (10, [0, 0, 200])]
        {
            let (courtesy, now) = (Courtesy::on(cores.try_into().unwrap()), Instant::now());
            let rests = [(); 3].map(|()| courtesy.book_compacting(now, AWAY).as_micros());
            assert_eq!(rests, micros, "on {cores} cores");
            assert_eq!(courtesy.book_compacting(now, Duration::from_micros(1)), Duration::ZERO);
        }
    }

    #[test]
    fn compactions_do_not_rest_while_a_store_has_too_many_new_files() {
        // The first store of a process would start a flusher of the usual priority.
        start_flusher();
        let (dir, mut options) = (tempfile::TempDir::new().unwrap(), rocksdb::Options::default());
        options.create_if_missing(true);
        options.create_missing_column_families(true);
        options.set_disable_auto_compactions(true);
        let db = rocksdb::DB::open_cf_with_opts(&options, &dir, [("f", options.clone())]).unwrap();
        let courtesy = std::sync::Arc::new(Courtesy::on(NonZeroU32::MIN));
        let rocks = Rocks::new(db, vec![FamilySpec::named("f")], 1 << 20, courtesy.clone());
        let mut batch = Batch::default();
        batch.put("f", b"key", b"value");
        courtesy.busy_until.store(u64::MAX, Ordering::Relaxed);
        for files in 0..=8 {
            let now = Instant::now();
            *rocks.next_backlog_look.lock() = now;
            rocks.write(&batch).unwrap();
            assert_eq!(courtesy.book_compacting(now, AWAY).is_zero(), files == 8, "{files} files");
            rocks.flush().unwrap();
        }
        let later = Instant::now() + 2 * BACKLOG_INTERVAL;
        assert!(!courtesy.book_compacting(later, AWAY).is_zero());
    }

    #[test]
    fn only_flushes_have_a_lower_priority() {
        let (dir, specs) = (tempfile::TempDir::new().unwrap(), [FamilySpec::named("f")]);
        let own = getpriority_process(None).unwrap();
        let disk = LocalDisk::shared(16 << 20, false);
        let _engine = disk.open(dir.path(), &specs, LogDamage::LosesTheRest).unwrap();
        let niceness = |name: &str| {
            let threads = std::fs::read_dir("/proc/self/task").unwrap().map(Result::unwrap);
            let named = threads.filter(|thread| {
                std::fs::read_to_string(thread.path().join("comm"))
                    .is_ok_and(|it| it.trim() == name)
            });
            let ids = named.map(|thread| thread.file_name().to_str().unwrap().parse().unwrap());
            ids.map(|id| getpriority_process(Pid::from_raw(id)).unwrap()).max()
        };
        assert_eq!(niceness("rocksdb:high"), Some((own + FLUSH_NICENESS).min(19)));
        assert_eq!(niceness("rocksdb:low"), Some(own));
    }
}
