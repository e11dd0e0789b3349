//! How fast a job goes: within its rate limit, and slower while clients use the nodes.

use std::sync::Arc;
use std::time::Duration;

use kv_core::base::pace::{self, Work};
use kv_core::{Reason, Result};
use parking_lot::Mutex;
use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard, OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

const PAGES_PER_SECOND: u32 = 10;

pub struct Pace {
    rate_limit: Option<u32>,
    /// When the keys admitted so far are paid for.
    paid_until: Mutex<Instant>,
    turns: Arc<Semaphore>,
    was_busy: Arc<Mutex<bool>>,
    alone: Arc<AsyncMutex<()>>,
}

/// Leave to work on one page.
pub struct Turn {
    was_busy: Arc<Mutex<bool>>,
    permit: OwnedSemaphorePermit,
    _alone: Option<OwnedMutexGuard<()>>,
}

impl Pace {
    pub fn new(rate_limit: Option<u32>, turns: Arc<Semaphore>) -> Self {
        let paid_until = Mutex::new(Instant::now());
        // Until a first answer says otherwise, so that a job does not open with a burst.
        let was_busy = Arc::new(Mutex::new(true));
        Self { rate_limit, paid_until, turns, was_busy, alone: Arc::default() }
    }

    /// A limited job takes small pages, so that it moves evenly.
    pub fn page_keys(&self, unlimited: usize) -> usize {
        self.rate_limit
            .map_or(unlimited, |rate| unlimited.min(rate.div_ceil(PAGES_PER_SECOND) as usize))
    }

    /// How many keys of a page to write in one turn.
    pub fn turn_keys(&self) -> usize {
        pace::turn_keys(*self.was_busy.lock())
    }

    pub async fn admit(&self, keys: usize) -> Result<Turn> {
        if let Some(rate) = self.rate_limit {
            let due = {
                let mut paid_until = self.paid_until.lock();
                *paid_until =
                    Instant::now().max(*paid_until) + Duration::from_secs(keys as u64) / rate;
                *paid_until
            };
            tokio::time::sleep_until(due).await;
        }
        let was_busy = *self.was_busy.lock();
        let alone = if was_busy { Some(self.alone.clone().lock_owned().await) } else { None };
        let permit = self.turns.clone().acquire_owned().await;
        let permit = permit.map_err(|_| Reason::NotReady.because("the sweeper is stopping"))?;
        Ok(Turn { was_busy: self.was_busy.clone(), permit, _alone: alone })
    }
}

impl Turn {
    pub async fn finish(self, took: Duration, busy: bool) {
        drop(self.permit);
        *self.was_busy.lock() = busy;
        let rest = pace::rest(Work::Page, took, busy);
        if !rest.is_zero() {
            tokio::time::sleep(rest).await;
        }
    }
}
