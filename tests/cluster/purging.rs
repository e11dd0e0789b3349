//! A purge that is done has left no name, in any type, and shares its rewrite.

use ebb_tests::*;
use proto::v1::{self, DeleteMode, Props};
use serde_json::{Value, json};

use crate::*;

async fn store(bucket: &Bucket, key: &str, email: &[&str]) {
    let indexes = email.iter().map(|email| entry("email", text(email))).collect();
    bucket
        .try_put(key, "v", |put| (put.indexes, put.w) = (indexes, Some("all".into())))
        .await
        .unwrap();
}

#[tokio::test]
async fn no_file_and_no_record_holds_what_a_purge_was_given() {
    let (x, y) = pair(Cluster::of(3), Cluster::of(1)).await;
    let everyone = || x.nodes.iter().chain(&y.nodes);
    let bucket = x.client().create("t", deleting(DeleteMode::Keep)).await;
    let (email, key, prefix) = (tag(1), tag(2), tag(3));
    store(&bucket, &key, &[&email]).await;
    store(&bucket, "once his", &[&email]).await;
    bucket.replace("once his", "now another's").await;
    for key in ["live", "deleted"] {
        store(&bucket, &format!("{prefix}/{key}"), &[]).await;
    }
    bucket.delete(&format!("{prefix}/deleted")).await;
    let of_him = |filter: &mut v1::Filter| filter.index = Some(having("email", text(&email)));
    let earlier =
        bucket.erase(|_, filter| (of_him(filter), filter.key_prefix = Some("0".into())).0);
    bucket.client.await_done(&earlier.await).await;
    // They are now in tables, and so in each MANIFEST.
    let purge = async |edit: &dyn Fn(&mut v1::Filter)| {
        let once = |erase: &mut v1::EraseKeysRequest, filter: &mut v1::Filter| {
            edit(filter);
            (erase.purge, erase.request_id) = (true, Some(filter.index.is_some().to_string()));
        };
        let job = bucket.erase(once).await;
        bucket.delete("another's").await;
        bucket.client.await_done(&job).await.changed
    };
    assert_eq!(purge(&|filter| filter.key_prefix = Some(prefix.clone())).await, 1);
    assert_eq!(traces(everyone(), &prefix), NO_FILE);
    assert!(everyone().all(|node| node.has_on_disk(key.as_bytes())));

    // The second call is a repeat.
    for _ in 0..2 {
        assert_eq!(purge(&of_him).await, 1);
        assert_eq!([&email, &key].map(|name| traces(everyone(), name)), [NO_FILE; 2]);
    }
    for cluster in [&x, &y] {
        assert!(!cluster.ebb("job list --output json").await.ok().contains(&email));
        let tombs = async || bucket.via(cluster.client()).find_tombs().await;
        eventually_eq!(Vec::from_iter(tombs().await.into_iter().map(|it| it.key)), ["another's"]);
    }
}

#[tokio::test]
async fn one_purge_takes_a_list_of_terms_from_every_type_that_it_may() {
    let (x, y) = tokio::join!(Cluster::of(3).start(), Cluster::of(1).start());
    let [shared, local] = ["shared", "local"];
    let shared = x.client().create(shared, Props::default()).await;
    let local = x.client().create(local, Props { n_val: Some(1), ..Props::default() }).await;
    let theirs = y.client().create("local", Props::default()).await;
    x.client().try_add_peer("y", y.addresses(), &["shared"]).await.unwrap();
    let [jo, al, bo] = [1, 2, 3].map(tag);
    for bucket in [&shared, &local, &x.client().bucket("", "b"), &theirs] {
        store(bucket, "both", &[&jo, &al]).await;
        store(bucket, "al", &[&al]).await;
        store(bucket, "bo", &[&bo]).await;
    }
    let there = at_peer(&shared, &y).await;
    eventually_eq!(there.census().await, [3, 0, 0]);
    let file = format!("\u{feff}Requests of May\r\n\r\nName;Email\r\nJo;{jo}\r\nAl;{al}\r\n;\r\n");
    [&x, &y].iter().for_each(|it| std::fs::write(it.dir().join("may.csv"), &file).unwrap());
    let erase = "fold erase --all-types --index-from email=may.csv --purge";

    y.ebb(&format!("{erase} --yes")).await.fails(5, "shared is read-only here");
    x.ebb("fold erase --all-types --purge --yes").await.fails(2, "needs an index");
    assert_eq!(x.ebb(&format!("{erase} --count")).await.ok().trim(), "6");
    let job = x.ebb(&format!("{erase} --yes --wait --output json")).await.json();
    assert_eq!([&jo, &al].map(|name| traces(&x.nodes, name)), [NO_FILE; 2]);
    for bucket in [&shared, &local, &there] {
        assert_eq!(bucket.census().await, [1, 0, 0]);
    }
    assert_eq!(theirs.census().await, [3, 0, 0], "no link leads there");

    let document = x.ebb(&format!("job receipt {}", job["job_id"].as_str().unwrap())).await.ok();
    let erased = |bucket| json!({"bucket": bucket, "erased": 2});
    assert_eq!(
        document.parse::<Value>().unwrap()["receipt"]["buckets"],
        json!(["default/b", "local/b", "shared/b"].map(erased))
    );
    std::fs::write(x.dir().join("receipt.json"), document).unwrap();
    let key = x.ebb("cluster signing-key").await.ok();
    let verify = async |email: &str| {
        let mut ebb = std::process::Command::new(binary());
        ebb.args(["receipt", "verify", "receipt.json", "--key", key.trim(), "--index"]);
        ebb.arg(format!("email={email}")).current_dir(x.dir());
        Output::of(ebb, b"").await.code
    };
    assert_eq!([verify(&jo).await, verify(&al).await, verify(&bo).await], [0, 0, 3]);

    y.ebb(&format!("{erase} --yes --wait")).await.ok();
    assert_eq!([&jo, &al].map(|name| traces(&y.nodes, name)), [NO_FILE; 2]);
}

