//! Backups in a real S3 server.

use ebb_tests::*;
use proto::v1::{self, JobState, Props};

use crate::*;

const REPOSITORY: &str = S3Server::REPOSITORY;
const KEYS: usize = 4000;

async fn loaded(builder: Builder, s3: &S3Server) -> (Cluster, Bucket) {
    let cluster = s3.known_to(builder).set("cluster.ring_size", "8").start().await;
    let bucket =
        cluster.client().create("t", Props { allow_mult: Some(false), ..Props::default() }).await;
    bucket.load_with(0..KEYS, |number, put| put.value = noise(number, 1024).into()).await;
    (cluster, bucket)
}

/// The flag that gives a command the settings of a cluster's first node.
fn config(cluster: &Cluster) -> String {
    format!("--config {}", cluster[0].write_settings().display())
}

async fn assert_restores(cluster: &Cluster, bucket: &Bucket) {
    let mut restored = Cluster::of(1).stopped();
    restore_into(&restored, cluster, &format!("{REPOSITORY} {}", config(cluster))).await.ok();
    restored.start_all().await;
    let (ours, theirs) =
        (bucket.get_all(0..KEYS).await, bucket.via(restored.client()).get_all(0..KEYS).await);
    assert!(ours.iter().map(|it| &it.siblings).eq(theirs.iter().map(|it| &it.siblings)));
}

#[tokio::test]
async fn an_upload_that_is_cut_short_goes_on_and_the_next_sends_only_what_has_changed() {
    let s3 = S3Server::start().await;
    let (mut cluster, bucket) = loaded(Cluster::of(3), &s3).await;
    bucket.put(&tag(1), &tag(2)).await;
    s3.proxy.set(LinkState::Throttled(300_000));
    let job = start_job(&cluster, &format!("backup create {REPOSITORY}")).await;
    eventually!(!s3.objects("part-").await.is_empty());
    s3.proxy.set(LinkState::Cut);
    eventually_eq!(bucket.client.job(&job).await.state(), JobState::Blocked);
    assert_eq!(s3.objects("manifest").await.len(), 0);
    let (mut sent, sweeper) =
        (Vec::new(), cluster.index_of(&bucket.client.job(&job).await.sweeper));
    for name in s3.objects("ebb-files").await.into_keys() {
        sent.push((s3.read(&name).await, name));
    }
    cluster.kill(&[sweeper]).await;
    s3.proxy.set(LinkState::Open);
    let bucket = bucket.via(cluster.client());
    assert_eq!(bucket.client.await_done(&job).await.changed, KEYS as u64 + 1);
    // Each upload has a nonce of its own, so these were not sent again.
    for (bytes, name) in sent {
        assert!(s3.read(&name).await == bytes, "{name}");
    }
    for name in s3.objects("").await.into_keys() {
        let all = [name.as_bytes(), &s3.read(&name).await].concat();
        assert!(
            [tag(1), tag(2)].iter().all(|it| memchr::memmem::find(&all, it.as_bytes()).is_none())
        );
    }

    let first = s3.bytes().await;
    bucket
        .load_with(0..KEYS / 100, |number, put| put.value = noise(KEYS + number, 1024).into())
        .await;
    job_of(&cluster, &format!("backup create {REPOSITORY}")).await;
    let second = s3.bytes().await - first;
    assert!(first > 4_000_000 && first < 6_000_000 && second < first / 20, "{first}, {second}");
    assert_eq!(job_of(&cluster, &format!("backup prune {REPOSITORY} --keep 0s")).await.changed, 1);
    assert_restores(&cluster, &bucket).await;
}

