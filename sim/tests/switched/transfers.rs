//! What a transfer sends.

use bytes::Bytes;
use proto::v1::Props;

use crate::switch::on_cluster;

#[test]
fn a_value_crosses_once_although_three_old_owners_hold_it() {
    const KEYS: usize = 6000;
    const VALUE_BYTES: usize = 8 << 10;
    let (moved, bytes_at_both_ends) = on_cluster(4, async |client, switch| {
        let bucket = client.create("t", Props::default()).await;
        let value = Bytes::from(vec![7; VALUE_BYTES]);
        let fill = |_, put: &mut proto::v1::PutRequest| {
            (put.value, put.w) = (value.clone(), Some("all".to_owned()));
        };
        bucket.load_with(0..KEYS, fill).await;

        switch.bytes.lock().clear();
        let transfer = client.change_members(&["n3"], &[], None).await;
        let moved = client.await_done(&transfer).await.changed as usize;
        (moved, switch.bytes.lock().values().sum::<usize>())
    });
    let crossings = bytes_at_both_ends as f64 / (2 * moved * VALUE_BYTES) as f64;
    assert!(moved > KEYS / 2 && (1.0..1.2).contains(&crossings), "{moved}, {crossings}");
}
