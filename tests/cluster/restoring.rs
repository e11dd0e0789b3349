//! A restore is whole or refused.

use std::path::{Path, PathBuf};
use std::process::Command;

use ebb_tests::*;
use proto::v1::Props;

use crate::*;

async fn ebb(arguments: &[&str], backup: &Path) -> Output {
    let mut command = Command::new(binary());
    command.arg("backup").args(arguments).arg(backup).current_dir(backup.parent().unwrap());
    Output::of(command, b"").await
}

async fn copy(from: &Path, to: &Path) {
    kv_store::files::remove_dir(to).unwrap();
    let mut command = Command::new("cp");
    command.arg("-r").args([from, to]);
    Output::of(command, b"").await.ok();
}

/// The largest file of n2's part whose name has this in it.
fn file(backup: &Path, name: &str) -> PathBuf {
    let paths = std::fs::read_dir(backup.join("n2")).unwrap().map(|entry| entry.unwrap().path());
    let named = paths.filter(|path| path.file_name().unwrap().to_str().unwrap().contains(name));
    named.max_by_key(|path| path.metadata().unwrap().len()).unwrap()
}

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = std::fs::read(path).unwrap();
    change(&mut bytes);
    std::fs::write(path, bytes).unwrap();
}

/// Damages a copy of a backup, and expects both commands to refuse it and write nothing.
async fn refuses(backup: &Path, cause: &str, damage: impl AsyncFnOnce(&Path)) {
    let damaged = backup.with_file_name("damaged");
    copy(backup, &damaged).await;
    damage(&damaged).await;
    ebb(&["verify"], &damaged).await.fails(2, cause);
    ebb(&["restore", "--data-dir", "restored"], &damaged).await.fails(2, cause);
    assert!(!backup.with_file_name("restored").exists());
}

async fn refuses_every_damage_to_checkpoints(backup: &Path) {
    assert!(ebb(&["verify"], backup).await.ok().contains("intact"));
    let length = file(backup, "MANIFEST").metadata().unwrap().len() as usize;
    for kept in [0, length / 4, length / 2, length - 400] {
        refuses(backup, "n2", async |at| edit(&file(at, "MANIFEST"), |bytes| bytes.truncate(kept)))
            .await;
    }
    for name in [".sst", "CURRENT", "MANIFEST"] {
        refuses(backup, "n2", async |at| std::fs::remove_file(file(at, name)).unwrap()).await;
    }
    refuses(backup, "n2", async |at| edit(&file(at, ".sst"), |bytes| bytes[20] ^= 1)).await;
    refuses(backup, "n2", async |at| edit(&file(at, ".sst"), |bytes| bytes.truncate(100))).await;
    refuses(backup, "n2", async |at| std::fs::remove_dir_all(at.join("n2")).unwrap()).await;
    refuses(backup, "checkpoint of n", async |at| copy(&at.join("n1"), &at.join("n2")).await).await;
    refuses(backup, "manifest.json", async |at| {
        edit(&at.join("manifest.json"), |bytes| bytes.truncate(50))
    })
    .await;
}

#[tokio::test]
async fn a_backup_with_any_part_missing_damaged_or_foreign_is_refused() {
    let cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    bucket.load(0..300).await;
    cluster.ebb("backup create earlier --wait").await.ok();
    bucket.delete_all(0..100).await;
    bucket.load(300..500).await;
    cluster.ebb("backup create backup --wait").await.ok();
    let (backup, earlier) = (cluster.dir().join("backup"), cluster.dir().join("earlier"));
    let largest = |at: &Path| {
        files_under(&at.join("n2"))
            .into_iter()
            .max_by_key(|it| it.metadata().unwrap().len())
            .unwrap()
    };
    let listing = |at: &Path| {
        files_under(&at.join("n2"))
            .into_iter()
            .find(|it| it.to_str().unwrap().contains("/part-"))
            .unwrap()
    };
    for pick in [&largest as &dyn Fn(&Path) -> PathBuf, &listing] {
        refuses(&backup, "is missing", async |at| std::fs::remove_file(pick(at)).unwrap()).await;
        refuses(&backup, "is damaged", async |at| edit(&pick(at), |bytes| bytes[20] ^= 1)).await;
        refuses(&backup, "is damaged", async |at| edit(&pick(at), |bytes| bytes.truncate(30)))
            .await;
    }
    refuses(&backup, "n2", async |at| std::fs::remove_dir_all(at.join("n2")).unwrap()).await;
    refuses(&backup, "n2", async |at| copy(&earlier.join("n2"), &at.join("n2")).await).await;
    refuses(&backup, "garbled", async |at| {
        edit(&at.join("manifest.json"), |bytes| bytes.truncate(50))
    })
    .await;
    let rename = |bytes: &mut Vec<u8>| {
        *bytes = String::from_utf8_lossy(bytes).replace("\"t\"", "\"u\"").into()
    };
    refuses(&backup, "has been changed", async |at| edit(&at.join("manifest.json"), rename)).await;
}

#[tokio::test]
async fn members_that_were_restored_unalike_form_no_cluster() {
    let cluster = Cluster::of(1).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    bucket.load(0..10).await;
    job_of(&cluster, "backup create backup").await;
    let mut restored = Cluster::of(2).stopped();
    let restore = async |node: &Process| {
        let (name, dir) = (&node.name, node.dir.display());
        cluster
            .ebb(&format!("backup restore backup --nodes n1,n2 --name {name} --data-dir {dir}"))
            .await
            .ok()
    };
    restore(&restored[0]).await;
    job_of(&cluster, &format!("fold erase t/b --key-prefix {} --purge --yes", key(0))).await;
    restore(&restored[1]).await;
    restored.nodes.iter_mut().for_each(Process::spawn);
    eventually!(restored.nodes.iter().any(|it| it.log().contains("not restored from the same")));

    restored.kill_all();
    for node in &restored.nodes {
        node.wipe("");
        restore(node).await;
    }
    restored.start_all().await;
    assert_eq!(bucket.via(restored.client()).readable(0..10).await, 9);
}

#[tokio::test]
async fn a_format_1_backup_is_checked_and_restores_whole() {
    let (fixture, mut restored) = (tempfile::TempDir::new().unwrap(), Cluster::of(4).stopped());
    unpack("format-1-cluster", fixture.path()).await;
    let backup = fixture.path().join("backup");
    refuses_every_damage_to_checkpoints(&backup).await;
    ebb(&["restore", "--data-dir", restored.dir().to_str().unwrap()], &backup).await.ok();
    restored.start_all().await;
    crate::upgrade::check_records(&restored.client()).await;
}
