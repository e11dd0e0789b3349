//! Slips that would cost data, or leave it in place.

use ebb_tests::*;
use proto::v1::{self, ChangeMethod, Props};

use crate::*;

#[tokio::test]
async fn a_short_ttl_does_not_replace_a_long_one_unasked_where_objects_are_stored() {
    let cluster = Cluster::of(1).start().await;
    let records = cluster.client().create("records", Ttl::Sweeper.of(210 * DAY)).await;
    let plain = cluster.client().create("plain", Props::default()).await;
    let sessions = cluster.client().create("sessions", Ttl::Backend.of(HOUR)).await;
    for bucket in [&records, &plain, &sessions] {
        bucket.load(0..10).await;
    }
    for guarded in ["bucket update records/b", "type update plain", "bucket update plain/b"] {
        cluster
            .ebb(&format!("{guarded} --backend-object-ttl 7m --yes"))
            .await
            .fails(2, "--allow-short-ttl");
    }
    for free in ["bucket update records/empty", "type update sessions"] {
        cluster.ebb(&format!("{free} --backend-object-ttl 7m")).await.ok();
    }
    // Inheriting a short TTL is the same slip.
    sessions.update(Ttl::Backend.of(30 * DAY)).await;
    cluster
        .ebb("bucket update sessions/b --reset backend_object_ttl")
        .await
        .fails(2, "under a day");
    cluster.ebb("bucket update records/b --backend-object-ttl 7m --allow-short-ttl").await.ok();
    assert_eq!(records.props().await.props.unwrap().backend_object_ttl, seconds(420));
}

#[tokio::test]
async fn an_empty_prefix_bound_type_or_term_destroys_nothing() {
    let cluster = Cluster::of(1).start().await;
    let bucket = cluster.client().bucket("", "b");
    bucket.load(0..10).await;
    for field in ["key_prefix", "start_key", "end_key"] {
        for command in ["erase b --yes", "erase b --purge --yes", "reap b --yes"] {
            cluster
                .ebb(&format!("fold {command} --{} ", field.replace('_', "-")))
                .await
                .fails(2, "is empty");
        }
        for method in ["AaeFold/EraseKeys", "AaeFold/ReapTombs"] {
            let request = serde_json::json!({"filter": {"bucket": "b", field: ""}, "change_method": "CHANGE_METHOD_JOB"});
            assert!(cluster.grpcurl(method, request).await.stderr.contains("is empty"));
        }
    }
    for command in ["bucket drop", "fold erase", "fold reap"] {
        cluster
            .ebb(&format!("{command}  --all-buckets --yes"))
            .await
            .fails(2, "bucket_type is empty");
    }
    cluster.ebb("type update  --sweeper-object-ttl 1d").await.fails(2, "NAME");
    cluster.ebb("fold erase b --purge --yes --index user=").await.fails(5, "is empty");
    assert_eq!(bucket.readable(0..10).await, 10);
}

#[tokio::test]
async fn an_index_that_nothing_carries_is_refused_with_those_that_exist() {
    let cluster = Cluster::of(4).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    bucket.try_put("k", "v", |put| put.indexes = vec![entry("customer", text("7"))]).await.unwrap();
    bucket
        .sibling("c")
        .try_put("k", "v", |put| put.indexes = vec![entry("order", number(7))])
        .await
        .unwrap();
    let purge = "fold erase t --all-buckets --purge --yes --wait --index";
    for slip in ["custmer=7", "Customer=7", "order=7", "customer:number=7"] {
        cluster.ebb(&format!("{purge} {slip}")).await.fails(5, "it has customer, order:number");
    }
    let elsewhere =
        |_: &mut _, filter: &mut v1::Filter| filter.index = Some(having("order", number(7)));
    assert_eq!(reason(bucket.try_erase(ChangeMethod::Job, elsewhere).await), "UNKNOWN_INDEX");
    cluster.ebb(&format!("{purge} custmer=7 --allow-unknown-index")).await.ok();
    cluster.ebb(&format!("{purge} customer=8")).await.ok();
    assert!(bucket.get("k").await.found);
    // The repeat finds no such index any more.
    for _ in 0..2 {
        cluster.ebb(&format!("{purge} customer=7 --request-id once")).await.ok();
    }
    assert!(!bucket.get("k").await.found);
}

#[tokio::test]
async fn a_variable_that_is_a_setting_but_for_its_underscores_stops_the_node() {
    let cluster = Cluster::of(1).stopped();
    let mut serve = cluster[0].command();
    serve.env("EBB_SECURITY_TOKENS_FILE", "tokens.toml");
    Output::of(serve, b"").await.fails(2, "write EBB_SECURITY__TOKENS_FILE");
    assert!(!cluster[0].dir.exists());
}
