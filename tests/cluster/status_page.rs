//! The status page, as headless Chromium shows it. Each test leaves a screenshot in `target/tmp`.

use ebb_tests::{ADMIN, Authority, Cluster, Output, READER, TENANT, eventually, eventually_eq};
use proto::v1::{DeleteMode, Props};

use crate::{DAY, Ttl, aged, deleting};

/// The document as the browser has built it.
async fn browse(cluster: &Cluster, path: &str, screenshot: &str) -> String {
    let mut chromium =
        std::process::Command::new(std::env::var_os("CHROMIUM").unwrap_or("chromium".into()));
    chromium.args([
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--no-proxy-server",
        "--disable-sync",
    ]);
    chromium.args([
        "--disable-background-networking",
        "--disable-component-update",
        "--dump-dom",
        "--window-size=1200,1500",
    ]);
    chromium.args(nix::unistd::geteuid().is_root().then_some("--no-sandbox"));
    chromium.arg(format!("--user-data-dir={}", cluster.dir().join("browser").display()));
    chromium.arg(format!("--screenshot={}/{screenshot}.png", env!("CARGO_TARGET_TMPDIR")));
    chromium.arg(format!("http://{}/{path}", cluster[0].http));
    Output::of(chromium, b"").await.ok()
}

/// What lies between the first `start` and the next `end`.
#[track_caller]
fn between<'a>(html: &'a str, start: &str, end: &str) -> &'a str {
    let (_, rest) = html.split_once(start).unwrap_or_else(|| panic!("no {start} in {html}"));
    rest.split_once(end).unwrap().0
}

#[track_caller]
fn assert_reads(html: &str, expected: &[&str]) {
    let pieces = html.split('<').map(|piece| piece.split_once('>').map_or(piece, |(_, text)| text));
    let text = Vec::from_iter(pieces.flat_map(str::split_whitespace)).join(" ");
    assert!(expected.iter().all(|part| text.contains(part)), "expected {expected:?} in {text}");
}

#[tokio::test]
async fn the_page_shows_what_is_stored_and_what_holds_it_up() {
    const HOSTILE: &str = "<script>document.body.remove()</script><img src=x>";
    let (mut cluster, peer) = tokio::join!(Cluster::of(3).start(), Cluster::of(1).start());
    let client = cluster.client();
    client.add_peer("west", peer.addresses()).await;
    let records = client.create("records", Ttl::Sweeper.of(400 * DAY)).await;
    records.load_with(0..1200, |number, put| aged(put, number as i64 * DAY / 4)).await;
    let ledger = client.create("ledger", deleting(DeleteMode::Keep)).await;
    ledger.delete_all(0..30).await;
    client.bucket("", HOSTILE).put("k", "v").await;
    client.await_settled().await;
    cluster.kill(&[2]).await;
    let purge = records
        .erase(|request, filter| {
            (request.purge, request.reason) = (true, HOSTILE.to_owned());
            filter.key_prefix = Some("k00000".to_owned());
        })
        .await;
    client.await_blocked(&purge, "n3").await;
    eventually_eq!(
        (client.job(&purge).await.changed, client.status().await.peers[0].resending),
        (100, false)
    );

    let html = browse(&cluster, "", "status-page").await;
    let section = |id: &str| between(&html, &format!("<section id=\"{id}\">"), "</section>");
    let card = |name: &str| between(&html, &format!("<h3>{name}</h3>"), "</article>");
    assert_reads(section("blockers"), &["n3", "it is down", "Remedy: start n3"]);
    assert_reads(section("members"), &["n1 ready", "n3 down"]);
    assert_eq!(section("members").matches("title=\"Partition").count(), 64);
    assert_reads(
        card("records/b"),
        &["1,100 live 0 expired 100 tombstones", "TTL 400d", "840 from 90d old"],
    );
    assert!(card("records/b").contains("<line class=\"ttl\""));
    assert_reads(
        card("ledger/b"),
        &["0 live 0 expired 30 tombstones", "kept until they are reaped by hand"],
    );
    assert_reads(
        section("jobs"),
        &[&format!("{purge} purge records/b blocked"), "100 changed", "Remedy"],
    );
    assert_reads(section("peers"), &["west up to it all"]);
    assert_eq!(html.matches("&lt;script&gt;").count(), 2);
    assert!(["<script", "<img", "<link", "url("].iter().all(|outside| !html.contains(outside)));
}

#[tokio::test]
async fn the_page_turns_through_the_buckets_and_needs_no_quorum() {
    let mut cluster = Cluster::of(3).start().await;
    let mut expected = Vec::new();
    for name in ["a", "b"] {
        let first = cluster.client().create(name, Props::default()).await;
        for bucket in 10..20 {
            first.sibling(&bucket.to_string()).put("k", "v").await;
            expected.push(format!("{name}/{bucket}"));
        }
    }
    let (mut shown, mut path) = (Vec::new(), Some("/".to_owned()));
    while let Some(next) = path {
        let (_, html) = cluster[0].http_get(&next).await.unwrap();
        shown.extend(
            html.split("<h3>").skip(1).map(|card| card.split_once('<').unwrap().0.to_owned()),
        );
        path = html
            .contains("More buckets")
            .then(|| format!("/{}", between(&html, "<a href=\"", "\"")));
    }
    assert_eq!(shown, expected);
    assert_eq!(cluster[0].http_get("/?after=x").await.unwrap().0, 400);

    cluster.kill(&[1, 2]).await;
    eventually!(cluster.client().is_blocked_by("n1", "no control quorum").await);
    assert_reads(
        &browse(&cluster, "", "status-page-without-quorum").await,
        &["no control quorum", "a/*", "Not counted: a write may be known only to n2, n3"],
    );
}

#[tokio::test]
async fn the_page_needs_a_token_for_every_type() {
    let cluster = Cluster::of(1).secured_by(&Authority::named("ca")).start().await;
    for (arguments, status) in [
        (["-H", "x: y"], 401),
        (["-u", "me:wrong-token-0123456789"], 401),
        (["-u", &format!("me:{TENANT}")], 403),
        (["-u", &format!(":{READER}")], 200),
        (["-H", &format!("authorization: Bearer {ADMIN}")], 200),
    ] {
        assert_eq!(cluster[0].curl("/", &arguments).await.unwrap().0, status, "{arguments:?}");
    }
}
