//! A cluster of format 1, with a peer, is upgraded. `fixtures/make-cluster.sh` made it.

use base64::Engine;
use ebb_tests::*;
use kv_rpc::{Channel, Listener, Network, Protocol, Tcp};
use proto::v1::{self, JobState, ReplicaState};
use tokio::task::JoinSet;

use crate::*;

/// Moves a node to its directory and its addresses in the fixture.
fn place(node: &mut Process, host: usize, fixture: &std::path::Path) {
    [node.public, node.cluster, node.http] =
        [7700, 7701, 7702].map(|port| format!("127.0.13.{host}:{port}"));
    node.dir = fixture.join(&node.name);
}

/// Answers as the earlier release does, which knows no call of the present protocol.
async fn earlier_release_at(address: &str) -> JoinSet<()> {
    let socket = tokio::net::TcpListener::bind(address).await.unwrap();
    let mut listener = Listener::new(Box::new(socket), None, Protocol::Grpc, 64);
    JoinSet::from_iter([async move {
        let (routes, never) = (tonic::service::Routes::default(), Default::default());
        Tcp.serve(&mut listener, Channel::to(routes), &never).await.unwrap();
    }])
}

async fn fingerprint(node: &Process) -> String {
    let mut sums = std::process::Command::new("sh");
    sums.args(["-c", "find . -type f | sort | xargs sha256sum"]).current_dir(&node.dir);
    Output::of(sums, b"").await.ok()
}

fn is_upgraded(node: &Process) -> bool {
    std::fs::read_to_string(node.dir.join("ebb.json")).unwrap().contains("\"format\":2")
}

/// What both the cluster and its backup hold.
pub async fn check_records(client: &Client) {
    let records = client.bucket("records", "b");
    assert_eq!(records.values("siblings").await, ["one", "two"]);
    assert_eq!(
        records.get("dated").await.siblings[0].last_modified.unwrap().seconds,
        1_577_836_800
    );
    assert_eq!(records.query("colour", |query| query.equals = text("red")).await, ["dated"]);
    assert_eq!(records.states("deleted").await, [ReplicaState::Tombstone; 3]);
    assert_eq!(records.census().await, [2, 0, 1]);
    assert_eq!(records.sibling("dropped").keys().await, ["after"]);
    assert_eq!(records.sibling("cut").keys().await, ["young"]);
}

