//! Lets a thread that has long work offer its core to those that serve clients.
//!
//! The kernel would let it keep the core for milliseconds. A lower priority cannot be raised again
//! without privileges, so under full load it would stop compactions altogether.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use kv_core::base::pace::{BUSY_WINDOW, run_after};

/// Reading the clock costs a good part of what a small entry does.
const CALLS_PER_LOOK: u32 = 8;

thread_local! {
    static CALLS: Cell<u32> = const { Cell::new(0) };
    static RUNS_UNTIL: Cell<Option<Instant>> = const { Cell::new(None) };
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
