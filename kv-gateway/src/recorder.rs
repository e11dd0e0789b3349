//! Takes to the audit trail the events that no command brings, which are mostly denials.
//!
//! Anyone can be denied, as often as they like. So like events are counted in one, and a gateway
//! that keeps having some sends them less and less often.

use std::sync::Arc;
use std::time::Duration;

use kv_cluster::{Node, Worker};
use kv_core::cluster::audit::Event;
use kv_core::control::{Asked, Command};
use kv_core::{Result, Stamp};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

/// Past this many, an event says only who was denied which call.
const DETAILED_MAX: usize = 32;
const REST_MIN: Duration = Duration::from_secs(1);
const REST_MAX: Duration = Duration::from_secs(60);
const FAREWELL_LIMIT: Duration = Duration::from_secs(2);

/// An event without its time, the time of the first like it, and their number.
type Waiting = (Event, Stamp, u64);

pub struct Recorder {
    node: Arc<Node>,
    waiting: Mutex<Vec<Waiting>>,
    /// Held from taking the events until they are recorded or put back.
    sending: tokio::sync::Mutex<()>,
    has_news: Notify,
}

fn add(waiting: &mut Vec<Waiting>, (mut event, at, calls): Waiting) {
    let is_new = waiting.iter().all(|(known, ..)| *known != event);
    if is_new && waiting.len() >= DETAILED_MAX {
        let Event { actor, kind, call, outcome, .. } = event;
        event = Event { actor, kind, call, outcome, ..Event::default() };
    }
    match waiting.iter_mut().find(|(known, ..)| *known == event) {
        Some((_, first, count)) => (*first, *count) = (at.min(*first), *count + calls),
        None => waiting.push((event, at, calls)),
    }
}

impl Recorder {
    pub fn start(node: &Arc<Node>) -> Arc<Self> {
        let (waiting, sending, has_news) = Default::default();
        let recorder = Arc::new(Self { node: node.clone(), waiting, sending, has_news });
        node.spawn_worker(Sender { recorder: recorder.clone(), rest: Duration::ZERO });
        recorder
    }

    pub fn note(&self, event: Event) {
        add(&mut self.waiting.lock(), (event, self.node.clock.unchecked(), 1));
        self.has_news.notify_one();
    }

    async fn send(&self) -> Result<()> {
        let _turn = self.sending.lock().await;
        let taken = std::mem::take(&mut *self.waiting.lock());
        if taken.is_empty() {
            return Ok(());
        }
        let dated = |(mut event, at, calls): Waiting| {
            event.counts.insert("calls".to_owned(), calls);
            Event { at, ..event }
        };
        let command = Command::Record(taken.iter().cloned().map(dated).collect());
        let asked = Asked { by: String::new(), at: self.node.clock.unchecked() };
        let sent = self.node.propose_as(Some(asked), command).await;
        if sent.is_err() {
            let mut waiting = self.waiting.lock();
            let later = std::mem::replace(&mut *waiting, taken);
            later.into_iter().for_each(|event| add(&mut waiting, event));
            self.has_news.notify_one();
        }
        sent.map(drop)
    }

    /// For a gateway that has answered its last call.
    pub async fn finish(&self) {
        if !matches!(tokio::time::timeout(FAREWELL_LIMIT, self.send()).await, Ok(Ok(()))) {
            tracing::warn!("the latest denied calls may be missing from the audit trail");
        }
    }
}

struct Sender {
    recorder: Arc<Recorder>,
    rest: Duration,
}

impl Worker for Sender {
    const NAME: &'static str = "audit";

    async fn step(&mut self) -> Result<Duration> {
        let rested = Instant::now();
        self.recorder.has_news.notified().await;
        self.recorder.send().await?;
        let was_quiet = rested.elapsed() > self.rest;
        self.rest = if was_quiet { REST_MIN } else { (2 * self.rest).clamp(REST_MIN, REST_MAX) };
        Ok(self.rest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_counted_in_a_bounded_number_of_events() {
        let mut waiting = Vec::new();
        for call in 0..10_000 {
            let denied = Event::of_call("DropBucket", "denied").unwrap();
            add(&mut waiting, (Event { bucket: (call / 2).to_string(), ..denied }, Stamp(call), 1));
        }
        assert_eq!(waiting.len(), DETAILED_MAX + 1);
        assert_eq!((&*waiting[1].0.bucket, waiting[1].1, waiting[1].2), ("1", Stamp(2), 2));
        assert_eq!(waiting.iter().map(|(.., calls)| calls).sum::<u64>(), 10_000);
    }
}
