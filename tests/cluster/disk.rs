//! Space comes back by itself, and a purge leaves nothing behind.

use std::cell::Cell;

use ebb_tests::*;
use proto::v1::{self, DeleteMode, Props};

use crate::*;

fn marker(seed: usize) -> Vec<u8> {
    noise(seed, 32)
}

#[tokio::test]
async fn space_returns_on_an_idle_node() {
    const KEYS: usize = 10_000;
    let run = async |how: &str, props| {
        let cluster = Cluster::of(1).start().await;
        let bucket = cluster.client().create("t", props).await;
        let (empty, is_expiring) = (cluster[0].disk_bytes(), how == "expire");
        let fill = |number, put: &mut v1::PutRequest| {
            (put.value, put.indexes) =
                (noise(number, 2000).into(), vec![entry("i", text(&key(number)))]);
            aged(put, if is_expiring { HOUR - 10 } else { 2 * DAY });
        };
        let contexts = bucket.load_with(0..KEYS, fill).await;
        let full = cluster[0].disk_bytes();
        assert!(full - empty > 2000 * KEYS as u64 / 2, "{how}: {full}");
        match how {
            "erase" => drop(bucket.erase(|_, _| {}).await),
            "drop" => drop(bucket.drop_with(|_| {}).await),
            "shrink" => bucket
                .load_with(0..KEYS, |number, put| put.context = contexts[number].clone())
                .await
                .clear(),
            "sweep" => drop(bucket.update(Ttl::Sweeper.of(DAY)).await),
            "new ttl" => drop(bucket.update(Ttl::Backend.of(DAY)).await),
            _ => {}
        }
        eventually!(
            cluster[0].disk_bytes().saturating_sub(empty)
                < (full - empty) / if how == "shrink" { 5 } else { 20 }
        );
    };
    let plain = Props::default;
    tokio::join!(
        run("expire", Ttl::Backend.of(HOUR)),
        run("erase", plain()),
        run("drop", plain()),
        run("sweep", plain()),
        run("shrink", plain()),
        run("new ttl", plain())
    );
}

#[tokio::test]
async fn expired_values_leave_the_files_and_permanent_ones_stay() {
    let cluster = Cluster::of(1).start().await;
    let (brief, tiny) = (
        cluster.client().create("t", Ttl::Backend.of(1)).await,
        cluster.client().bucket("t", "tiny"),
    );
    let permanent = brief.sibling("permanent");
    permanent.update(Ttl::Backend.of(0)).await;
    let large = |number, put: &mut v1::PutRequest| put.value = noise(number, 1 << 20).into();
    permanent.load_with(100..101, large).await;
    for number in 0..20 {
        brief.load_with(number..number + 1, large).await;
    }
    tiny.load_with(50..51, |number, put| put.value = marker(number).into()).await;
    assert!(cluster[0].has_on_disk(&marker(50)));
    eventually!(cluster[0].disk_bytes() < 3 << 20);
    eventually!(!(0..20).chain([50]).any(|number| cluster[0].has_on_disk(&marker(number))));
    assert!(cluster[0].has_on_disk(&marker(100)) && permanent.readable(100..101).await == 1);
}