#[tokio::test]
async fn a_list_of_keys_takes_exactly_those_and_reads_no_other() {
    let cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    bucket.load_with(0..30_000, |_, put| on_all_replicas(put)).await;
    let list = Vec::from_iter((0..1500).map(|number| key(number * 20)).chain(["absent".into()]));
    std::fs::write(cluster.dir().join("keys.txt"), list.join("\n")).unwrap();
    std::fs::write(cluster.dir().join("none.txt"), "key\n").unwrap();
    cluster.ebb("fold erase t/b --keys-from none.txt --yes").await.fails(2, "lists nothing");
    let empty = |_: &mut _, filter: &mut v1::Filter| filter.key_list = Some(v1::KeyList::default());
    assert_eq!(reason(bucket.try_erase(v1::ChangeMethod::Job, empty).await), "INVALID_ARGUMENT");

    let counted = bucket.count(|filter| filter.key_list = Some(v1::KeyList { any_of: list })).await;
    assert!(counted.count == 1500 && counted.examined <= 3001, "{counted:?}");
    cluster.ebb("fold erase t --all-buckets --keys-from keys.txt --purge --yes --wait").await.ok();
    assert_eq!((bucket.census().await, bucket.readable(0..41).await), ([28_500, 0, 0], 38));
}

#[tokio::test]
async fn purges_that_wait_together_share_one_rewrite() {
    const BYTES: u64 = 40_000_000;
    let mut cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    for first in (0..400).step_by(100) {
        let large = |number, put: &mut v1::PutRequest| {
            put.value = noise(number, 100_000).into();
            on_all_replicas(put);
        };
        bucket.load_with(first..first + 100, large).await;
    }
    cluster.kill(&[2]).await;
    let mut jobs = Vec::new();
    for number in 0..25 {
        let of_one = Some(v1::KeyList { any_of: vec![key(number)] });
        jobs.push(
            bucket.erase(|erase, filter| (erase.purge, filter.key_list) = (true, of_one)).await,
        );
    }
    cluster.start_all().await;
    for job in jobs {
        assert_eq!(bucket.client.await_done(&job).await.changed, 1);
    }
    assert!((0..25).all(|number| !cluster[0].has_on_disk(&noise(number, 32))));
    let rewritten = cluster[0].metric("ebb_scrubbed_bytes_total").await as u64;
    assert!((BYTES / 2..3 * BYTES).contains(&rewritten), "{rewritten}");
}

#[tokio::test]
async fn a_term_that_no_read_shows_takes_no_value_that_one_does() {
    let cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    for (value, email) in [(tag(1), "gone"), ("stays".to_owned(), "other")] {
        let owned = |put: &mut v1::PutRequest| put.indexes = vec![entry("email", text(email))];
        bucket.try_put("k", &value, owned).await.unwrap();
    }
    bucket.update(Props { allow_mult: Some(false), ..Props::default() }).await;
    let index = Some(having("email", text("gone")));
    let job = bucket.erase(|erase, filter| (erase.purge, filter.index) = (true, index)).await;
    bucket.client.await_done(&job).await;
    assert_eq!(bucket.values("k").await, ["stays"]);
    assert_eq!(traces(&cluster.nodes, &tag(1)), NO_FILE);
}

#[tokio::test]
async fn a_cancelled_purge_has_its_tombstones_reaped_and_a_paused_namesake_blocks_the_next() {
    let cluster = Cluster::of(1).start().await;
    let (bucket, email) = (cluster.client().create("t", deleting(DeleteMode::Keep)).await, tag(1));
    bucket.load_with(0..500, |_, put| put.indexes = vec![entry("email", text(&email))]).await;
    bucket.delete("another's").await;
    let start = async |purge, rate_limit| {
        let index = Some(having("email", text(&email)));
        bucket
            .erase(|it, filter| {
                (it.purge, it.rate_limit, filter.index) = (purge, rate_limit, index)
            })
            .await
    };
    let cancelled = start(true, Some(1)).await;
    eventually!(bucket.census().await[0] < 500);
    cluster.ebb(&format!("job cancel {cancelled}")).await.ok();
    eventually_eq!(bucket.find_tombs().await.len(), 1);

    let paused = start(false, Some(1)).await;
    cluster.ebb(&format!("job pause {paused}")).await.ok();
    let purge = start(true, None).await;
    assert!(bucket.client.await_blocked(&purge, "n1").await.blockers[0].reason.contains(&paused));
    cluster.ebb(&format!("job cancel {paused}")).await.ok();
    bucket.client.await_done(&purge).await;
    assert_eq!(traces(&cluster.nodes, &email), NO_FILE);
}
