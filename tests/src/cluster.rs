//! A cluster of processes.

use std::ops::{Index, IndexMut};
use std::path::Path;

use tempfile::TempDir;

use crate::{Authority, Client, Output, Process, binary, eventually, eventually_eq};

/// Keeps exchanges out of a test that wants to see another mechanism do the work.
const NEVER: &str = "100d";

pub struct Builder {
    cluster: Cluster,
}

impl Builder {
    /// Adds a process with settings of its own.
    pub fn member(mut self, name: &str, settings: &[(&str, &str)]) -> Self {
        let mut process = Process::new(self.cluster.root.path(), name);
        let defaults = [
            ("aae.exchange_interval", "500ms"),
            ("storage.memory", "64MiB"),
            ("storage.reserve", "1MiB"),
        ];
        defaults.iter().chain(settings).for_each(|(key, value)| process.set(key, value));
        self.cluster.nodes.push(process);
        self
    }

    /// Applies to the processes added so far.
    pub fn set(mut self, key: &str, value: &str) -> Self {
        self.cluster.nodes.iter_mut().for_each(|node| node.set(key, value));
        self
    }

    /// With TLS on every port, and the harness's tokens.
    pub fn secured_by(self, authority: &Authority) -> Self {
        let files = authority.issue_into(self.cluster.dir());
        files.iter().fold(self, |builder, (key, path)| builder.set(key, path))
    }

    pub fn with_default_settings(mut self) -> Self {
        self.cluster.nodes.iter_mut().for_each(|node| node.settings.clear());
        self
    }

    pub fn without_exchanges(self) -> Self {
        self.set("aae.exchange_interval", NEVER)
    }

    /// The cluster, with no process started.
    pub fn stopped(self) -> Cluster {
        let members: Vec<_> = self
            .cluster
            .nodes
            .iter()
            .map(|node| format!("{}={}", node.name, node.cluster))
            .collect();
        self.set("cluster.initial_members", &members.join(",")).cluster
    }

    pub async fn start(self) -> Cluster {
        let mut cluster = self.stopped();
        cluster.start_all().await;
        cluster
    }
}

pub struct Cluster {
    pub nodes: Vec<Process>,
    root: TempDir,
}

impl Cluster {
    /// Nodes `n1`, `n2` and so on, each with every role.
    pub fn of(nodes: usize) -> Builder {
        let empty = Builder { cluster: Self { nodes: Vec::new(), root: TempDir::new().unwrap() } };
        (1..=nodes).fold(empty, |builder, number| builder.member(&format!("n{number}"), &[]))
    }

    pub fn dir(&self) -> &Path {
        self.root.path()
    }

    /// The cluster addresses, for a peer.
    pub fn addresses(&self) -> Vec<String> {
        self.nodes.iter().map(|node| node.cluster.clone()).collect()
    }

    /// The gateways, as `--endpoint` takes them.
    pub fn endpoints(&self) -> String {
        Vec::from_iter(self.nodes.iter().map(|node| &*node.public)).join(",")
    }

    pub fn index_of(&self, name: &str) -> usize {
        self.nodes.iter().position(|node| node.name == name).unwrap()
    }

    fn gateways(&self) -> impl Iterator<Item = &Process> {
        let is_gateway = |node: &&Process| {
            node.settings.get("node.roles").is_none_or(|roles| roles.contains("gateway"))
        };
        self.nodes.iter().filter(|node| node.is_running()).filter(is_gateway)
    }

    /// A client of the first gateway that runs.
    pub fn client(&self) -> Client {
        self.gateways().next().unwrap().client()
    }

    pub fn client_at(&self, node: usize) -> Client {
        self[node].client()
    }

    /// Starts further nodes, which join through the first ones and own nothing yet.
    pub async fn join(&mut self, names: &[&str]) {
        for name in names {
            let mut joiner = Process::new(self.dir(), name);
            joiner.settings = self[0].settings.clone();
            self.nodes.push(joiner);
        }
        self.start(&Vec::from_iter(names.iter().map(|name| self.index_of(name)))).await;
        self.await_views().await;
    }

