//! What was purged cannot be restored.

use ebb_tests::*;
use proto::v1::{self, Props};

use crate::*;

const CUSTOMERS: usize = 10;

fn customer(number: usize) -> String {
    tag(1000 + number % CUSTOMERS)
}

/// Every value is a text of its own, which can be looked for in files.
async fn with_customers(cluster: &Cluster) -> Bucket {
    let bucket = cluster.client().create("crm", Props::default()).await;
    let own = |number, put: &mut v1::PutRequest| {
        (put.value, put.indexes) =
            (tag(number).into(), vec![entry("customer", text(&customer(number)))])
    };
    bucket.load_with(0..200, own).await;
    bucket
}

async fn purge_customer(cluster: &Cluster, number: usize) -> String {
    start_job(
        cluster,
        &format!("fold erase crm/b --index customer={} --purge --yes", customer(number)),
    )
    .await
}

async fn missing(bucket: &Bucket) -> Vec<usize> {
    let found = bucket.get_all(0..200).await;
    (0..200).filter(|&number| !found[number].found).collect()
}

fn of_customers(customers: &[usize]) -> Vec<usize> {
    (0..200).filter(|number| customers.contains(&(number % CUSTOMERS))).collect()
}

#[tokio::test]
async fn no_restore_or_import_brings_back_what_was_purged_after_a_backup() {
    let (cluster, peer) = pair(Cluster::of(3).set("cluster.ring_size", "8"), Cluster::of(1)).await;
    let bucket = with_customers(&cluster).await;
    let backup = job_of(&cluster, "backup create all/first").await.directory;
    cluster.ebb("export crm/b before.jsonl").await.ok();

    let purge = purge_customer(&cluster, 3).await;
    let range = format!("--start-key {} --end-key {}", key(50), key(52));
    let others = [start_job(&cluster, &format!("fold erase crm/b {range} --purge --yes")).await, {
        std::fs::write(cluster.dir().join("keys.txt"), key(7)).unwrap();
        start_job(
            &peer,
            &format!(
                "fold erase crm/b --keys-from {}/keys.txt --purge --yes",
                cluster.dir().display()
            ),
        )
        .await
    }];
    for (at, job) in [(&cluster, &purge), (&cluster, &others[0]), (&peer, &others[1])] {
        at.client().await_done(job).await;
    }
    let purged =
        Vec::from_iter((0..200).filter(|it| it % CUSTOMERS == 3 || [7, 50, 51, 52].contains(it)));
    assert_eq!(missing(&bucket).await, purged);
    let receipt =
        cluster.ebb(&format!("job receipt {purge}")).await.json()["receipt"]["backups"].clone();
    assert_eq!((&receipt[0]["place"], &receipt[0]["expires_at"]), (&backup.into(), &().into()));
    let all = cluster.dir().join("all");
    for name in [customer(3), key(7), key(50), key(52)] {
        assert_eq!(files_with(&all.join("ebb-ledger"), &name), NO_FILE);
    }

    // The next backup shares files with the first, and none that has a purged value.
    job_of(&cluster, "backup create all/second").await;
    assert!(
        files_with(&all.join("first"), &tag(3)).len() == 1
            && files_with(&all.join("second"), &tag(4)).len() == 1
    );
    assert!(purged.iter().all(|&it| files_with(&all.join("second"), &tag(it)).is_empty()));

    bucket.drop_with(|drop| drop.no_undo = true).await;
    let restore = job_of(&cluster, "restore all/first crm/b").await;
    assert_eq!((restore.changed, restore.purged_keys), (176, 24));
    assert_eq!(missing(&bucket).await, purged);
    let at_peer = bucket.via(peer.client());
    eventually_eq!(missing(&at_peer).await, purged);

    let imported = cluster.ebb("import crm/b before.jsonl --output json").await.json();
    assert_eq!((&imported["stored"], &imported["purged"]), (&0.into(), &24.into()));
    let mut restored = Cluster::of(2).stopped();
    assert!(restore_into(&restored, &cluster, "all/first").await.ok().contains("from 24 keys"));
    restored.start_all().await;
    let anew = bucket.via(restored.client());
    assert_eq!(missing(&anew).await, purged);
    assert_eq!(anew.query("customer", |query| query.equals = text(&customer(4))).await.len(), 20);
    let import = format!("import crm/b {}/before.jsonl --output json", cluster.dir().display());
    assert_eq!(restored.ebb(&import).await.json()["purged"], 24);
    for name in [tag(3), tag(7), tag(51), customer(3)] {
        assert_eq!(
            traces([&cluster, &peer, &restored].into_iter().flat_map(|it| &it.nodes), &name),
            NO_FILE
        );
    }

    assert_eq!(restored.ebb(&format!("{import} --with-purged")).await.json()["stored"], 24);
}

