//! Types and buckets: the chain, both guards, and what is refused.

use ebb_tests::*;
use proto::v1::{self, DeleteMode, PropSource, Props};

use crate::*;

#[tokio::test]
async fn properties_are_inherited_live_and_survive_a_restart() {
    let mut cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().create("t", Ttl::Backend.of(HOUR)).await;
    let (of_type, other) = (bucket.sibling(""), bucket.sibling("other"));
    let quorum = |w: &str| Props { w: Some(w.to_owned()), ..Props::default() };
    let w_of = async |bucket: &Bucket| {
        let found = bucket.props().await;
        (found.props.unwrap().w.unwrap(), PropSource::try_from(found.sources["w"]).unwrap())
    };
    assert_eq!(w_of(&bucket).await, ("quorum".into(), PropSource::BuiltIn));
    bucket.update(Props { sync: Some(true), ..quorum("all") }).await;
    of_type.update(Props { r: Some("one".into()), ..quorum("1") }).await;
    for node in 0..3 {
        let (bucket, other) =
            (bucket.via(cluster.client_at(node)), other.via(cluster.client_at(node)));
        assert_eq!(
            (w_of(&bucket).await, w_of(&other).await),
            (("all".into(), PropSource::Bucket), ("1".into(), PropSource::Type))
        );
    }
    bucket.try_update(Props::default(), |update| update.reset = vec!["w".into()]).await.unwrap();

    cluster.kill_all();
    cluster.start_all().await;
    for node in 0..3 {
        let bucket = bucket.via(cluster.client_at(node));
        assert_eq!(w_of(&bucket).await, ("1".into(), PropSource::Type));
        let found = bucket.props().await;
        let props = found.props.unwrap();
        assert_eq!(
            (props.backend_object_ttl, props.sync, props.r.as_deref()),
            (seconds(HOUR), Some(true), Some("one"))
        );
        assert_eq!(
            (props.aae_tree_exclude, found.sources["aae_tree_exclude"]),
            (Some(true), PropSource::Implied.into())
        );
    }
}

#[tokio::test]
async fn types_separate_their_keys_listings_and_indexes() {
    let cluster = Cluster::of(4).start().await;
    let client = cluster.client();
    client.create("tÿpe", deleting(DeleteMode::Immediate)).await;
    let (unnamed, default, typed) =
        (client.bucket("", "桶"), client.bucket("default", "桶"), client.bucket("tÿpe", "桶"));
    unnamed.try_put("a", "untyped", |put| put.indexes = vec![entry("i", text("x"))]).await.unwrap();
    typed.try_put("b", "typed", |put| put.indexes = vec![entry("i", text("x"))]).await.unwrap();
    assert_eq!(
        (default.values("a").await, typed.get("a").await.found),
        (vec!["untyped".to_owned()], false)
    );
    for (bucket, key) in [(&default, "a"), (&typed, "b")] {
        assert_eq!(bucket.keys().await, [key]);
        assert_eq!(bucket.query("i", |query| query.equals = text("x")).await, [key]);
        assert_eq!(client.bucket_names(&bucket.bucket_type, 0).await, ["桶"]);
    }
    typed.delete("b").await;
    eventually_eq!(typed.census().await, [0, 0, 0]);
    assert!(client.bucket_names("tÿpe", 0).await.is_empty());

    let first = client
        .buckets()
        .list_types(v1::ListTypesRequest { page_size: 1, ..Default::default() })
        .await
        .unwrap()
        .into_inner();
    let rest = client
        .buckets()
        .list_types(v1::ListTypesRequest { page_size: 1, page_token: first.next_page_token })
        .await
        .unwrap()
        .into_inner();
    assert_eq!(
        (&*first.types[0].bucket_type, &*rest.types[0].bucket_type, &*rest.next_page_token),
        ("default", "tÿpe", "")
    );
    let allow_mult_and_n_val = |listed: &v1::BucketType| {
        listed.props.as_ref().map(|props| (props.allow_mult(), props.n_val()))
    };
    assert_eq!(
        (allow_mult_and_n_val(&first.types[0]), allow_mult_and_n_val(&rest.types[0])),
        (Some((false, 3)), Some((true, 3)))
    );
}

