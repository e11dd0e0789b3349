//! The certificates and tokens of a node, and the rule for listening beyond loopback.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use kv_cluster::{Node, Worker};
use kv_gateway::Tokens;
use kv_rpc::{Reloading, Tls};
use kv_store::{Disk, Duty, Pool};

use crate::settings::{Settings, bad_input};

/// Kubernetes replaces a secret's files without a signal, so they are simply read again.
const INTERVAL: Duration = Duration::from_secs(2);

pub struct Security {
    /// For the public and HTTP ports.
    pub tls: Option<Arc<Reloading<Tls>>>,
    pub cluster_tls: Option<Arc<Reloading<Tls>>>,
    pub tokens: Option<Arc<Reloading<Tokens>>>,
    is_gateway: bool,
    is_insecure: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Port {
    Public,
    Cluster,
    Http,
}

fn load_tls(files: &[&Option<PathBuf>], names: &str) -> Result<Option<Arc<Reloading<Tls>>>> {
    let given: Vec<_> = files.iter().filter_map(|&file| file.clone()).collect();
    match given.len() {
        0 => Ok(None),
        count if count < files.len() => Err(bad_input(format!("{names} must be set together"))),
        _ => Ok(Some(Reloading::load(given, Tls::parse)?)),
    }
}

const PUBLIC_FILES: &str = "tls.cert and tls.key";
const CLUSTER_FILES: &str = "tls.cluster_cert, tls.cluster_key and tls.cluster_ca";

impl Security {
    pub fn load(settings: &Settings, is_gateway: bool) -> Result<Self> {
        let (tls, tokens) =
            (&settings.tls, settings.security.tokens_file.clone().filter(|_| is_gateway));
        let cluster = [&tls.cluster_cert, &tls.cluster_key, &tls.cluster_ca];
        Ok(Self {
            tls: load_tls(&[&tls.cert, &tls.key], PUBLIC_FILES)?,
            cluster_tls: match &settings.security.peers_file {
                None => load_tls(&cluster, CLUSTER_FILES)?,
                peers => load_tls(
                    &[&cluster[..], &[peers]].concat(),
                    &format!("security.peers_file, {CLUSTER_FILES}"),
                )?,
            },
            tokens: tokens.map(|path| Reloading::load(vec![path], Tokens::parse)).transpose()?,
            is_gateway,
            is_insecure: settings.security.insecure,
        })
    }

    pub fn check(&self, port: Port, address: SocketAddr) -> Result<()> {
        let lacking = match port {
            _ if address.ip().to_canonical().is_loopback() => return Ok(()),
            Port::Cluster if self.cluster_tls.is_none() => CLUSTER_FILES,
            Port::Cluster => return Ok(()),
            _ if self.tls.is_none() => PUBLIC_FILES,
            _ if self.is_gateway && self.tokens.is_none() => "security.tokens_file",
            _ => return Ok(()),
        };
        if self.is_insecure {
            tracing::warn!("{address} is open to the network without {lacking}");
            return Ok(());
        }
        Err(bad_input(format!(
            "{address} is beyond loopback, so it needs {lacking}; on a network that you trust, \
             --insecure does without"
        )))
    }

    pub fn follow_files(&self, node: &Arc<Node>, disk: &dyn Disk) -> Result<()> {
        let pool = Arc::new(Pool::new(disk, Duty::Chore)?);
        for files in self.tls.iter().chain(&self.cluster_tls).cloned() {
            node.spawn_worker(Follower { files, node: node.clone(), pool: pool.clone() });
        }
        if let Some(files) = self.tokens.clone() {
            node.spawn_worker(Follower { files, node: node.clone(), pool: pool.clone() });
        }
        Ok(())
    }
}

struct Follower<T> {
    files: Arc<Reloading<T>>,
    node: Arc<Node>,
    pool: Arc<Pool>,
}

impl<T: Send + Sync + 'static> Worker for Follower<T> {
    const NAME: &'static str = "reload";

    async fn step(&mut self) -> kv_core::Result<Duration> {
        let (files, topic) = (self.files.clone(), self.files.names());
        match self.pool.run(move || files.reload()).await {
            Ok(()) => self.node.clear_trouble(&topic),
            Err(error) => {
                let remedy = "correct it; the last good version is in use meanwhile";
                self.node.report_trouble(&topic, format!("it {error}"), remedy);
            }
        }
        Ok(INTERVAL)
    }
}
