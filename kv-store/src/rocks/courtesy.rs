//! Lets a thread that has long work offer its core to those that serve clients.
//!
//! The kernel would let it keep the core for milliseconds. A lower priority would apply with no
//! client in sight too, so only flushes have one: they have no place at which to offer their core.

use std::cell::Cell;
use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use kv_core::base::pace::{BUSY_WINDOW, FLUSH_NICENESS, run_after};

/// Reading the clock costs a good part of what a small entry does.
const CALLS_PER_LOOK: u32 = 8;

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
}

impl Courtesy {
    pub fn new() -> Self {
        Self { made_at: Instant::now(), busy_until: AtomicU64::new(0) }
    }

    fn millis(&self, time: Instant) -> u64 {
        time.duration_since(self.made_at).as_millis() as u64
    }

    pub fn note_client_call(&self) {
        self.busy_until.store(self.millis(Instant::now() + BUSY_WINDOW), Ordering::Relaxed);
    }

    pub fn give_way(&self) {
        if !CALLS.replace(CALLS.get().wrapping_add(1)).is_multiple_of(CALLS_PER_LOOK) {
            return;
        }
        let now = Instant::now();
        if RUNS_UNTIL.get() < Some(now)
            && self.millis(now) < self.busy_until.load(Ordering::Relaxed)
        {
            std::thread::yield_now();
            let back = Instant::now();
            RUNS_UNTIL.set(Some(back + run_after(back - now)));
        }
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use rustix::process::{Pid, getpriority_process};

    use super::*;
    use crate::{FamilySpec, LocalDisk, LogDamage};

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
