//! Following jobs.

use super::*;

#[tokio::test]
async fn an_erase_is_followed_with_its_filter_and_outlasts_its_sweeps() {
    let cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().create("crm", Props::default()).await.sibling("orders");
    let browser = open(&cluster[0], "").await;
    browser.sees("#verdict", &["The cluster is healthy", "3 of 3"]).await;
    bucket
        .load_with(0..3000, |number, put| {
            put.indexes = vec![entry("customer", text(["c1", "c2"][number % 2]))]
        })
        .await;
    let by_index = bucket.erase(|erase, filter| {
        (erase.rate_limit, erase.reason) = (Some(2), "account closed".into());
        (filter.index, filter.start_key) = (Some(having("customer", text("c1"))), Some(key(2000)));
    });
    let by_index = by_index.await;
    let by_prefix = bucket.erase(|erase, filter| {
        (erase.rate_limit, erase.reason) = (Some(200), "test orders".into());
        (filter.key_prefix, filter.end_key) = (Some("k000".into()), Some(key(1999)));
    });
    let by_prefix = by_prefix.await;
    browser
        .sees(
            "#jobs",
            &["index customer=c1", "key prefix k000", "at most 2/s", "% of about", " left"],
        )
        .await;

    bucket.client.await_done(&by_prefix).await;
    eventually!(cluster.ebb("job list --sweeps").await.ok().matches("the schedule").count() > 1);
    browser.sees("#jobs", &["done", "2,000 changed", "test orders"]).await;
    assert!(!browser.text("#jobs").await.contains("sweep"));
    browser.sees("#charts", &["Requests a second", "p99", "erased or reaped", "iB"]).await;
    eventually!(
        browser
            .run("return document.querySelectorAll('#charts path[d*=L]').length", &[])
            .await
            .as_u64()
            >= Some(3)
    );
    inspect(&browser, "overview").await;

    for _ in 0..8 {
        bucket.client.await_done(&bucket.sibling("none").reap().await).await;
    }
    eventually!(!browser.text("#jobs").await.contains("test orders"));
    browser.follow(&by_index).await;
    browser
        .sees(
            "main",
            &["Rate limit 2/s", "customer=c1", "% of about", &format!("ebb job pause {by_index}")],
        )
        .await;
    inspect(&browser, "job").await;
    visit(&browser, &cluster[0], "jobs?sweeps=shown&kind=reap").await;
    browser.sees("#jobs", &["by the schedule"]).await;
    assert!(!browser.text("#jobs").await.contains("erase"));
}

#[tokio::test]
async fn an_update_says_what_it_changed_and_expired() {
    let cluster = Cluster::of(1).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    let old = proto::time::timestamp(now().minus(Duration::from_secs(90 * 86_400)));
    bucket.load_with(0..10, |number, put| put.last_modified = old.filter(|_| number < 7)).await;
    let job = job_of(&cluster, "type update t --sweeper-object-ttl 30d --confirm-expiry 7").await;
    let browser = open(&cluster[0], &format!("job?id={}", job.job_id)).await;
    let change = "sweeper_object_ttl from off to 30d";
    browser.sees("#job", &[&format!("Changes {change} Expired at once 7")]).await;
    assert!(cluster.ebb(&format!("job get {}", job.job_id)).await.ok().contains(change));
}

#[tokio::test]
async fn a_failed_job_says_why() {
    // With no sweeper, its part stays active.
    let peer = Cluster::of(1).set("node.roles", "gateway,vnode,aae,control,repl");
    let (cluster, peer) = tokio::join!(Cluster::of(1).start(), peer.start());
    let bucket = cluster.client().create("t", Props::default()).await;
    bucket.client.add_peer("west", peer.addresses()).await;
    let job = bucket.erase(|_, _| {}).await;
    let browser = open(&peer[0], "").await;
    let active = async || {
        peer.ebb("job list --active --kind erase --output json").await.json()["jobs"][0].clone()
    };
    eventually!(!active().await.is_null());
    let part = active().await;
    browser.sees("#jobs", &[&format!("by job {job} of {}", cluster[0].cluster)]).await;
    peer.ebb(&format!("job cancel {}", part["job_id"].as_str().unwrap())).await.ok();
    visit(&browser, &cluster[0], &format!("job?id={job}")).await;
    browser.sees("#job", &["State failed", "Error", "west"]).await;
    inspect(&browser, "failed-job").await;
}

#[tokio::test]
async fn without_a_quorum_a_job_is_stalled_and_facts_are_old() {
    let mut cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    bucket.client.await_done(&bucket.reap().await).await;
    bucket.load(0..1000).await;
    bucket.erase(|erase, _| erase.rate_limit = Some(1)).await;
    let browser = open(&cluster[0], "").await;
    browser.sees("#jobs", &["running", "done"]).await;
    assert_eq!(browser.text("#old").await, "");
    cluster.kill(&[1, 2]).await;
    browser.sees("#jobs", &["stalled", "those that have ended cannot be listed"]).await;
    browser.sees("main", &["needs attention", "These facts may be old"]).await;
    inspect(&browser, "without-a-quorum").await;

    browser.follow("Members").await;
    cluster[0].kill();
    browser.sees("#contact", &["Lost contact"]).await;
    inspect(&browser, "lost-contact").await;
    cluster[0].spawn();
    eventually_eq!(browser.text("#contact").await, "");
    browser
        .sees("main", &["These facts may be old", "the last ring that this gateway knows of"])
        .await;
}
