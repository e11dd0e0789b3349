//! Turns at rewriting a store's files, so that a job which waits for the janitor can say so.

use std::time::Duration;

use kv_core::{Reason, Result};
use tokio::sync::RwLock;

const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Rewrites(RwLock<()>);

impl Rewrites {
    pub async fn by_the_janitor<T>(&self, rewrite: impl Future<Output = T>) -> T {
        let _turn = self.0.write().await;
        rewrite.await
    }

    /// It goes before the janitor's next compaction.
    pub async fn for_a_job<T>(&self, rewrite: impl Future<Output = Result<T>>) -> Result<T> {
        let behind = |_| Reason::NotReady.because("its janitor is in a long compaction");
        let _turn = tokio::time::timeout(PATIENCE, self.0.read()).await.map_err(behind)?;
        rewrite.await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// On simulated time.
    #[tokio::test(start_paused = true)]
    async fn a_job_names_a_long_compaction_and_goes_before_the_next() {
        let (rewrites, ended) = (Rewrites::default(), std::cell::Cell::new(0));
        let janitor = async {
            for _ in 0..2 {
                rewrites.by_the_janitor(tokio::time::sleep(PATIENCE * 3 / 2)).await;
                ended.set(ended.get() + 1);
            }
        };
        let job = async {
            let attempt = || rewrites.for_a_job(async { Ok(ended.get()) });
            assert!(attempt().await.unwrap_err().message.contains("janitor"));
            assert_eq!(attempt().await.unwrap(), 1);
        };
        futures::future::join(janitor, job).await;
    }
}
