//! Starting and stopping a node.

use std::process::Command;

use ebb_tests::*;
use serde_json::json;

#[tokio::test]
async fn a_node_serves_health_and_metrics_and_stops_cleanly() {
    let mut cluster = Cluster::of(2).set("log.format", "json").stopped();
    cluster[0].spawn();
    eventually_eq!(cluster[0].http_get("/livez").await.map(|(status, _)| status), Some(200));
    let health = async |cluster: &Cluster| {
        cluster.grpcurl("grpc.health.v1.Health/Check", json!({})).await.json()["status"].clone()
    };
    assert_eq!(
        (health(&cluster).await, cluster[0].is_ready().await),
        (json!("NOT_SERVING"), false)
    );
    for name in ["ebb_repairs_total", "ebb_erased_total", "ebb_reaped_total"] {
        assert_eq!(cluster[0].metric(name).await, 0.0);
    }
    assert_eq!(reason(cluster.client().bucket("", "b").try_get("k", |_| {}).await), "NOT_READY");

    cluster.start_all().await;
    eventually_eq!(health(&cluster).await, json!("SERVING"));
    let bucket = cluster.client().bucket("", "b");
    bucket.load(0..100).await;
    // A call that would never end does not hold the shutdown up.
    let job_id = bucket.erase(|erase, _| erase.rate_limit = Some(1)).await;
    let mut jobs = cluster.client().jobs();
    let (waited, exit) = tokio::join!(
        jobs.wait_job(proto::v1::WaitJobRequest { job_id, timeout: None }),
        cluster[0].terminate()
    );
    assert!(waited.is_err() && exit.success());
    let last: serde_json::Value =
        serde_json::from_str(cluster[0].log().lines().last().unwrap()).unwrap();
    assert_eq!((&last["level"], &last["message"]), (&json!("INFO"), &json!("stopped")));
}

#[tokio::test]
async fn a_node_that_cannot_start_says_why_and_changes_nothing() {
    let mut cluster = Cluster::of(1).start().await;
    let (running, other) = (&cluster[0], Process::new(cluster.dir(), "n1-other"));
    let serve = async |edit: &dyn Fn(&mut Command)| {
        let mut command = Command::new(binary());
        command.args(["serve", "--stop-with-stdin"]).env("EBB_PORT", "tcp://set.by.kubernetes");
        command
            .env("EBB_NODE__LISTEN", &other.public)
            .env("EBB_NODE__CLUSTER_LISTEN", &other.cluster);
        command.env("EBB_NODE__HTTP_LISTEN", &other.http).env("EBB_NODE__DATA_DIR", &other.dir);
        edit(&mut command);
        Output::of(command, b"").await
    };
    let config = cluster.dir().join("typo.toml");
    std::fs::write(&config, "[aae]\nexchange_intervall = \"1s\"\n").unwrap();
    serve(&|serve| _ = serve.arg("--config").arg(&config)).await.fails(2, "exchange_intervall");
    serve(&|serve| _ = serve.env("EBB_AAE__ENABLE", "false")).await.fails(2, "enable");
    serve(&|serve| _ = serve.env("EBB_STORAGE__MEMORY", "lots")).await.fails(2, "storage.memory");
    serve(&|serve| _ = serve.env("EBB_CLUSTER__RING_SIZE", "100")).await.fails(2, "power of two");
    serve(&|serve| _ = serve.args(["--roles", "vnode,janitor"])).await.fails(2, "janitor");
    serve(&|serve| _ = serve.args(["--initial-members", "n1"])).await.fails(2, "NAME=HOST:PORT");
    serve(&|serve| _ = serve.args(["--listen", &running.public])).await.fails(1, "in use");
    assert!(!other.dir.exists());
    serve(&|serve| _ = serve.arg("--data-dir").arg(&running.dir))
        .await
        .fails(1, "in use by another process");

    std::fs::create_dir(&other.dir).unwrap();
    std::fs::write(other.dir.join("notes.txt"), "mine").unwrap();
    serve(&|_| {}).await.fails(1, "unknown format");
    std::fs::write(other.dir.join("ebb.json"), r#"{"format": 99}"#).unwrap();
    serve(&|_| {}).await.fails(1, "format 99");
    assert_eq!(std::fs::read_dir(&other.dir).unwrap().count(), 2);

    cluster[0].kill();
    cluster[0].name = "n2".to_owned();
    Output::of(cluster[0].command(), b"").await.fails(1, "belongs to the member n1");
}

#[tokio::test]
async fn a_node_that_is_not_an_initial_member_joins_through_them() {
    let mut cluster = Cluster::of(1).start().await;
    let mut joiner = Process::new(cluster.dir(), "late");
    joiner.settings = cluster[0].settings.clone();
    cluster.nodes.push(joiner);
    cluster.start_all().await;
    cluster.client_at(1).bucket("", "b").put("k", "v").await;
    assert_eq!(cluster.client().bucket("", "b").values("k").await, ["v"]);
    assert_eq!(cluster.client().member("late").await.partitions, 0);

    // A node of another cluster is kept out, whatever its flags say.
    let mut foreign = Cluster::of(1).start().await;
    foreign[0].kill();
    foreign[0].set("cluster.initial_members", &format!("late={}", cluster[1].cluster));
    foreign[0].spawn();
    eventually!(foreign[0].log().contains("belongs to cluster"));
    assert_eq!(cluster.client().member("n1").await.address, cluster[0].cluster);
}

#[tokio::test]
async fn a_node_is_not_ready_before_the_others_have_reached_it() {
    let builder = Cluster::of(2).member("front", &[("node.roles", "gateway")]);
    let (mut cluster, proxy) = crate::with_proxy(builder).await;
    cluster.kill(&[2]).await;
    proxy.set_between(0, 2, LinkState::Cut);
    proxy.spawn(&mut cluster, 2);
    let says = async |cluster: &Cluster, why| {
        cluster[2].http_get("/readyz").await.is_some_and(|(_, body)| body.contains(why))
    };
    eventually!(says(&cluster, "have not reached it").await);
    proxy.set(LinkState::default());
    eventually!(cluster[2].is_ready().await);
}

#[tokio::test]
async fn a_node_whose_log_cannot_be_written_serves_and_stops() {
    let cluster = Cluster::of(1).stopped();
    let (reader, log) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = tokio::process::Command::from(cluster[0].command());
    command.arg("--stop-with-stdin").stdin(std::process::Stdio::piped()).stderr(log);
    let mut node = command.kill_on_drop(true).spawn().unwrap();
    eventually!(cluster[0].http_get("/readyz").await.is_some_and(|(status, _)| status == 200));
    drop(node.stdin.take());
    eventually!(node.try_wait().unwrap().is_some_and(|status| status.success()));
}
