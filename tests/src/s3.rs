//! A real S3 server, SeaweedFS, on loopback.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use futures::TryStreamExt;
use kv_repository::{Access, S3, Storage};
use object_store::{ObjectStore, ObjectStoreExt};
use tempfile::TempDir;

use crate::{Builder, Output, Proxy, eventually, free_address, tool};

const ID: &str = "tester";
const SECRET: &str = "the-secret-of-the-tester";
const KEY: &str = "0123456789abcdef0123456789abcdef";
const SERVICES: [&str; 4] = ["master", "volume", "filer", "s3"];

pub struct S3Server {
    /// Between the nodes and the server.
    pub proxy: Proxy,
    store: Arc<dyn ObjectStore>,
    _process: tokio::process::Child,
    dir: TempDir,
    sockets: Vec<PathBuf>,
}

fn free_port() -> String {
    free_address().rsplit_once(':').unwrap().1.to_owned()
}

impl S3Server {
    pub const REPOSITORY: &str = "s3://backups/ebb";

    pub async fn start() -> Self {
        let (dir, mut weed) = (TempDir::new().unwrap(), tool("weed"));
        let identities = serde_json::json!({"identities": [{
            "name": ID,
            "credentials": [{"accessKey": ID, "secretKey": SECRET}],
            "actions": ["Admin", "Read", "Write", "List"],
        }]});
        let credentials =
            format!("[default]\naws_access_key_id = {ID}\naws_secret_access_key = {SECRET}\n");
        for (name, text) in
            [("s3.json", &*identities.to_string()), ("credentials", &credentials), ("key", KEY)]
        {
            std::fs::write(dir.path().join(name), text).unwrap();
        }
        weed.arg("server").current_dir(dir.path()).args(
            "-dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none \
             -master.volumeSizeLimitMB=1000 -volume.max=16 -volume.minFreeSpace=1MiB \
             -filer.localSocket=filer.sock -s3 -s3.ip.bind=127.0.0.1 -s3.config=s3.json \
             -s3.port.iceberg=0 -s3.localSocket=s3.sock"
                .split(' '),
        );
        let (mut address, mut sockets) = (String::new(), Vec::new());
        for service in SERVICES {
            let (port, grpc) = (free_port(), free_port());
            weed.args([format!("-{service}.port={port}"), format!("-{service}.port.grpc={grpc}")]);
            sockets.push(format!("/tmp/seaweedfs-{service}-grpc-{grpc}.sock").into());
            address = format!("127.0.0.1:{port}");
        }
        let log = File::create(dir.path().join("log")).unwrap();
        weed.stdout(log.try_clone().unwrap()).stderr(log);
        let _process = tokio::process::Command::from(weed).kill_on_drop(true).spawn().unwrap();

        let make_bucket = || {
            let mut curl = std::process::Command::new("curl");
            curl.args([
                "-sf",
                "--noproxy",
                "*",
                "--aws-sigv4",
                "aws:amz:us-east-1:s3",
                "-X",
                "PUT",
            ]);
            curl.args(["-u", &format!("{ID}:{SECRET}"), &format!("http://{address}/backups")]);
            Output::of(curl, b"")
        };
        eventually!(make_bucket().await.code == 0);
        let s3 = S3 {
            endpoint: Some(format!("http://{address}")),
            region: "us-east-1".to_owned(),
            credentials_file: Some(dir.path().join("credentials")),
            ..S3::default()
        };
        let access = Access::new(Some(dir.path().join("key")), s3);
        let store = access.open(&Self::REPOSITORY.parse().unwrap()).unwrap().store;
        eventually!(store.put(&"ready".into(), "yes".into()).await.is_ok());
        Self { proxy: Proxy::before(vec![address]).await, store, _process, dir, sockets }
    }

    /// Gives a cluster's members its address, its credentials and a key.
    pub fn known_to(&self, builder: Builder) -> Builder {
        let file = |name| self.dir.path().join(name).display().to_string();
        builder
            .set("s3.endpoint", &format!("http://{}", self.proxy.addresses[0]))
            .set("s3.credentials_file", &file("credentials"))
            .set("backup.key_file", &file("key"))
    }

    /// The size of each object that has this in its name.
    pub async fn objects(&self, part: &str) -> BTreeMap<String, u64> {
        let all: Vec<_> = self.store.list(Some(&"ebb".into())).try_collect().await.unwrap();
        let named = all.into_iter().map(|it| (it.location.to_string(), it.size));
        named.filter(|(name, _)| name.contains(part)).collect()
    }

    pub async fn bytes(&self) -> u64 {
        self.objects("").await.values().sum()
    }

    pub async fn read(&self, name: &str) -> Bytes {
        self.store.get(&name.into()).await.unwrap().bytes().await.unwrap()
    }

    pub async fn write(&self, name: &str, bytes: Bytes) {
        self.store.put(&name.into(), bytes.into()).await.unwrap();
    }

    pub async fn remove(&self, name: &str) {
        self.store.delete(&name.into()).await.unwrap();
    }
}

impl Drop for S3Server {
    fn drop(&mut self) {
        // No flag moves these, and one is not there if the server never came up.
        self.sockets.iter().for_each(|path| std::fs::remove_file(path).unwrap_or_default());
    }
}
