//! The one way that background work runs: in steps, with a rest after each, until shutdown.

use std::time::Duration;

use kv_core::Result;
use tokio::task::AbortHandle;

use crate::node::Node;

const RETRY_FIRST: Duration = Duration::from_millis(50);
const RETRY_MAX: Duration = Duration::from_secs(1);
/// Passing failures are routine while nodes start and stop; one that repeats is worth a warning.
const FAILURES_BEFORE_WARNING: u32 = 8;

pub trait Worker: Send + 'static {
    const NAME: &'static str;

    /// Does some work, and says how long to rest. After an error it is called again soon.
    fn step(&mut self) -> impl Future<Output = Result<Duration>> + Send;
}

impl Node {
    /// Runs a task until it ends or the node stops.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> AbortHandle {
        tokio::spawn(self.stopping.clone().run_until_cancelled_owned(task)).abort_handle()
    }

    pub fn spawn_worker<W: Worker>(&self, mut worker: W) -> AbortHandle {
        self.spawn(async move {
            let mut failures = 0u32;
            loop {
                let rest = match worker.step().await {
                    Ok(rest) => {
                        failures = 0;
                        rest
                    }
                    Err(error) => {
                        failures = failures.saturating_add(1);
                        if failures >= FAILURES_BEFORE_WARNING && failures.is_power_of_two() {
                            tracing::warn!(worker = W::NAME, failures, %error, "work keeps failing");
                        } else {
                            tracing::debug!(worker = W::NAME, %error, "work failed");
                        }
                        RETRY_FIRST.saturating_mul(failures).min(RETRY_MAX)
                    }
                };
                if rest.is_zero() {
                    tokio::task::yield_now().await;
                } else {
                    tokio::time::sleep(rest).await;
                }
            }
        })
    }
}
