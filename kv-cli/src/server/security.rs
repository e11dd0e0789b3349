//! The certificates and tokens of a node, and the rule for listening beyond loopback.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use kv_gateway::Tokens;
use kv_rpc::{Node, Reloading, Tls};

use super::settings::Settings;
use crate::exit::bad_input;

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
        Ok(Self {
            tls: load_tls(&[&tls.cert, &tls.key], PUBLIC_FILES)?,
            cluster_tls: load_tls(
                &[&tls.cluster_cert, &tls.cluster_key, &tls.cluster_ca],
                CLUSTER_FILES,
            )?,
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

    pub fn follow_files(&self, node: &Arc<Node>) {
        self.tls.iter().chain(&self.cluster_tls).for_each(|tls| tls.follow(node));
        self.tokens.iter().for_each(|tokens| tokens.follow(node));
    }
}
