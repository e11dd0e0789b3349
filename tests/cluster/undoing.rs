//! Drops and shorter TTLs can be undone for a while.

use ebb_tests::{
    Bucket, Cluster, SmallDisk, entry, eventually, eventually_eq, having, key, now, reason,
    seconds, text,
};
use proto::v1::{self, ChangeMethod, DeleteMode, JobState, Props, ReplicaState};

use crate::{
    DAY, NO_FILE, Ttl, aged, at_peer, deleting, for_both_ttls, noise, on_all_replicas, pair, scrub,
    tag, traces,
};

async fn drop_undoably(bucket: &Bucket) -> String {
    let dropped = bucket.drop_with(|drop| drop.no_undo = false).await;
    assert!(dropped.undo_until.is_some());
    dropped.job_id
}

async fn update_undoably(bucket: &Bucket, props: Props) -> v1::UpdateBucketResponse {
    let waive = |update: &mut v1::UpdateTypeRequest| {
        (update.allow_short_ttl, update.confirm_expiry, update.no_undo) =
            (true, Some(u64::MAX), false);
    };
    bucket.try_update(props, waive).await.unwrap()
}

async fn undo(bucket: &Bucket, job_id: &str) -> v1::Job {
    bucket.client.await_done(&bucket.client.try_undo(job_id).await.unwrap().job_id).await
}

#[tokio::test]
async fn a_drop_hides_at_once_and_its_undo_brings_back_all_but_what_has_changed_since() {
    let mut cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().create("t", deleting(DeleteMode::Keep)).await;
    let tagged = |at, put: &mut v1::PutRequest| {
        (put.indexes, put.w) = (vec![entry("i", text("x"))], Some("all".into()));
        aged(put, at as i64);
    };
    bucket.load_with(0..200, tagged).await;
    bucket.delete(&key(0)).await;
    let before = bucket.get_all(0..200).await;

    let job = drop_undoably(&bucket).await;
    assert!(bucket.client.await_done(&job).await.undo_until.is_some());
    assert_eq!((bucket.readable(0..200).await, bucket.census().await), (0, [0; 3]));
    assert_eq!(bucket.query("i", |query| query.equals = text("x")).await, [""; 0]);
    assert_eq!((bucket.keys().await.len(), bucket.client.bucket_names("t", 0).await.len()), (0, 0));
    assert_eq!(bucket.states(&key(9)).await, [ReplicaState::Kept; 3]);
    assert!(!bucket.touch(&key(9)).await.found);

    bucket.try_put(&key(1), "since", on_all_replicas).await.unwrap();
    bucket.try_put(&key(2), "if absent", |put| put.if_none_match = true).await.unwrap();
    bucket.delete(&key(3)).await;
    let purge =
        bucket.erase(|erase, filter| (erase.purge, filter.key_prefix) = (true, Some(key(4))));
    assert_eq!(bucket.client.await_done(&purge.await).await.changed, 1);
    // A node that has lost its disk gets the hidden records too.
    cluster.kill_all();
    cluster[2].wipe("vnode");
    cluster.start_all().await;
    let bucket = bucket.via(cluster.client());
    eventually_eq!(bucket.agreeing(5..200, ReplicaState::Kept).await, 195);

    let undone = undo(&bucket, &job).await;
    assert_eq!((undone.kind(), &undone.of_job_id), (v1::JobKind::Undo, &job));
    let after = bucket.get_all(0..200).await;
    assert_eq!(after[5..], before[5..]);
    let values =
        Vec::from_iter(after[..5].iter().map(|got| ebb_tests::values(&got.siblings).join("+")));
    assert_eq!(values, ["", "since", "if absent", "", ""]);
    assert_eq!(bucket.query("i", |query| query.equals = text("x")).await.len(), 195);
    assert_eq!(bucket.client.try_undo(&job).await.unwrap().job_id, undone.job_id);
    assert_eq!(reason(bucket.client.try_finalize(&job).await), "NO_UNDO");
    assert_eq!(reason(bucket.client.try_undo(&undone.job_id).await), "NO_UNDO");
    assert_eq!(bucket.client.job(&job).await.undo_until, None);
    let trail = bucket.client.trail().await.unwrap();
    assert!(trail.iter().any(|it| it.call == "UndoJob" && it.details.get("of_job") == Some(&job)));
}