#[tokio::test]
async fn a_ledger_that_is_away_blocks_purges_and_refuses_restores() {
    let cluster = Cluster::of(1).start().await;
    let bucket = with_customers(&cluster).await;
    let (place, moved) = (cluster.dir().join("all"), cluster.dir().join("moved"));
    let (ledger, name) = (place.join("ebb-ledger"), place.to_str().unwrap());
    job_of(&cluster, "backup create all/backup").await;
    std::fs::create_dir(&moved).unwrap();
    std::fs::rename(&ledger, moved.join("ebb-ledger")).unwrap();
    let purge = purge_customer(&cluster, 1).await;
    bucket.client.await_blocked(&purge, name).await;
    assert!(!ledger.exists());
    std::fs::rename(moved.join("ebb-ledger"), &ledger).unwrap();
    bucket.client.await_done(&purge).await;
    bucket.client.await_done(&purge_customer(&cluster, 2).await).await;

    let refused = async |cause| {
        cluster.ebb("restore all/backup crm/b").await.fails(5, cause);
        cluster.ebb("backup restore all/backup --data-dir never").await.fails(5, cause);
        cluster.ebb("backup verify all/backup").await.fails(5, cause);
        assert!(!cluster.dir().join("never").exists());
    };
    for file in files_under(&ledger) {
        let intact = std::fs::read(&file).unwrap();
        std::fs::write(&file, String::from_utf8_lossy(&intact).replacen('1', "2", 1)).unwrap();
        refused("has been changed").await;
        std::fs::remove_file(&file).unwrap();
        refused("cannot be read").await;
        std::fs::write(&file, intact).unwrap();
    }
    std::fs::rename(&ledger, moved.join("ebb-ledger")).unwrap();
    refused("--without-ledger").await;
    for (flag, gone) in
        [("--ledger moved", of_customers(&[1, 2])), ("--without-ledger", Vec::new())]
    {
        let restored = restored_from(&cluster, &format!("all/backup {flag}")).await;
        assert_eq!(missing(&bucket.via(restored.client())).await, gone);
    }
    // The cluster itself has not forgotten.
    assert_eq!(job_of(&cluster, "restore all/backup crm/b --without-ledger").await.purged_keys, 40);

    let purge = purge_customer(&cluster, 3).await;
    bucket.client.await_blocked(&purge, name).await;
    cluster.ebb("backup forget elsewhere --yes").await.fails(5, "keeps no ledger");
    cluster.ebb("backup forget all").await.fails(5, "1 backup");
    cluster.ebb("backup forget all/backup --yes").await.ok();
    bucket.client.await_done(&purge).await;

    // A new ledger in its place does not pass for the old one.
    job_of(&cluster, "backup create all/later").await;
    refused("begun again").await;
}

