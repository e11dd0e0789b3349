//! A link between clusters that a test can slow down or cut.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::Cluster;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LinkState {
    Open,
    /// Bytes a second, on each connection and in each direction.
    Throttled(u32),
    Cut,
}

/// Stands in front of each member's cluster port.
pub struct Proxy {
    pub addresses: Vec<String>,
    state: watch::Sender<LinkState>,
    _listeners: JoinSet<()>,
}

async fn pump(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    state: watch::Receiver<LinkState>,
) -> std::io::Result<()> {
    let mut buffer = vec![0; 16 << 10];
    loop {
        let count = from.read(&mut buffer).await?;
        if count == 0 {
            return Ok(());
        }
        let now = *state.borrow();
        if let LinkState::Throttled(rate) = now {
            tokio::time::sleep(Duration::from_secs(count as u64) / rate).await;
        }
        to.write_all(&buffer[..count]).await?;
    }
}

async fn carry(
    caller: TcpStream,
    target: String,
    state: watch::Receiver<LinkState>,
) -> std::io::Result<()> {
    let callee = TcpStream::connect(target).await?;
    caller.set_nodelay(true).and(callee.set_nodelay(true))?;
    let ((from_caller, to_caller), (from_callee, to_callee)) =
        (caller.into_split(), callee.into_split());
    let mut changes = state.clone();
    tokio::select! {
        biased;
        _ = changes.wait_for(|state| *state == LinkState::Cut) => Ok(()),
        ended = pump(from_caller, to_callee, state.clone()) => ended,
        ended = pump(from_callee, to_caller, state) => ended,
    }
}

impl Proxy {
    pub async fn to(cluster: &Cluster) -> Self {
        let (state, mut listeners, mut addresses) =
            (watch::Sender::new(LinkState::Open), JoinSet::new(), Vec::new());
        for node in &cluster.nodes {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            addresses.push(listener.local_addr().unwrap().to_string());
            let (target, state) = (node.cluster.clone(), state.subscribe());
            listeners.spawn(async move {
                while let Ok((caller, _)) = listener.accept().await {
                    tokio::spawn(carry(caller, target.clone(), state.clone()));
                }
            });
        }
        Self { addresses, state, _listeners: listeners }
    }

    pub fn set(&self, state: LinkState) {
        self.state.send_replace(state);
    }
}
