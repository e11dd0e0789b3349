//! Secondary indexes and `$key`.

use ebb_tests::*;
use proto::v1::{self, DeleteMode, Props};

use crate::*;

fn keys(numbers: impl IntoIterator<Item = usize>) -> Vec<String> {
    numbers.into_iter().map(key).collect()
}

#[tokio::test]
async fn queries_find_terms_and_ranges() {
    let cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().create("t", deleting(DeleteMode::Immediate)).await;
    let indexed = |shift: i64| {
        move |n: usize, put: &mut v1::PutRequest| {
            let n = n as i64 + shift;
            put.indexes = vec![
                entry("name", text(&format!("val{n}"))),
                entry("n", number(n - 10)),
                entry("fives", number(n / 5 * 5)),
            ];
        }
    };
    bucket.load_with(0..21, indexed(0)).await;
    let range = async |index, from, to| {
        bucket.query(index, |query| (query.from, query.to) = (from, to)).await
    };
    assert_eq!(bucket.query("fives", |query| query.equals = number(5)).await, keys(5..10));
    assert_eq!(bucket.query("name", |query| query.equals = text("val1")).await, keys([1]));
    assert_eq!(range("n", number(-2), number(2)).await, keys(8..13));
    assert_eq!(
        (range("n", None, number(-9)).await, range("n", number(9), None).await),
        (keys(0..2), keys(19..21))
    );
    assert_eq!(range("name", text("val19"), text("val3")).await, keys([19, 2, 20, 3]));
    assert_eq!(range("$key", text(&key(3)), text(&key(6))).await, keys(3..7));
    assert!(bucket.query("n", |query| query.equals = text("0")).await.is_empty());

    bucket.delete(&key(5)).await;
    bucket.delete(&key(11)).await;
    for _before_and_after_the_reap in 0..2 {
        assert_eq!(bucket.query("fives", |query| query.equals = number(5)).await, keys(6..10));
        assert_eq!(range("n", number(-2), number(2)).await, keys([8, 9, 10, 12]));
        assert_eq!(bucket.keys().await.len(), 19);
        eventually_eq!(bucket.census().await, [19, 0, 0]);
    }
    bucket.load_with(0..3, indexed(1)).await;
    assert_eq!(range("n", number(-10), number(-8)).await, keys([0, 0, 1, 1, 2]));
    bucket.replace(&key(1), "no entries").await;
    bucket.touch(&key(0)).await;
    assert_eq!(range("n", number(-10), number(-8)).await, keys([0, 0, 2]));

    for (from, to, equals) in [
        (None, None, None),
        (number(2), number(1), None),
        (number(1), text("a"), None),
        (number(1), None, number(1)),
    ] {
        let request = v1::QueryRequest { from, to, equals, ..bucket.query_request("n") };
        assert_eq!(reason(bucket.client.key_value().query(request).await), "INVALID_ARGUMENT");
    }
}

#[tokio::test]
async fn pages_follow_each_other_without_gaps_or_repeats() {
    let cluster = Cluster::of(4).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    bucket
        .load_with(0..101, |n, put| {
            put.indexes = vec![entry("n", number(n as i64)), entry("same", text("a\0b"))]
        })
        .await;
    let paged = |index| v1::QueryRequest { page_size: 50, ..bucket.query_request(index) };
    let by_number = v1::QueryRequest { from: number(0), to: number(1000), ..paged("n") };
    for request in [
        by_number.clone(),
        v1::QueryRequest { equals: text("a\0b"), ..paged("same") },
        paged("$key"),
    ] {
        let pages = bucket.query_pages(request).await;
        let pages: Vec<Vec<_>> = pages
            .into_iter()
            .map(|page| page.into_iter().map(|found| found.key).collect())
            .collect();
        assert_eq!(pages, [keys(0..50), keys(50..100), keys([100])]);
    }
    let page_token =
        bucket.client.key_value().query(by_number).await.unwrap().into_inner().next_page_token;
    assert_eq!(
        reason(
            bucket.client.key_value().query(v1::QueryRequest { page_token, ..paged("$key") }).await
        ),
        "INVALID_ARGUMENT"
    );

    bucket
        .try_put("many", "v", |put| {
            put.indexes = (300..303).map(|term| entry("n", number(term))).collect()
        })
        .await
        .unwrap();
    let pages = bucket
        .query_pages(v1::QueryRequest {
            from: number(300),
            page_size: 2,
            ..bucket.query_request("n")
        })
        .await;
    let terms: Vec<Vec<_>> =
        pages.into_iter().map(|page| page.into_iter().map(|found| found.term).collect()).collect();
    assert_eq!(terms, [vec![number(300), number(301)], vec![number(302)]]);
}

#[tokio::test]
async fn deleted_and_expired_keys_never_appear() {
    // With no sweeper and no exchanges, nothing tidies up behind the queries.
    let mut cluster = Cluster::of(3)
        .set("node.roles", "gateway,vnode,aae,control")
        .without_exchanges()
        .start()
        .await;
    let tagged = |age| {
        move |_, put: &mut v1::PutRequest| {
            put.indexes = vec![entry("tag", text("x"))];
            aged(put, age);
            on_all_replicas(put);
        }
    };
    for_both_ttls(async |ttl| {
        let bucket = cluster.client().create(&ttl.name(), ttl.of(HOUR)).await;
        bucket.load_with(0..700, tagged(0)).await;
        bucket.load_with(700..1000, tagged(HOUR - 3)).await;
    })
    .await;
    // The third node misses the deletes, and some rewrites that drop the entry.
    cluster.kill(&[2]).await;
    for_both_ttls(async |ttl| {
        let bucket = cluster.client().bucket(&ttl.name(), "b");
        bucket.delete_all(0..300).await;
        bucket.replace(&key(300), "untagged").await;
        eventually!(!bucket.get(&key(999)).await.found);
    })
    .await;
    cluster.start_all().await;
    for_both_ttls(async |ttl| {
        let bucket = cluster.client_at(2).bucket(&ttl.name(), "b");
        eventually_eq!(bucket.readable(700..1000).await, 0);
        let pages = bucket
            .query_pages(v1::QueryRequest {
                equals: text("x"),
                page_size: 10,
                ..bucket.query_request("tag")
            })
            .await;
        assert!(pages[..39].iter().all(|page| page.len() == 10));
        assert_eq!(
            pages.into_iter().flatten().map(|found| found.key).collect::<Vec<_>>(),
            keys(301..700)
        );
        assert_eq!(bucket.keys().await, keys(300..700));
    })
    .await;
}
