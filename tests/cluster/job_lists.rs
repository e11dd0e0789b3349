//! What `ebb job list` and a change of properties print.

use ebb_tests::*;
use proto::v1::Props;

use crate::*;

#[tokio::test]
async fn jobs_are_listed_by_kind_state_bucket_and_time_without_the_sweeps() {
    let cluster = Cluster::of(1).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    bucket.load(0..100).await;
    let erase = job_of(&cluster, "fold erase t/b --key-prefix k000000 --yes").await.job_id;
    let purge = job_of(&cluster, "fold erase t/other --key-prefix x --purge --yes").await;
    let slow = start_job(&cluster, "fold erase t --all-buckets --rate-limit 1 --yes").await;
    cluster.ebb(&format!("job pause {slow}")).await.ok();
    eventually!(cluster.ebb("job list --sweeps").await.ok().contains("the schedule"));

    let (time, purge) = (purge.started_at.unwrap(), purge.job_id);
    for (flags, expected) in [
        (String::new(), vec![&slow, &purge, &erase]),
        ("--limit 2".into(), vec![&slow, &purge]),
        ("--kind purge".into(), vec![&purge]),
        ("--kind Erase-Keys --state done".into(), vec![&purge, &erase]),
        ("--state paused".into(), vec![&slow]),
        ("--bucket t/b".into(), vec![&slow, &erase]),
        ("--bucket-type default".into(), vec![]),
        (format!("--from {time}"), vec![&slow, &purge]),
        (format!("--before {time}"), vec![&erase]),
    ] {
        let table = cluster.ebb(format!("job list {flags}").trim_end()).await.ok();
        let ids = Vec::from_iter(table.lines().skip(1).filter_map(|row| row.split(' ').next()));
        assert_eq!(ids, expected, "{flags}");
    }
    cluster.ebb("job list --kind re").await.fails(2, "reap-tombs");
}

#[tokio::test]
async fn a_change_prints_its_result_and_only_what_differs_in_the_words_of_the_command() {
    let cluster = Cluster::of(1).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    bucket.load_with(0..3, |_, put| aged(put, 300 * DAY)).await;
    let said = cluster.ebb("type update t --sweeper-object-ttl 7mo --validate-only").await.ok();
    let lines =
        Vec::from_iter(said.lines().map(|it| Vec::from_iter(it.split_whitespace()).join(" ")));
    let result = "This would expire 3 objects. Nothing was changed.";
    assert_eq!(
        lines,
        [result, "", "PROPERTY VALUE SOURCE WAS", "sweeper_object_ttl 214d type off"]
    );
    cluster.ebb("type update t --sweeper-object-ttl 7mo").await.fails(5, "--confirm-expiry");
    cluster.ebb("get none/b k").await.fails(3, "create it with `ebb type create`");
}