#[tokio::test]
async fn only_an_undo_revives_what_a_shorter_ttl_hid_and_it_restores_the_old_one() {
    let cluster = Cluster::of(3).start().await;
    for_both_ttls(async |ttl| {
        let bucket = cluster.client().create(&ttl.name(), ttl.of(30 * DAY)).await;
        bucket.load_with(0..100, |_, put| aged(put, 10 * DAY)).await;
        bucket.try_put("doomed", &tag(1), |put| aged(put, 30 * DAY - 5)).await.unwrap();
        let before = bucket.get_all(0..100).await;
        let shortened = update_undoably(&bucket.sibling(""), ttl.of(1)).await;
        bucket.client.await_done(&shortened.job_id).await;
        assert_eq!((bucket.readable(0..100).await, bucket.count(|_| {}).await.count), (0, 0));

        // What is written since, and what the old TTL ends, go as they would.
        bucket.put("later", "v").await;
        for key in ["later", "doomed"] {
            eventually_eq!(bucket.states(key).await, [ReplicaState::Absent; 3]);
        }
        bucket.put(&key(0), "since").await;
        scrub(&bucket).await;
        assert_eq!(bucket.agreeing(1..100, ReplicaState::Kept).await, 99);

        bucket
            .client
            .await_done(&update_undoably(&bucket.sibling(""), ttl.of(20 * DAY)).await.job_id)
            .await;
        scrub(&bucket).await;
        assert_eq!(bucket.readable(1..100).await, 0);
        undo(&bucket, &shortened.job_id).await;
        assert_eq!(bucket.get_all(1..100).await, before[1..]);
        assert!(!bucket.values(&key(0)).await.contains(&key(0)));
        assert!(!bucket.get("doomed").await.found && !bucket.get("later").await.found);
    })
    .await;
}

#[tokio::test]
async fn a_sweep_does_not_read_what_is_kept() {
    let cluster = Cluster::of(1).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    bucket.load_with(0..2000, |_, put| aged(put, DAY)).await;
    let job = update_undoably(&bucket, Ttl::Sweeper.of(2)).await.job_id;
    assert_eq!(bucket.client.await_done(&job).await.examined, 0);
    eventually!(cluster.metric("ebb_sweeps_total").await > 2);
    assert_eq!(cluster.metric("ebb_sweep_examined_total").await, 0);
    assert_eq!((undo(&bucket, &job).await.examined, bucket.readable(0..2000).await), (0, 2000));
}

#[tokio::test]
async fn what_is_kept_leaves_the_files_when_its_window_ends_or_is_ended() {
    let cluster = Cluster::of(1).start().await;
    let scenario = async |seed: usize, ttl: Option<Ttl>, lapses: bool| {
        let props = Props { undo_window: seconds(3).filter(|_| lapses), ..Props::default() };
        let bucket = cluster.client().create(&format!("t{seed}"), props).await;
        let plant = |_, put: &mut v1::PutRequest| {
            put.value = tag(seed).into();
            aged(put, DAY);
        };
        bucket.load_with(0..100, plant).await;
        let job = match ttl {
            Some(ttl) => update_undoably(&bucket, ttl.of(60)).await.job_id,
            None => drop_undoably(&bucket).await,
        };
        if !lapses {
            scrub(&bucket).await;
            assert_ne!(traces(&cluster.nodes, &tag(seed)), NO_FILE);
            bucket.client.await_done(&bucket.client.try_finalize(&job).await.unwrap().job_id).await;
        }
        eventually_eq!(traces(&cluster.nodes, &tag(seed)), NO_FILE);
        assert_eq!(reason(bucket.client.try_undo(&job).await), "NO_UNDO");
        assert_eq!(bucket.client.try_finalize(&job).await.unwrap().job_id.is_empty(), lapses);
    };
    let changes = [None, Some(Ttl::Sweeper), Some(Ttl::Backend)];
    let cases = changes.into_iter().flat_map(|ttl| [(ttl, false), (ttl, true)]);
    futures::future::join_all(
        (1..).zip(cases).map(|(seed, (ttl, lapses))| scenario(seed, ttl, lapses)),
    )
    .await;
}

