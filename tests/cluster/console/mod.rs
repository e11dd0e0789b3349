//! The console, as Chromium shows it. The tests leave pictures of its pages in `target/tmp`.

mod buckets;
mod jobs;
mod members;

use ebb_tests::*;
use proto::v1::{self, Props};

use crate::*;

const HOSTILE: &str = "<script>document.body.remove()</script><img src=x>";

async fn open(node: &Process, path: &str) -> Browser {
    let browser = Browser::start().await;
    visit(&browser, node, path).await;
    browser
}

async fn visit(browser: &Browser, node: &Process, path: &str) {
    browser.open(&format!("http://{}/{path}", node.http)).await;
}

async fn inspect(browser: &Browser, name: &str) {
    browser.inspect(env!("CARGO_TARGET_TMPDIR").as_ref(), name).await;
}

#[tokio::test]
async fn holds_undo_feeds_backups_and_the_trail_have_pages_on_which_names_stay_text() {
    let cluster = Cluster::of(1).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    bucket.load(0..20).await;
    bucket.hold(HOSTILE, |filter| filter.key_prefix = Some("k000001".into())).await;
    bucket.feed("it's `a` feed").await;
    let dropped = bucket.sibling(HOSTILE);
    dropped.put("k", "v").await;
    let drop =
        dropped.drop_with(|drop| (drop.no_undo, drop.reason) = (false, HOSTILE.into())).await;
    job_of(&cluster, &format!("backup create {}/backups/first", cluster.dir().display())).await;

    let browser = open(&cluster[0], "").await;
    let undo = format!("ebb job undo {}", drop.job_id);
    for (page, expected) in [
        ("Holds", &[HOSTILE, "in force", "t/b key prefix k000001"][..]),
        ("Undo", &[HOSTILE, &undo, "in 23h"]),
        ("Feeds", &["started t/b 0", r"ebb feed read 'it'\''s `a` feed'"]),
        ("Backups", &["whole", "ebb backup verify /", "backups/first"]),
        ("Audit", &[HOSTILE, "drop DropBucket accepted", "CreateType"]),
        ("Jobs", &[HOSTILE, "drop bucket"]),
    ] {
        browser.follow(page).await;
        browser.sees("main", expected).await;
        assert_eq!(
            browser.run("return document.images.length + document.scripts.length", &[]).await,
            1
        );
        inspect(&browser, &page.to_lowercase()).await;
    }
    let undone = cluster.client().try_undo(&drop.job_id).await.unwrap().job_id;
    visit(&browser, &cluster[0], &format!("job?id={}", drop.job_id)).await;
    browser.sees("#job", &[&format!("Undone by job {undone}")]).await;
    visit(&browser, &cluster[0], "job?id=9999").await;
    browser.sees("main", &[r#"there is no job "9999"; ebb job list shows"#]).await;
    for number in 0..60 {
        cluster.client().create(&key(number), Props::default()).await;
    }
    visit(&browser, &cluster[0], "audit").await;
    assert!(!browser.text("main").await.contains("DropBucket"));
    browser.follow("Older").await;
    browser.sees("main", &["DropBucket"]).await;
    for (path, status) in [
        ("/none", 404),
        ("/job?id=x", 404),
        ("/bucket?type=%00", 404),
        ("/audit?last=x", 400),
        ("/jobs?page=x", 400),
    ] {
        let (code, html) = cluster[0].http_get(path).await.unwrap();
        assert!(code == status && html.contains("<nav>"), "{path}: {code} {html}");
    }
}

#[tokio::test]
async fn it_needs_a_token_for_every_type_and_follows_over_tls() {
    let cluster = Cluster::of(1).secured_by(&Authority::named("ca")).start().await;
    for (arguments, status) in [
        (["-H", "x: y"], 401),
        (["-u", "me:wrong-token-0123456789"], 401),
        (["-u", &format!("me:{TENANT}")], 403),
        (["-u", &format!(":{READER}")], 200),
        (["-H", &format!("authorization: Bearer {ADMIN}")], 200),
    ] {
        for path in ["/", "/audit", "/buckets"] {
            assert_eq!(cluster[0].curl(path, &arguments).await.unwrap().0, status, "{arguments:?}");
        }
    }
    let browser = Browser::start().await;
    browser.open(&format!("https://me:{READER}@{}/", cluster[0].http)).await;
    browser.sees("#verdict", &["The cluster is healthy"]).await;
    let request = v1::ReapTombsRequest {
        filter: Some(cluster.client().bucket("", "b").filter()),
        change_method: v1::ChangeMethod::Job.into(),
        ..Default::default()
    };
    cluster.client().folds().reap_tombs(request).await.unwrap();
    browser.sees("#jobs", &["reap tombs", "by operator"]).await;
}
