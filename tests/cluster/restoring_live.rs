//! `ebb restore`, into a cluster that runs.

use ebb_tests::*;
use proto::v1::{self, Props, ReplicaState};
use serde_json::json;

use crate::*;

async fn siblings(bucket: &Bucket, numbers: std::ops::Range<usize>) -> Vec<Vec<v1::Sibling>> {
    let sorted = |mut got: v1::GetResponse| {
        got.siblings.sort_by(|a, b| a.value.cmp(&b.value));
        got.siblings
    };
    bucket.get_all(numbers).await.into_iter().map(sorted).collect()
}

#[tokio::test]
async fn a_restore_keeps_dates_indexes_and_siblings_in_a_cluster_of_another_shape() {
    let (from, into) =
        tokio::join!(Cluster::of(1).start(), Cluster::of(4).set("cluster.ring_size", "8").start());
    let bucket = from.client().create("t", Ttl::Sweeper.of(30 * DAY)).await;
    let dress = |at: usize, put: &mut v1::PutRequest| {
        aged(put, at as i64 * 60);
        (put.indexes, put.ttl) = (
            vec![entry("n", number(at as i64 % 3))],
            seconds(DAY).filter(|_| at.is_multiple_of(2)),
        );
        put.metadata = [("by".to_owned(), "test".to_owned())].into();
    };
    bucket.load_with(0..600, dress).await;
    bucket.put(&key(1), "a sibling").await;
    bucket.touch(&key(3)).await;
    bucket.delete(&key(5)).await;
    bucket.try_put("large", "", |put| put.value = noise(0, 16 << 20).into()).await.unwrap();
    bucket.sibling("other").load(0..10).await;
    let backup = job_of(&from, "backup create backup").await.directory;

    into.ebb(&format!("restore {backup} t/b")).await.fails(3, "create it");
    let copy =
        into.client().create("t", Props { n_val: Some(2), ..Ttl::Sweeper.of(30 * DAY) }).await;
    into.ebb(&format!("restore {backup} nothing/b --to t/b")).await.fails(3, "has no bucket type");
    into.ebb("restore nowhere t/b").await.fails(2, "no whole backup");
    for changed in [600, 0] {
        assert_eq!(job_of(&into, &format!("restore {backup} t/b")).await.changed, changed);
        assert!(siblings(&copy, 0..600).await == siblings(&bucket, 0..600).await);
    }
    assert!(copy.get("large").await.siblings == bucket.get("large").await.siblings);
    assert_eq!((copy.keys().await.len(), copy.sibling("other").keys().await.len()), (600, 0));
    assert_eq!(copy.agreeing(6..600, ReplicaState::Live).await, 594);
    assert_eq!(copy.query("n", |query| query.equals = number(0)).await.len(), 200);

    let narrow =
        format!("restore {backup} t/b --index n:number=0 --end-key {} --to t/some", key(29));
    let job = job_of(&into, &narrow).await;
    assert_eq!((job.changed, &*job.source(), &*job.scope()), (10, "t/b", "t/some"));
    assert_eq!(copy.sibling("some").keys().await, Vec::from_iter((0..30).step_by(3).map(key)));
    let plain = into.client().create("plain", Props::default()).await;
    let request = json!({"source": backup, "filter": {"bucket_type": "t", "all_buckets": true, "end_key": key(9)}, "to_bucket_type": "plain"});
    let started = into.grpcurl("Backups/Restore", request).await.json();
    into.client().await_done(started["jobId"].as_str().unwrap()).await;
    assert_eq!((plain.keys().await.len(), plain.sibling("other").keys().await.len()), (9, 10));
}

