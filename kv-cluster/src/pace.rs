//! Keeps a janitor to [`kv_core::base::pace`].

use std::time::Duration;

use kv_core::Result;
use kv_core::base::pace::rest_after_tidying;
use tokio::time::Instant;

pub struct Tidying {
    commits: u64,
    ended: Instant,
    took: Duration,
}

impl Default for Tidying {
    fn default() -> Self {
        Self { commits: 0, ended: Instant::now(), took: Duration::ZERO }
    }
}

impl Tidying {
    /// How often [`Tidying::if_rested`] is to be called.
    pub const TICK: Duration = Duration::from_secs(2);

    /// Runs `work` if it is time, and tells it whether the store is busy: that is, whether
    /// `commits` has moved since the last call.
    pub async fn if_rested<F: Future<Output = Result<()>>>(
        &mut self,
        commits: u64,
        work: impl FnOnce(bool) -> F,
    ) -> Result<()> {
        let is_busy = std::mem::replace(&mut self.commits, commits) != commits;
        if self.ended.elapsed() < rest_after_tidying(self.took, is_busy) {
            return Ok(());
        }
        let began = Instant::now();
        let worked = work(is_busy).await;
        (self.took, self.ended) = (began.elapsed(), Instant::now());
        worked
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn work_that_failed_is_followed_by_a_rest_too() {
        let rested = Instant::now() - rest_after_tidying(Duration::ZERO, false);
        let mut tidying = Tidying { ended: rested, ..Tidying::default() };
        let failing = async |_| Err(kv_core::Reason::Internal.because("the disk is full"));
        assert!(tidying.if_rested(0, failing).await.is_err());
        assert!(tidying.if_rested(0, failing).await.is_ok());
    }
}