#[tokio::test]
async fn a_purge_is_done_only_when_the_values_are_in_no_file() {
    let mut cluster = Cluster::of(4).start().await;
    let bucket = cluster
        .client()
        .create("t", Props { allow_mult: Some(false), ..deleting(DeleteMode::Keep) })
        .await;
    let expiring = bucket.sibling("expiring");
    expiring.update(Ttl::Backend.of(DAY)).await;
    let owned = |version: usize| {
        move |number: usize, put: &mut v1::PutRequest| {
            let customer = if number < 10 { "leaving" } else { "staying" };
            (put.value, put.indexes) =
                (noise(version + number, 500).into(), vec![entry("customer", text(customer))]);
        }
    };
    // The first versions reach table files; the later ones are in logs, and in hints.
    bucket.load_with(0..500, owned(0)).await;
    bucket
        .client
        .await_done(
            &bucket
                .erase(|erase, filter| {
                    (erase.purge, filter.key_prefix) = (true, Some("none".into()))
                })
                .await,
        )
        .await;
    cluster.kill(&[3]).await;
    bucket.load_with(0..500, owned(1000)).await;
    expiring.load_with(0..500, owned(2000)).await;
    let leaving: Vec<_> =
        [0, 1000, 2000].into_iter().flat_map(|version| version..version + 10).map(marker).collect();
    let is_on_disk = |cluster: &Cluster, marker: &[u8]| {
        cluster.nodes.iter().any(|node| node.has_on_disk(marker))
    };
    assert!(leaving.iter().all(|marker| is_on_disk(&cluster, marker)));

    let index = Some(having("customer", text("leaving")));
    let job =
        bucket.sibling("").erase(|erase, filter| (erase.purge, filter.index) = (true, index)).await;
    assert!(bucket.client.await_blocked(&job, "n4").await.purged.is_empty());
    cluster.start_all().await;
    let receipt = bucket.client.await_done(&job).await;
    assert!(!leaving.iter().any(|marker| is_on_disk(&cluster, marker)));
    assert_eq!(
        receipt.purged.iter().map(|clean| &*clean.holder).collect::<Vec<_>>(),
        ["n1", "n2", "n3", "n4"]
    );
    assert!(
        receipt.purge
            && receipt.changed == 20
            && receipt.purged.iter().all(|clean| at(clean.clean_at) > at(receipt.started_at))
    );
    assert_eq!((bucket.readable(0..500).await, expiring.readable(0..500).await), (490, 490));

    cluster.kill_all();
    cluster.start_all().await;
    assert_eq!(cluster.client().job(&job).await, receipt);
}

#[tokio::test]
async fn a_nearly_full_disk_refuses_values_goes_on_removing_and_recovers() {
    let mut cluster = Cluster::of(1).set("storage.reserve", "96MiB").stopped();
    let _disk = SmallDisk::under(&mut cluster[0], 128);
    cluster.start_all().await;
    let bucket = cluster.client().create("t", deleting(DeleteMode::Immediate)).await;
    let put = async |number| {
        bucket
            .client
            .key_value()
            .put(bucket.put_request(&key(number), noise(number, 256 << 10)))
            .await
    };
    let mut stored = 0;
    let refusal = loop {
        match put(stored).await {
            Ok(_) => stored += 1,
            Err(refusal) => break refusal,
        }
    };
    assert!(
        refusal.code() == tonic::Code::ResourceExhausted
            && refusal.message().contains("storage.reserve"),
        "{refusal}"
    );
    // A flush that ends can make room for a few more.
    let more = Cell::new(stored);
    eventually!(
        put(more.replace(more.get() + 1)).await.is_err()
            && bucket.client.is_blocked_by("n1", "free disk").await
    );
    assert!(stored > 50 && bucket.get(&key(stored - 1)).await.found);
    bucket.delete_all(0..10).await;
    bucket.client.await_done(&bucket.erase(|_, _| {}).await).await;
    eventually_eq!(bucket.census().await, [0, 0, 0]);
    eventually!(put(0).await.is_ok() && bucket.client.status().await.blockers.is_empty());
}

