//! Backup, restore, export and import.

use std::cell::Cell;

use ebb_tests::*;
use proto::v1::{self, DeleteMode, JobState, Props};

use crate::*;

#[tokio::test]
async fn a_backup_under_load_and_without_a_node_restores_every_write_from_before_it_on_other_nodes()
{
    let mut cluster = Cluster::of(4).start().await;
    let bucket = cluster
        .client()
        .create(
            "t",
            Props { delete_mode: Some(DeleteMode::Immediate.into()), ..Ttl::Sweeper.of(DAY) },
        )
        .await;
    bucket.load_with(0..2000, |_, put| put.indexes = vec![entry("all", text("yes"))]).await;
    bucket.sibling("dropped").load(0..10).await;
    bucket.sibling("dropped").drop_with(|_| {}).await;
    // Some of these are held by fallbacks when the backup is asked for.
    cluster.kill(&[3]).await;
    bucket.delete_all(0..500).await;
    bucket.load(2000..2500).await;
    let (directory, done) = (cluster.dir().join("backup").display().to_string(), Cell::new(false));
    let load = async {
        for first in (2500..).step_by(50).take_while(|_| !done.get()) {
            bucket.load(first..first + 50).await;
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
        }
    };
    let back_up = async {
        assert_eq!(job_of(&cluster, "backup create backup").await.directory, directory);
        cluster.start_all().await;
        done.set(true);
    };
    tokio::join!(load, back_up);
    let before = bucket.get_all(0..2500).await;
    bucket.delete(&key(600)).await;

    let again = bucket
        .client
        .cluster()
        .backup(v1::BackupRequest { directory: directory.clone(), ..Default::default() })
        .await;
    let again = again.unwrap().into_inner().job_id;
    eventually_eq!(bucket.client.job(&again).await.state(), JobState::Failed);
    assert!(bucket.client.job(&again).await.error.contains("not empty"));
    cluster.ebb("backup restore nowhere --data-dir x").await.fails(2, "no whole backup");
    cluster.ebb("backup restore backup --name n1 --data-dir n1").await.fails(2, "not empty");

    let mut restored = Cluster::of(0).member("a", &[]).member("b", &[]).stopped();
    restore_into(&restored, &cluster, "backup").await.ok();

    let old_id = bucket.client.status().await.cluster_id;
    cluster.kill_all();
    restored.start_all().await;
    let bucket = bucket.via(restored.client());
    let siblings =
        |all: Vec<v1::GetResponse>| Vec::from_iter(all.into_iter().map(|got| got.siblings));
    assert!(siblings(bucket.get_all(0..2500).await) == siblings(before));
    assert_eq!(bucket.query("all", |query| query.equals = text("yes")).await.len(), 1500);
    assert_eq!(
        (
            bucket.sibling("dropped").keys().await.len(),
            bucket.props().await.props.unwrap().sweeper_object_ttl
        ),
        (0, seconds(DAY))
    );
    assert_ne!(bucket.client.status().await.cluster_id, old_id);
    bucket.client.await_done(&bucket.erase(|_, _| {}).await).await;
    eventually_eq!(bucket.census().await, [0; 3]);
}

#[tokio::test]
async fn a_backup_links_what_the_one_before_has_and_stands_without_it() {
    let cluster = Cluster::of(3).set("cluster.ring_size", "8").start().await;
    let bucket =
        cluster.client().create("t", Props { allow_mult: Some(false), ..Props::default() }).await;
    bucket.load_with(0..2000, |number, put| put.value = noise(number, 1000).into()).await;
    let first = job_of(&cluster, "backup create all/first").await;
    bucket.load(0..20).await;
    bucket.delete_all(20..40).await;
    let second = job_of(&cluster, "backup create all/second").await;
    assert!(first.bytes_sent > 2_000_000 && second.bytes_sent < 20_000, "{first:?} {second:?}");

    // Damage that both share is found, and the next backup does not take it over.
    let all = cluster.dir().join("all");
    let largest = files_under(&all.join("second"))
        .into_iter()
        .max_by_key(|it| it.metadata().unwrap().len())
        .unwrap();
    std::fs::write(&largest, "rotten").unwrap();
    cluster.ebb("backup verify all/second").await.fails(2, "is damaged");
    job_of(&cluster, "backup create all/third").await;
    cluster.ebb("backup prune all").await.fails(2, "how long to keep");
    assert_eq!(job_of(&cluster, "backup prune all --keep 1h").await.changed, 0);
    assert_eq!(job_of(&cluster, "backup prune all --keep 0s").await.changed, 2);
    for listing in ["backup list", "backup list all"] {
        let listed =
            cluster.ebb(&format!("{listing} --output json")).await.json()["backups"].clone();
        assert_eq!(
            (listed.as_array().unwrap().len(), &listed[0]["place"]),
            (1, &all.join("third").to_str().into())
        );
    }
    assert!(!all.join("first").exists());

    let mut restored = Cluster::of(1).stopped();
    restore_into(&restored, &cluster, "all").await.ok();
    restored.start_all().await;
    let (ours, theirs) =
        (bucket.get_all(0..2000).await, bucket.via(restored.client()).get_all(0..2000).await);
    assert!(ours.iter().map(|it| &it.siblings).eq(theirs.iter().map(|it| &it.siblings)));
}

#[tokio::test]
async fn a_backup_waits_for_the_only_replica_of_some_keys() {
    let mut cluster = Cluster::of(3).set("cluster.ring_size", "8").start().await;
    let bucket = cluster.client().create("t", Props { n_val: Some(1), ..Props::default() }).await;
    bucket.load(0..100).await;
    cluster.kill(&[2]).await;
    let job = start_job(&cluster, "backup create backup").await;
    bucket.client.await_blocked(&job, "n3").await;
    cluster.start_all().await;
    assert_eq!(bucket.client.await_done(&job).await.changed, 100);
}

#[tokio::test]
async fn export_then_import_gives_the_same_objects() {
    let cluster = Cluster::of(1).start().await;
    let from = cluster.client().create("t", Ttl::Sweeper.of(30 * DAY)).await;
    from.load_with(0..1200, |number, put| aged(put, number as i64 * 60)).await;
    let odd = "a \"key\",\nwith ü";
    for value in [&b"\xff\x00binary"[..], b"text\n", b""] {
        let put = v1::PutRequest {
            content_type: "text/plain".to_owned(),
            metadata: [("by".to_owned(), "=test".to_owned())].into(),
            indexes: vec![entry("n", number(i64::MIN)), entry("n", text("7"))],
            ttl: seconds(DAY).filter(|_| value.is_empty()),
            ..from.put_request(odd, value)
        };
        from.client.key_value().put(put).await.unwrap();
    }
    from.client.key_value().put(from.put_request("large", vec![0xfe; 16 << 20])).await.unwrap();
    from.delete(&key(0)).await;

    cluster.ebb("export t/b all.jsonl").await.ok();
    cluster.ebb("export t/b all.jsonl").await.fails(1, "exists");
    for expected in [1203, 0] {
        assert_eq!(
            cluster.ebb("import t/copy all.jsonl --output json").await.json()["stored"],
            expected
        );
    }
    let (copy, keys) = (from.sibling("copy"), from.keys().await);
    assert_eq!((copy.keys().await, copy.get(odd).await.siblings.len()), (keys.clone(), 3));
    for key in &keys {
        assert!(copy.get(key).await.siblings == from.get(key).await.siblings, "{key}");
    }
}
