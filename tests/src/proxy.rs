//! Stands between members, or between clusters, so that a test can slow a link down or cut it.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::Cluster;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum LinkState {
    #[default]
    Open,
    /// Bytes a second, on each connection and in each direction.
    Throttled(u32),
    Delayed(Duration),
    /// Nothing moves and nothing fails; what was sent arrives when the link opens.
    Stalled,
    Cut,
}

/// A caller and a callee, by their places in the cluster.
type Pair = (Option<usize>, usize);

struct Connection {
    from: SocketAddr,
    to: SocketAddr,
    callee: usize,
    /// Finding it out is slow, so that waits until it matters.
    caller: std::sync::OnceLock<Option<usize>>,
}

#[derive(Default)]
struct Links {
    all: LinkState,
    between: BTreeMap<Pair, LinkState>,
    /// By process id.
    callers: BTreeMap<u32, usize>,
}

impl Links {
    fn state(&self, Connection { from, to, callee, caller }: &Connection) -> LinkState {
        if self.between.keys().all(|(_, node)| node != callee) {
            return self.all;
        }
        let pair = (*caller.get_or_init(|| self.caller(*from, *to)), *callee);
        self.between.get(&pair).copied().unwrap_or(self.all)
    }

    /// Which member a connection is from. All use one address, so the socket's owner has to tell.
    fn caller(&self, from: SocketAddr, to: SocketAddr) -> Option<usize> {
        crate::sockets::owner(from, to, self.callers.keys().copied()).map(|pid| self.callers[&pid])
    }
}

/// Stands in front of each member's cluster port.
pub struct Proxy {
    pub addresses: Vec<String>,
    links: watch::Sender<Links>,
    _listeners: JoinSet<()>,
}

async fn pump(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    connection: &Connection,
    mut links: watch::Receiver<Links>,
) -> std::io::Result<()> {
    let mut buffer = vec![0; 16 << 10];
    loop {
        let count = from.read(&mut buffer).await?;
        let moving = links.wait_for(|links| links.state(connection) != LinkState::Stalled).await;
        match moving.map(|links| links.state(connection)).map_err(std::io::Error::other)? {
            _ if count == 0 => return Ok(()),
            LinkState::Throttled(rate) => {
                tokio::time::sleep(Duration::from_secs(count as u64) / rate).await
            }
            LinkState::Delayed(delay) => tokio::time::sleep(delay).await,
            _ => {}
        }
        to.write_all(&buffer[..count]).await?;
    }
}

async fn carry(
    caller: TcpStream,
    (node, target): (usize, String),
    links: watch::Receiver<Links>,
) -> std::io::Result<()> {
    let (from, to) = (caller.peer_addr()?, caller.local_addr()?);
    let connection = &Connection { from, to, callee: node, caller: Default::default() };
    let callee = TcpStream::connect(target).await?;
    caller.set_nodelay(true).and(callee.set_nodelay(true))?;
    let ((from_caller, to_caller), (from_callee, to_callee)) =
        (caller.into_split(), callee.into_split());
    let mut changes = links.clone();
    tokio::select! {
        biased;
        () = async { drop(changes.wait_for(|links| links.state(connection) == LinkState::Cut).await) } => Ok(()),
        ended = pump(from_caller, to_callee, connection, links.clone()) => ended,
        ended = pump(from_callee, to_caller, connection, links) => ended,
    }
}

impl Proxy {
    pub async fn to(cluster: &Cluster) -> Self {
        Self::before(cluster.addresses()).await
    }

    pub async fn before(targets: Vec<String>) -> Self {
        let (links, mut listeners, mut addresses) =
            (watch::Sender::default(), JoinSet::new(), Vec::new());
        for target in targets.into_iter().enumerate() {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            addresses.push(listener.local_addr().unwrap().to_string());
            let links = links.subscribe();
            listeners.spawn(async move {
                while let Ok((caller, _)) = listener.accept().await {
                    tokio::spawn(carry(caller, target.clone(), links.clone()));
                }
            });
        }
        Self { addresses, links, _listeners: listeners }
    }

    /// Puts itself between the members of a cluster that has not started; the first `founders`
    /// of them form it.
    pub async fn within(cluster: &mut Cluster, founders: usize) -> Self {
        let proxy = Self::to(cluster).await;
        let named = cluster
            .nodes
            .iter()
            .zip(&proxy.addresses)
            .map(|(node, at)| format!("{}={at}", node.name));
        let members = Vec::from_iter(named.take(founders)).join(",");
        for (node, address) in cluster.nodes.iter_mut().zip(&proxy.addresses) {
            node.set("cluster.initial_members", &members);
            node.set("node.advertise", address);
        }
        proxy
    }

    /// Starts a member, so that its calls are known for its own.
    pub fn spawn(&self, cluster: &mut Cluster, node: usize) {
        self.links.send_modify(|links| {
            cluster[node].spawn();
            links.callers.retain(|_, known| *known != node);
            links.callers.insert(cluster[node].pid(), node);
        });
    }

    /// Sets every link.
    pub fn set(&self, state: LinkState) {
        self.links.send_modify(|links| (links.all, links.between) = (state, BTreeMap::new()));
    }

    /// Cuts a member off from all others, and waits until both sides have noticed.
    pub async fn isolate(&self, cluster: &Cluster, node: usize) {
        let others = || (0..cluster.nodes.len()).filter(|&other| other != node);
        let pairs = || others().flat_map(|other| [(node, other), (other, node)]);
        pairs().for_each(|(from, to)| self.set_between(from, to, LinkState::Cut));
        for (from, to) in pairs() {
            crate::eventually!(!cluster.client_at(from).member(&cluster[to].name).await.up);
        }
    }

    /// Sets the connections that one member makes to another.
    pub fn set_between(&self, from: usize, to: usize, state: LinkState) {
        self.links.send_modify(|links| _ = links.between.insert((Some(from), to), state));
    }
}
