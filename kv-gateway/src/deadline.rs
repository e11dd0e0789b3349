//! What becomes of a call whose caller's time runs out.

use std::time::Duration;

use futures::future::BoxFuture;
use kv_core::{Reason, Result};
use tokio::time::Instant;

use crate::Gateway;

/// The answer has to arrive before the caller's own timer fires, and to leave before tonic's does,
/// which would say CANCELLED.
const MARGIN_MIN: Duration = Duration::from_millis(2);
const MARGIN_MAX: Duration = Duration::from_millis(20);

/// When to give a call up. A `grpc-timeout` that is not well formed sets no deadline, as in tonic.
pub fn of(headers: &http::HeaderMap) -> Option<Instant> {
    let text = headers.get("grpc-timeout")?.to_str().ok()?;
    let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    let timeout = unit.checked_mul(count.parse().ok()?)?;
    Instant::now().checked_add(timeout.saturating_sub((timeout / 20).clamp(MARGIN_MIN, MARGIN_MAX)))
}

/// A call in progress.
pub struct Call<T: Send + 'static> {
    pub gateway: Gateway,
    pub deadline: Option<Instant>,
    /// Whether it goes on without its caller, so that no write stops between replicas.
    pub is_write: bool,
    /// `None` once it has ended.
    pub work: Option<BoxFuture<'static, Result<T>>>,
}

impl<T: Send + 'static> Call<T> {
    pub async fn answer(mut self) -> Result<T> {
        let late = || {
            Reason::DeadlineExceeded.because(
                "the call's deadline has passed; a change that it asked for may have applied",
            )
        };
        let work = self.work.as_mut().ok_or_else(late)?;
        let answer = match self.deadline {
            Some(deadline) => tokio::time::timeout_at(deadline, work).await.map_err(|_| late())?,
            None => work.await,
        };
        self.work = None;
        answer.inspect_err(|error| self.gateway.count(error.reason))
    }
}

impl<T: Send + 'static> Drop for Call<T> {
    fn drop(&mut self) {
        let Some(rest) = self.work.take() else { return };
        // A caller whose own timer was quicker just hangs up.
        if self.deadline.is_some_and(|deadline| deadline <= Instant::now() + MARGIN_MAX) {
            self.gateway.count(Reason::DeadlineExceeded);
        }
        if self.is_write {
            self.gateway.node.spawn(async move { drop(rest.await) });
        }
    }
}
