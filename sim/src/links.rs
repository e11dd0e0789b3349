//! The links between the machines, and what is on its way over them.
//!
//! The parts of a call arrive in order, at ticks. Calls overtake each other.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use ebb_tests::LinkState;
use ebb_tests::faults::machines::{NAMES, PEER};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Messages cross between machines only at ticks, and each tick has a cost of its own.
pub const TICK: Duration = Duration::from_millis(20);
/// The place of the workload's machine, after those in [`NAMES`]. No fault hits its links.
pub const CLIENTS: usize = NAMES.len();

/// One direction of one call.
pub struct Way {
    /// The caller and the callee.
    link: (usize, usize),
    luck: u64,
    /// The last tick at which something on it had to wait.
    held_at: AtomicU64,
}

/// Called with whether it got through. If not, its link is cut.
pub type Arrive = Box<dyn FnOnce(bool) + Send>;

struct Packet {
    way: Arc<Way>,
    due: u64,
    bytes: usize,
    arrive: Arrive,
}

#[derive(Default)]
pub struct Links {
    /// By caller and callee.
    pub within: [[LinkState; PEER]; PEER],
    pub between: LinkState,
    pub paused: [bool; CLIENTS + 1],
    pub luck: u64,
    tick: u64,
    packets: Vec<Packet>,
}

impl Links {
    fn state(&self, (caller, callee): (usize, usize)) -> LinkState {
        match (caller, callee) {
            _ if self.paused[caller] || self.paused[callee] => LinkState::Stalled,
            (CLIENTS, _) => LinkState::Open,
            (..PEER, ..PEER) => self.within[caller][callee],
            _ => self.between,
        }
    }

    pub fn way(&mut self, link: (usize, usize)) -> Arc<Way> {
        self.luck = self.luck.wrapping_add(1);
        Arc::new(Way { link, luck: self.luck, held_at: AtomicU64::new(0) })
    }

    /// What is sent on one way in one tick travels together.
    pub fn send(&mut self, way: &Arc<Way>, bytes: usize, arrive: Arrive) {
        let luck = xxh3_64_with_seed(&self.tick.to_le_bytes(), way.luck);
        // Half as likely for each tick more.
        let due = self.tick + 1 + u64::from(luck.trailing_zeros().saturating_sub(1).min(8));
        self.packets.push(Packet { way: way.clone(), due, bytes, arrive });
    }

    /// Gives what arrives at the next tick, and whether each got through.
    pub fn next_tick(&mut self) -> Vec<(Arrive, bool)> {
        self.tick += 1;
        let mut arrivals = Vec::new();
        for packet in std::mem::take(&mut self.packets) {
            let state = self.state(packet.way.link);
            let delay = match state {
                LinkState::Open | LinkState::Cut => Duration::ZERO,
                LinkState::Stalled => Duration::MAX,
                LinkState::Delayed(delay) => delay,
                LinkState::Throttled(rate) => Duration::from_secs(packet.bytes as u64) / rate,
            };
            let is_due =
                self.tick.checked_sub(packet.due).is_some_and(|late| TICK * late as u32 >= delay);
            if is_due && packet.way.held_at.load(Ordering::Relaxed) != self.tick {
                arrivals.push((packet.arrive, state != LinkState::Cut));
            } else {
                packet.way.held_at.store(self.tick, Ordering::Relaxed);
                self.packets.push(packet);
            }
        }
        arrivals
    }
}
