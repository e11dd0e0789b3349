//! The events that a keeper has published lately. A watch can come back after its event: a strike
//! can fail, and a courier or a slow write can set it again.

use std::collections::HashSet;
use std::time::Duration;

use super::departures::EventId;
use crate::Stamp;

/// An event is remembered until so much time has passed, or so many others have followed it.
/// The time is twice what a call between nodes may take.
pub const REMEMBERED_FOR: Duration = Duration::from_secs(60);
pub const REMEMBERED_EVENTS: usize = 100_000;

/// Holds two generations, so that forgetting costs nothing for each event.
#[derive(Default)]
pub struct Published {
    lineage: u64,
    young_since: Stamp,
    young: HashSet<EventId>,
    old: HashSet<EventId>,
}

impl Published {
    /// The pages of another lineage may have been lost, so their events must be published again.
    pub fn age(&mut self, lineage: u64, now: Stamp) {
        if lineage != self.lineage {
            *self = Self { lineage, young_since: now, ..Self::default() };
        } else if now.since(self.young_since) >= REMEMBERED_FOR {
            self.begin_generation(now);
        }
    }

    pub fn has(&self, id: EventId) -> bool {
        self.young.contains(&id) || self.old.contains(&id)
    }

    pub fn add(&mut self, id: EventId, now: Stamp) {
        if self.young.len() >= REMEMBERED_EVENTS {
            self.begin_generation(now);
        }
        self.young.insert(id);
    }

    fn begin_generation(&mut self, now: Stamp) {
        (self.old, self.young_since) = (std::mem::take(&mut self.young), now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Stamp = Stamp(1 << 50);

    fn with_one_event() -> Published {
        let mut published = Published::default();
        published.age(1, START);
        published.add(0, START);
        published
    }

    #[test]
    fn an_event_is_remembered_for_its_time_and_forgotten_within_twice_that() {
        let mut published = with_one_event();
        published.age(1, START.plus(REMEMBERED_FOR));
        assert!(published.has(0));
        published.age(1, START.plus(REMEMBERED_FOR * 2));
        assert!(!published.has(0));
    }

    #[test]
    fn the_latest_events_are_remembered_and_no_more_than_twice_as_many() {
        let (mut published, count) = (with_one_event(), REMEMBERED_EVENTS as EventId);
        (1..=2 * count).for_each(|id| published.add(id, START));
        assert!((count..=2 * count).all(|id| published.has(id)));
        assert!(!published.has(0));
    }

    #[test]
    fn a_new_lineage_forgets_all() {
        let mut published = with_one_event();
        published.age(2, START);
        assert!(!published.has(0));
    }
}