    /// Starts whatever is stopped, and waits until every gateway sees every member ready.
    pub async fn start_all(&mut self) {
        let stopped: Vec<_> =
            (0..self.nodes.len()).filter(|&node| !self[node].is_running()).collect();
        self.start(&stopped).await;
        self.await_views().await;
    }

    /// Starts nodes and waits until they serve, which an empty store does before it is filled.
    pub async fn start(&mut self, nodes: &[usize]) {
        nodes.iter().for_each(|&node| self[node].spawn());
        for &node in nodes {
            eventually!(self[node].is_ready().await);
        }
    }

    /// Kills nodes with SIGKILL, and waits until the other gateways have noticed.
    pub async fn kill(&mut self, nodes: &[usize]) {
        nodes.iter().for_each(|&node| self[node].kill());
        for gateway in self.gateways() {
            for &node in nodes {
                eventually!(!gateway.client().member(&self[node].name).await.up);
            }
        }
    }

    /// Stops every node, and takes its notes away, so that only repair can bring the others what
    /// they have missed.
    pub async fn lose_notes(&mut self) {
        for node in &mut self.nodes {
            if node.is_running() {
                assert!(node.terminate().await.success());
                node.lose("notes", None);
            }
        }
    }

    pub fn kill_all(&mut self) {
        self.nodes.iter_mut().for_each(Process::kill);
    }

    /// Waits until each gateway sees as ready exactly the members that run.
    pub async fn await_views(&self) {
        let mut running: Vec<_> = self
            .nodes
            .iter()
            .filter(|node| node.is_running())
            .map(|node| node.name.clone())
            .collect();
        running.sort();
        for gateway in self.gateways() {
            eventually_eq!(gateway.client().ready_members().await, running);
        }
    }

    pub async fn metric(&self, name: &str) -> u64 {
        self.sum(name).await as u64
    }

    /// A metric's sum over the running nodes.
    pub async fn sum(&self, name: &str) -> f64 {
        let mut sum = 0.0;
        for node in self.nodes.iter().filter(|node| node.is_running()) {
            sum += node.metric(name).await;
        }
        sum
    }

    /// Waits until each node that leads exchanges has completed a whole round that began after now.
    pub async fn await_exchanges(&self) {
        let (_, leaders) = self.nodes.split_last().unwrap();
        let mut before = Vec::new();
        for node in leaders {
            before.push(node.metric("ebb_exchanges_total").await);
        }
        for (at, (node, before)) in leaders.iter().zip(before).enumerate() {
            eventually!(
                node.metric("ebb_exchanges_total").await
                    > before + 2.0 * (leaders.len() - at) as f64
            );
        }
    }

    /// Runs `ebb` with arguments that are separated by spaces.
    pub async fn ebb(&self, arguments: &str) -> Output {
        self.ebb_with_input(arguments, b"").await
    }

    pub async fn ebb_with_input(&self, arguments: &str, input: &[u8]) -> Output {
        let mut command = std::process::Command::new(binary());
        command.args(arguments.split(' ')).current_dir(self.dir());
        command.env("EBB_ENDPOINT", &self.gateways().next().unwrap_or(&self[0]).public);
        Output::of(command, input).await
    }

    /// Calls a method of `ebb.v1`, such as `Buckets/GetType`, knowing only what reflection tells.
    pub async fn grpcurl(&self, method: &str, request: serde_json::Value) -> Output {
        let mut command = crate::tool("grpcurl");
        let method =
            if method.contains('.') { method.to_owned() } else { format!("ebb.v1.{method}") };
        command.args(["-plaintext", "-d", "@", &self.gateways().next().unwrap().public, &method]);
        Output::of(command, request.to_string().as_bytes()).await
    }
}

impl Index<usize> for Cluster {
    type Output = Process;

    fn index(&self, node: usize) -> &Process {
        &self.nodes[node]
    }
}

impl IndexMut<usize> for Cluster {
    fn index_mut(&mut self, node: usize) -> &mut Process {
        &mut self.nodes[node]
    }
}
