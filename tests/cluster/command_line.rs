//! The product as users meet it: `ebb` and grpcurl.

use std::process::{Command, Stdio};

use ebb_tests::*;
use serde_json::json;

use crate::*;

/// One row for each hour from the start of 2013.
fn hourly_rows(hours: i64) -> String {
    let row = |hour: i64| {
        format!(
            "f{hour},{},{}\n",
            1_356_998_400 + hour * HOUR,
            if hour % 4 == 0 { "UA" } else { "B6" }
        )
    };
    (0..hours).map(row).fold("id,time_hour,carrier\n".to_owned(), |file, row| file + &row)
}

#[tokio::test]
async fn imported_records_expire_by_a_ttl_set_with_grpcurl() {
    let cluster = Cluster::of(3).start().await;
    std::fs::write(cluster.dir().join("flights.csv"), hourly_rows(8760)).unwrap();
    cluster.grpcurl("Buckets/CreateType", json!({"bucket_type": "records"})).await.ok();
    let import = "import records/flights flights.csv --key-field id --time-field time_hour --index-field carrier";
    assert_eq!(cluster.ebb(import).await.ok(), "Imported 8760 rows.\n");
    assert_eq!(cluster.ebb(import).await.ok(), "Imported 0 rows, 8760 there already or newer.\n");
    assert_eq!(
        cluster.ebb("get records/flights f1").await.json(),
        json!({"id": "f1", "time_hour": "1357002000", "carrier": "B6"})
    );

    let filter = json!({"bucket_type": "records", "bucket": "flights", "modified_before": "2013-01-04T00:00:00Z"});
    assert_eq!(
        cluster.grpcurl("AaeFold/EraseKeys", json!({"filter": filter})).await.json(),
        json!({"count": "72", "examined": "72"})
    );

    let ttl = now().0 / 1_000_000 - 1_356_998_400 - 4000 * HOUR + HOUR / 2;
    let mut update = json!({"bucket_type": "records", "bucket": "flights", "props": {"sweeper_object_ttl": format!("{ttl}s")}});
    cluster.grpcurl("Buckets/UpdateBucket", update.clone()).await.fails(64 + 9, "4000 objects");
    update["validate_only"] = json!(true);
    assert_eq!(
        cluster.grpcurl("Buckets/UpdateBucket", update.clone()).await.json()["wouldExpire"],
        "4000"
    );
    (update["validate_only"], update["confirm_expiry"]) = (json!(false), json!(4000));
    cluster.grpcurl("Buckets/UpdateBucket", update).await.ok();
    assert_eq!(
        cluster
            .ebb("query records/flights carrier --equals UA --page-size 100")
            .await
            .ok()
            .lines()
            .count(),
        4760 / 4
    );
    cluster.ebb("get records/flights f3999").await.fails(3, "no key");
    eventually_eq!(cluster.client().bucket("records", "flights").census().await, [4760, 0, 0]);
    assert_eq!(
        cluster.ebb(import).await.ok(),
        "Imported 0 rows, 4760 there already or newer, 4000 past the TTL already.\n"
    );
}

#[tokio::test]
async fn an_import_reports_bad_rows_by_line_and_can_be_repeated() {
    let cluster = Cluster::of(1).start().await;
    let bucket = cluster.client().create("t", Default::default()).await;
    let rows = format!(
        "\u{feff}Visits\r\nID;Seen At\r\na;2024-01-31\r\n\r\n;2024-01-31\r\nb;01/02/2024\r\nc;2999-01-01\r\n{};2024-01-31\r\nd;31.01.2024\r\n",
        "k".repeat(5000)
    );
    let imported =
        cluster.ebb_with_input("import t/b - --time-field seen_at", rows.as_bytes()).await;
    let lines: Vec<_> = imported
        .stderr
        .lines()
        .filter_map(|line| line.strip_prefix("line ")?.split(':').next())
        .collect();
    assert_eq!((lines, &*imported.stdout), (vec!["5", "6", "7", "8"], "Imported 2 rows, 4 bad.\n"));
    imported.fails(2, "--date-order");
    assert_eq!(bucket.keys().await, ["a", "d"]);

    let import = async |rows: &str| {
        cluster
            .ebb_with_input("import t/json - --index-field n:number --output json", rows.as_bytes())
            .await
            .json()
    };
    assert_eq!(
        import("{\"key\": 1, \"n\": [1, 2]}\n{\"key\": \"b\", \"big\": 1.10}\n").await["stored"],
        2
    );
    assert_eq!(
        import("{\"key\": 1, \"n\": 3}\n{\"key\": \"b\", \"big\": 1.10}\n").await,
        json!({"stored": 1, "present": 1, "expired": 0, "purged": 0, "bad": 0, "siblings": 0})
    );
    assert_eq!(cluster.ebb("get t/json b").await.ok(), "{\"key\": \"b\", \"big\": 1.10}");
    assert_eq!(cluster.ebb("query t/json n:number --from 0").await.ok(), "1  3\n");
    cluster.ebb("import t/b missing.csv").await.fails(2, "missing.csv");
    cluster.ebb_with_input("import nope/b -", b"id\na\n").await.fails(3, "no bucket type");
}

