//! A node's one budget for background work: scans, jobs' writes, repair, handoff and refill.
//!
//! While clients use the node, pieces of such work take turns, and a rest follows each. So all of
//! them together get what [`kv_core::base::pace`] allows, however many there are.

use std::time::Duration;

use kv_core::base::pace::{Work, rest};
use parking_lot::Mutex;
use tokio::time::Instant;

/// A client's call within this time means that clients are using the node.
const BUSY_WINDOW: Duration = Duration::from_millis(200);
/// A piece that took longer was waiting for a disk, which is no work to rest from.
const PIECE_MAX: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Background {
    last_client_call: Mutex<Option<Instant>>,
    rested_at: tokio::sync::Mutex<Option<Instant>>,
}

impl Background {
    pub fn note_client_call(&self) {
        *self.last_client_call.lock() = Some(Instant::now());
    }

    pub fn is_busy(&self) -> bool {
        self.last_client_call.lock().is_some_and(|call| call.elapsed() < BUSY_WINDOW)
    }

    /// Runs a piece in its turn. It may wait for nothing but this node's stores.
    pub async fn spend<T>(&self, piece: impl Future<Output = T>) -> T {
        let turn = if self.is_busy() { Some(self.rested_at.lock().await) } else { None };
        let Some(mut rested_at) = turn.filter(|_| self.is_busy()) else { return piece.await };
        if let Some(time) = rested_at.filter(|&time| time > Instant::now()) {
            tokio::time::sleep_until(time).await;
        }
        let (began, result) = (Instant::now(), piece.await);
        *rested_at = Some(Instant::now() + rest(Work::Page, began.elapsed().min(PIECE_MAX), true));
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// On simulated time.
    #[tokio::test(start_paused = true)]
    async fn many_workers_share_half_of_a_busy_node_and_have_all_of_an_idle_one() {
        const PIECE: Duration = Duration::from_millis(10);
        for (is_busy, pieces_long) in [(true, 2 * 40 - 1), (false, 5)] {
            let (background, began) = (Background::default(), Instant::now());
            let call = || is_busy.then(|| background.note_client_call());
            let worker = async || {
                for _ in 0..5 {
                    call();
                    let piece = async { (call(), tokio::time::sleep(PIECE).await) };
                    background.spend(piece).await;
                }
            };
            futures::future::join_all((0..8).map(|_| worker())).await;
            assert_eq!(began.elapsed(), PIECE * pieces_long);
        }
    }
}
