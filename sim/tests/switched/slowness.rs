//! What holds while all nodes are up, however late their calls are.

use std::time::Duration;

use proto::v1::Props;

use crate::switch::Leg::{self, Answer, Request};
use crate::switch::on_cluster;

const KEYS: usize = 300;
/// Enough for a keeper on a node that does not lead the control plane.
const FEEDS: usize = 4;

/// Deletes keys while calls are late by so many seconds, and counts each feed's events.
fn events_with(delays: &[(Leg, u64)]) -> Vec<usize> {
    on_cluster(3, async |client, switch| {
        let (bucket, mut readers) = (client.create("t", Props::default()).await, Vec::new());
        for feed in 0..FEEDS {
            readers.push(bucket.feed(&format!("f{feed}")).await);
        }
        bucket.load(0..KEYS).await;
        switch.delays.lock().extend(delays.iter().map(|&(it, by)| (it, Duration::from_secs(by))));
        bucket.delete_all(0..KEYS).await;
        tokio::time::sleep(Duration::from_secs(45)).await;
        switch.delays.lock().clear();
        let mut counts = Vec::new();
        for mut reader in readers {
            let mut events = reader.take(KEYS).await.len();
            for _ in 0..30 {
                events += reader.try_read(1).await.unwrap().events.len();
            }
            counts.push(events);
        }
        counts
    })
}

#[test]
fn a_feed_repeats_no_event_when_a_courier_brings_watches_after_their_strike() {
    let delays = [(Request("Confirm"), 5), (Request("Strike"), 5), (Request("Inherit"), 20)];
    assert_eq!(events_with(&delays), [KEYS; FEEDS]);
}

#[test]
fn a_feed_repeats_no_event_when_a_strike_times_out() {
    assert_eq!(events_with(&[(Request("Strike"), 40)]), [KEYS; FEEDS]);
}

#[test]
fn a_feed_repeats_no_event_when_its_new_head_is_not_confirmed() {
    assert_eq!(events_with(&[(Answer("Ask"), 20)]), [KEYS; FEEDS]);
}
