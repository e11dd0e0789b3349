//! Both TTLs: on time, for good, and never at the cost of what is live.

use std::time::Duration;

use ebb_tests::*;
use proto::v1::{DeleteMode, Props, PutOutcome, ReplicaState};

use crate::*;

/// Writes a key and returns its context and deadline.
async fn put_expiring(bucket: &Bucket, key: &str) -> (bytes::Bytes, kv_core::Stamp) {
    let put = bucket.try_put(key, "old", |put| {
        (put.return_body, put.indexes) = (true, vec![entry("tag", text("x"))]);
        on_all_replicas(put);
    });
    let put = put.await.unwrap();
    (put.context, put.siblings.first().map_or(now(), |sibling| at(sibling.expires_at)))
}

#[tokio::test]
async fn a_key_is_readable_until_its_deadline_and_never_after() {
    let cluster = Cluster::of(3).start().await;
    for_both_ttls(async |ttl| {
        let bucket = cluster
            .client()
            .create(&ttl.name(), Props { delete_mode: Some(DeleteMode::Keep.into()), ..ttl.of(4) })
            .await;
        let (_, deadline) = put_expiring(&bucket, "k").await;
        let gateways = [0, 1, 2].map(|node| bucket.via(cluster.client_at(node)));
        let (mut before, mut after) = (0, 0);
        for gateway in gateways.iter().cycle() {
            let (sent, found, answered) = (now(), gateway.get("k").await.found, now());
            assert!(found || answered >= deadline, "{ttl:?} hid the key early");
            assert!(!found || sent < deadline, "{ttl:?} showed the key late");
            (before, after) = (before + usize::from(found), after + usize::from(!found));
            if after == 30 {
                break;
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        assert!(before > 0);

        assert_eq!(bucket.get("k").await.context.is_empty(), ttl == Ttl::Backend);
        assert!(!bucket.try_get("k", |get| get.head = true).await.unwrap().found);
        assert!(!bucket.touch("k").await.found);
        assert!(bucket.keys().await.is_empty());
        assert!(bucket.query("tag", |query| query.equals = text("x")).await.is_empty());
        assert_eq!((bucket.stats().await.total_count, bucket.count(|_| {}).await.count), (0, 0));
        assert!(bucket.client.bucket_names(&ttl.name(), 0).await.is_empty());
        let created = bucket
            .try_put("k", "new", |put| (put.if_none_match, put.return_body) = (true, true))
            .await;
        assert_eq!(values(&created.unwrap().siblings), ["new"]);
    })
    .await;
}

#[tokio::test]
async fn raising_or_removing_a_ttl_revives_nothing() {
    let mut cluster = Cluster::of(3).start().await;
    for_both_ttls(async |ttl| {
        let bucket = cluster.client().create(&ttl.name(), ttl.of(2)).await;
        let (context, _) = put_expiring(&bucket, "with context").await;
        put_expiring(&bucket, "blind").await;
        put_expiring(&bucket.sibling("own"), "left").await;
        until(put_expiring(&bucket, "left").await.1).await;

        bucket.sibling("own").update(ttl.of(0)).await;
        bucket.sibling("").update(ttl.of(DAY)).await;
        for (key, context) in [("with context", context), ("blind", Default::default())] {
            bucket.put_over(key, "new", &context).await;
            assert_eq!(bucket.values(key).await, ["new"]);
        }
        assert!(!bucket.get("left").await.found && !bucket.sibling("own").get("left").await.found);
    })
    .await;
    cluster.kill_all();
    cluster.start_all().await;
    for_both_ttls(async |ttl| {
        let bucket = cluster.client().bucket(&ttl.name(), "b");
        assert_eq!(bucket.keys().await, ["blind", "with context"]);
        eventually_eq!(bucket.sibling("").census().await, [2, 0, 0]);
    })
    .await;
}

#[tokio::test]
async fn a_rewrite_of_an_expired_key_reads_back_alone() {
    let cluster = Cluster::of(3).start().await;
    for_both_ttls(async |ttl| {
        let bucket = cluster.client().create(&ttl.name(), ttl.of(HOUR)).await;
        let contexts = bucket.load_with(0..2, |_, put| aged(put, HOUR - 2)).await;
        eventually_eq!(bucket.readable(0..2).await, 0);
        bucket.put_over(&key(0), "new", &contexts[0]).await;
        bucket.put(&key(1), "new").await;
        for number in 0..2 {
            assert_eq!(bucket.values(&key(number)).await, ["new"]);
        }
    })
    .await;
}

#[tokio::test]
async fn long_ttls_give_the_right_deadline_in_any_year() {
    const YEAR: i64 = 31_557_600;
    // The clocks of now, of 2038 and of 2106, where 32 bits of seconds run out.
    let run = async |offset: &str| {
        let mut cluster = Cluster::of(1).set("testing.clock_offset", offset).start().await;
        let mut written = Vec::new();
        for ttl in [Ttl::Sweeper, Ttl::Backend] {
            for length in [15 * YEAR, 1 << 31, 100 * YEAR] {
                let bucket =
                    cluster.client().create(&format!("{ttl:?}{length}"), ttl.of(length)).await;
                bucket.put("k", "v").await;
                bucket.put("other", "v").await;
                bucket.delete("other").await;
                written.push((bucket, length));
            }
            for length in [100 * YEAR + 1, 1 << 32, 315_576_000_000, i64::MAX] {
                assert_eq!(
                    reason(cluster.client().try_create("too long", ttl.of(length)).await.map(drop)),
                    "INVALID_PROPERTY"
                );
            }
        }
        eventually!(cluster.metric("ebb_janitor_compactions_total").await >= 6);
        cluster.kill_all();
        cluster.start_all().await;
        for (bucket, length) in written {
            let sibling = &bucket.via(cluster.client()).get("k").await.siblings[0];
            assert_eq!(
                at(sibling.expires_at).since(at(sibling.last_modified)).as_secs(),
                length.unsigned_abs()
            );
        }
    };
    tokio::join!(run("0s"), run("12years"), run("80years"));
}

#[tokio::test]
async fn switching_the_kind_of_ttl_loses_nothing_live() {
    let cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    let mut loaded = 0;
    for (step, props) in [
        Ttl::Backend.of(10 * DAY),
        Ttl::Sweeper.of(10 * DAY),
        Ttl::Backend.of(10 * DAY),
        Ttl::Sweeper.of(10 * DAY),
    ]
    .into_iter()
    .enumerate()
    {
        let dated = |number, put: &mut _| aged(put, if number % 2 == 0 { 5 * DAY } else { HOUR });
        bucket.load_with(loaded..loaded + 500, dated).await;
        loaded += 500;
        let updated = bucket.update(props).await;
        assert_eq!(updated.would_expire, 0);
        bucket.touch(&key(2 * step + 1)).await;
        assert_eq!((bucket.readable(0..loaded).await, bucket.keys().await.len()), (loaded, loaded));
        assert_eq!(bucket.census().await, [loaded as u64, 0, 0]);
        assert_eq!(bucket.client.await_done(&updated.job_id).await.changed, 0);
    }
    // The sweeper finds what was written while the bucket was outside the AAE store.
    let shortened = bucket.update(Ttl::Sweeper.of(DAY)).await;
    assert_eq!(
        (shortened.would_expire, bucket.client.await_done(&shortened.job_id).await.changed),
        (1000, 1000)
    );
    assert_eq!(bucket.readable(0..loaded).await, 1000);
    eventually_eq!(bucket.census().await, [1000, 0, 0]);
}

#[tokio::test]
async fn killing_every_node_loses_no_acknowledged_write() {
    let mut cluster = Cluster::of(3).start().await;
    let buckets = [
        cluster.client().create("sweeper", Ttl::Sweeper.of(DAY)).await,
        cluster.client().create("backend", Ttl::Backend.of(DAY)).await,
    ];
    let acknowledged = std::cell::RefCell::new(Vec::new());
    let write = async |writer: usize| {
        for number in (writer..).step_by(16) {
            match buckets[number % 2].try_put(&key(number), &key(number), |_| {}).await {
                Ok(_) => acknowledged.borrow_mut().push(number),
                Err(_) => break,
            }
        }
    };
    let crash = async {
        eventually!(acknowledged.borrow().len() > 3000);
        cluster.kill_all();
    };
    tokio::join!(futures::future::join_all((0..16).map(write)), crash);
    cluster.start_all().await;
    let acknowledged = acknowledged.take();
    let highest = acknowledged.iter().max().unwrap() + 1;
    for (parity, bucket) in buckets.iter().enumerate() {
        let found = bucket.via(cluster.client()).get_all(0..highest).await;
        for &number in acknowledged.iter().filter(|&&number| number % 2 == parity) {
            assert_eq!(values(&found[number].siblings), [key(number)]);
        }
    }
}

#[tokio::test]
async fn each_service_works_as_a_process_of_its_own() {
    let mut builder = Cluster::of(0)
        .member("gateway", &[("node.roles", "gateway")])
        .member("control", &[("node.roles", "control")])
        .member("sweeper", &[("node.roles", "sweeper")]);
    for store in ["v1", "v2", "v3"] {
        builder = builder.member(store, &[("node.roles", "vnode")]);
        builder =
            builder.member(&format!("{store}-aae"), &[("node.roles", "aae"), ("aae.vnode", store)]);
    }
    let cluster = builder.start().await;
    for_both_ttls(async |ttl| {
        let bucket = cluster.client().create(&ttl.name(), ttl.of(100)).await;
        bucket.load_with(0..1000, |number, put| aged(put, if number < 400 { 97 } else { 0 })).await;
        bucket.sibling("").update(ttl.of(90)).await;
        bucket.update(ttl.of(DAY)).await;
        assert_eq!((bucket.readable(0..400).await, bucket.readable(400..1000).await), (0, 600));
        eventually_eq!(bucket.census().await, [600, 0, 0]);
        eventually_eq!(bucket.agreeing(0..400, ReplicaState::Absent).await, 400);
    })
    .await;
    assert!(cluster[cluster.index_of("v1-aae")].metric("ebb_fold_examined_total").await > 0.0);
}

#[tokio::test]
async fn the_backend_ttl_works_with_aae_off_and_the_sweeper_ttl_is_refused() {
    let cluster = Cluster::of(3).set("aae.enabled", "false").start().await;
    assert_eq!(
        reason(cluster.client().try_create("s", Ttl::Sweeper.of(DAY)).await.map(drop)),
        "AAE_OFF"
    );
    let bucket = cluster.client().create("t", Ttl::Backend.of(HOUR)).await;
    assert_eq!(reason(bucket.try_update(Ttl::Sweeper.of(DAY), |_| {}).await), "AAE_OFF");
    bucket
        .load_with(0..300, |number, put| aged(put, if number < 100 { HOUR - 3 } else { 0 }))
        .await;
    bucket.delete_all(100..150).await;
    eventually_eq!(bucket.census().await, [150, 0, 0]);
    assert_eq!(bucket.readable(0..300).await, 150);

    let plain = cluster.client().bucket("default", "plain");
    plain.load(0..100).await;
    assert_eq!(plain.client.await_done(&plain.erase(|_, _| {}).await).await.changed, 100);
    eventually_eq!(plain.census().await, [0, 0, 0]);
}

#[tokio::test]
async fn a_short_lived_overwrite_never_uncovers_the_value_before_it() {
    let mut cluster = Cluster::of(3).start().await;
    let mut buckets = Vec::new();
    for (ttl, allow_mult) in [(Ttl::Sweeper, true), (Ttl::Backend, true), (Ttl::Backend, false)] {
        let props = Props { allow_mult: Some(allow_mult), ..ttl.of(DAY) };
        let bucket = cluster.client().create(&format!("{ttl:?}{allow_mult}"), props).await;
        let contexts = bucket.load_with(0..20, |_, put| on_all_replicas(put)).await;
        assert_eq!(
            reason(bucket.try_put("k", "v", |put| put.ttl = seconds(DAY + 1)).await),
            "INVALID_ARGUMENT"
        );
        buckets.push((bucket, contexts));
    }
    cluster.kill(&[2]).await;
    for (bucket, contexts) in &buckets {
        bucket
            .load_with(0..20, |number, put| {
                (put.ttl, put.context) = (seconds(2), contexts[number].clone())
            })
            .await;
    }
    for (bucket, _) in &buckets {
        eventually_eq!(bucket.readable(0..20).await, 0);
        // A purge of nothing makes every store compact the bucket.
        bucket
            .erase(|erase, filter| (erase.purge, filter.key_prefix) = (true, Some("none".into())))
            .await;
    }
    cluster.start_all().await;
    eventually!(
        cluster.ebb("job list --active --output json").await.json()["jobs"]
            == serde_json::json!([])
    );
    cluster.kill_all();
    cluster.start_all().await;
    for (bucket, _) in &buckets {
        let bucket = bucket.via(cluster.client_at(2));
        assert_eq!((bucket.keys().await.len(), bucket.readable(0..20).await), (0, 0));
    }
}

#[tokio::test]
async fn each_key_expires_once_at_its_last_set_deadline() {
    let cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().create("t", Ttl::Sweeper.of(8)).await;
    // Rewritten keys move in the LMD index; an entry left behind would be swept again and again.
    let contexts = bucket
        .load_with(0..2000, |number, put| put.ttl = seconds(2).filter(|_| number < 1000))
        .await;
    bucket
        .load_with(0..2000, |number, put| {
            (put.context, put.ttl) =
                (contexts[number].clone(), seconds(2).filter(|_| number >= 1000))
        })
        .await;
    bucket.load(2000..3000).await;
    eventually_eq!(bucket.census().await, [0, 0, 0]);
    // Those with their own TTL need no sweep.
    eventually_eq!(cluster.metric("ebb_erased_total").await, 2000);
    eventually!({
        let sweeps = cluster
            .client()
            .jobs()
            .list_sweeps(proto::v1::ListSweepsRequest::default())
            .await
            .unwrap();
        matches!(&sweeps.get_ref().sweeps[..], [idle] if idle.last.is_some() && (idle.backlog, idle.examined) == (0, 0))
    });
}

#[tokio::test]
async fn touch_restarts_the_ttl_and_an_import_keeps_its_date() {
    let cluster = Cluster::of(3).start().await;
    for_both_ttls(async |ttl| {
        let bucket = cluster.client().create(&ttl.name(), ttl.of(HOUR)).await;
        let import = async |value: &str, date| {
            bucket.try_put("k", value, |put| put.last_modified = date).await.unwrap().outcome()
        };
        let date = |age| proto::time::timestamp(now().minus(Duration::from_secs(age)));
        let (stale, recent) = (date(3601), date(600));
        assert_eq!(
            (import("v", stale).await, bucket.get("k").await.found),
            (PutOutcome::Expired, false)
        );
        assert_eq!(
            (import("v", recent).await, import("v", recent).await),
            (PutOutcome::Stored, PutOutcome::NewerExists)
        );
        let before = bucket.get("k").await;
        assert_eq!((before.siblings.len(), before.siblings[0].last_modified), (1, recent));
        let older = bucket
            .try_put("k", "older", |put| {
                (put.last_modified, put.context) = (date(900), before.context)
            })
            .await;
        assert_eq!(older.unwrap().outcome(), PutOutcome::NewerExists);
        let tomorrow = proto::time::timestamp(now().plus(kv_core::base::limits::DAY));
        assert_eq!(
            reason(bucket.try_put("k", "v", |put| put.last_modified = tomorrow).await),
            "INVALID_ARGUMENT"
        );

        let (began, touched) = (now(), bucket.touch("k").await);
        assert!(touched.found && at(touched.expires_at) >= began.plus(Duration::from_secs(3600)));
        let after = bucket.get("k").await;
        assert_eq!(
            (values(&after.siblings), after.siblings[0].expires_at),
            (vec!["v".to_owned()], touched.expires_at)
        );
        bucket.put_over("k", "next", &touched.context).await;
        assert_eq!(bucket.values("k").await, ["next"]);
        assert!(!bucket.touch("never written").await.found);
        assert_eq!(bucket.states("never written").await, [ReplicaState::Absent; 3]);
    })
    .await;
}

#[tokio::test]
async fn a_sweep_reads_only_what_is_due() {
    let cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().create("t", Ttl::Sweeper.of(10 * DAY)).await;
    bucket
        .load_with(0..20_000, |number, put| aged(put, if number < 1000 { 5 * DAY } else { HOUR }))
        .await;
    let before = cluster.metric("ebb_fold_examined_total").await;
    let nothing_due =
        bucket.client.await_done(&bucket.update(Ttl::Sweeper.of(9 * DAY)).await.job_id).await;
    assert_eq!(
        (nothing_due.examined, cluster.metric("ebb_fold_examined_total").await),
        (0, before)
    );
    let some_due =
        bucket.client.await_done(&bucket.update(Ttl::Sweeper.of(DAY)).await.job_id).await;
    assert_eq!((some_due.changed, some_due.examined), (1000, 1000));
}