#[tokio::test]
async fn a_mistake_does_not_look_like_success() {
    let cluster = Cluster::of(1).start().await;
    let bucket = cluster.client().create("t", Ttl::Sweeper.of(36_000 * DAY)).await;
    let import = async |flags: &str, rows: &str| {
        cluster.ebb_with_input(format!("import t/b - {flags}").trim_end(), rows.as_bytes()).await
    };
    let rows = "id,at\na,01/02/2024\nb,23/06/2024\n";
    import("--time-field at --date-order mdy", rows).await.fails(2, "the import stopped");
    import("", "{\"id\": 1.2345678901234567e22}").await.fails(2, "put it in quotes");
    assert!(bucket.keys().await.is_empty());

    assert_eq!(import("--time-field at --date-order dmy", rows).await.stderr, "");
    let indexed = import("--time-field at --date-order dmy --index-field id", rows).await;
    assert!(indexed.stderr.contains("2 rows became siblings"), "{indexed:?}");
    assert!(import("", rows).await.stderr.contains("without --time-field"));

    for command in ["put t k v", "fold erase t --count", "bucket drop t --yes"] {
        assert!(cluster.ebb(command).await.stderr.contains("written t/BUCKET"), "{command}");
    }
    let purged = cluster.ebb("fold erase t/b --index ID=a --purge --yes").await;
    assert!(purged.stderr.contains("nothing in t/b matches"), "{purged:?}");
    cluster.ebb("type create u --ttl 20m").await.fails(2, "--backend-object-ttl");
    let at_cluster_port = format!("get t/b a --endpoint {}", cluster[0].cluster);
    cluster.ebb(&at_cluster_port).await.fails(1, "public port");
}

