//! The Python client, installed outside the checkout.

use std::process::Stdio;

use ebb_tests::*;
use kv_core::Reason;
use proto::v1::Props;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::*;

async fn passes(module: &str, least_tests: usize) {
    let cluster = Cluster::of(3).start().await;
    let mut tests = Python::install(cluster.dir()).await.command(&["-m", "unittest", module]);
    let reasons = Vec::from_iter(Reason::ALL.iter().map(|reason| reason.name())).join(" ");
    tests.env("EBB_ENDPOINT", cluster.endpoints()).env("EBB_REASONS", reasons);
    let output = Output::of(tests, b"").await;
    let ran = output.stderr.lines().find_map(|line| line.strip_prefix("Ran ")?.split(' ').next());
    let ran = ran.map_or(0, |count| count.parse().unwrap());
    assert!(output.code == 0 && ran >= least_tests, "{}", output.stderr);
}

#[tokio::test]
async fn the_client_passes_its_tests() {
    passes("test_client", 21).await;
}

#[tokio::test]
async fn the_session_backend_passes_the_tests_of_django() {
    passes("test_django", 60).await;
}

#[tokio::test]
async fn the_client_speaks_tls_with_a_token() {
    let cluster = Cluster::of(1).secured_by(&Authority::named("ca")).start().await;
    let python = Python::install(cluster.dir()).await;
    let put = |token| {
        let script = "import ebb, sys; a, c, t = sys.argv[1:]; \
                      ebb.connect(a, ca_cert=c, token=t).bucket('b').put('k', b'v')";
        let (address, authority) = (&cluster[0].public, cluster[0].authority().unwrap());
        Output::of(python.command(&["-c", script, address, authority, token]), b"")
    };
    put(WRITER).await.ok();
    put(READER).await.fails(1, "errors.PermissionDenied");
    put("unknown").await.fails(1, "errors.Unauthenticated");
}

#[tokio::test]
async fn sessions_lose_nothing_while_nodes_are_killed_and_frozen_in_turn() {
    let mut cluster = Cluster::of(3).start().await;
    let props = Props { allow_mult: Some(false), ..Ttl::Backend.of(1800) };
    let bucket = cluster.client().create("sessions", props).await.sibling("web");
    let python = Python::install(cluster.dir()).await.command(&["under_faults.py"]);
    let mut python = tokio::process::Command::from(python);
    python.env("EBB_ENDPOINT", cluster.endpoints()).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut users = python.kill_on_drop(true).spawn().unwrap();
    let mut asks = users.stdin.take().unwrap();
    let mut answers = BufReader::new(users.stdout.take().unwrap()).lines();
    let mut are_served = async || {
        asks.write_all(b"\n").await.unwrap();
        let answer = tokio::time::timeout(PATIENCE, answers.next_line()).await.unwrap().unwrap();
        assert_eq!(answer.as_deref(), Some("served"));
    };

    for (is_killed, node) in [true, false].into_iter().flat_map(|it| [0, 1, 2].map(|n| (it, n))) {
        are_served().await;
        match is_killed {
            true => cluster[node].kill(),
            false => cluster[node].pause(),
        }
        are_served().await;
        match is_killed {
            true => cluster.start(&[node]).await,
            false => cluster[node].resume(),
        }
        cluster.await_views().await;
        eventually!(bucket.client.is_safe_to_stop(&cluster[(node + 1) % 3].name).await);
    }
    drop(asks);
    assert!(users.wait().await.unwrap().success());
    assert_eq!(bucket.keys().await, [""; 0]);
}