#[tokio::test]
async fn a_restore_replaces_nothing_later_and_nothing_held() {
    let cluster = Cluster::of(1).start().await;
    for allow_mult in [true, false] {
        let name = format!("t-{allow_mult}");
        let bucket = cluster
            .client()
            .create(&name, Props { allow_mult: Some(allow_mult), ..Props::default() })
            .await;
        let target = bucket.sibling("target");
        for key in ["older", "held"] {
            target.put(key, "before").await;
        }
        target.hold(&name, |filter| filter.key_prefix = Some("held".to_owned())).await;
        for key in ["older", "held", "newer", "imported", "deleted"] {
            bucket.put(key, "backed up").await;
        }
        job_of(&cluster, &format!("backup create {name}")).await;
        target.put("newer", "after").await;
        target.try_put("imported", "after", |put| aged(put, HOUR)).await.unwrap();
        target.put("deleted", "after").await;
        target.delete("deleted").await;

        let job = job_of(&cluster, &format!("restore {name} {name}/b --to {name}/target")).await;
        assert_eq!((job.changed, job.skipped, job.held), (2, 2, 1));
        for (key, value) in [
            ("older", "backed up"),
            ("held", "before"),
            ("newer", "after"),
            ("imported", "after"),
            ("deleted", "backed up"),
        ] {
            assert_eq!(target.values(key).await, [value], "{key}");
        }
    }
}

#[tokio::test]
async fn a_restore_goes_on_when_its_sweeper_is_killed() {
    let mut cluster = Cluster::of(3).set("cluster.ring_size", "8").start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    bucket.load(0..1000).await;
    job_of(&cluster, "backup create backup").await;
    bucket.client.await_done(&bucket.erase(|_, _| {}).await).await;
    let job = start_job(&cluster, "restore backup t/b --rate-limit 250").await;
    eventually!(bucket.client.job(&job).await.changed > 0);
    let sweeper = cluster.index_of(&bucket.client.job(&job).await.sweeper);
    cluster.kill(&[sweeper]).await;
    let bucket = bucket.via(cluster.client());
    bucket.client.await_done(&job).await;
    cluster.start_all().await;
    eventually_eq!(bucket.agreeing(0..1000, ReplicaState::Live).await, 1000);
    assert!(bucket.get_all(0..1000).await.iter().all(|it| it.siblings.len() == 1));
}

#[tokio::test]
async fn a_later_backup_replaces_what_an_earlier_one_brought_though_it_has_the_same_date() {
    let cluster = Cluster::of(1).start().await;
    let props = Props {
        ttl_from: Some(v1::TtlFrom::FirstWrite.into()),
        allow_mult: Some(false),
        ..Ttl::Sweeper.of(DAY)
    };
    let bucket = cluster.client().create("t", props).await;
    for day in ["monday", "tuesday"] {
        bucket.put("k", day).await;
        job_of(&cluster, &format!("backup create {day}")).await;
    }
    for (day, value) in [("monday", "monday"), ("tuesday", "tuesday"), ("monday", "tuesday")] {
        job_of(&cluster, &format!("restore {day} t/b --to t/copy")).await;
        assert_eq!(bucket.sibling("copy").values("k").await, [value]);
    }
}

#[tokio::test]
async fn a_prune_spares_the_backup_that_a_restore_is_reading() {
    let cluster = Cluster::of(1).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    bucket.load(0..200).await;
    for name in ["a", "b", "c"] {
        job_of(&cluster, &format!("backup create all/{name}")).await;
    }
    let restore = start_job(&cluster, "restore all/a t/b --to t/copy --rate-limit 1").await;
    let pruned = async || job_of(&cluster, "backup prune all --keep 1s").await.changed;
    eventually_eq!(pruned().await, 1);
    cluster.ebb("backup verify all/a").await.ok();
    cluster.ebb(&format!("job cancel {restore}")).await.ok();
    eventually_eq!(pruned().await, 1);
}

#[tokio::test]
async fn a_value_keeps_its_deadline_in_a_bucket_without_a_ttl() {
    let cluster = Cluster::of(1).start().await;
    let bucket = cluster.client().create("t", Ttl::Sweeper.of(DAY)).await;
    bucket.put("k", "v").await;
    job_of(&cluster, "backup create backup").await;
    job_of(&cluster, "restore backup t/b --to default/b").await;
    let deadline = async |of: &Bucket| of.get("k").await.siblings[0].expires_at.unwrap();
    assert_eq!(deadline(&cluster.client().bucket("", "b")).await, deadline(&bucket).await);
}
