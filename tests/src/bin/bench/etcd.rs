//! A three-node etcd, and the two calls of its API that are timed.

use std::process::Stdio;

use bytes::Bytes;
use ebb_tests::{eventually, free_address, tool};
use tempfile::TempDir;
use tokio::process::{Child, Command};
use tonic::client::Grpc;
use tonic::transport::Channel;

/// Both requests have the key first.
#[derive(prost::Message)]
struct Request {
    #[prost(string, tag = 1)]
    key: String,
    #[prost(bytes = "bytes", tag = 2)]
    value: Bytes,
}

#[derive(prost::Message)]
struct Response {
    /// What a range has found.
    #[prost(bytes = "bytes", repeated, tag = 2)]
    kvs: Vec<Bytes>,
}

pub struct Etcd {
    channels: Vec<Channel>,
    nodes: Vec<Child>,
    _dir: TempDir,
}

impl Etcd {
    pub async fn start(sync: bool) -> Self {
        let (dir, addresses) =
            (TempDir::new().unwrap(), [(); 3].map(|()| (free_address(), free_address())));
        let members =
            addresses.iter().enumerate().map(|(at, (_, peer))| format!("e{at}=http://{peer}"));
        let members = Vec::from_iter(members).join(",");
        let spawn = |(at, (client, peer)): (usize, &(String, String))| {
            let (name, client, peer) =
                (format!("e{at}"), format!("http://{client}"), format!("http://{peer}"));
            let mut etcd = Command::from(tool("etcd"));
            etcd.args((!sync).then_some("--unsafe-no-fsync"));
            etcd.args(["--name", &name, "--initial-cluster", &members]);
            etcd.args(["--listen-client-urls", &client, "--advertise-client-urls", &client]);
            etcd.args(["--listen-peer-urls", &peer, "--initial-advertise-peer-urls", &peer]);
            etcd.current_dir(&dir).stderr(Stdio::null()).kill_on_drop(true).spawn().unwrap()
        };
        let nodes = addresses.iter().enumerate().map(spawn).collect();
        let channels =
            addresses.iter().map(|(client, _)| kv_rpc::endpoint(client).unwrap().connect_lazy());
        let etcd = Self { channels: channels.collect(), nodes, _dir: dir };
        for node in 0..3 {
            eventually!(etcd.put(node, "ready".to_owned(), Bytes::new()).await.is_ok());
        }
        etcd
    }

    async fn call(
        &self,
        caller: usize,
        path: &'static str,
        request: Request,
    ) -> anyhow::Result<Response> {
        let mut grpc = Grpc::new(self.channels[caller % 3].clone());
        grpc.ready().await?;
        let path = http::uri::PathAndQuery::from_static(path);
        Ok(grpc
            .unary(tonic::Request::new(request), path, tonic_prost::ProstCodec::default())
            .await?
            .into_inner())
    }

    pub async fn put(&self, caller: usize, key: String, value: Bytes) -> anyhow::Result<u64> {
        self.call(caller, "/etcdserverpb.KV/Put", Request { key, value }).await.map(|_| 1)
    }

    /// A linearizable read, which is etcd's default.
    pub async fn get(&self, caller: usize, key: String) -> anyhow::Result<u64> {
        let request = Request { key, value: Bytes::new() };
        Ok(self.call(caller, "/etcdserverpb.KV/Range", request).await?.kvs.len() as u64)
    }

    pub fn pids(&self) -> Vec<u32> {
        self.nodes.iter().map(|node| node.id().unwrap()).collect()
    }

    pub async fn stop(mut self) {
        for node in &mut self.nodes {
            node.kill().await.unwrap();
        }
    }
}
