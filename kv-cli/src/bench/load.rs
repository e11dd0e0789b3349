//! The load generator: callers that each make one call after another, and the times that they see.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use futures::stream::{FuturesUnordered, TryStreamExt};
use hdrhistogram::Histogram;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde::Serialize;
use tokio::time::Instant;

/// It ends after `calls` calls or at `duration`, whichever is first.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub callers: usize,
    pub calls: u64,
    pub duration: Duration,
    /// Calls a second. With none, each caller goes on as soon as it is answered.
    pub rate: Option<f64>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Latency {
    pub p50_ms: f64,
    pub p90_ms: f64,
    pub p99_ms: f64,
    pub p999_ms: f64,
    pub max_ms: f64,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Measured {
    pub objects: u64,
    pub seconds: f64,
    pub per_second: f64,
    /// Of calls; a job has none.
    #[serde(flatten)]
    pub latency: Option<Latency>,
}

impl Measured {
    pub fn of(objects: u64, took: Duration) -> Self {
        let seconds = took.as_secs_f64();
        Self { objects, seconds, per_second: objects as f64 / seconds, latency: None }
    }
}

/// Bytes that do not compress, and that differ for each seed.
pub fn noise(seed: u64, length: usize) -> Bytes {
    let mut bytes = vec![0; length];
    SmallRng::seed_from_u64(seed).fill_bytes(&mut bytes);
    bytes.into()
}

/// A number below `bound`, far from those of neighbouring calls.
pub fn scatter(call: u64, bound: u64) -> u64 {
    SmallRng::seed_from_u64(call).next_u64() % bound.max(1)
}

impl Load {
    pub fn closed(callers: usize, calls: u64) -> Self {
        Self { callers, calls, duration: Duration::MAX, rate: None }
    }

    /// `call` gets its caller's number and its own, and says how many objects it was about.
    /// The first failure ends the load.
    pub async fn run(&self, call: impl AsyncFn(usize, u64) -> Result<u64>) -> Result<Measured> {
        self.run_until(|| false, call).await
    }

    pub async fn run_until(
        &self,
        is_over: impl Fn() -> bool,
        call: impl AsyncFn(usize, u64) -> Result<u64>,
    ) -> Result<Measured> {
        let (began, next, objects) = (Instant::now(), Cell::new(0), Cell::new(0));
        let micros = RefCell::new(Histogram::<u64>::new(3)?);
        let caller = async |caller| loop {
            let (number, mut start) = (next.replace(next.get() + 1), Instant::now());
            let due = self.rate.map(|rate| began + Duration::from_secs_f64(number as f64 / rate));
            if number >= self.calls
                || is_over()
                || due.unwrap_or(start).max(start) - began >= self.duration
            {
                return anyhow::Ok(());
            }
            match due {
                Some(due) if due > start => {
                    tokio::time::sleep_until(due).await;
                    start = Instant::now();
                }
                // Every caller was busy, and the wait for one is part of what a user would see.
                Some(due) => start = due,
                None => {}
            }
            let done = call(caller, number).await?;
            objects.set(objects.get() + done);
            micros.borrow_mut().record(start.elapsed().as_micros() as u64)?;
        };
        (0..self.callers).map(caller).collect::<FuturesUnordered<_>>().try_collect::<()>().await?;
        let at = |quantile| micros.borrow().value_at_quantile(quantile) as f64 / 1000.0;
        let latency = Some(Latency {
            p50_ms: at(0.5),
            p90_ms: at(0.9),
            p99_ms: at(0.99),
            p999_ms: at(0.999),
            max_ms: at(1.0),
        });
        Ok(Measured { latency, ..Measured::of(objects.get(), began.elapsed()) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_stall_counts_against_every_call_that_it_holds_up() {
        let stalls_once = async |_, number| {
            if number == 0 {
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
            Ok(2)
        };
        let seen =
            Load { rate: Some(1000.0), ..Load::closed(1, 100) }.run(stalls_once).await.unwrap();
        assert!(seen.objects == 200 && seen.latency.unwrap().p50_ms >= 100.0, "{seen:?}");
    }
}