#[tokio::test]
async fn a_purge_by_term_reaches_what_is_kept() {
    let cluster = Cluster::of(1).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    for (key, term) in [("theirs", tag(1)), ("other", tag(2))] {
        bucket
            .try_put(key, &term, |put| put.indexes = vec![entry("who", text(&term))])
            .await
            .unwrap();
    }
    let job = drop_undoably(&bucket).await;
    let theirs = |erase: &mut v1::EraseKeysRequest, filter: &mut v1::Filter| {
        (erase.purge, filter.index) = (true, Some(having("who", text(&tag(1)))));
    };
    assert_eq!(bucket.try_erase(ChangeMethod::Count, theirs).await.unwrap().count, 1);
    bucket.client.await_done(&bucket.erase(theirs).await).await;
    assert_eq!(traces(&cluster.nodes, &tag(1)), NO_FILE);
    undo(&bucket, &job).await;
    assert_eq!(bucket.keys().await, ["other"]);
}

#[tokio::test]
async fn a_peer_that_is_cut_off_keeps_the_data_past_the_window_until_it_hears_of_the_undo() {
    let (mut x, mut y) = pair(Cluster::of(1), Cluster::of(1)).await;
    let here = x.client().create("t", Props { undo_window: seconds(15), ..Props::default() }).await;
    here.load(0..100).await;
    let there = at_peer(&here, &y).await;
    eventually_eq!(there.readable(0..100).await, 100);
    let job = drop_undoably(&here).await;
    eventually_eq!(there.readable(0..100).await, 0);
    let until = ebb_tests::at(here.client.job(&job).await.undo_until);

    y.kill_all();
    let undone = here.client.try_undo(&job).await.unwrap();
    assert_eq!((here.readable(0..100).await, &undone.reaches[..]), (100, &["y".to_owned()][..]));
    x.kill_all();
    y.start_all().await;
    let there = there.via(y.client());
    there.client.await_agreed(until.max(now()).plus(std::time::Duration::from_secs(2))).await;
    assert_eq!(there.agreeing(0..100, ReplicaState::Kept).await, 100);

    x.start_all().await;
    assert_eq!(x.client().await_done(&undone.job_id).await.state(), JobState::Done);
    assert_eq!((there.readable(0..100).await, x.client().full_sync("y").await), (100, (0, 0)));
}

#[tokio::test]
async fn a_change_is_decided_where_it_was_made_until_that_cluster_is_removed() {
    let (x, y) = pair(Cluster::of(1), Cluster::of(1)).await;
    let here = x.client().create("t", Props::default()).await;
    here.load(0..10).await;
    let there = at_peer(&here, &y).await;
    eventually_eq!(there.readable(0..10).await, 10);
    let job = drop_undoably(&here).await;
    here.client.await_done(&job).await;
    let part = y.ebb("job list --output json").await.json()["jobs"][0]["job_id"].clone();
    let part = part.as_str().unwrap();
    y.ebb(&format!("job undo {part}")).await.fails(5, &format!("part of job {job}"));

    assert!(
        y.ebb("bucket get t/b").await.ok().contains(&format!("Job {job} of the cluster x can"))
    );

    y.ebb("peer remove x --yes").await.ok();
    assert!(y.ebb("type get t").await.ok().contains(&format!("Job {job} can be undone")));
    undo(&there, &job).await;
    assert_eq!((here.readable(0..10).await, there.readable(0..10).await), (0, 10));
}

