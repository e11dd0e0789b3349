//! An import stores what the file meant, or says why it cannot.

use ebb_tests::*;
use proto::v1::{DeleteMode, Props, PutOutcome};

use crate::*;

async fn import(cluster: &Cluster, arguments: &str, file: impl AsRef<[u8]>) -> Output {
    let (bucket, flags) = arguments.split_at(arguments.find(' ').unwrap_or(arguments.len()));
    cluster.ebb_with_input(&format!("import {bucket} -{flags}"), file.as_ref()).await
}

#[tokio::test]
async fn a_file_that_would_be_misread_is_refused_by_line_and_stores_nothing_wrong() {
    let cluster = Cluster::of(1).start().await;
    let many: String = (0..2000).map(|number| format!("{},x\n", key(number))).collect();
    let cases: [(&str, Vec<u8>, &str); 6] = [
        ("", format!("id,v\ngood,1\nbad,\"x\n{many}").into(), "line 3: a quote is never closed"),
        ("", "id\tv\ngood\t1\nbad\t\"2\nworse\t3\"\n".into(), "line 3: lines 3 to 4"),
        (" --encoding utf-8", b"id\ngood\nna\xefve\n".into(), "line 3: it is not UTF-8"),
        (
            " --time-field v",
            "id;v\ngood;2024-01-31\nbad;31 Jan 2024 09:00 AEST\n".into(),
            "line 3: v:",
        ),
        (" --index-field v:number", "id,v\ngood,2.5E+02\nbad,2.55E+01\n".into(), "line 3: v is"),
        (" --ttl-field v", "id,v\ngood,\nbad,0\n".into(), "line 3: v: 0 is no TTL"),
    ];
    for (number, (flags, file, cause)) in cases.into_iter().enumerate() {
        import(&cluster, &format!("b{number}{flags}"), file).await.fails(2, cause);
        assert_eq!(cluster.client().bucket("", &format!("b{number}")).keys().await, ["good"]);
    }
}

#[tokio::test]
async fn a_field_that_no_row_has_is_refused_before_anything_is_stored() {
    let cluster = Cluster::of(1).start().await;
    let mut file: String = (0..1500)
        .map(|number| format!("{{\"id\": {number}, \"buyer\": {{\"id\": 1}}}}\n"))
        .collect();
    file += "{\"id\": \"last\", \"rare\": \"yes\"}\n";
    std::fs::write(cluster.dir().join("rows.jsonl"), &file).unwrap();
    let known = "the fields are buyer, buyer.id, id, rare";
    for flag in ["--index-field", "--ttl-field", "--expires-field"] {
        import(&cluster, &format!("b {flag} buyer.di"), &file).await.fails(2, known);
        cluster.ebb(&format!("import b rows.jsonl {flag} rar")).await.fails(2, known);
    }
    let bucket = cluster.client().bucket("", "b");
    assert_eq!(bucket.census().await, [0; 3]);
    assert_eq!(import(&cluster, "b --index-field rare", &file).await.ok(), "Imported 1501 rows.\n");
    assert_eq!(
        cluster.ebb("import c rows.jsonl --index-field rare").await.ok(),
        "Imported 1501 rows.\n"
    );
    assert_eq!(bucket.query("rare", |query| query.equals = text("yes")).await, ["last"]);
}

#[tokio::test]
async fn of_rows_with_one_key_and_date_the_last_in_the_file_wins() {
    let cluster = Cluster::of(3).start().await;
    // Repeats that are neighbours, and repeats that are a batch or two apart.
    let mut file = "id,at,round\n".to_owned();
    for (round, number) in (0..6).flat_map(|round| (0..700).map(move |number| (round, number))) {
        let date = if number == 0 && round == 2 { "2024-02-01" } else { "2024-01-31" };
        file +=
            &format!("{0},{date},early\n{0},{date},{round}\n", key(number)).repeat(1 + number % 2);
    }
    for (name, flags, first) in [("dated", " --time-field at", "2"), ("undated", "", "5")] {
        for _ in 0..2 {
            import(&cluster, &format!("{name} --value-field round{flags}"), &file).await.ok();
            let stored = cluster.client().bucket("", name).get_all(0..700).await;
            assert_eq!(values(&stored[0].siblings), [first]);
            assert!(stored[1..].iter().all(|got| values(&got.siblings) == ["5"]));
        }
    }
}