#[tokio::test]
async fn a_restored_cluster_goes_on_with_the_ledger() {
    let mut cluster = Cluster::of(1).start().await;
    let bucket = with_customers(&cluster).await;
    let backup = job_of(&cluster, "backup create backup").await.directory;
    let [mut second, mut third] = [(); 2].map(|()| Cluster::of(1).stopped());
    restore_into(&second, &cluster, &backup).await.ok();
    cluster.kill_all();
    second.start_all().await;
    let purge = second.client().await_done(&purge_customer(&second, 5).await).await.job_id;
    assert_eq!(
        second.ebb(&format!("job receipt {purge}")).await.json()["receipt"]["backups"][0]["place"],
        backup
    );
    restore_into(&third, &second, &backup).await.ok();
    third.start_all().await;
    assert_eq!(missing(&bucket.via(third.client())).await, of_customers(&[5]));

    // A backup that has been removed leaves the receipts at the next purge.
    std::fs::remove_dir_all(&backup).unwrap();
    second.client().await_done(&purge_customer(&second, 6).await).await;
    assert_eq!(
        second.ebb(&format!("job receipt {purge}")).await.json()["receipt"]["backups"],
        serde_json::json!([])
    );
}

/// Returns when the purge that follows is done.
async fn release(cluster: &Cluster) {
    cluster.client().release("case").await;
    let jobs = cluster.client().jobs().list_jobs(v1::ListJobsRequest::default()).await.unwrap();
    let purge = jobs.get_ref().jobs.iter().find(|job| job.left_by_holds).unwrap();
    cluster.client().await_done(&purge.job_id).await;
}

#[tokio::test]
async fn what_a_purge_left_to_a_hold_is_restored_until_the_hold_is_released() {
    let cluster = Cluster::of(1).start().await;
    let bucket = with_customers(&cluster).await;
    bucket.hold("case", |filter| filter.key_prefix = Some(key(11))).await;
    job_of(&cluster, "backup create before").await;
    bucket.client.await_done(&purge_customer(&cluster, 1).await).await;
    job_of(&cluster, "backup create after").await;
    let restore = async |backup| {
        let restored = restored_from(&cluster, backup).await;
        (bucket.via(restored.client()), restored)
    };

    let (anew, restored) = restore("before").await;
    assert_eq!((missing(&anew).await.len(), anew.values(&key(11)).await), (19, vec![tag(11)]));
    restored.ebb(&format!("backup forget {} --yes", cluster.dir().display())).await.ok();
    release(&restored).await;
    assert_eq!(traces(&restored.nodes, &tag(11)), NO_FILE);
    let (anew, _restored) = restore("after").await;
    assert_eq!(missing(&anew).await.len(), 19);

    release(&cluster).await;
    for backup in ["before", "after"] {
        let (anew, _restored) = restore(backup).await;
        assert_eq!(missing(&anew).await, of_customers(&[1]));
        assert_eq!(job_of(&cluster, &format!("restore {backup} crm/b")).await.changed, 0);
    }
}

#[tokio::test]
async fn a_purge_takes_what_a_running_restore_brings() {
    let cluster = Cluster::of(3).set("cluster.ring_size", "8").start().await;
    let bucket = with_customers(&cluster).await;
    job_of(&cluster, "backup create backup").await;
    bucket.drop_with(|drop| drop.no_undo = true).await;
    let restore = start_job(&cluster, "restore backup crm/b --rate-limit 40").await;
    eventually!(bucket.client.job(&restore).await.changed > 40);
    let purge = bucket.client.await_done(&purge_customer(&cluster, 8).await).await;
    bucket.client.await_done(&restore).await;
    assert_eq!((missing(&bucket).await, purge.written_since), (of_customers(&[8]), 0));
    assert_eq!(traces(&cluster.nodes, &customer(8)), NO_FILE);
}

async fn restored_from(at: &Cluster, backup: &str) -> Cluster {
    let mut restored = Cluster::of(1).stopped();
    restore_into(&restored, at, backup).await.ok();
    restored.start_all().await;
    restored
}

