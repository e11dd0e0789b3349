//! What a clock that is wrong for a moment leaves behind.

use std::time::Duration;

use kv_core::base::stamp::micros;
use proto::v1::Props;

use crate::switch::Leg::Answer;
use crate::switch::on_cluster;

const KEYS: usize = 300;
const DAY: Duration = Duration::from_secs(24 * 3600);

#[test]
fn a_purge_ends_although_a_sweeper_was_a_day_ahead_when_it_finished_a_page() {
    for wrong in ["n0", "n1", "n2"] {
        on_cluster(3, async |client, switch| {
            let bucket = client.create("t", Props::default()).await;
            bucket.load(0..KEYS).await;
            switch.delays.lock().insert(Answer("Write"), Duration::from_secs(2));
            let purge = bucket.erase(|erase, _| erase.purge = true).await;
            // On simulated time: each sweeper now waits for the answers to its first page.
            tokio::time::sleep(Duration::from_secs(1)).await;
            let node = switch.nodes.lock()[wrong].clone();
            node.clock.set_offset(micros(DAY));
            tokio::time::sleep(Duration::from_secs(3)).await;
            node.clock.set_offset(0);
            switch.delays.lock().clear();
            client.await_done(&purge).await;
            assert_eq!(bucket.census().await, [0; 3]);
        });
    }
}
