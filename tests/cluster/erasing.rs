//! Erase jobs and drops.

use ebb_tests::*;
use proto::v1::{self, ChangeMethod, DeleteMode, JobState, Props, ReplicaState};

use crate::*;

#[tokio::test]
async fn no_write_that_races_an_erase_is_lost() {
    const KEYS: usize = 10_000;
    let cluster = Cluster::of(3).start().await;
    for allow_mult in [true, false] {
        let props = Props { allow_mult: Some(allow_mult), ..deleting(DeleteMode::Immediate) };
        let bucket = cluster.client().create(&allow_mult.to_string(), props).await;
        let contexts = bucket.load_with(0..KEYS, |_, _| {}).await;
        // The job reads a page and then waits for its rate limit, so rewrites land in between.
        let job = bucket.erase(|erase, _| erase.rate_limit = Some(2500)).await;
        eventually!(bucket.client.job(&job).await.changed > 0);
        let rewrite = |number: usize, put: &mut v1::PutRequest| {
            put.value = "rewritten".into();
            put.context = if number.is_multiple_of(2) {
                contexts[number].clone()
            } else {
                Default::default()
            };
        };
        bucket.via(cluster.client_at(1)).load_with(0..KEYS, rewrite).await;
        let job = bucket.client.await_done(&job).await;
        assert!(
            job.changed > 0 && job.changed < KEYS as u64,
            "the job and the writes did not overlap: {job:?}"
        );
        bucket.client.await_settled().await;
        let found = bucket.get_all(0..KEYS).await;
        assert_eq!(found.iter().filter(|got| values(&got.siblings) == ["rewritten"]).count(), KEYS);
    }
}

#[tokio::test]
async fn a_job_can_be_paused_resumed_cancelled_and_repeated() {
    let cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().create("t", deleting(DeleteMode::Keep)).await;
    let (client, mut jobs) = (&bucket.client, cluster.client_at(1).jobs());
    bucket.load(0..3000).await;
    let start = async || {
        let describe = |erase: &mut v1::EraseKeysRequest| {
            (erase.rate_limit, erase.reason, erase.request_id) =
                (Some(20), "tidy".into(), Some("once".into()))
        };
        bucket.erase(|erase, _| describe(erase)).await
    };
    let (began, job_id) = (std::time::Instant::now(), start().await);
    assert_eq!(start().await, job_id);
    let other_work = bucket
        .sibling("other")
        .try_erase(ChangeMethod::Job, |erase, _| erase.request_id = Some("once".into()))
        .await;
    let other_age = bucket
        .try_erase(ChangeMethod::Job, |erase, filter| {
            (erase.request_id, filter.older_than) = (Some("once".into()), seconds(5))
        })
        .await;
    assert_eq!((reason(other_work), reason(other_age)), ("INVALID_ARGUMENT", "INVALID_ARGUMENT"));
    eventually!(client.job(&job_id).await.changed >= 20);

    assert_eq!(
        jobs.pause_job(v1::PauseJobRequest { job_id: job_id.clone() })
            .await
            .unwrap()
            .get_ref()
            .state(),
        JobState::Paused
    );
    client.await_settled().await;
    let paused = bucket.census().await;
    assert!(
        paused[2] as f64 <= 20.0 * began.elapsed().as_secs_f64(),
        "it went faster than its limit"
    );
    client.await_settled().await;
    assert_eq!(
        (bucket.census().await, client.job(&job_id).await.state()),
        (paused, JobState::Paused)
    );

    jobs.resume_job(v1::ResumeJobRequest { job_id: job_id.clone() }).await.unwrap();
    eventually!(bucket.census().await[2] > paused[2]);
    let cancelled = jobs
        .cancel_job(v1::CancelJobRequest { job_id: job_id.clone() })
        .await
        .unwrap()
        .into_inner();
    assert_eq!(
        (cancelled.state(), &*cancelled.reason, cancelled.finished_at.is_some()),
        (JobState::Cancelled, "tidy", true)
    );
    assert_eq!(
        reason(jobs.resume_job(v1::ResumeJobRequest { job_id: job_id.clone() }).await),
        "JOB_ENDED"
    );
    assert_eq!(
        reason(jobs.get_job(v1::GetJobRequest { job_id: "nope".into() }).await),
        "UNKNOWN_JOB"
    );
    client.await_settled().await;
    let left = bucket.census().await[0];
    assert!(left > 0);
    eventually!(client.job(&job_id).await.changed == 3000 - left);
    let cancelled = client.job(&job_id).await;

    let rest = client.await_done(&bucket.erase(|_, _| {}).await).await;
    assert_eq!(
        (rest.matched, rest.changed, rest.skipped, bucket.census().await),
        (left, left, 0, [0, 0, 3000])
    );
    let newest = jobs
        .list_jobs(v1::ListJobsRequest { page_size: 1, ..Default::default() })
        .await
        .unwrap()
        .into_inner();
    let older = jobs
        .list_jobs(v1::ListJobsRequest { page_token: newest.next_page_token, ..Default::default() })
        .await
        .unwrap()
        .into_inner();
    assert_eq!((newest.jobs, older.jobs), (vec![rest], vec![cancelled]));
}

