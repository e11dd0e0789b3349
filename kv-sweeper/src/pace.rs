//! Keeps a job within its rate limit. The stores themselves make it give way to clients.

use std::sync::Arc;
use std::time::Duration;

use kv_core::{Reason, Result};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::Instant;

const PAGES_PER_SECOND: u32 = 10;

pub struct Pace {
    rate_limit: Option<u32>,
    /// When the keys admitted so far are paid for.
    paid_until: Mutex<Instant>,
    turns: Arc<Semaphore>,
}

impl Pace {
    pub fn new(rate_limit: Option<u32>, turns: Arc<Semaphore>) -> Self {
        Self { rate_limit, paid_until: Mutex::new(Instant::now()), turns }
    }

    /// A limited job takes small pages, so that it moves evenly.
    pub fn page_keys(&self, unlimited: usize) -> usize {
        self.rate_limit
            .map_or(unlimited, |rate| unlimited.min(rate.div_ceil(PAGES_PER_SECOND) as usize))
    }

    /// Gives leave to work on one page.
    pub async fn admit(&self, keys: usize) -> Result<SemaphorePermit<'_>> {
        if let Some(rate) = self.rate_limit.filter(|_| keys > 0) {
            let due = {
                let mut paid_until = self.paid_until.lock();
                *paid_until =
                    Instant::now().max(*paid_until) + Duration::from_secs(keys as u64) / rate;
                *paid_until
            };
            tokio::time::sleep_until(due).await;
        }
        self.turns.acquire().await.map_err(|_| Reason::NotReady.because("the sweeper is stopping"))
    }
}
