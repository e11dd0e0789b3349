//! What an erase and its reap ask of the busiest node, as the cluster grows.

use std::sync::Arc;

use ebb_tests::Client;
use proto::v1::{DeleteMode, Props};

use crate::switch::{Switch, on_cluster};

const KEYS: usize = 30_000;

/// The bytes that the busiest node has sent and received, for each key.
async fn busiest(client: Client, switch: &Arc<Switch>) -> f64 {
    let props = Props { delete_mode: Some(DeleteMode::Keep.into()), ..Props::default() };
    let bucket = client.create("t", props).await;
    bucket.load_with(0..KEYS, |_, put| put.w = Some("all".to_owned())).await;
    assert_eq!(bucket.census().await, [KEYS as u64, 0, 0]);

    switch.bytes.lock().clear();
    assert_eq!(client.await_done(&bucket.erase(|_, _| {}).await).await.changed, KEYS as u64);
    assert_eq!(client.await_done(&bucket.reap().await).await.changed, KEYS as u64);
    *switch.bytes.lock().values().max().unwrap() as f64 / KEYS as f64
}

#[test]
fn each_node_added_takes_its_share_of_a_job() {
    let [five, twenty, fifty] = [5, 20, 50].map(|nodes| on_cluster(nodes, busiest));
    println!(
        "bytes a key at the busiest of 5, 20 and 50 nodes: {five:.0}, {twenty:.0}, {fifty:.0}"
    );
    assert!(twenty < five / 3.0 && fifty < five / 5.0, "{five}, {twenty}, {fifty}");
}
