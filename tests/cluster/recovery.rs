//! One survivor brings a cluster back.

use ebb_tests::*;
use proto::v1::{Props, ReplicaState};

use crate::*;

const RECOVER: &str = "cluster recover --data-dir n1";

async fn loaded() -> (Cluster, Bucket) {
    let cluster = Cluster::of(3).start().await;
    let bucket = cluster.client_at(0).create("t", Props::default()).await;
    bucket.load_with(0..1000, |_, put| on_all_replicas(put)).await;
    (cluster, bucket)
}

async fn names_the_step(client: &Client) -> bool {
    let status = client.cluster().get_status(proto::v1::GetStatusRequest {}).await;
    let blockers = status.map(|status| status.into_inner().blockers).unwrap_or_default();
    blockers.iter().any(|it| it.remedy.contains("stop n1 and run `ebb cluster recover`"))
}

async fn await_three_voters(client: &Client) {
    eventually!(client.status().await.members.iter().all(|member| member.voter && member.ready));
}

#[tokio::test]
async fn after_two_of_three_disks_are_lost_the_empty_members_rejoin_and_are_refilled() {
    let (mut cluster, bucket) = loaded().await;
    bucket.hold("case", |filter| filter.key_prefix = Some(key(0))).await;
    let cluster_id = bucket.client.status().await.cluster_id;
    for lost in [1, 2] {
        cluster[lost].kill();
        cluster[lost].wipe("");
        cluster[lost].spawn();
    }
    eventually!(names_the_step(&bucket.client).await);
    cluster.ebb(&format!("{RECOVER} --yes")).await.fails(1, "in use");
    cluster[0].kill();
    cluster.ebb(RECOVER).await.fails(5, "all that only n2, n3 had; add --yes");
    cluster.ebb("cluster recover --data-dir nowhere --yes").await.fails(2, "no member's data");
    cluster.ebb(&format!("{RECOVER} --yes")).await.ok();

    cluster.start_all().await;
    let bucket = bucket.via(cluster.client_at(1));
    await_three_voters(&bucket.client).await;
    assert_eq!(bucket.agreeing(0..1000, ReplicaState::Live).await, 1000);
    assert_eq!(bucket.client.status().await.cluster_id, cluster_id);
    cluster.kill(&[0]).await;
    eventually!(bucket.try_drop(|_| {}).await.is_ok());
    assert_eq!(bucket.keys().await, [key(0)]);
    let trail = bucket.client.trail().await.unwrap();
    assert!(trail.iter().any(|event| event.details.get("lost").is_some_and(|it| it == "n2,n3")));
}

#[tokio::test]
async fn the_survivor_serves_alone_and_members_of_the_old_quorum_bring_nothing_back() {
    let (mut cluster, bucket) = loaded().await;
    cluster.kill_all();
    cluster[0].spawn();
    eventually!(names_the_step(&cluster.client_at(0)).await);
    cluster[0].kill();
    cluster.ebb(&format!("{RECOVER} --yes")).await.ok();
    cluster.start(&[0]).await;
    let bucket = bucket.via(cluster.client_at(0));
    let one = || Some("one".to_owned());
    bucket.update(Props { r: one(), w: one(), ..Props::default() }).await;
    assert_eq!(bucket.readable(0..1000).await, 1000);
    bucket.delete_all(0..500).await;

    // The old quorum runs by itself for a while, and meets the survivor then.
    cluster[0].kill();
    cluster.start(&[1, 2]).await;
    cluster.client_at(1).create("of the old quorum", Props::default()).await.put("k", "v").await;
    cluster[0].spawn();
    for fenced in [1, 2] {
        eventually!(cluster[fenced].exit().is_some());
        assert!(cluster[fenced].log().contains("recovered without this member"));
    }
    cluster.start_all().await;
    await_three_voters(&cluster.client_at(1)).await;
    let bucket = bucket.via(cluster.client_at(2));
    assert_eq!(bucket.agreeing(500..1000, ReplicaState::Live).await, 500);
    eventually_eq!(bucket.agreeing(0..500, ReplicaState::Absent).await, 500);
    cluster.ebb("type list").await.ok().lines().for_each(|line| assert!(!line.contains("old")));
}

#[tokio::test]
async fn members_that_never_return_can_be_evicted() {
    let (mut cluster, bucket) = loaded().await;
    cluster.kill_all();
    cluster.ebb(&format!("{RECOVER} --yes")).await.ok();
    cluster.start(&[0]).await;
    let bucket = bucket.via(cluster.client_at(0));
    bucket.client.await_done(&bucket.client.change_members(&[], &["n2", "n3"], None).await).await;
    assert_eq!(
        (bucket.readable(0..1000).await, bucket.client.status().await.blockers),
        (1000, vec![])
    );
    cluster.ebb("backup create backup --wait").await.ok();
}
