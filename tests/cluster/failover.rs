//! The manual's runbook for failing over to a peer and back, with its own commands.

use ebb_tests::*;
use proto::v1::ReplicaState;

use crate::*;

async fn east_and_west(nodes: usize) -> (Cluster, Cluster) {
    let (east, west) = tokio::join!(Cluster::of(nodes).start(), Cluster::of(1).start());
    east.client().add_peer("west", west.addresses()).await;
    west.client().add_peer("east", east.addresses()).await;
    (east, west)
}

/// Runs one block of the runbook.
async fn follow(step: usize, east: &Cluster, west: &Cluster) -> Vec<Output> {
    let (_, runbook) = include_str!("../../docs/replication.md").split_once("## Failing").unwrap();
    let block = runbook.split("```shell\n").nth(1 + step).unwrap().split("```").next().unwrap();
    let mut outputs = Vec::new();
    for line in block.lines() {
        let mut line = line.strip_prefix("ebb ").unwrap().to_owned();
        for (name, cluster) in [("$east", east), ("$west", west)] {
            line = line.replace(&format!("{name}_cluster"), &cluster.addresses().join(","));
            line = line.replace(name, &cluster[0].public);
        }
        outputs.push(west.ebb(&format!("{line} --output json")).await);
    }
    outputs
}

async fn await_no_differences(east: &Cluster, west: &Cluster) {
    let is_clean = |output: Output| output.code == 0 && output.json()["differences"] == 0;
    eventually_eq!(
        Vec::from_iter(follow(0, east, west).await.into_iter().map(is_clean)),
        [true; 2]
    );
}

#[tokio::test]
async fn a_source_that_returns_gets_what_it_missed_and_brings_what_it_had_not_sent() {
    let (mut east, west) = east_and_west(3).await;
    let bucket = east.client().create("t", deleting(DeleteMode::Immediate)).await;
    bucket.load(0..200).await;
    let standby = at_peer(&bucket, &west).await;
    eventually_eq!(standby.readable(0..200).await, 200);
    bucket.client.pause_peer("west", true).await;
    bucket.load(200..250).await;
    east.kill_all();

    standby.delete_all(0..100).await;
    standby.load(250..300).await;
    east.start_all().await;
    east.client().pause_peer("west", false).await;
    let bucket = bucket.via(east.client());
    await_no_differences(&east, &west).await;
    for side in [bucket, standby] {
        assert_eq!((side.readable(0..100).await, side.readable(100..300).await), (0, 200));
        eventually_eq!(side.agreeing(0..100, ReplicaState::Absent).await, 100);
    }
}

#[tokio::test]
async fn a_standby_takes_over_from_a_lost_source_and_fills_a_new_one() {
    let (mut east, west) = east_and_west(1).await;
    let bucket = east.client().create("t", Ttl::Sweeper.of(DAY)).await;
    bucket.load(0..200).await;
    bucket.hold("case", |filter| filter.key_prefix = Some(key(199))).await;
    let standby = at_peer(&bucket, &west).await;
    east.kill_all();

    follow(1, &east, &west).await.into_iter().for_each(|output| drop(output.ok()));
    standby.delete_all(0..100).await;
    standby.load(200..300).await;
    let east = Cluster::of(3).start().await;
    follow(2, &east, &west).await.into_iter().for_each(|output| drop(output.ok()));
    await_no_differences(&east, &west).await;

    let bucket = bucket.via(east.client());
    assert_eq!((bucket.readable(0..100).await, bucket.readable(100..300).await), (0, 200));
    bucket.client.await_done(&bucket.erase(|_, _| {}).await).await;
    assert_eq!(standby.keys().await, [key(199)]);
}