#[tokio::test]
async fn an_undo_names_the_other_drop_that_still_hides_the_data() {
    let cluster = Cluster::of(1).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    bucket.put("k", "v").await;
    let first = drop_undoably(&bucket.sibling("")).await;
    let said = cluster.ebb("bucket drop t/b --yes").await.ok();
    let command = said.split('`').nth(1).unwrap().strip_prefix("ebb ").unwrap();
    assert!(cluster.ebb(command).await.ok().contains(&format!("Job {first} hides data there too")));
    assert!(!bucket.get("k").await.found);
    undo(&bucket, &first).await;
    assert_eq!(bucket.values("k").await, ["v"]);
    assert!(!cluster.ebb("bucket drop t/b --yes --no-undo").await.ok().contains("undo"));
}

#[tokio::test]
async fn an_undo_is_refused_while_a_later_ttl_would_remove_what_it_brings_back() {
    let cluster = Cluster::of(1).start().await;
    let bucket = cluster.client().create("t", Ttl::Sweeper.of(100 * DAY)).await;
    bucket.try_put("k", "v", |put| aged(put, 80 * DAY)).await.unwrap();
    let job = update_undoably(&bucket.sibling(""), Ttl::Sweeper.of(30 * DAY)).await.job_id;
    update_undoably(&bucket, Ttl::Sweeper.of(60 * DAY)).await;
    cluster.ebb(&format!("job undo {job}")).await.fails(5, "the bucket b with a TTL of 60d");
    update_undoably(&bucket, Ttl::Sweeper.of(100 * DAY)).await;
    assert!(cluster.ebb(&format!("job undo {job}")).await.ok().contains("The TTL there is 100d."));
    assert_eq!(bucket.values("k").await, ["v"]);
}

#[tokio::test]
async fn a_later_change_takes_what_is_kept_only_if_it_is_final_and_says_so() {
    let cluster = Cluster::of(1).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    bucket.load_with(0..4, |_, put| aged(put, 9 * DAY)).await;
    let first = bucket.drop_with(|drop| drop.no_undo = false).await;
    bucket.update(Props { undo_window: seconds(1), ..Props::default() }).await;
    assert_eq!(bucket.drop_with(|drop| drop.no_undo = false).await.undo_until, first.undo_until);
    assert_eq!(reason(bucket.try_update(Ttl::Backend.of(60), |_| {}).await), "SHORT_TTL");
    assert_eq!(
        reason(bucket.try_update(Ttl::Backend.of(2 * DAY), |_| {}).await),
        "EXPIRY_NOT_CONFIRMED"
    );
    assert_eq!(bucket.drop_with(|drop| drop.validate_only = true).await.would_drop, 4);

    bucket.update(Props { undo_window: seconds(0), ..Props::default() }).await;
    let said = cluster.ebb("bucket drop t --all-buckets --yes").await.ok();
    assert!(said.contains("ebb job undo") && said.contains("In t/b it is for good"), "{said}");
    let trail = bucket.client.trail().await.unwrap();
    let ended = trail.iter().find_map(|event| event.details.get("also_final")).unwrap();
    assert!(ended.split(',').any(|job| job == first.job_id));
}

#[tokio::test]
async fn a_node_that_is_short_of_disk_says_what_finalizing_would_free() {
    let mut cluster = Cluster::of(1).set("storage.reserve", "150MiB").stopped();
    let disk = SmallDisk::under(&mut cluster[0], 300);
    cluster.start_all().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    bucket.load_with(0..400, |at, put| put.value = noise(at, 1 << 16).into()).await;
    let job = drop_undoably(&bucket).await;
    disk.take_up(170);
    let freed = async || -> Option<u64> {
        let blockers = bucket.client.status().await.blockers;
        let (_, rest) =
            blockers.iter().find_map(|it| it.remedy.split_once("which frees about "))?;
        rest.split(' ').next()?.parse::<u64>().ok()
    };
    eventually!(freed().await.is_some_and(|mebibytes| (20..32).contains(&mebibytes)));
    bucket.client.try_finalize(&job).await.unwrap();
    eventually!(cluster[0].disk_bytes() < 15 << 20);
    eventually!(freed().await.is_none());
}