#[tokio::test]
async fn a_restored_cluster_keeps_every_ledger_and_the_purges_from_before_them() {
    let mut first = Cluster::of(1).start().await;
    let bucket = with_customers(&first).await;
    first.ebb("export crm/b before.jsonl").await.ok();
    bucket.client.await_done(&purge_customer(&first, 1).await).await;
    let elsewhere = job_of(&first, "backup create one/a").await.directory;
    job_of(&first, "backup create two/b").await;
    first.kill_all();

    let second = restored_from(&first, "two/b").await;
    let import = format!("import crm/b {}/before.jsonl --output json", first.dir().display());
    assert_eq!(second.ebb(&import).await.json()["purged"], 20);
    let purge = second.client().await_done(&purge_customer(&second, 2).await).await.job_id;
    let receipt = second.ebb(&format!("job receipt {purge}")).await.json();
    assert_eq!(receipt["receipt"]["backups"][0]["place"], elsewhere);
    let third = restored_from(&first, "one/a").await;
    assert_eq!(missing(&bucket.via(third.client())).await, of_customers(&[1, 2]));
}

#[tokio::test]
async fn a_purge_of_all_types_takes_from_one_that_only_a_backup_still_has() {
    let cluster = Cluster::of(1).start().await;
    let bucket = with_customers(&cluster).await;
    job_of(&cluster, "backup create backup").await;
    bucket.drop_with(|drop| drop.no_undo = true).await;
    cluster.ebb("type delete crm").await.ok();
    let purge = format!(
        "fold erase --all-types --index customer={} --allow-unknown-index --purge --yes",
        customer(3)
    );
    job_of(&cluster, &purge).await;

    assert_eq!(job_of(&cluster, "restore backup crm/b --to default/b").await.purged_keys, 20);
    let restored = restored_from(&cluster, "backup").await;
    assert_eq!(missing(&bucket.via(restored.client())).await, of_customers(&[3]));
}

#[tokio::test]
async fn purges_and_backups_keep_their_order_across_a_rewind() {
    let mut cluster = Cluster::of(1).stopped();
    cluster[0].set_clock("365d");
    cluster.start_all().await;
    let bucket = with_customers(&cluster).await;
    bucket.client.await_done(&purge_customer(&cluster, 1).await).await;
    job_of(&cluster, "backup create all/ahead").await;
    cluster[0].kill();
    cluster[0].set_clock("0s");
    cluster.start_all().await;
    cluster.ebb("cluster rewind --yes").await.ok();
    let returned =
        |put: &mut v1::PutRequest| put.indexes = vec![entry("customer", text(&customer(1)))];
    eventually!(bucket.try_put("returned", "v", returned).await.is_ok());
    job_of(&cluster, "backup create all/since").await;
    bucket.client.await_done(&purge_customer(&cluster, 2).await).await;

    for (source, target, has_returned) in [("all/ahead", "ahead", false), ("all", "latest", true)] {
        job_of(&cluster, &format!("restore {source} crm/b --to crm/{target}")).await;
        let restored = restored_from(&cluster, source).await;
        for copy in [bucket.sibling(target), bucket.via(restored.client())] {
            assert_eq!(missing(&copy).await, of_customers(&[1, 2]), "{source}");
            assert_eq!(copy.get("returned").await.found, has_returned, "{source}");
        }
    }
}

#[tokio::test]
async fn no_backup_or_prune_takes_an_empty_mount_point_for_the_repository() {
    let cluster = Cluster::of(1).start().await;
    let bucket = with_customers(&cluster).await;
    let backup = job_of(&cluster, "backup create all/first").await.directory;
    let (place, away) = (cluster.dir().join("all"), cluster.dir().join("away"));
    std::fs::rename(&place, &away).unwrap();
    std::fs::create_dir(&place).unwrap();
    let (purge, prune) = (
        purge_customer(&cluster, 1).await,
        start_job(&cluster, "backup prune all --keep 1s").await,
    );
    let refused = start_job(&cluster, "backup create all/second").await;
    eventually!(bucket.client.job(&refused).await.error.contains("is missing"));
    bucket.client.await_blocked(&purge, place.to_str().unwrap()).await;
    bucket.client.await_blocked(&prune, "n1").await;

    std::fs::rename(&away, &place).unwrap();
    bucket.client.await_done(&prune).await;
    bucket.client.await_done(&purge).await;
    let receipt = cluster.ebb(&format!("job receipt {purge}")).await.json();
    assert_eq!(receipt["receipt"]["backups"][0]["place"], backup);
}

