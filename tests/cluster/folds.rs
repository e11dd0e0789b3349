//! Every fold and filter, on buckets in and outside the AAE store, and with a node down.

use std::collections::BTreeSet;

use ebb_tests::*;
use futures::TryStreamExt;
use proto::v1::{self, ChangeMethod, DeleteMode, Filter, Props};

use crate::*;

fn keys_of(pages: &[v1::FindKeysResponse]) -> Vec<String> {
    let mut keys: Vec<_> =
        pages.iter().flat_map(|page| &page.keys).map(|info| info.key.clone()).collect();
    keys.sort();
    keys
}

/// Key `n` is `n` hours old and has `n % 10` bytes; 0 to 4 have two siblings; 990 on are deleted.
async fn fill(bucket: &Bucket) {
    let describe = |number: usize, put: &mut v1::PutRequest| {
        (put.value, put.indexes) = (
            vec![0; number % 10].into(),
            vec![entry("tens", ebb_tests::number(number as i64 / 10))],
        );
        aged(put, number as i64 * HOUR + 1800);
        on_all_replicas(put);
    };
    bucket.load_with(0..1000, describe).await;
    bucket
        .load_with(0..5, |_, put| (put.value, put.w) = (vec![1; 100].into(), Some("all".into())))
        .await;
    bucket
        .client
        .key_value()
        .batch_delete(v1::BatchDeleteRequest {
            requests: (990..1000)
                .map(|number| v1::DeleteRequest {
                    w: Some("all".into()),
                    ..bucket.delete_request(&key(number))
                })
                .collect(),
        })
        .await
        .unwrap();
}

async fn check_filters(bucket: &Bucket) {
    let stats = bucket.stats().await;
    assert_eq!(
        (stats.total_count, stats.total_size, stats.tombstone_count),
        (990, 99 * 45 + 500, 10)
    );
    let counts =
        |bins: &[v1::Bin]| bins.iter().map(|bin| (bin.from, bin.count)).collect::<Vec<_>>();
    assert_eq!(
        (counts(&stats.sizes), counts(&stats.siblings)),
        (vec![(0, 985), (100, 5)], vec![(1, 985), (2, 5)])
    );
    assert_eq!(
        stats.ages.iter().filter(|bin| bin.from >= DAY as u64).map(|bin| bin.count).sum::<u64>(),
        990 - 24
    );

    let all = || bucket.filter();
    let hours_ago = |hours: u64| {
        proto::time::timestamp(now().minus(std::time::Duration::from_secs(hours * 3600)))
    };
    let index = Some(having("tens", number(42)));
    for (filter, expected) in [
        (all(), 0..990),
        (Filter { start_key: Some(key(100)), end_key: Some(key(199)), ..all() }, 100..200),
        (Filter { key_prefix: Some("k00003".into()), ..all() }, 300..400),
        (Filter { older_than: seconds(900 * HOUR), ..all() }, 900..990),
        (Filter { modified_from: hours_ago(20), modified_before: hours_ago(10), ..all() }, 10..20),
        (Filter { modified_before: hours_ago(2), end_key: Some(key(7)), ..all() }, 5..8),
        (Filter { index: index.clone(), ..all() }, 420..430),
        (
            Filter { index, start_key: Some(key(425)), older_than: seconds(427 * HOUR), ..all() },
            427..430,
        ),
    ] {
        assert_eq!(
            bucket.count(|own| *own = filter.clone()).await.count,
            expected.len() as u64,
            "{filter:?}"
        );
        assert_eq!(
            keys_of(&bucket.find_keys(|find| find.filter = Some(filter)).await),
            expected.map(key).collect::<Vec<_>>()
        );
    }
    let mut sliced = 0;
    for slice in [0..1000, 1000..1001, 1001..4096] {
        sliced += bucket
            .count(|filter| (filter.segments, filter.tree_size) = (slice.collect(), Some(4096)))
            .await
            .count;
    }
    assert_eq!(sliced, 990);

    let first_five: Vec<_> = (0..5).map(key).collect();
    assert_eq!(
        keys_of(&bucket.find_keys(|find| find.sibling_count_above = Some(1)).await),
        first_five
    );
    assert_eq!(
        keys_of(&bucket.find_keys(|find| find.object_size_above = Some(100)).await),
        first_five[1..]
    );
    let pages =
        bucket.find_keys(|find| (find.include_tombstones, find.page_size) = (true, 300)).await;
    assert_eq!(keys_of(&pages), (0..1000).map(key).collect::<Vec<_>>());
    assert!(
        pages.iter().all(|page| page.keys.len() <= 300)
            && pages.last().unwrap().next_page_token.is_empty()
    );
    let resumed = bucket
        .find_keys(|find| {
            (find.include_tombstones, find.page_token) = (true, pages[0].next_page_token.clone())
        })
        .await;
    assert_eq!(keys_of(&resumed), keys_of(&pages[1..]));

    let tombs = bucket.find_tombs().await;
    assert!(
        tombs.len() == 10 && tombs.iter().all(|tomb| tomb.tombstone && !tomb.context.is_empty())
    );
    assert_eq!(bucket.reap_with(ChangeMethod::Count, |_| {}).await.count, 10);
    assert_eq!(
        bucket
            .reap_with(ChangeMethod::Count, |filter| filter.older_than = seconds(HOUR))
            .await
            .count,
        0
    );
}