#[tokio::test]
async fn an_import_does_not_depend_on_whether_a_tombstone_has_been_reaped() {
    let cluster = Cluster::of(3).start().await;
    for allow_mult in [false, true] {
        let props = Props { allow_mult: Some(allow_mult), ..deleting(DeleteMode::Keep) };
        let (name, bucket) = (
            format!("{allow_mult}/b"),
            cluster.client().create(&allow_mult.to_string(), props).await,
        );
        bucket.load(0..20).await;
        let edited = cluster
            .ebb(&format!("export {name}"))
            .await
            .ok()
            .replace("\"value\":\"k", "\"value\":\"edited-");
        for number in 0..20 {
            bucket.replace(&key(number), "later").await;
        }
        bucket.delete_all(0..20).await;
        let context = bucket.get(&key(0)).await.context;
        let first = key(0);
        let old = bucket.try_put(&first, "old", |put| {
            put.context = context;
            aged(put, DAY)
        });
        assert_eq!(old.await.unwrap().outcome(), PutOutcome::Stored);
        bucket.delete(&key(0)).await;
        assert_eq!(import(&cluster, &name, &edited).await.ok(), "Imported 20 rows.\n");
        assert!(
            bucket.get_all(0..20).await.iter().all(
                |got| matches!(&*values(&got.siblings), [only] if only.starts_with("edited-"))
            )
        );
    }
}

#[tokio::test]
async fn an_import_in_which_every_row_has_expired_fails() {
    let cluster = Cluster::of(1).start().await;
    cluster
        .client()
        .create("t", Props { allow_mult: Some(false), ..Ttl::Sweeper.of(30 * DAY) })
        .await;
    let file = "id,at\na,2020-01-01\na,2020-01-02\nb,2020-01-01\n";
    for flags in ["--time-field at", "--expires-field at", "--time-field at --dry-run"] {
        import(&cluster, &format!("t/b {flags}"), file).await.fails(2, "every row is past its TTL");
    }
}

#[tokio::test]
async fn a_row_can_say_when_it_expires_and_repeating_it_restarts_nothing() {
    let cluster = Cluster::of(1).start().await;
    let (lasting, brief) = (
        cluster.client().bucket("", "b"),
        cluster.client().create("t", Ttl::Backend.of(HOUR)).await,
    );
    let deadline = now().0 / 1_000_000 + 2 * HOUR;
    let file = format!("a,b,left,until\nx,1,7200,{deadline}\nx,2,-1,\n");
    let flags = "--key-field a --key-field b --epoch-unit s";
    let sibling = async |key| lasting.get(key).await.siblings.remove(0);

    assert_eq!(
        import(&cluster, &format!("b {flags} --ttl-field left"), &file).await.ok(),
        "Imported 2 rows.\n"
    );
    let first = sibling("x/1").await;
    assert_eq!(at(first.expires_at).since(at(first.last_modified)).as_secs(), 7200);
    import(&cluster, &format!("b {flags} --ttl-field left"), &file).await.ok();
    assert_eq!((sibling("x/1").await, sibling("x/2").await.expires_at), (first, None));

    for said in [
        "Imported 1 row, 1 there already or newer.\n",
        "Imported 0 rows, 2 there already or newer.\n",
    ] {
        assert_eq!(
            import(&cluster, &format!("b {flags} --expires-field until"), &file).await.ok(),
            said
        );
        assert_eq!(at(sibling("x/1").await.expires_at).0, deadline * 1_000_000);
    }
    for flag in ["--ttl-field left", "--expires-field until"] {
        import(&cluster, &format!("t/b {flags} {flag}"), &file)
            .await
            .fails(2, "the bucket's TTL of 1h");
    }
    assert_eq!(brief.keys().await, ["x/2"]);
}

