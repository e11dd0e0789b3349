//! What holds while all nodes are up, however late their calls are.

use std::time::Duration;

use proto::v1::Props;

use crate::switch::on_cluster;

const KEYS: usize = 300;

#[test]
fn a_feed_repeats_no_event_when_writes_are_confirmed_late() {
    let events = on_cluster(3, async |client, switch| {
        let bucket = client.create("t", Props::default()).await;
        let mut reader = bucket.feed("f").await;
        // As the nodes start, they take each other to be away.
        tokio::time::sleep(Duration::from_secs(10)).await;
        bucket.load(0..KEYS).await;
        // The couriers set out while the events wait, and any watch that they bring comes after its strike.
        let delays = [("Confirm", 5), ("Strike", 5), ("Inherit", 20)];
        *switch.delays.lock() = delays.map(|(it, late)| (it, Duration::from_secs(late))).into();
        bucket.delete_all(0..KEYS).await;
        let mut events = reader.take(KEYS).await.len();
        for _ in 0..60 {
            events += reader.try_read(1).await.unwrap().events.len();
        }
        events
    });
    assert_eq!(events, KEYS);
}
