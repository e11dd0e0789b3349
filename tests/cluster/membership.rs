//! Growing, shrinking, evicting and restarting a cluster that is in use.

use std::cell::Cell;
use std::time::Duration;

use ebb_tests::*;
use proto::v1::{self, DeleteMode, JobState, Props, ReplicaState};

use crate::*;

/// Tries one gateway after another, as a client with several addresses does.
async fn retried<T>(
    gateways: &[Bucket],
    call: impl AsyncFn(&Bucket) -> Result<T, tonic::Status>,
) -> T {
    let mut causes = Vec::new();
    for gateway in gateways.iter().cycle().take(2 * gateways.len()) {
        match call(gateway).await {
            Ok(answer) => return answer,
            Err(status) => causes.push(status.message().to_owned()),
        }
    }
    panic!("every gateway failed twice: {causes:#?}");
}

/// Writes new keys from `first` on until told to stop, deleting every other one and reading each
/// back. Returns where it got to.
async fn churn(gateways: &[Bucket], first: usize, stop: &Cell<bool>) -> usize {
    let mut number = first;
    while !stop.get() || number % 2 == 1 {
        let name = &key(number);
        retried(gateways, async |at| {
            at.try_put(name, "v", |put| put.pw = Some("quorum".to_owned())).await
        })
        .await;
        if number % 2 == 1 {
            let delete = |at: &Bucket| v1::DeleteRequest {
                pw: Some("quorum".to_owned()),
                ..at.delete_request(name)
            };
            retried(gateways, async |at| at.client.key_value().delete(delete(at)).await).await;
        }
        let got = retried(gateways, async |at| {
            at.try_get(name, |get| get.pr = Some("quorum".to_owned())).await
        })
        .await;
        assert_eq!(got.found, number.is_multiple_of(2), "{name}");
        number += 1;
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    number
}

async fn await_progress(client: &Client, job: &str) {
    eventually!(client.job(job).await.changed > 0);
}

#[tokio::test]
async fn growing_and_shrinking_under_load_keeps_every_promise() {
    const KEYS: usize = 4000;
    let mut cluster = Cluster::of(3).start().await;
    let client = cluster.client();
    let bucket = client.create("t", deleting(DeleteMode::Immediate)).await;
    let dated = client.create("dated", Ttl::Backend.of(HOUR)).await;
    let brief = client.create("brief", Ttl::Sweeper.of(8)).await;
    bucket
        .load_with(0..KEYS, |number, put| {
            put.indexes = vec![entry("parity", ebb_tests::number(number as i64 % 2))]
        })
        .await;
    let marker: [u8; 32] = rand::random();
    let date = |number, put: &mut v1::PutRequest| {
        aged(put, number as i64);
        put.value = marker.to_vec().into();
    };
    dated.load_with(0..500, date).await;
    let deadlines = async || {
        Vec::from_iter(dated.get_all(0..500).await.iter().map(|got| got.siblings[0].expires_at))
    };
    let (before, stop, gateways) = (
        deadlines().await,
        Cell::new(false),
        [0, 1, 2].map(|node| bucket.via(cluster.client_at(node))),
    );

    let changes = async {
        cluster.join(&["n4", "n5"]).await;
        let plan = client.plan(&[], &[]).await.unwrap();
        assert_eq!(
            (&plan.joining[..], plan.replicas_moving),
            (&["n4".to_owned(), "n5".to_owned()][..], 76)
        );
        assert!(
            plan.shares.iter().all(|share| (38..=39).contains(&share.replicas_after)),
            "{plan:?}"
        );
        let grow = client.commit(&plan, Some(600)).await.unwrap();
        assert_eq!(client.commit(&plan, None).await.unwrap(), grow);
        brief.load(0..500).await;
        await_progress(&client, &grow).await;
        cluster.kill(&[3]).await;
        client.await_blocked(&grow, "n4").await;
        assert_eq!(bucket.query("parity", |query| query.equals = number(0)).await.len(), KEYS / 2);
        bucket.delete_all(0..KEYS / 4).await;
        cluster.start_all().await;
        client.await_done(&grow).await;
        assert!(client.member("n5").await.partitions >= 12);
        eventually!(cluster.metric("ebb_reaped_total").await >= KEYS as u64 / 4);

        let shrink = client.change_members(&["n4", "n5"], &[], Some(1500)).await;
        brief.load(500..1000).await;
        await_progress(&client, &shrink).await;
        cluster.kill(&[1]).await;
        bucket.delete_all(KEYS / 4..KEYS / 2).await;
        cluster.start(&[1]).await;
        client.await_done(&shrink).await;
        stop.set(true);
    };
    let (end, ()) = tokio::join!(churn(&gateways, KEYS, &stop), changes);

    for left in [3, 4] {
        eventually!(!cluster[left].is_ready().await);
        assert!(!cluster[left].has_on_disk(&marker));
        cluster[left].kill();
    }
    cluster.await_views().await;
    assert_eq!(client.status().await.members.len(), 3);
    assert_eq!(deadlines().await, before);
    let live = KEYS / 2 + (end - KEYS) / 2;
    eventually_eq!((bucket.census().await, brief.census().await), ([live as u64, 0, 0], [0; 3]));
    assert_eq!(bucket.agreeing(0..KEYS / 2, ReplicaState::Absent).await, KEYS / 2);
    assert_eq!(bucket.agreeing(KEYS / 2..KEYS, ReplicaState::Live).await, KEYS / 2);
    assert_eq!(bucket.query("parity", |query| query.equals = number(0)).await.len(), KEYS / 4);
    for (number, got) in (KEYS..).zip(bucket.get_all(KEYS..end).await) {
        assert_eq!(got.found, number % 2 == 0, "{number}");
    }
}

#[tokio::test]
async fn a_rolling_restart_fails_no_request() {
    let mut cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    let (stop, gateways) =
        (Cell::new(false), [0, 1, 2].map(|node| bucket.via(cluster.client_at(node))));
    let restarts = async {
        for node in 0..3 {
            let (witness, next) =
                (cluster.client_at((node + 1) % 3), format!("n{}", (node + 2) % 3 + 1));
            eventually!(witness.is_safe_to_stop(&cluster[node].name).await);
            assert!(cluster[node].terminate().await.success());
            eventually!(!witness.is_safe_to_stop(&next).await);
            cluster.start_all().await;
        }
        stop.set(true);
    };
    let (end, ()) = tokio::join!(churn(&gateways, 0, &stop), restarts);
    assert_eq!(bucket.readable(0..end).await, end / 2);
}

#[tokio::test]
async fn one_node_grows_to_three_and_is_then_replaced() {
    let mut cluster =
        Cluster::of(1).set("cluster.ring_size", "8").without_exchanges().start().await;
    let bucket = cluster.client().create("t", deleting(DeleteMode::Immediate)).await;
    let single =
        cluster.client().create("single", Props { n_val: Some(1), ..Ttl::Backend.of(HOUR) }).await;
    bucket.load(0..1000).await;
    single.load(0..200).await;
    for name in ["n2", "n3"] {
        cluster.join(&[name]).await;
        let plan = cluster.ebb("cluster plan --output json").await.json();
        cluster
            .ebb(&format!(
                "cluster commit {} --rate-limit 1000 --wait",
                plan["plan_id"].as_str().unwrap()
            ))
            .await
            .ok();
        assert_eq!((bucket.readable(0..1000).await, single.readable(0..200).await), (1000, 200));
    }
    assert_eq!(bucket.agreeing(0..1000, ReplicaState::Live).await, 1000);

    // Every key is deleted, and a deadline is moved, while the first node hands over.
    cluster.join(&["n4"]).await;
    let (bucket, single) = (bucket.via(cluster.client_at(1)), single.via(cluster.client_at(1)));
    // Slow enough to outlast the elections that follow when the leader gives up its vote.
    let replace = bucket.client.change_members(&["n1"], &[], Some(80)).await;
    await_progress(&bucket.client, &replace).await;
    let pause = v1::PauseJobRequest { job_id: replace.clone() };
    bucket.client.jobs().pause_job(pause).await.unwrap();
    bucket.delete_all(0..1000).await;
    let mut deadlines = Vec::new();
    for number in 0..200 {
        deadlines.push(single.touch(&key(number)).await.expires_at);
    }
    bucket
        .client
        .jobs()
        .resume_job(v1::ResumeJobRequest { job_id: replace.clone() })
        .await
        .unwrap();
    bucket.client.await_done(&replace).await;
    cluster[0].kill();
    eventually_eq!(bucket.agreeing(0..1000, ReplicaState::Absent).await, 1000);
    assert_eq!(
        Vec::from_iter(single.get_all(0..200).await.iter().map(|got| got.siblings[0].expires_at)),
        deadlines
    );
    eventually_eq!(
        bucket.client.status().await.members.iter().filter(|member| member.voter).count(),
        3
    );
    eventually_eq!(bucket.client.status().await.blockers, Vec::<proto::v1::Blocker>::new());
}

#[tokio::test]
async fn an_evicted_node_stops_holding_reaping_up_and_returns_empty() {
    let mut cluster = Cluster::of(4).without_exchanges().start().await;
    let client = cluster.client();
    let bucket = client.create("t", deleting(DeleteMode::Immediate)).await;
    bucket.load_with(0..400, |_, put| on_all_replicas(put)).await;
    assert_eq!(reason(client.plan(&[], &["n2"]).await), "INVALID_ARGUMENT");
    cluster.kill(&[1]).await;
    bucket.delete_all(0..200).await;
    bucket.load(400..600).await;
    eventually!(client.is_blocked_by("n2", "down").await);

    client.await_done(&client.change_members(&[], &["n2"], None).await).await;
    eventually_eq!(bucket.agreeing(0..200, ReplicaState::Absent).await, 200);
    assert_eq!(bucket.agreeing(200..600, ReplicaState::Live).await, 400);

    cluster.start_all().await;
    assert!(cluster[1].log().contains("setting it aside"));
    client.await_done(&client.change_members(&[], &[], None).await).await;
    assert_eq!(bucket.agreeing(0..200, ReplicaState::Absent).await, 200);
    assert_eq!(bucket.agreeing(200..600, ReplicaState::Live).await, 400);
    assert!(!cluster[1].dir.join("vnode.aside").exists());
}

#[tokio::test]
async fn a_node_that_is_restarted_after_leaving_joins_again_and_can_be_evicted() {
    let mut cluster = Cluster::of(4).start().await;
    let client = cluster.client();
    let bucket = client.create("t", deleting(DeleteMode::Immediate)).await;
    bucket.load(0..100).await;
    client.await_done(&client.change_members(&["n4"], &[], None).await).await;
    eventually!(cluster[3].log().contains("no longer a member"));
    cluster[3].kill();
    cluster.start_all().await;
    eventually!(client.ready_members().await.contains(&"n4".to_owned()));
    assert_eq!(client.member("n4").await.partitions, 0);

    cluster.kill(&[3]).await;
    bucket.delete_all(0..50).await;
    eventually!(client.is_blocked_by("n4", "down").await);
    client.await_done(&client.change_members(&[], &["n4"], None).await).await;
    eventually_eq!(bucket.agreeing(0..50, ReplicaState::Absent).await, 50);
    assert_eq!(bucket.agreeing(50..100, ReplicaState::Live).await, 50);
}

#[tokio::test]
async fn a_node_that_is_evicted_while_cut_off_brings_nothing_back() {
    let cluster = Cluster::of(4).start().await;
    let client = cluster.client();
    let bucket = client.create("t", deleting(DeleteMode::Immediate)).await;
    bucket.load_with(0..200, |_, put| on_all_replicas(put)).await;
    cluster[3].pause();
    eventually!(!client.member("n4").await.up);
    client.await_done(&client.change_members(&[], &["n4"], None).await).await;
    bucket.client.await_done(&bucket.erase(|_, _| {}).await).await;
    eventually_eq!(bucket.agreeing(0..200, ReplicaState::Absent).await, 200);

    // These wait in its socket, and are served by its old view as it wakes.
    let ghost = bucket.via(cluster.client_at(3));
    let writes = futures::future::join_all(
        (0..200).map(async |number| ghost.try_put(&key(number), "new", |_| {}).await),
    );
    tokio::join!(writes, async { cluster[3].resume() });
    eventually!(cluster[3].log().contains("no longer a member"));
    let old = bucket
        .get_all(0..200)
        .await
        .into_iter()
        .flat_map(|got| values(&got.siblings))
        .find(|value| value != "new");
    assert_eq!(old, None);
}

#[tokio::test]
async fn a_joining_node_that_dies_is_evicted_by_another_plan() {
    let mut cluster = Cluster::of(3).start().await;
    let client = cluster.client();
    let bucket = client.create("t", Props::default()).await;
    bucket.load(0..1000).await;
    assert_eq!(client.plan(&[], &[]).await.unwrap().plan_id, "");
    assert_eq!(reason(client.plan(&["nobody"], &[]).await), "UNKNOWN_MEMBER");
    assert_eq!(reason(client.plan(&["n1", "n2", "n3"], &[]).await), "INVALID_ARGUMENT");
    assert_eq!(
        reason(
            client
                .commit(&v1::PlanResponse { plan_id: "x".to_owned(), ..Default::default() }, None)
                .await
        ),
        "INVALID_ARGUMENT"
    );
    let outdated = client.plan(&["n3"], &[]).await.unwrap();
    assert!(outdated.warnings[0].contains("only 2"));
    cluster.join(&["n4", "n5"]).await;
    assert_eq!(reason(client.commit(&outdated, None).await), "CONFLICT");

    let first = client.change_members(&[], &[], Some(100)).await;
    await_progress(&client, &first).await;
    cluster.kill(&[4]).await;
    client.await_done(&client.change_members(&[], &["n5"], None).await).await;
    assert_eq!(client.job(&first).await.state(), JobState::Cancelled);
    assert_eq!((client.member("n4").await.partitions, bucket.census().await), (16, [1000, 0, 0]));
    assert_eq!(bucket.agreeing(0..1000, ReplicaState::Live).await, 1000);
}

#[tokio::test]
async fn peers_converge_while_both_change_their_members() {
    let start = |nodes| Cluster::of(nodes).set("cluster.ring_size", "8").start();
    let (mut x, mut y) = tokio::join!(start(1), start(3));
    x.client().add_peer("y", y.addresses()).await;
    let here = x.client().create("t", deleting(DeleteMode::Immediate)).await;
    here.load(0..500).await;
    let there = here.via(y.client());
    eventually!(there.try_get(&key(499), |_| {}).await.is_ok_and(|got| got.found));

    // The only store that logged these changes leaves before the peer has them.
    here.client.pause_peer("y", true).await;
    here.load(500..1000).await;
    here.delete_all(0..250).await;
    x.join(&["n2"]).await;
    let here = here.via(x.client_at(1));
    here.client.await_done(&here.client.change_members(&["n1"], &[], None).await).await;
    x[0].kill();

    y.join(&["n4"]).await;
    let grow = there.client.change_members(&[], &[], Some(100)).await;
    y.kill(&[2]).await;
    here.client.pause_peer("y", false).await;
    let reap = here.reap().await;
    here.client.await_blocked(&reap, "y").await;
    y.start_all().await;
    there.client.await_done(&grow).await;
    here.client.await_done(&reap).await;
    eventually_eq!((here.census().await, there.census().await), ([750, 0, 0], [750, 0, 0]));
    assert_eq!(here.client.full_sync("y").await, (0, 0));
}

#[tokio::test]
async fn a_member_without_data_is_forgotten_when_it_stops() {
    let mut cluster = Cluster::of(1).member("front", &[("node.roles", "gateway")]).start().await;
    assert_eq!(reason(cluster.client().plan(&["front"], &[]).await), "INVALID_ARGUMENT");
    assert!(cluster[1].terminate().await.success());
    let status = cluster.client().status().await;
    assert_eq!((status.members.len(), status.blockers), (1, Vec::new()));
    cluster.start_all().await;
    cluster.kill(&[1]).await;
    let dropped = cluster.client().bucket("", "b").drop_with(|_| {}).await;
    cluster.client().await_done(&dropped.job_id).await;
}

#[tokio::test]
async fn a_cancelled_transfer_keeps_the_ring_and_leaves_no_copy_behind() {
    let mut cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    bucket.load_with(0..1000, |_, put| put.value = tag(1).into()).await;
    let shares = async || {
        let members = bucket.client.status().await.members.into_iter();
        Vec::from_iter(members.map(|it| (it.name, it.partitions, it.leaving)))
    };
    let before = shares().await;
    cluster.join(&["n4"]).await;
    let transfer = bucket.client.change_members(&["n3"], &[], Some(40)).await;
    await_progress(&bucket.client, &transfer).await;
    eventually!(cluster[3].has_on_disk(tag(1).as_bytes()));

    assert!(cluster.ebb(&format!("job cancel {transfer}")).await.ok().contains("cancelled"));
    let cancelled = cluster.ebb(&format!("job cancel {transfer} --output json")).await.json();
    let back = bucket.client.await_done(cancelled["undone_by_job_id"].as_str().unwrap()).await;
    assert_eq!(back.reason, format!("takes back job {transfer}"));
    cluster[3].kill();
    eventually_eq!(shares().await, before);
    assert_eq!(traces([&cluster[3]], &tag(1)), NO_FILE);
    assert_eq!(bucket.agreeing(0..1000, ReplicaState::Live).await, 1000);
}

#[tokio::test]
async fn the_old_owners_go_through_a_copy_together() {
    const KEYS: usize = 2000;
    let mut cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    bucket.load_with(0..KEYS, |_, put| on_all_replicas(put)).await;
    cluster.join(&["n4"]).await;
    let transfer = bucket.client.change_members(&[], &[], Some(300)).await;
    eventually!(bucket.client.job(&transfer).await.changed >= 300);
    // All three hold each record that moves, and only the first to offer it finds it lacking.
    let job = bucket.client.job(&transfer).await;
    assert!(job.examined >= 2 * job.changed, "{job:?}");
    bucket.client.await_done(&transfer).await;
    assert_eq!(bucket.agreeing(0..KEYS, ReplicaState::Live).await, KEYS);
}