#[tokio::test]
async fn a_disk_that_clients_have_filled_gives_space_back() {
    for reserve in ["96MiB", "1MiB"] {
        let mut cluster = Cluster::of(1).set("storage.reserve", reserve).stopped();
        let _disk = SmallDisk::under(&mut cluster[0], 700);
        cluster.start_all().await;
        let (bucket, next) = (cluster.client().create("t", Props::default()).await, Cell::new(0));
        let put = async || {
            let number = next.replace(next.get() + 1);
            let put =
                bucket.put_request(&format!("{}/{number}", number % 5), noise(number, 100_000));
            bucket.client.key_value().put(put).await
        };
        let fill = async || loop {
            if let refusal @ Err(_) = put().await {
                return assert_eq!(reason(refusal), "DISK_FULL");
            }
        };
        // A compaction that ends makes room for a few more.
        for _ in 0..3 {
            futures::future::join_all((0..8).map(|_| fill())).await;
            bucket.client.await_agreed(now()).await;
        }
        let ([stored, ..], full) = (bucket.census().await, cluster[0].disk_bytes());
        assert!(stored > 5000, "{stored} values");

        let erase = bucket.erase(|_, filter| filter.key_prefix = Some("0/".into())).await;
        let erased = bucket.client.await_done(&erase).await.changed;
        eventually!(cluster[0].disk_bytes() < full - erased * 80_000);
        assert_eq!(bucket.census().await[0], stored - erased);
        futures::future::join_all((0..8).map(|_| fill())).await;
        bucket.drop_with(|_| {}).await;
        eventually!(cluster[0].disk_bytes() < full / 10);
        assert!(cluster[0].is_ready().await && !cluster[0].log().contains("No space left"));
    }
}

#[tokio::test]
async fn an_erase_frees_a_disk_that_something_else_has_filled() {
    let mut cluster = Cluster::of(1).stopped();
    let disk = SmallDisk::under(&mut cluster[0], 200);
    cluster.start_all().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    for keys in (0..400).step_by(100).map(|first| first..first + 100) {
        bucket.load_with(keys, |number, put| put.value = noise(number, 100_000).into()).await;
    }
    // It leaves no compaction to be done.
    let nothing = bucket
        .erase(|erase, filter| (erase.purge, filter.key_prefix) = (true, Some("none".into())));
    bucket.client.await_done(&nothing.await).await;
    disk.fill_but_for(14 << 20);
    let gauge = |name| cluster[0].metric(name);
    eventually!(gauge("ebb_disk_free_bytes").await < gauge("ebb_disk_reserve_bytes").await / 2.0);

    assert_eq!(bucket.client.await_done(&bucket.erase(|_, _| {}).await).await.changed, 400);
    eventually!(bucket.try_put("k", "v", |_| {}).await.is_ok());
}

#[tokio::test]
async fn the_largest_values_at_once_do_not_overrun_a_small_disk() {
    let mut cluster = Cluster::of(1).stopped();
    let _disk = SmallDisk::under(&mut cluster[0], 200);
    cluster.start_all().await;
    let (bucket, next) = (cluster.client().create("t", Props::default()).await, Cell::new(0));
    let fill = async |_| loop {
        let number = next.replace(next.get() + 1);
        let put = bucket.put_request(&key(number), noise(number, 16 << 20));
        if let refusal @ Err(_) = bucket.client.key_value().put(put).await {
            return reason(refusal);
        }
    };
    for _ in 0..4 {
        let reasons = futures::future::join_all((0..6).map(fill)).await;
        assert!(reasons.contains(&"DISK_FULL"), "{reasons:?}");
        bucket.client.await_agreed(now()).await;
    }
    assert!(bucket.census().await[0] >= 2);
    bucket.drop_with(|_| {}).await;
    eventually!(cluster[0].disk_bytes() < 10 << 20);
    assert!(cluster[0].is_ready().await);
}

#[tokio::test]
async fn touches_go_on_below_the_reserve_and_their_space_returns() {
    let mut cluster = Cluster::of(1).set("storage.reserve", "120MiB").stopped();
    let _disk = SmallDisk::under(&mut cluster[0], 160);
    cluster.start_all().await;
    let (bucket, mut stored) = (cluster.client().create("t", Ttl::Backend.of(DAY)).await, 0);
    let put = |number| bucket.put_request(&key(number), noise(number, 100_000));
    while bucket.client.key_value().put(put(stored)).await.is_ok() {
        stored += 1;
    }
    let full = cluster[0].disk_bytes();
    for number in 0..stored {
        bucket.touch(&key(number)).await;
    }
    assert!(stored > 200);
    eventually!(cluster[0].disk_bytes() < full + (6 << 20));
}