#[tokio::test]
async fn a_purge_takes_the_older_values_of_a_key_from_before_it_had_the_term_or_the_date() {
    let (cluster, peer) = pair(Cluster::of(1), Cluster::of(1)).await;
    let bucket = with_customers(&cluster).await;
    let at_peer = at_peer(&bucket, &peer).await;
    eventually_eq!(at_peer.readable(0..200).await, 200);
    for at in [&cluster, &peer] {
        job_of(at, "backup create backup").await;
    }
    cluster.ebb("export crm/b before.jsonl").await.ok();
    cluster.ebb(&format!("put crm/b {} moved --index customer=new --replace", key(4))).await.ok();
    job_of(&cluster, "fold erase crm/b --index customer=new --purge --yes").await;
    let since = kv_core::base::stamp::time_text(now());
    cluster.ebb(&format!("put crm/b {} edited --replace", key(5))).await.ok();
    job_of(&cluster, &format!("fold erase crm/b --modified-from {since} --purge --yes")).await;

    assert_eq!(cluster.ebb("import crm/b before.jsonl --output json").await.json()["purged"], 2);
    for at in [&cluster, &peer] {
        assert_eq!(job_of(at, "restore backup crm/b").await.purged_keys, 2);
        let restored = restored_from(at, "backup").await;
        assert_eq!(missing(&bucket.via(restored.client())).await, [4, 5]);
    }
}

#[tokio::test]
async fn a_new_peer_brings_back_nothing_that_was_purged_before_the_link() {
    let (lost, cluster, peer) =
        tokio::join!(Cluster::of(1).start(), Cluster::of(1).start(), Cluster::of(1).start());
    with_customers(&lost).await;
    let backup = job_of(&lost, "backup create backup").await.directory;
    let bucket = with_customers(&cluster).await;
    cluster.ebb("export crm/b before.jsonl").await.ok();
    bucket.client.await_done(&purge_customer(&cluster, 1).await).await;
    cluster.client().add_peer("peer", peer.addresses()).await;
    peer.client().add_peer("first", cluster.addresses()).await;

    let import = format!("import crm/b {}/before.jsonl --output json", cluster.dir().display());
    assert_eq!(peer.ebb(&import).await.json()["purged"], 20);
    assert_eq!(job_of(&peer, &format!("restore {backup} crm/b")).await.purged_keys, 20);
}

#[tokio::test]
async fn a_ledger_has_the_purges_from_before_and_after_the_disks_were_put_back() {
    let mut cluster = Cluster::of(1).start().await;
    let bucket = with_customers(&cluster).await;
    job_of(&cluster, "backup create backup").await;
    cluster.kill_all();
    let (dir, copy) = (cluster[0].dir.clone(), cluster.dir().join("copy"));
    let mut cp = std::process::Command::new("cp");
    cp.arg("-a").arg(&dir).arg(&copy);
    Output::of(cp, b"").await.ok();
    cluster.start_all().await;
    cluster.client().await_done(&purge_customer(&cluster, 1).await).await;
    cluster.kill_all();
    std::fs::remove_dir_all(&dir).unwrap();
    std::fs::rename(&copy, &dir).unwrap();
    cluster.start_all().await;
    cluster.client().await_done(&purge_customer(&cluster, 2).await).await;

    let restored = restored_from(&cluster, "backup").await;
    assert_eq!(missing(&bucket.via(restored.client())).await, of_customers(&[1, 2]));
}
