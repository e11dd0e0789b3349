//! The manual's recipes, from real servers on loopback. Riak has no package, so its answers are played.

use std::process::{Command, Stdio};

use ebb_tests::*;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::manual::run_section;
use crate::*;

fn start(server: Command) -> tokio::process::Child {
    tokio::process::Command::from(server).stdout(Stdio::null()).kill_on_drop(true).spawn().unwrap()
}

fn port(address: &str) -> &str {
    address.rsplit_once(':').unwrap().1
}

#[tokio::test]
async fn redis_keys_arrive_with_their_deadlines() {
    let (cluster, address) = (Cluster::of(1).start().await, free_address());
    let mut server = tool("redis-server");
    server
        .args(["--bind", "127.0.0.1", "--port", port(&address), "--save", ""])
        .current_dir(cluster.dir());
    let (_server, url) = (start(server), format!("redis://{address}"));
    let redis = async |commands: &str| {
        let mut client = tool("redis-cli");
        client.args(["-u", &url]);
        Output::of(client, commands.as_bytes()).await.stdout
    };
    eventually_eq!(redis("PING\n").await, "PONG\n");
    let mut commands: String =
        (0..2500).map(|n| format!("SET {} v{n} EX {}\n", key(n), 3600 + n)).collect();
    commands += "SET \"odd\\n\\\"key \" \" caf\\xc3\\xa9 \"\nHSET user name Ada\nEXPIRE user 900\nRPUSH queue a b\nSADD tags x\nZADD ranks 1.5 y\n";
    redis(&commands).await;

    let said =
        run_section("docs/moving-in.md", "From Redis", &cluster, &[("REDIS_URL", &url)]).await;
    assert!(said.contains("Imported 2505 rows."), "{said}");
    let bucket = cluster.client().bucket("redis", "db0");
    for name in [key(0), key(2499), "user".to_owned()] {
        let millis: i64 = redis(&format!("PEXPIRETIME {name}\n")).await.trim().parse().unwrap();
        assert_eq!(at(bucket.get(&name).await.siblings[0].expires_at).0, millis * 1000);
    }
    assert_eq!(bucket.get("queue").await.siblings[0].expires_at, None);
    for (name, value) in [
        (&*key(7), "v7"),
        ("odd\n\"key ", " café "),
        ("user", r#"{"name":"Ada"}"#),
        ("queue", r#"["a","b"]"#),
        ("tags", r#"["x"]"#),
        ("ranks", r#"{"y":"1.5"}"#),
    ] {
        assert_eq!(bucket.values(name).await, [value]);
    }
}

#[tokio::test]
async fn mongodb_documents_arrive_with_their_dates_and_indexes() {
    let (cluster, address) = (Cluster::of(1).start().await, free_address());
    let (data, mut server) = (tempfile::TempDir::new().unwrap(), tool("mongod"));
    server.args(["--bind_ip", "127.0.0.1", "--port", port(&address), "--nounixsocket"]);
    server.args(["--wiredTigerCacheSizeGB", "0.25", "--dbpath"]).arg(data.path());
    let (_server, uri) = (start(server), format!("mongodb://{address}/shop"));
    eventually!(std::net::TcpStream::connect(&address).is_ok());
    let recent = now().0 / 1000 - 1000 * HOUR;
    let documents = format!(
        r#"{{"_id": {{"$oid": "65ba0c10aa00000000000001"}}, "placed": {{"$date": {{"$numberLong": "{recent}"}}}}, "buyer": {{"id": {{"$numberLong": "9007199254740993"}}}}, "items": [{{"sku": "a"}}, {{"sku": "b"}}]}}
           {{"_id": 2, "placed": {{"$date": {{"$numberLong": "{recent}"}}}}, "buyer": {{"id": 5}}, "items": [{{"sku": "b"}}]}}
           {{"_id": "ancient", "placed": {{"$date": "1965-03-01T00:00:00Z"}}}}"#
    );
    let mut load = tool("mongoimport");
    load.args(["--uri", &uri, "--collection", "orders"]);
    Output::of(load, documents.as_bytes()).await.ok();

    let said =
        run_section("docs/moving-in.md", "From MongoDB", &cluster, &[("MONGODB_URI", &uri)]).await;
    assert!(said.contains("Imported 2 rows, 1 past the TTL already."), "{said}");
    let bucket = cluster.client().bucket("shop", "orders");
    assert_eq!(at(bucket.get("2").await.siblings[0].last_modified).0, recent * 1000);
    let first = "65ba0c10aa00000000000001";
    assert_eq!(
        bucket.query("buyer.id", |query| query.equals = number(9_007_199_254_740_993)).await,
        [first]
    );
    assert_eq!(bucket.query("items.sku", |query| query.equals = text("b")).await, ["2", first]);
}

/// The status, headers and body with which Riak's HTTP API answers a path.
fn riak(path: &str) -> (u16, &'static str, &'static [u8]) {
    match path.strip_prefix("/types/crm/buckets/people/keys").unwrap() {
        "?keys=stream" => (200, "", br#"{"keys":[]}{"keys":["a/b c","gone"]}{"keys":["twins"]}"#),
        "/a%2Fb%20c" => (
            200,
            "Content-Type: image/png\r\nLast-Modified: Wed, 31 Jan 2024 09:00:00 GMT\r\nX-Riak-Meta-By: ada\r\n\
             x-riak-index-city_bin: Paris, Lyon\r\nx-riak-index-born_int: -5\r\n",
            b"\x89PNG\r\n\xff",
        ),
        "/twins" => (
            300,
            "Content-Type: multipart/mixed; boundary=Xy\r\nLast-Modified: Thu, 01 Feb 2024 09:00:00 GMT\r\n",
            b"\r\n--Xy\r\nContent-Type: text/plain\r\nLast-Modified: Wed, 31 Jan 2024 09:00:00 GMT\r\n\r\none\n\
              \r\n--Xy\r\nContent-Type: text/plain\r\nLast-Modified: Wed, 31 Jan 2024 10:00:00 GMT\r\nX-Riak-Deleted: true\r\n\r\n\
              \r\n--Xy\r\nContent-Type: message/rfc822\r\nLast-Modified: Thu, 01 Feb 2024 09:00:00 GMT\r\n\r\nTo: two\r\n\r\n\
              \r\n--Xy--\r\n",
        ),
        _ => (404, "", b"not found\n"),
    }
}

#[tokio::test]
async fn riak_objects_arrive_with_their_siblings_dates_metadata_and_indexes() {
    let cluster = Cluster::of(1).start().await;
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let serve = async {
        loop {
            let mut lines = BufReader::new(listener.accept().await.unwrap().0).lines();
            let request = lines.next_line().await.unwrap().unwrap();
            while !lines.next_line().await.unwrap().unwrap().is_empty() {}
            let (status, headers, body) = riak(request.split(' ').nth(1).unwrap());
            let head = format!("HTTP/1.0 {status} X\r\n{headers}\r\n");
            lines.get_mut().write_all(&[head.as_bytes(), body].concat()).await.unwrap();
        }
    };
    let variables = [("RIAK_URL", &*url)];
    let said = tokio::select! { said = run_section("docs/riak.md", "Moving", &cluster, &variables) => said, () = serve => unreachable!() };
    assert!(said.contains("Imported 3 rows."), "{said}");
    let bucket = cluster.client().bucket("crm", "people");
    let image = &bucket.get("a/b c").await.siblings[0];
    assert_eq!(
        (&image.value[..], &*image.content_type, &*image.metadata["by"]),
        (&b"\x89PNG\r\n\xff"[..], "image/png", "ada")
    );
    assert_eq!(image.last_modified.unwrap().seconds, 1_706_691_600);
    assert_eq!(
        image.indexes,
        [
            entry("born_int", number(-5)),
            entry("city_bin", text("Lyon")),
            entry("city_bin", text("Paris"))
        ]
    );
    assert_eq!(bucket.values("twins").await, ["To: two\r\n\r\n", "one\n"]);
}