#[tokio::test]
async fn the_client_commands_work_together() {
    let cluster = Cluster::of(3).start().await;
    let created = cluster.ebb("type create t --backend-object-ttl 900 --delete-mode keep").await;
    assert!(
        created.stderr.contains("backend_object_ttl as 15m") && created.stdout.contains("implied"),
        "{created:?}"
    );
    assert!(
        cluster
            .ebb("bucket update t/b --sweeper-object-ttl 30")
            .await
            .stderr
            .contains("sweeper_object_ttl as 30d")
    );
    cluster.ebb("bucket update t/b --sweeper-object-ttl 30s").await.fails(2, "--allow-short-ttl");
    assert_eq!(
        cluster.ebb("bucket get t/b --output json").await.json()["props"]["sweeper_object_ttl"],
        "2592000s"
    );
    assert!(cluster.ebb("type list").await.ok().contains("backend_object_ttl=15m"));

    cluster.ebb("put t/b k one --index colour=red").await.ok();
    cluster.ebb_with_input("put t/b k", b"two").await.ok();
    assert_eq!(cluster.ebb("get t/b k").await.ok(), "one\ntwo\n");
    cluster.ebb("put t/b k three --if-none-match").await.fails(5, "--if-none-match failed");
    cluster.ebb("put t/b k three --replace -w all").await.ok();
    cluster.ebb("put t/b \u{1b}[2J old --last-modified 2020-01-01").await.ok();
    cluster.ebb("put t/b \u{1b}[2J new").await.ok();
    assert_eq!(cluster.ebb("query t/b").await.ok(), "\\u{1b}[2J\nk\n");
    assert!(cluster.ebb("touch t/b k").await.ok().contains("expires at"));
    assert_eq!(cluster.ebb("bucket list t").await.ok(), "b\n");
    assert_eq!(cluster.ebb("bucket stats t/b --output json").await.json()["total_count"], 2);
    assert_eq!(cluster.ebb("cluster inspect t/b k").await.ok().matches("primary").count(), 3);
    assert_eq!(cluster.ebb("cluster status").await.ok().matches("ready").count(), 3);

    let first_id =
        |table: String| table.lines().nth(1).unwrap().split(' ').next().unwrap().to_owned();
    let branch = first_id(cluster.ebb("fold root 3").await.ok());
    let segment = first_id(cluster.ebb(&format!("fold branches 3 {branch}")).await.ok());
    for (command, rows) in [
        (format!("fold segments 3 {segment}"), 1),
        ("fold tree t/b".into(), 2),
        ("fold keys t --all-buckets".into(), 2),
        ("fold clocks t/b".into(), 2),
    ] {
        assert_eq!(cluster.ebb(&command).await.ok().lines().count(), rows + 1, "{command}");
    }
    assert_eq!(
        cluster.ebb("fold repair t/b --wait --output json").await.json()["state"],
        "JOB_STATE_DONE"
    );

    cluster
        .ebb("fold erase t/b --key-prefix k")
        .await
        .fails(5, "would erase 1 key of t/b; add --yes");
    cluster.ebb("bucket drop t/b").await.fails(5, "would drop the 2 objects of t/b");
    assert_eq!(cluster.ebb("fold erase t/b --count").await.ok(), "2\n");
    let purged = cluster.ebb("fold erase t/b --key-prefix k --purge --yes --wait").await.ok();
    assert_eq!(purged.matches("clean").count(), 3, "{purged}");
    cluster.ebb("delete t/b k").await.ok();
    assert_eq!(cluster.ebb("fold tombs t/b").await.ok().matches("tombstone").count(), 1);
    assert_eq!(cluster.ebb("fold reap t/b --yes --wait --output json").await.json()["changed"], 1);
    assert!(cluster.ebb("job list --sweeps").await.ok().contains("reap tombs"));
    eventually!(cluster.ebb("job sweeps").await.ok().contains("t/b"));
    cluster.ebb("bucket drop t/b --yes --wait").await.ok();
    assert_eq!(cluster.ebb("query t/b").await.ok(), "");
    cluster.ebb("delete t/b k").await.ok();
    cluster.ebb("job get 0").await.fails(3, "no job");
    cluster.ebb(&format!("get b k --endpoint {}", free_address())).await.fails(4, "cannot reach");
}

#[tokio::test]
async fn ebb_dev_runs_a_cluster_until_it_is_stopped() {
    let dir = tempfile::TempDir::new().unwrap();

    let port = (9000..9900)
        .step_by(30)
        .find(|port| std::net::TcpStream::connect(("127.0.0.1", *port)).is_err())
        .unwrap();

    let mut command = Command::new(binary());
    command
        .args(["dev", "--port", &port.to_string()])
        .current_dir(dir.path())
        .stdout(Stdio::piped());
    let mut dev = tokio::process::Command::from(command).kill_on_drop(true).spawn().unwrap();
    let mut lines =
        tokio::io::AsyncBufReadExt::lines(tokio::io::BufReader::new(dev.stdout.take().unwrap()));
    assert!(lines.next_line().await.unwrap().unwrap().starts_with("Ebb is running"));
    let bucket = Client::new(&format!("127.0.0.1:{}", port + 20)).bucket("", "b");
    eventually!(bucket.try_put("k", "v", on_all_replicas).await.is_ok());
    assert_eq!(bucket.inspect("k").await.len(), 3);

    let pid = nix::unistd::Pid::from_raw(dev.id().unwrap().cast_signed());
    nix::sys::signal::kill(pid, nix::sys::signal::SIGTERM).unwrap();
    assert!(dev.wait().await.unwrap().success());
    assert!(bucket.try_get("k", |_| {}).await.is_err());
}