#[tokio::test]
async fn a_job_that_is_paused_at_full_speed_counts_every_key() {
    const KEYS: u64 = 20_000;
    let cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().create("t", deleting(DeleteMode::Keep)).await;
    bucket.load(0..KEYS as usize).await;
    let (job_id, mut jobs) = (bucket.erase(|_, _| {}).await, bucket.client.jobs());
    eventually!(bucket.census().await[2] > 0);
    // It may have ended already.
    if jobs.pause_job(v1::PauseJobRequest { job_id: job_id.clone() }).await.is_ok() {
        bucket.client.await_settled().await;
        jobs.resume_job(v1::ResumeJobRequest { job_id: job_id.clone() }).await.ok();
    }
    assert_eq!(bucket.client.await_done(&job_id).await.changed, KEYS);
}

#[tokio::test]
async fn a_job_survives_the_death_of_its_sweeper_and_of_every_node() {
    let mut cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().create("t", deleting(DeleteMode::Keep)).await;
    bucket.load_with(0..12_000, |_, put| on_all_replicas(put)).await;
    let id = bucket.erase(|erase, _| erase.rate_limit = Some(1000)).await;
    bucket.put("later", "v").await;
    eventually!(cluster.client().job(&id).await.changed > 0);
    let job = cluster.client().job(&id).await;
    cluster.kill(&[cluster.index_of(&job.sweeper)]).await;
    eventually!({
        let now = cluster.client().job(&id).await;
        now.sweeper != job.sweeper && now.changed > job.changed + 1000
    });
    cluster.kill_all();
    cluster.start_all().await;
    let bucket = bucket.via(cluster.client());
    bucket.client.await_done(&id).await;
    assert_eq!(bucket.census().await, [1, 0, 12_000]);
    assert_eq!(bucket.agreeing(0..12_000, ReplicaState::Tombstone).await, 12_000);
}

#[tokio::test]
async fn an_erase_waits_for_a_write_that_only_fallbacks_hold() {
    let mut cluster = Cluster::of(3).without_exchanges().start().await;
    let bucket = cluster.client().create("t", Props { n_val: Some(1), ..Props::default() }).await;
    let primary = availability::primaries(&cluster, &bucket, "k").await[0];
    let (fallback, other) = ((primary + 1) % 3, (primary + 2) % 3);
    let bucket = bucket.via(cluster.client_at(other));
    cluster.kill(&[primary]).await;
    bucket.put("k", "v").await;
    cluster.kill(&[fallback]).await;
    cluster.start(&[primary]).await;
    let job = bucket.erase(|_, _| {}).await;
    bucket.client.await_blocked(&job, &cluster[fallback].name).await;
    cluster.start_all().await;
    assert_eq!(bucket.client.await_done(&job).await.changed, 1);
    assert!(!bucket.get("k").await.found);
}

