//! Finding a bucket, and its counts and ages.

use super::*;

#[tokio::test]
async fn one_bucket_among_200_is_found_and_its_link_holds() {
    let cluster = Cluster::of(1).start().await;
    let first = cluster.client().create("t", Props::default()).await;
    let names = (100..300).map(|number| format!("b{number}"));
    let long = "w".repeat(255);
    for name in
        names.chain(["twin", "twin ", "twin\u{200f}", "a&b=c/../#é", &long].map(str::to_owned))
    {
        first.sibling(&name).put("k", "v").await;
    }
    let browser = open(&cluster[0], "buckets").await;
    browser.follow("Next").await;
    browser.follow("Next").await;
    let (third, shown) = (browser.url().await, browser.text("tbody td:first-child").await);
    browser.follow("Previous").await;
    browser.sees("#buckets", &["26 to 50 of 207"]).await;
    first.sibling("a").put("k", "v").await;
    browser.open(&format!("{third}&utm_source=x")).await;
    browser.sees("#buckets", &["of 208"]).await;
    assert_eq!(browser.text("tbody td:first-child").await, shown);

    browser.submit("search", "TWIN").await;
    assert_eq!(browser.text("tbody td:first-child").await, "t/twin t/twin␣ t/twinU+200F");
    visit(&browser, &cluster[0], "buckets?search=w").await;
    inspect(&browser, "buckets").await;
    browser.follow(&format!("t/{long}")).await;
    inspect(&browser, "bucket-with-a-long-name").await;
    visit(&browser, &cluster[0], "buckets?search=%26").await;
    browser.follow("t/a&b=c/../#é").await;
    browser.sees("main", &["1 live", "ebb bucket stats 't/a&b=c/../#é'"]).await;
}

#[tokio::test]
async fn ages_fit_the_data_and_end_at_the_ttl_and_an_emptied_bucket_stays() {
    let cluster = Cluster::of(1).start().await;
    let records = cluster.client().create("records", Ttl::Sweeper.of(400 * DAY)).await;
    let daily = |number: usize, put: &mut PutRequest| aged(put, number as i64 * DAY + HOUR);
    records.load_with(0..1000, daily).await;
    let browser = open(&cluster[0], "bucket?type=records&name=b").await;
    browser.sees("#objects", &["400 live", "TTL 400d", "Age in days", "Live objects"]).await;
    let bars = "const line = document.querySelector('line.ttl')?.getBBox().x ?? Infinity;
        const bars = [...document.querySelectorAll('svg.ages rect')].map((it) => it.getBBox());
        return [bars.length, bars.filter((it) => it.x + it.width > line).length]";
    assert_eq!(browser.run(bars, &[]).await, serde_json::json!([10, 0]));
    inspect(&browser, "bucket").await;

    cluster.client().bucket("", "year").load_with(0..365, daily).await;
    visit(&browser, &cluster[0], "bucket?name=year").await;
    browser.sees("#objects", &["365 live", "Age in days"]).await;
    assert_eq!(browser.run(bars, &[]).await, serde_json::json!([8, 0]));

    let brief = cluster.client().create("brief", Props::default()).await;
    brief.put("k", "v").await;
    visit(&browser, &cluster[0], "buckets?search=brief/b").await;
    browser.sees("#buckets", &["brief/b none 1 0 0"]).await;
    brief.sibling("").update(Ttl::Sweeper.of(1)).await;
    browser.sees("#buckets", &["brief/b 1s, sweeper 0 0 0"]).await;
}

#[tokio::test]
async fn a_large_bucket_is_estimated_and_busy_folds_cost_only_the_counts() {
    const KEYS: usize = 560_000;
    let cluster = Cluster::of(1).start().await;
    let props = Props { sync: Some(false), aae_tree_exclude: Some(true), ..Props::default() };
    let bucket = cluster.client().create("t", props).await;
    bucket.load(0..KEYS).await;
    let browser = open(&cluster[0], "bucket?type=t&name=b").await;
    browser.sees("#objects", &["about 5", "Estimated from one partition", "Age in"]).await;
    let estimate = browser
        .text(".counts span:first-child strong")
        .await
        .replace("about ", "")
        .replace(',', "");
    assert!(estimate.parse::<usize>().unwrap().abs_diff(KEYS) < KEYS / 20, "{estimate}");
    inspect(&browser, "large-bucket").await;

    // Each waits for a request that never comes.
    let channel = kv_rpc::endpoint(&cluster[0].public).unwrap().connect_lazy();
    let occupy = |_| {
        let mut grpc = tonic::client::Grpc::new(channel.clone());
        async move {
            loop {
                grpc.ready().await.unwrap();
                let path = "/ebb.v1.AaeFold/ObjectStats".parse().unwrap();
                let never =
                    tonic::Request::new(futures::stream::pending::<v1::ObjectStatsRequest>());
                let codec = tonic_prost::ProstCodec::<_, v1::ObjectStatsResponse>::default();
                grpc.client_streaming(never, path, codec).await.unwrap_err();
            }
        }
    };
    let look = async {
        browser.sees("#objects", &["Not counted", "all the folds that it can"]).await;
        browser.sees("main", &["n_val 3", "ebb bucket stats t/b"]).await;
        browser.follow("Overview").await;
        browser.sees("#verdict", &["healthy"]).await;
    };
    tokio::select! { _ = futures::future::join_all((0..32).map(occupy)) => {}, () = look => {} }
}