#[tokio::test]
async fn what_is_missing_damaged_or_under_another_key_is_refused() {
    let s3 = S3Server::start().await;
    let (mut cluster, bucket) = loaded(Cluster::of(1), &s3).await;
    job_of(&cluster, &format!("backup create {REPOSITORY}")).await;
    job_of(&cluster, &format!("fold erase t/b --key-prefix {} --purge --yes", key(7))).await;
    let source = format!("{REPOSITORY} {}", config(&cluster));
    assert!(cluster.ebb(&format!("backup verify {source}")).await.ok().contains("with 1 purge"));
    let refused = async |cluster: &Cluster, source: &str, code, cause: &str| {
        cluster.ebb(&format!("backup verify {source}")).await.fails(code, cause);
        cluster.ebb(&format!("backup restore {source} --data-dir never")).await.fails(code, cause);
        assert!(!cluster.dir().join("never").exists());
    };
    let mut pack = String::new();
    for (part, code, if_missing) in [
        ("manifest", 2, "no whole backup"),
        (".purge", 5, "lacks purge 1"),
        ("part-", 2, "is missing"),
        ("ebb-files", 2, "is missing"),
    ] {
        pack = s3.objects(part).await.into_iter().max_by_key(|(_, size)| *size).unwrap().0;
        let intact = s3.read(&pack).await;
        let mut changed = intact.to_vec();
        *changed.last_mut().unwrap() ^= 1;
        for bytes in [changed.into(), intact.slice(..intact.len() / 2), "{}".into()] {
            s3.write(&pack, bytes).await;
            refused(&cluster, &source, code, "is damaged").await;
        }
        s3.remove(&pack).await;
        refused(&cluster, &source, code, if_missing).await;
        s3.write(&pack, intact).await;
    }
    s3.write(&pack, "rotten".into()).await;
    let verified = bucket
        .client
        .backups()
        .verify_backup(v1::VerifyBackupRequest {
            source: REPOSITORY.to_owned(),
            ..Default::default()
        })
        .await;
    assert_eq!(reason(verified), "INVALID_ARGUMENT");
    cluster.ebb(&format!("restore {REPOSITORY} t/b --to t/copy --wait")).await.fails(1, "failed");
    job_of(&cluster, &format!("backup create {REPOSITORY}")).await;
    assert_restores(&cluster, &bucket).await;

    // A new key goes first in the file, and the old one stays for what it has encrypted.
    let (new, both) = (cluster.dir().join("new.key"), cluster.dir().join("both.key"));
    let old = std::fs::read_to_string(&cluster[0].settings["backup.key_file"]).unwrap();
    std::fs::write(&new, tag(1) + &tag(2)).unwrap();
    std::fs::write(&both, format!("{}{}\r\n\r\n{old}\r\n", tag(1), tag(2))).unwrap();
    refused(&cluster, &format!("{source} --key-file new.key"), 2, "another key").await;
    refused(&cluster, REPOSITORY, 2, "backup.key_file").await;
    refused(&cluster, &format!("{REPOSITORY} --key-file new.key"), 2, "exactly one of").await;
    cluster.kill_all();
    cluster[0].set("backup.key_file", both.to_str().unwrap());
    cluster.start_all().await;
    assert!(job_of(&cluster, &format!("backup create {REPOSITORY}")).await.bytes_sent > 4_000_000);
    assert_restores(&cluster, &bucket.via(cluster.client())).await;

    let credentials = "aws_access_key_id=tester\naws_secret_access_key=wrong";
    std::fs::write(&cluster[0].settings["s3.credentials_file"], credentials).unwrap();
    let failed = cluster.ebb(&format!("backup create {REPOSITORY} --wait")).await;
    assert!(failed.code == 1 && failed.stdout.contains("403"), "{failed:?}");
}

#[tokio::test]
async fn the_schedule_takes_backups_and_prunes_them_by_the_time_in_a_receipt() {
    let s3 = S3Server::start().await;
    let builder = Cluster::of(1)
        .set("backup.repository", REPOSITORY)
        .set("backup.every", "2s")
        .set("backup.keep", "15s");
    let (cluster, bucket) = loaded(builder, &s3).await;
    let backups = async || {
        bucket
            .client
            .backups()
            .list_backups(v1::ListBackupsRequest::default())
            .await
            .unwrap()
            .into_inner()
            .backups
    };
    let loaded_at = now();
    eventually!(backups().await.iter().any(|it| it.whole && at(it.began_at) > loaded_at));
    assert!(s3.bytes().await > 4_000_000);
    assert_eq!(cluster[0].metric("ebb_backup_every_seconds").await, 2.0);
    assert!(
        cluster[0].metric("ebb_backup_age_seconds").await <= now().since(loaded_at).as_secs_f64()
    );

    let purge =
        job_of(&cluster, &format!("fold erase t/b --start-key {} --purge --yes", key(10))).await;
    let named = async || {
        cluster.ebb(&format!("job receipt {}", purge.job_id)).await.json()["receipt"]["backups"]
            .clone()
    };
    let last = named().await.as_array().unwrap().last().unwrap().clone();
    let expiry = at(Some(last["expires_at"].as_str().unwrap().parse().unwrap()));
    assert_eq!(
        expiry.since(at(Some(last["began_at"].as_str().unwrap().parse().unwrap()))).as_secs(),
        15
    );
    eventually_eq!(named().await, serde_json::json!([]));
    assert!(now() > expiry && s3.bytes().await < 500_000);
    assert_restores(&cluster, &bucket).await;
}