#[tokio::test]
async fn every_filter_gives_the_same_on_any_bucket_and_with_a_node_down() {
    let mut cluster = Cluster::of(4).set("cluster.ring_size", "8").start().await;
    let included = cluster.client().create("t", deleting(DeleteMode::Keep)).await;
    let excluded = included.sibling("excluded");
    excluded.update(Props { aae_tree_exclude: Some(true), ..Props::default() }).await;
    tokio::join!(fill(&included), fill(&excluded));
    let due = async |bucket: &Bucket| {
        bucket.count(|filter| filter.older_than = seconds(900 * HOUR)).await.examined
    };
    assert_eq!((due(&included).await, due(&excluded).await), (90, 1000));
    for victims in [&[][..], &[3]] {
        cluster.kill(victims).await;
        tokio::join!(check_filters(&included), check_filters(&excluded));
        assert_eq!(included.sibling("").census().await, [1980, 0, 20]);
        assert_eq!(keys_of(&included.sibling("").find_keys(|_| {}).await).len(), 1980);
    }
    cluster.kill(&[1, 2]).await;
    assert_eq!(
        reason(included.try_erase(ChangeMethod::Count, |_, _| {}).await),
        "COVERAGE_INCOMPLETE"
    );
    assert_eq!(
        reason(included.client.key_value().query(included.query_request("$key")).await),
        "COVERAGE_INCOMPLETE"
    );
}

#[tokio::test]
async fn a_fold_fails_while_a_write_may_be_known_only_to_nodes_that_are_down() {
    let mut cluster = Cluster::of(3).start().await;
    let bucket = cluster.client_at(1).create("t", Props::default()).await;
    cluster[0].pause();
    for node in [1, 2] {
        eventually!(!cluster.client_at(node).member("n1").await.up);
    }
    bucket.put("k", "v").await;
    cluster[1].kill();
    cluster[2].kill();
    cluster[0].resume();

    let bucket = bucket.via(cluster.client_at(0));
    let count = async || bucket.try_erase(ChangeMethod::Count, |_, _| {}).await;
    eventually_eq!(reason(count().await), "COVERAGE_INCOMPLETE");
    assert!(count().await.unwrap_err().message().contains("known only to n2, n3"));
    cluster.start_all().await;
    assert_eq!(bucket.census().await, [1, 0, 0]);
}

#[tokio::test]
async fn bad_filters_are_refused() {
    let cluster = Cluster::of(1).start().await;
    let bucket = cluster.client().bucket("", "b");
    bucket.load(0..10).await;
    let all = || bucket.filter();
    for filter in [
        Filter { bucket: String::new(), ..all() },
        Filter { all_buckets: true, ..all() },
        Filter { start_key: Some("b".into()), end_key: Some("a".into()), ..all() },
        Filter { older_than: seconds(-1), ..all() },
        Filter { older_than: seconds(1), modified_before: proto::time::timestamp(now()), ..all() },
        Filter { older_than: seconds(DAY), modified_from: proto::time::timestamp(now()), ..all() },
        Filter { segments: vec![1], ..all() },
        Filter { tree_size: Some(4096), ..all() },
        Filter { segments: vec![4096], tree_size: Some(4096), ..all() },
        Filter { segments: vec![1], tree_size: Some(5000), ..all() },
        Filter { index: Some(having("i", None)), ..all() },
    ] {
        assert_eq!(
            reason(bucket.try_erase(ChangeMethod::Job, |_, own| *own = filter).await),
            "INVALID_ARGUMENT"
        );
    }
    let find = v1::FindKeysRequest {
        filter: Some(all()),
        page_token: "garbled".into(),
        ..Default::default()
    };
    assert_eq!(reason(bucket.client.folds().find_keys(find).await.map(drop)), "INVALID_ARGUMENT");
    assert!(
        bucket.try_erase(ChangeMethod::Unspecified, |_, _| {}).await.unwrap().job_id.is_empty()
    );
    assert_eq!(bucket.census().await, [10, 0, 0]);
}

fn differing(before: &[u32], after: &[u32]) -> Vec<u32> {
    kv_core::layout::tree::differences(0.., before, after)
}

async fn root(client: &Client, n_val: u32) -> Vec<u32> {
    client.root(n_val).await.unwrap()
}

async fn segments(client: &Client, branches: &[u32]) -> Vec<u32> {
    let request = v1::MergeBranchNvalRequest { n_val: 3, branches: branches.to_vec() };
    client
        .folds()
        .merge_branch_nval(request)
        .await
        .unwrap()
        .into_inner()
        .branches
        .into_iter()
        .flat_map(|branch| branch.segments)
        .collect()
}