#[tokio::test]
async fn bad_properties_are_refused_and_change_nothing() {
    let cluster = Cluster::of(1).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    let (before, none) = (bucket.props().await, Props::default);
    for props in [
        Props { n_val: Some(0), ..none() },
        Props { n_val: Some(1000), ..none() },
        Props { r: Some("4".into()), ..none() },
        Props { w: Some("0".into()), ..none() },
        Props { pr: Some("-1".into()), ..none() },
        Props { pw: Some("junk".into()), ..none() },
        Props { delete_mode: Some(0), ..none() },
        Props { delete_mode: Some(99), ..none() },
        Props { delete_delay: seconds(-1), ..none() },
        Props { sweeper_tomb_ttl: seconds(-1), ..none() },
        Ttl::Sweeper.of(-DAY),
        Props {
            backend_object_ttl: Some(prost_types::Duration { seconds: 0, nanos: 5 }),
            ..none()
        },
        Props { backend_object_ttl: seconds(HOUR), ..Ttl::Sweeper.of(DAY) },
        Props { aae_tree_exclude: Some(true), ..Ttl::Sweeper.of(DAY) },
        Props { aae_tree_exclude: Some(false), ..Ttl::Backend.of(DAY) },
        Props { last_write_wins: Some(true), allow_mult: Some(true), ..none() },
    ] {
        let props = Props { sync: Some(true), ..props };
        let refusals = [
            bucket.client.try_create("new", props.clone()).await.map(drop),
            bucket.try_update(props.clone(), |_| {}).await.map(drop),
            bucket.sibling("").try_update(props.clone(), |_| {}).await.map(drop),
        ];
        assert!(
            refusals.iter().all(|refusal| refusal
                .as_ref()
                .is_err_and(|status| status.code() == tonic::Code::InvalidArgument)),
            "{props:?}: {refusals:?}"
        );
    }
    assert_eq!(
        reason(bucket.sibling("").try_update(Props { n_val: Some(5), ..none() }, |_| {}).await),
        "INVALID_PROPERTY"
    );
    assert_eq!(
        reason(bucket.try_update(Props { n_val: Some(5), ..none() }, |_| {}).await),
        "INVALID_PROPERTY"
    );
    assert_eq!(
        reason(bucket.try_update(none(), |update| update.reset = vec!["colour".into()]).await),
        "INVALID_PROPERTY"
    );
    assert_eq!(reason(bucket.client.try_create("t", none()).await.map(drop)), "TYPE_EXISTS");
    assert_eq!(
        reason(bucket.client.bucket("new", "b").try_update(none(), |_| {}).await),
        "UNKNOWN_TYPE"
    );
    assert_eq!(bucket.props().await, before);
}

#[tokio::test]
async fn both_guards_stand_against_a_slip_of_the_unit() {
    let cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().create("t", Ttl::Sweeper.of(30 * DAY)).await;
    let (of_type, inheriting, own) =
        (bucket.sibling(""), bucket.sibling("inheriting"), bucket.sibling("own"));
    own.update(Ttl::Sweeper.of(60 * DAY)).await;
    for bucket in [&bucket, &inheriting, &own] {
        bucket
            .load_with(0..100, |number, put| aged(put, if number < 40 { 10 * DAY } else { 0 }))
            .await;
    }
    assert_eq!(reason(of_type.try_update(Ttl::Sweeper.of(30), |_| {}).await), "SHORT_TTL");
    let shorten = async |validate_only, confirm_expiry| {
        of_type
            .try_update(Ttl::Sweeper.of(DAY), |update| {
                (update.validate_only, update.confirm_expiry) = (validate_only, confirm_expiry)
            })
            .await
    };
    assert_eq!(shorten(true, None).await.unwrap().would_expire, 80);
    for too_few in [None, Some(79)] {
        let refusal = shorten(false, too_few).await.unwrap_err();
        assert!(
            refusal.code() == tonic::Code::FailedPrecondition
                && refusal.message().contains("80 objects"),
            "{refusal}"
        );
    }
    assert_eq!(of_type.census().await, [300, 0, 0]);
    assert_eq!(shorten(false, Some(80)).await.unwrap().would_expire, 80);
    assert_eq!((inheriting.readable(0..100).await, own.readable(0..100).await), (60, 100));

    // Inheriting again is a change of TTL like any other, and the type's old cut does not apply.
    let reset =
        |update: &mut v1::UpdateTypeRequest| update.reset = vec!["sweeper_object_ttl".into()];
    assert_eq!(reason(own.try_update(Props::default(), reset).await), "EXPIRY_NOT_CONFIRMED");
    of_type.update(Ttl::Sweeper.of(30 * DAY)).await;
    own.try_update(Props::default(), reset).await.unwrap();
    assert_eq!((inheriting.readable(0..100).await, own.readable(0..100).await), (60, 100));
}