#[tokio::test]
async fn a_cluster_and_its_peer_are_upgraded_with_nothing_lost() {
    let (mut east, mut west) =
        (Cluster::of(4).stopped(), Cluster::of(0).member("west", &[]).stopped());
    let fixture = east.dir().to_owned();
    unpack("format-1-cluster", &fixture).await;
    for (host, node) in (1..).zip(east.nodes.iter_mut().chain(&mut west.nodes)) {
        place(node, host, &fixture);
    }
    for cluster in [&mut east, &mut west] {
        let members = Vec::from_iter(
            cluster.nodes.iter().map(|node| format!("{}={}", node.name, node.cluster)),
        );
        cluster
            .nodes
            .iter_mut()
            .for_each(|node| node.set("cluster.initial_members", &members.join(",")));
    }

    // A rolling update that was begun by habit can be taken back.
    let (mut old_member, before) =
        (earlier_release_at(&east[1].cluster).await, fingerprint(&east[0]).await);
    east[0].spawn();
    let says = |(status, why): (u16, String)| {
        status == 503 && why.contains("earlier release of Ebb runs at n2")
    };
    eventually!(east[0].http_get("/readyz").await.is_some_and(says));
    assert_eq!(east[0].http_get("/livez").await.unwrap().0, 200);
    let blockers = east.client().status().await.blockers;
    assert!(
        matches!(&*blockers, [only] if only.reason.contains("has changed nothing on its disk"))
    );
    east.ebb("get b k").await.fails(4, "stop every member");
    assert!(east[0].terminate().await.success());
    assert_eq!(fingerprint(&east[0]).await, before);
    old_member.shutdown().await;

    // Every member is killed at each stage of its first start.
    let mut old_peer = earlier_release_at(&west[0].cluster).await;
    let stages: [fn(&Process) -> bool; 2] =
        [is_upgraded, |node| node.log().contains("joined the cluster")];
    for has_reached in stages {
        east.nodes.iter_mut().for_each(Process::spawn);
        eventually!(east.nodes.iter().any(has_reached));
        east.kill_all();
    }
    east.start(&[0, 1, 2]).await;
    east.kill_all();
    east.start_all().await;

    let client = east.client();
    check_records(&client).await;
    for (bucket_type, bucket) in [("records", "hinted"), ("sessions", "missed")] {
        eventually_eq!(
            client.bucket(bucket_type, bucket).agreeing(0..20, ReplicaState::Live).await,
            20
        );
    }
    let records = client.bucket("records", "b");
    let context = std::fs::read_to_string(fixture.join("context")).unwrap();
    let context = base64::engine::general_purpose::STANDARD.decode(context.trim()).unwrap();
    assert!(records.touch("siblings").await.found);
    records.put_over("siblings", "three", &context.into()).await;
    assert_eq!(records.values("siblings").await, ["three", "two"]);

    assert!(client.status().await.peers[0].paused);
    client.pause_peer("west", false).await;
    eventually!(client.is_blocked_by("west", "earlier release").await);
    old_peer.shutdown().await;
    west.start_all().await;

    let jobs =
        client.jobs().list_jobs(v1::ListJobsRequest::default()).await.unwrap().into_inner().jobs;
    let job = |reason: &str| jobs.iter().find(|job| job.reason == reason).unwrap();
    assert_eq!((job("purge").state(), job("purge").purged.len()), (JobState::Done, 5));
    let receipt = east.ebb(&format!("job receipt {}", job("purge").job_id)).await.json();
    assert_eq!(receipt["receipt"]["holders"].as_array().unwrap().len(), 5);
    assert_eq!(job("paused").state(), JobState::Paused);
    east.ebb(&format!("job resume {}", job("paused").job_id)).await.ok();
    client.await_done(&job("paused").job_id).await;

    let there = records.via(west.client());
    eventually_eq!(there.values("siblings").await, ["three", "two"]);
    eventually_eq!(there.sibling("hinted").readable(0..20).await, 20);
    let missed = west.client().bucket("sessions", "missed");
    eventually_eq!(missed.readable(0..20).await, 20);
    assert_eq!(
        (
            records.sibling("erasing").readable(0..20).await,
            there.sibling("erasing").readable(0..20).await
        ),
        (0, 0)
    );
    assert_eq!(reason(missed.try_put("k", "v", |_| {}).await), "READ_ONLY_TYPE");
    there.put("from-west", "v").await;
    eventually!(records.get("from-west").await.found);
    eventually!(client.status().await.blockers.is_empty());
}

#[tokio::test]
async fn no_fold_trusts_a_replica_that_missed_writes_before_there_were_notes() {
    let mut cluster = Cluster::of(3).without_exchanges().start().await;
    let bucket = cluster.client().create("t", deleting(v1::DeleteMode::Keep)).await;
    bucket.load_with(0..90, |_, put| on_all_replicas(put)).await;
    cluster.kill(&[2]).await;
    bucket.load(90..3090).await;
    bucket.delete_all(0..90).await;
    cluster.lose_notes().await;
    cluster.nodes.iter().for_each(|node| node.lose("default", Some("noted_from")));
    cluster.start_all().await;
    eventually!(match bucket.try_erase(v1::ChangeMethod::Count, |_, _| {}).await {
        Ok(counted) => {
            assert_eq!(counted.count, 3000);
            true
        }
        refused => reason(refused) != "COVERAGE_INCOMPLETE",
    });
    assert_eq!(bucket.census().await, [3000, 0, 90]);
    eventually_eq!(bucket.agreeing(0..90, ReplicaState::Tombstone).await, 90);
}
