//! Stores that have lost a table file.

use std::path::PathBuf;

use ebb_tests::*;
use proto::v1::{Props, ReplicaState};

use crate::*;

async fn with_tables(nodes: usize) -> (Cluster, Bucket) {
    let mut cluster = Cluster::of(nodes).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    bucket.load_with(0..2000, |_, put| on_all_replicas(put)).await;
    // Opening a store moves what its write-ahead log holds into tables.
    cluster.nodes.iter_mut().for_each(Process::kill);
    cluster.start_all().await;
    (cluster, bucket)
}

/// Takes the largest away, and gives its name and its bytes.
fn lose_a_table(node: &Process) -> (PathBuf, Vec<u8>) {
    let files = std::fs::read_dir(node.dir.join("vnode")).unwrap().map(|file| file.unwrap().path());
    let tables = files.filter(|path| path.extension().is_some_and(|extension| extension == "sst"));
    let table = tables.max_by_key(|path| path.metadata().unwrap().len()).unwrap();
    let bytes = std::fs::read(&table).unwrap();
    std::fs::remove_file(&table).unwrap();
    (table, bytes)
}

#[tokio::test]
async fn a_loss_is_found_at_the_start_or_by_a_backup_and_the_store_is_replaced() {
    let (mut cluster, bucket) = with_tables(3).await;
    cluster[2].kill();
    lose_a_table(&cluster[2]);
    cluster.start_all().await;
    assert!(cluster[2].log().contains("cannot be used"));
    eventually_eq!(bucket.agreeing(0..2000, ReplicaState::Live).await, 2000);
    cluster.await_views().await;

    lose_a_table(&cluster[1]);
    cluster.ebb("backup create backup").await.ok();
    eventually!(cluster[1].exit().is_some());
    cluster.start_all().await;
    eventually!(cluster.ebb("backup verify backup").await.code == 0);
    assert_eq!(bucket.agreeing(0..2000, ReplicaState::Live).await, 2000);
}

#[tokio::test]
async fn a_lone_node_waits_for_the_file_that_it_names() {
    let (mut cluster, bucket) = with_tables(1).await;
    cluster[0].kill();
    let (table, bytes) = lose_a_table(&cluster[0]);
    cluster[0].spawn();
    let name = table.file_name().unwrap().to_str().unwrap();
    eventually!(cluster[0].log().contains("no other current replica"));
    eventually!(cluster[0].client().is_blocked_by("n1", name).await);
    cluster[0].kill();
    std::fs::write(table, bytes).unwrap();
    cluster.start_all().await;
    assert_eq!(bucket.via(cluster.client()).census().await, [2000, 0, 0]);
}

#[tokio::test]
async fn what_was_set_aside_stays_if_the_replica_that_was_to_refill_it_is_lost_too() {
    let (mut cluster, bucket) = with_tables(3).await;
    cluster.nodes.iter_mut().for_each(Process::kill);
    let [(table, bytes), _] = [0, 1].map(|node| lose_a_table(&cluster[node]));
    (0..2).for_each(|node| cluster[node].spawn());
    eventually!((0..2).all(|node| cluster[node].dir.join("vnode.aside").exists()));
    cluster[2].wipe("vnode");
    cluster[2].spawn();
    eventually!(cluster[2].log().contains("the store has been refilled"));
    for name in ["n1", "n2"] {
        eventually!(cluster[2].client().is_blocked_by(name, "may be the last copy").await);
    }

    (0..2).for_each(|node| cluster[node].kill());
    cluster[0].wipe("vnode");
    std::fs::rename(cluster[0].dir.join("vnode.aside"), cluster[0].dir.join("vnode")).unwrap();
    std::fs::write(table, bytes).unwrap();
    cluster[0].set("storage.if_restored", "keep");
    cluster[1].set("storage.if_restored", "discard");
    cluster.start_all().await;
    eventually_eq!(bucket.agreeing(0..2000, ReplicaState::Live).await, 2000);
}

#[tokio::test]
async fn a_corrupt_store_with_a_last_copy_is_gone_round_until_it_is_discarded() {
    let (mut cluster, bucket) = with_tables(3).await;
    bucket.client.create("single", Props { n_val: Some(1), ..Props::default() }).await;
    cluster.await_views().await;
    lose_a_table(&cluster[1]);
    cluster.ebb("backup create backup").await.ok();
    eventually!(bucket.client.is_blocked_by("n2", "no other node can replace").await);
    bucket.load(2000..2100).await;
    assert_eq!(bucket.count(|_| {}).await.count, 2100);

    cluster[1].kill();
    cluster[1].set("storage.if_restored", "discard");
    cluster.start_all().await;
    eventually_eq!(bucket.agreeing(0..2100, ReplicaState::Live).await, 2100);
}