#[tokio::test]
async fn a_drop_hides_everything_at_once_and_later_writes_survive() {
    let mut cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().create("t", deleting(DeleteMode::Keep)).await;
    let (neighbour, expiring) = (bucket.sibling("neighbour"), bucket.sibling("expiring"));
    expiring.update(Ttl::Backend.of(DAY)).await;
    let mut contexts = Vec::new();
    for bucket in [&neighbour, &expiring, &bucket] {
        contexts = bucket
            .load_with(0..1000, |_, put| {
                (put.indexes, put.w) = (vec![entry("i", text("x"))], Some("all".into()))
            })
            .await;
    }
    bucket.delete_all(900..1000).await;
    assert_eq!(bucket.drop_with(|drop| drop.validate_only = true).await.would_drop, 900);
    assert_eq!(bucket.census().await, [900, 0, 100]);

    cluster.kill(&[2]).await;
    let drop_once =
        async || bucket.drop_with(|drop| drop.request_id = Some("once".into())).await.job_id;
    let job = drop_once().await;
    for node in 0..2 {
        let bucket = bucket.via(cluster.client_at(node));
        assert_eq!((bucket.readable(0..1000).await, bucket.census().await), (0, [0, 0, 0]));
        assert!(
            bucket.query("i", |query| query.equals = text("x")).await.is_empty()
                && bucket.get(&key(0)).await.context.is_empty()
        );
    }
    bucket.put(&key(0), "new").await;
    bucket.put_over(&key(1), "new", &contexts[1]).await;
    let imported = bucket.try_put(&key(2), "old", |put| aged(put, 1000 * DAY)).await.unwrap();
    let later_import = bucket
        .try_put(&key(2), "new", |put| {
            (put.context, put.last_modified) =
                (imported.context, proto::time::timestamp(now().minus(kv_core::base::limits::DAY)))
        })
        .await;
    assert_eq!(
        later_import.unwrap().outcome(),
        v1::PutOutcome::Stored,
        "the dropped version's date lived on"
    );
    assert_eq!(drop_once().await, job);
    bucket.client.await_blocked(&job, "n3").await;

    cluster.kill_all();
    cluster.start_all().await;
    let bucket = bucket.via(cluster.client_at(2));
    bucket.client.await_done(&job).await;
    assert_eq!(bucket.keys().await, (0..3).map(key).collect::<Vec<_>>());
    // Their contexts may differ, by whether a replica had compacted the dropped version away.
    for key in (0..3).map(key) {
        eventually_eq!(bucket.states(&key).await, [ReplicaState::Live; 3]);
    }
    assert!(bucket.get_all(0..3).await.iter().all(|got| values(&got.siblings) == ["new"]));
    cluster.await_exchanges().await;
    assert!(cluster.metric("ebb_repairs_total").await <= 3, "only the later writes may need one");
    assert_eq!(bucket.sibling("").census().await, [2003, 0, 0]);

    bucket.sibling("").drop_with(|_| {}).await;
    assert_eq!(
        (bucket.sibling("").census().await, bucket.client.bucket_names("t", 0).await),
        ([0, 0, 0], vec![])
    );
    assert_eq!(
        bucket.sibling("expiring").props().await.props.unwrap().backend_object_ttl,
        seconds(DAY)
    );
}

#[tokio::test]
async fn a_job_that_cannot_reach_a_store_returns_when_every_clock_is_past_its_start() {
    let mut cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().bucket("", "b");
    cluster.kill(&[2]).await;
    let (job, returned) = (bucket.erase(|_, _| {}).await, now());
    let started = at(bucket.client.job(&job).await.started_at);
    assert!(returned.since(started) >= std::time::Duration::from_millis(500));
}

#[tokio::test]
async fn what_an_erase_has_counted_outlasts_a_power_cut() {
    const KEYS: usize = 3000;
    let mut cluster = Cluster::of(1).set("testing.power_cuts", "true").start().await;
    let bucket = cluster.client().create("t", deleting(DeleteMode::Keep)).await;
    bucket.load(0..KEYS).await;
    let job = bucket.erase(|erase, _| erase.rate_limit = Some(300)).await;
    for cut_at in [300, 900, 1500] {
        eventually!(cluster.client().job(&job).await.changed > cut_at);
        cluster[0].kill();
        cluster.start_all().await;
    }
    let job = cluster.client().await_done(&job).await;
    assert!(job.changed <= KEYS as u64, "{job:?}");
    assert_eq!(bucket.via(cluster.client()).census().await, [0, 0, KEYS as u64]);
}
