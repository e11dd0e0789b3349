//! The threads of one duty, and whether they are getting anywhere.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use kv_core::{Error, Reason, Result};
use tokio::sync::oneshot;

use crate::disk::{Disk, Duty, Threads};

#[derive(Default)]
struct Counts {
    given: AtomicU64,
    finished: AtomicU64,
}

pub struct Pool {
    duty: Duty,
    threads: Box<dyn Threads>,
    counts: Arc<Counts>,
}

pub(crate) fn abandoned(_: oneshot::error::RecvError) -> Error {
    Reason::Internal.because("a disk thread stopped")
}

impl Pool {
    pub fn new(disk: &dyn Disk, duty: Duty) -> Result<Self> {
        Ok(Self { duty, threads: disk.threads(duty)?, counts: Arc::default() })
    }

    pub(crate) fn start(&self, work: impl FnOnce() + Send + 'static) {
        let counts = self.counts.clone();
        counts.given.fetch_add(1, Ordering::Relaxed);
        self.threads.run(Box::new(move || {
            work();
            counts.finished.fetch_add(1, Ordering::Relaxed);
        }));
    }

    /// Work that has begun goes on if its caller gives up; work that has not is dropped.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, result) = oneshot::channel();
        self.start(move || {
            if !reply.is_closed() {
                reply.send(work()).ok();
            }
        });
        result.await.map_err(abandoned)?
    }

    /// How much it has finished, if all of its threads are in use.
    pub(crate) fn busy_at(&self) -> Option<u64> {
        let finished = self.counts.finished.load(Ordering::Relaxed);
        let waiting = self.counts.given.load(Ordering::Relaxed).saturating_sub(finished);
        (waiting >= self.duty.threads() as u64).then_some(finished)
    }
}

/// Runs blocking work that belongs to no open store.
pub async fn on_disk<T: Send + 'static>(
    disk: &dyn Disk,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    Pool::new(disk, Duty::Chore)?.run(work).await
}
