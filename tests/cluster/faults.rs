//! A short run of the fault harness, and what it has found.

use std::time::Duration;

use ebb_tests::*;
use kv_core::cluster::member::{Member, Role};
use kv_core::control::{Command, Proposal};
use proto::Wire;
use proto::internal::ControlRequest;
use proto::internal::control_client::ControlClient;
use proto::internal::control_request::Kind;
use proto::v1::{Props, ReplicaState};

use crate::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_short_seed_finds_no_violation() {
    let dir = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("faults");
    let seen =
        ebb_tests::faults::Trial { seed: 1, length: Duration::from_secs(60), dir: dir.clone() }
            .run_on_processes()
            .await
            .unwrap_or_else(|violation| panic!("{violation}; see {}", dir.display()));
    assert!(seen.faults.len() > 5 && seen.reaped > 0, "{seen:?}");
}

#[tokio::test]
async fn a_corrupt_store_of_any_kind_is_replaced() {
    let mut cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    bucket.load_with(0..2000, |_, put| on_all_replicas(put)).await;
    for store in ["vnode", "aae", "control"] {
        // Opening a store moves what its write-ahead log holds into tables.
        cluster[2].kill();
        cluster.start_all().await;
        cluster[2].kill();
        assert!(cluster[2].corrupt(store, "sst") > 0);
        let seen = cluster[2].log().len();
        cluster[2].spawn();
        eventually!({
            if cluster[2].exit().is_some() {
                cluster[2].spawn();
            }
            cluster[2].log()[seen..].contains("cannot be used")
        });
        cluster.await_views().await;
        eventually_eq!(bucket.agreeing(0..2000, ReplicaState::Live).await, 2000);
    }
    cluster.kill(&[0]).await;
    assert_eq!(cluster.client().create("after", Props::default()).await.keys().await.len(), 0);
    assert_eq!(bucket.via(cluster.client()).census().await, [2000, 0, 0]);
}

#[tokio::test]
async fn a_power_cut_takes_only_what_was_written_without_sync() {
    let mut cluster = Cluster::of(1).stopped();
    cluster[0].set("testing.power_cuts", "true");
    cluster.start_all().await;
    let synced = cluster.client().create("synced", Props::default()).await;
    let hasty =
        cluster.client().create("hasty", Props { sync: Some(false), ..Props::default() }).await;
    let mut written = 0;
    // The store's heartbeat may fsync just before the cut.
    eventually!({
        synced.via(cluster.client()).load(written..written + 1).await;
        hasty.via(cluster.client()).load(written..written + 1).await;
        written += 1;
        cluster[0].kill();
        cluster.start_all().await;
        assert_eq!(synced.via(cluster.client()).keys().await.len(), written);
        hasty.via(cluster.client()).keys().await.len() < written
    });
}

#[tokio::test]
async fn a_node_whose_disk_runs_full_stops_and_loses_nothing() {
    let mut cluster = Cluster::of(3).stopped();
    let disk = SmallDisk::under(&mut cluster[2], 64);
    cluster.start_all().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    bucket.load_with(0..100, |_, put| on_all_replicas(put)).await;
    disk.fill();
    eventually_eq!(cluster[2].exit().map(|status| status.code()), Some(Some(1)));
    assert!(cluster[2].log().contains("No space left"));
    cluster.await_views().await;
    bucket.load(100..200).await;
    disk.free();
    cluster.start_all().await;
    eventually_eq!(bucket.agreeing(0..200, ReplicaState::Live).await, 200);
}

#[tokio::test]
async fn a_damaged_raft_log_is_not_taken_for_a_shorter_one() {
    let mut cluster = Cluster::of(1).start().await;
    cluster.client().create("t", Props::default()).await;
    cluster[0].kill();
    assert!(cluster[0].corrupt("control", "log") > 0);
    cluster[0].spawn();
    eventually!(cluster[0].log().contains("the control store cannot be used"));
    assert!(!cluster[0].is_ready().await);
}

#[tokio::test]
async fn a_registration_that_is_committed_late_does_not_cost_a_member_its_seat() {
    let cluster = Cluster::of(3).start().await;
    let joins = || cluster[2].log().matches("joined the cluster").count();
    let before = joins();
    // What a node says of itself while its corrupt control store is not replaced yet.
    let member = Member {
        address: cluster[2].cluster.clone(),
        zone: String::new(),
        roles: [Role::Vnode, Role::Control].into(),
        version: String::new(),
        raft_id: None,
        aae_of: None,
        audit_retention: None,
        erase_within: None,
        backups: None,
        protocol: cluster.client().status().await.members[2].protocol,
    };
    let command = Command::Register { name: "n3".into(), member };
    let kind = Some(Kind::Propose(Proposal { id: 1, command, asked: None }.to_wire()));
    let channel = kv_rpc::endpoint(&cluster[0].cluster).unwrap().connect_lazy();
    let request = ControlRequest { kind, ..ControlRequest::default() };
    ControlClient::new(channel).ask(request).await.unwrap();

    eventually!(joins() > before);
    eventually!(cluster.client().status().await.members.iter().all(|member| member.voter));
}

#[tokio::test]
async fn the_proxy_cuts_only_the_link_that_it_is_told_to() {
    let mut cluster = Cluster::of(3).stopped();
    let proxy = ebb_tests::Proxy::within(&mut cluster, 3).await;
    (0..3).for_each(|node| proxy.spawn(&mut cluster, node));
    let down_at = async |node: usize| cluster[node].metric("ebb_members_down").await as u64;
    eventually!(
        cluster.client().cluster().get_status(proto::v1::GetStatusRequest::default()).await.is_ok()
    );
    eventually_eq!(cluster.client().ready_members().await.len(), 3);
    proxy.set_between(0, 1, ebb_tests::LinkState::Cut);
    eventually_eq!([down_at(0).await, down_at(2).await], [1, 0]);
}
