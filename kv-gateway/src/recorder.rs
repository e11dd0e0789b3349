//! Takes to the audit trail the events that no command brings, which are mostly denials.
//!
//! Anyone can be denied, as often as they like. So like events are counted in one, and a gateway
//! that keeps having some sends them less and less often.

use std::sync::Arc;
use std::time::Duration;

use kv_cluster::{Node, Worker};
use kv_core::cluster::audit::Event;
use kv_core::control::{Command, Proposal};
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
    /// It may have applied, so it is sent again as it is until it is known to have.
    sending: tokio::sync::Mutex<Option<Proposal>>,
    has_news: Notify,
}

fn add(waiting: &mut Vec<Waiting>, mut event: Event, at: Stamp) {
    let is_new = waiting.iter().all(|(known, ..)| *known != event);
    if is_new && waiting.len() >= DETAILED_MAX {
        let Event { actor, kind, call, outcome, .. } = event;
        event = Event { actor, kind, call, outcome, ..Event::default() };
    }
    match waiting.iter_mut().find(|(known, ..)| *known == event) {
        Some((.., calls)) => *calls += 1,
        None => waiting.push((event, at, 1)),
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
        let at = self.node.asked_by(String::new()).at;
        add(&mut self.waiting.lock(), event, at);
        self.has_news.notify_one();
    }

    fn take_waiting(&self) -> Option<Proposal> {
        let dated = |(mut event, at, calls): Waiting| {
            event.counts.insert("calls".to_owned(), calls);
            Event { at, ..event }
        };
        let events = Vec::from_iter(self.waiting.lock().drain(..).map(dated));
        (!events.is_empty()).then(|| Proposal {
            id: self.node.random.number(),
            command: Command::Record(events),
            asked: Some(self.node.asked_by(String::new())),
        })
    }

    async fn send(&self) -> Result<()> {
        let mut sending = self.sending.lock().await;
        self.settle(&mut sending).await?;
        *sending = self.take_waiting();
        self.settle(&mut sending).await
    }

    async fn settle(&self, sending: &mut Option<Proposal>) -> Result<()> {
        if let Some(proposal) = sending {
            self.node.submit(proposal).await.inspect_err(|_| self.has_news.notify_one())?;
        }
        *sending = None;
        Ok(())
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
            add(&mut waiting, Event { bucket: (call / 2).to_string(), ..denied }, Stamp(call));
        }
        assert_eq!(waiting.len(), DETAILED_MAX + 1);
        assert_eq!((&*waiting[1].0.bucket, waiting[1].1, waiting[1].2), ("1", Stamp(2), 2));
        assert_eq!(waiting.iter().map(|(.., calls)| calls).sum::<u64>(), 10_000);
    }
}