async fn clocks(client: &Client, n_val: u32, segments: &[u32]) -> Vec<v1::KeyInfo> {
    let request = v1::FetchClocksNvalRequest {
        n_val,
        segments: segments.to_vec(),
        page_size: 3,
        ..Default::default()
    };
    client
        .folds()
        .fetch_clocks_nval(request)
        .await
        .unwrap()
        .into_inner()
        .map_ok(|page| page.keys)
        .try_concat()
        .await
        .unwrap()
}

#[tokio::test]
async fn cached_trees_lead_to_the_keys_that_changed() {
    let mut cluster = Cluster::of(3).set("cluster.ring_size", "8").start().await;
    let (client, bucket) = (cluster.client(), cluster.client().bucket("", "b"));
    bucket.load_with(0..8000, |_, put| on_all_replicas(put)).await;
    let first = root(&client, 3).await;
    assert!(
        first == root(&cluster.client_at(1), 3).await
            && first.len() == 4096
            && first.iter().any(|&hash| hash != 0)
    );

    bucket.load_with(0..10, |_, put| on_all_replicas(put)).await;
    let second = root(&client, 3).await;
    let branches = differing(&first, &second);
    let before = segments(&client, &branches).await;
    bucket.load_with(0..10, |_, put| on_all_replicas(put)).await;
    let (third, after) = (root(&client, 3).await, segments(&client, &branches).await);
    assert!((1..=10).contains(&branches.len()) && differing(&second, &third) == branches);
    let changed = kv_core::layout::tree::differences(
        kv_core::layout::tree::segments_of(&branches),
        &before,
        &after,
    );
    let found = clocks(&client, 3, &changed).await;
    let keys: BTreeSet<_> = found.iter().map(|info| info.key.clone()).collect();
    assert!(changed.len() <= 10 && keys.is_superset(&(0..10).map(key).collect()));
    assert_eq!(found[0].context, bucket.get(&found[0].key).await.context);

    let pair = client.create("pair", Props { n_val: Some(2), ..Props::default() }).await;
    assert!(root(&client, 2).await.iter().all(|&hash| hash == 0));
    cluster.kill_all();
    cluster.start_all().await;
    let client = cluster.client();
    pair.via(client.clone()).load(0..5000).await;
    let some_of_pair = clocks(&client, 2, &(0..20_000).collect::<Vec<_>>()).await;
    assert!(!some_of_pair.is_empty() && some_of_pair.iter().all(|info| info.bucket_type == "pair"));
    for victims in [&[][..], &[2]] {
        cluster.kill(victims).await;
        assert!(root(&client, 3).await == third && segments(&client, &branches).await == after);
        assert_eq!(clocks(&client, 3, &changed).await, found);
    }
}

#[tokio::test]
async fn range_trees_lead_to_the_keys_that_changed_and_buckets_are_listed() {
    let mut cluster = Cluster::of(4).set("cluster.ring_size", "8").start().await;
    let (client, bucket) = (cluster.client(), cluster.client().bucket("", "b"));
    bucket.load_with(0..4000, |_, put| on_all_replicas(put)).await;
    let tree = async |client: Client, hash_salt| {
        let request = v1::MergeTreeRangeRequest {
            filter: Some(bucket.filter()),
            tree_size: Some(4096),
            hash_salt,
        };
        let branches =
            client.folds().merge_tree_range(request).await.unwrap().into_inner().branches;
        branches.into_iter().flat_map(|branch| branch.segments).collect::<Vec<_>>()
    };
    let before = tree(cluster.client_at(0), 0).await;
    assert!(
        before.len() == 4096
            && before == tree(cluster.client_at(1), 0).await
            && before != tree(cluster.client(), 1).await
    );
    bucket.load_with(0..10, |_, put| on_all_replicas(put)).await;
    let changed = differing(&before, &tree(cluster.client(), 0).await);
    assert!((1..=10).contains(&changed.len()));

    let wide = client.create("wide", Props { n_val: Some(4), ..Props::default() }).await;
    wide.load_with(0..4000, |_, put| on_all_replicas(put)).await;
    wide.sibling("m").update(Ttl::Backend.of(DAY)).await;
    for name in ["z", "m", "a b", "a", "deleted"] {
        wide.sibling(name).try_put("k", "v", on_all_replicas).await.unwrap();
    }
    wide.client.await_done(&wide.sibling("deleted").erase(|_, _| {}).await).await;
    for victims in [&[][..], &[3]] {
        cluster.kill(victims).await;
        let filter =
            Some(Filter { segments: changed.clone(), tree_size: Some(4096), ..bucket.filter() });
        let pages = client
            .folds()
            .fetch_clocks_range(v1::FetchClocksRangeRequest { filter, ..Default::default() })
            .await;
        let found =
            pages.unwrap().into_inner().map_ok(|page| page.keys).try_concat().await.unwrap();
        let keys: BTreeSet<_> = found.into_iter().map(|info| info.key).collect();
        assert!(keys.is_superset(&(0..10).map(key).collect()) && keys.len() < 60);
        assert_eq!(wide.stats().await.total_count, 4000);
        for page_size in [1, 2, 0] {
            assert_eq!(client.bucket_names("wide", page_size).await, ["a", "a b", "b", "m", "z"]);
        }
    }
}