#[tokio::test]
async fn an_undated_row_that_has_expired_still_replaces_an_earlier_one() {
    let cluster = Cluster::of(1).start().await;
    for between in [1, 1600] {
        let others: String = (0..between).map(|number| format!("{},\n", key(number))).collect();
        let file = format!("id,until\nk,\n{others}k,2020-01-01\n");
        import(&cluster, &format!("b{between} --expires-field until"), file).await.ok();
        assert!(!cluster.client().bucket("", &format!("b{between}")).get("k").await.found);
    }
}

#[tokio::test]
async fn a_value_that_is_copied_again_after_a_touch_stays_one_value() {
    let cluster = Cluster::of(1).start().await;
    let from = cluster.client().create("t", Ttl::Backend.of(HOUR)).await;
    from.put("k", "v").await;
    let first = cluster.ebb("export t/b").await.ok();
    from.touch("k").await;
    for file in [&first, &cluster.ebb("export t/b").await.ok(), &first] {
        import(&cluster, "t/copy", file).await.ok();
    }
    assert_eq!(from.sibling("copy").get("k").await.siblings, from.get("k").await.siblings);

    let row = r#"{"$ebb": 1, "key": "k", "value": "v", "last_modified": "01/02/2024 09:00"}"#;
    import(&cluster, "b --date-order dmy --time-zone Asia/Tokyo", row).await.ok();
    let stored = cluster.client().bucket("", "b").get("k").await.siblings[0].last_modified;
    assert_eq!(stored.unwrap().to_string(), "2024-02-01T00:00:00Z");
    import(&cluster, "b --time-field at", row).await.fails(2, "needs no field flags");
}

#[tokio::test]
async fn a_dry_run_shows_the_first_rows_checks_the_rest_and_stores_nothing() {
    let cluster = Cluster::of(1).start().await;
    let bucket = cluster.client().create("t", Ttl::Sweeper.of(36_500 * DAY)).await;
    let rows: String =
        (0..1200).map(|number| format!("{},2024-01-31,{number}\n", key(number))).collect();
    let file = format!("id,at,n\n{rows}late,2999-01-01,1\n{},2024-01-31,1\n", "k".repeat(5000));
    let tried =
        import(&cluster, "t/b --time-field at --index-field n:number --dry-run", &file).await;
    for shown in [
        "k0000004",
        "2024-01-31T00:00:00Z",
        "2124-01-07T00:00:00Z",
        "n:number=4",
        "Would import 1200 rows, 2 bad.",
    ] {
        assert!(tried.stdout.contains(shown), "{shown} is not in {tried:?}");
    }
    assert!(
        !tried.stdout.contains("k0000005")
            && tried.stderr.contains("line 1202: last_modified lies in the future")
    );
    tried.fails(2, "line 1203");
    assert_eq!(bucket.census().await, [0; 3]);
}

#[tokio::test]
async fn an_export_takes_a_filter_and_a_whole_type() {
    let cluster = Cluster::of(1).start().await;
    let (from, to) = (
        cluster.client().create("from", Props::default()).await,
        cluster.client().create("to", Props::default()).await,
    );
    for name in ["b", "c"] {
        let edit = |number: usize, put: &mut PutRequest| {
            put.indexes = vec![entry("n", ebb_tests::number(number as i64 % 100))];
            aged(put, number as i64 * HOUR + 60);
        };
        from.sibling(name).load_with(0..1200, edit).await;
    }
    for (flags, rows) in [
        ("--older-than 10d", 960),
        ("--key-prefix k00001", 100),
        ("--index n:number=7 --end-key k0000500", 5),
    ] {
        assert_eq!(cluster.ebb(&format!("export from/b {flags}")).await.ok().lines().count(), rows);
    }
    let both = cluster.ebb("export from --all-buckets --index n:number=7").await.ok();
    import(&cluster, "to/b", &both).await.fails(2, "--all-buckets");
    assert_eq!(import(&cluster, "to --all-buckets", &both).await.ok(), "Imported 24 rows.\n");
    assert_eq!(
        to.sibling("c").get(&key(107)).await.siblings,
        from.sibling("c").get(&key(107)).await.siblings
    );
}
