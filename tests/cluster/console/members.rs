//! Members and peers.

use super::*;

#[tokio::test]
async fn a_node_that_stops_is_seen_with_its_remedy_and_all_gateways_agree_on_the_peer() {
    const LONG: &str = "ebb-2-storage-eu-central-1b-rack-seventeen";
    let (mut cluster, peer) =
        tokio::join!(Cluster::of(2).member(LONG, &[]).start(), Cluster::of(1).start());
    cluster.client().add_peer("west", peer.addresses()).await;
    let bucket = cluster.client().create("t", Props::default()).await;
    let browser = open(&cluster[1], "").await;
    browser.sees("main", &["The cluster is healthy", "west up to it"]).await;
    cluster.kill(&[2]).await;
    let evict = format!("ebb cluster plan --evict {LONG}");
    browser.sees("#verdict", &["needs attention", "2 of 3", "it is down", &evict]).await;
    assert_eq!(browser.text("#verdict code").await, evict);
    assert_eq!(browser.text("#members .bad").await, "down");
    inspect(&browser, "overview-with-a-blocker").await;
    browser.follow(LONG).await;
    browser.sees("main", &["State down", &evict]).await;
    inspect(&browser, "member").await;
    browser.follow("Members").await;
    inspect(&browser, "members").await;

    bucket.delete_all(0..30).await;
    let blocked = async || {
        cluster.ebb("job sweeps --output json").await.json()["sweeps"][0]["blocked"].clone()
    };
    eventually_eq!(blocked().await, 30);
    cluster[0].kill();
    cluster.start(&[0]).await;
    for node in [0, 1] {
        visit(&browser, &cluster[node], "peers").await;
        browser.sees("#peers", &["west up to it not known"]).await;
    }
}

#[tokio::test]
async fn a_receiver_names_its_sender_and_claims_no_lag_until_the_link_runs_both_ways() {
    let (east, west) = tokio::join!(Cluster::of(1).start(), Cluster::of(1).start());
    east.client().add_peer("west", west.addresses()).await;
    east.client().pause_peer("west", true).await;
    east.client().bucket("", "b").put("k", "v").await;
    let (browser, sender) = (open(&west[0], "peers").await, &east[0].cluster);
    browser.sees("#peers", &[&format!("{sender} up from it not known here")]).await;
    let listed = west.ebb("peer list").await.ok();
    assert!(
        listed.contains(&format!("\n{sender} ")) && listed.contains("not known here"),
        "{listed}"
    );
    west.ebb(&format!("peer remove {sender} --validate-only")).await.ok();
    inspect(&browser, "peers").await;

    visit(&browser, &east[0], "peers").await;
    browser.follow("west").await;
    browser.sees("main", &["State paused", "Remedy: run ebb peer resume west"]).await;
    inspect(&browser, "peer").await;
    east.client().pause_peer("west", false).await;
    west.client().add_peer("east", east.addresses()).await;
    browser
        .sees("#peer", &["State up", "Direction both", "Types sent all", "Types received all"])
        .await;
}
