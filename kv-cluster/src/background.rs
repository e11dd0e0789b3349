//! A node's one budget for background work: scans, jobs' writes, repair, handoff and refill.
//!
//! While clients use the node, pieces of such work take turns, and a rest follows each. So all of
//! them together get what [`kv_core::base::pace`] allows, however many there are.

use std::time::Duration;

use kv_core::base::limits::Room;
use kv_core::base::pace::{BUSY_WINDOW, page_room, rest_after_piece};
use parking_lot::Mutex;
use tokio::time::Instant;

/// A piece that took longer was waiting for a disk, which is no work to rest from.
const PIECE_MAX: Duration = Duration::from_millis(200);

#[derive(Default)]
struct Clients {
    last_call: Option<Instant>,
    /// A moving mean.
    wait: Duration,
}

#[derive(Default)]
pub struct Background {
    clients: Mutex<Clients>,
    rested_at: tokio::sync::Mutex<Option<Instant>>,
}

impl Background {
    /// Takes how long a write has waited for the store's owner. A read does not wait for it.
    pub fn note_client_call(&self, waited: Option<Duration>) {
        let mut clients = self.clients.lock();
        let wait = waited.map_or(clients.wait, |waited| (clients.wait * 15 + waited) / 16);
        *clients = Clients { last_call: Some(Instant::now()), wait };
    }

    pub fn is_busy(&self) -> bool {
        self.clients.lock().last_call.is_some_and(|call| call.elapsed() < BUSY_WINDOW)
    }

    /// For a page that has this much room on an idle node.
    pub fn room(&self, entries: usize, bytes: usize) -> Room {
        page_room(entries, bytes, self.is_busy())
    }

    /// Runs a piece in its turn. It may wait for nothing but this node's stores.
    pub async fn spend<T>(&self, piece: impl Future<Output = T>) -> T {
        let turn = if self.is_busy() { Some(self.rested_at.lock().await) } else { None };
        let Some(mut rested_at) = turn.filter(|_| self.is_busy()) else { return piece.await };
        if let Some(time) = rested_at.filter(|&time| time > Instant::now()) {
            tokio::time::sleep_until(time).await;
        }
        let (began, result) = (Instant::now(), piece.await);
        let rest = rest_after_piece(began.elapsed().min(PIECE_MAX), self.clients.lock().wait);
        *rested_at = Some(Instant::now() + rest);
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// On simulated time.
    #[tokio::test(start_paused = true)]
    async fn many_workers_share_from_half_to_a_fifth_of_a_busy_node_and_have_all_of_an_idle_one() {
        const PIECE: Duration = Duration::from_millis(2);
        let (prompt, held_up) = (Some(Duration::ZERO), Some(Duration::from_secs(9)));
        for (waited, pieces_long) in [(prompt, 40 + 39), (held_up, 40 + 4 * 39), (None, 5)] {
            let (background, began) = (Background::default(), Instant::now());
            let call = || waited.map(|waited| background.note_client_call(Some(waited)));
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
