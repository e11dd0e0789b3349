//! Accepts a bounded number of connections, with TLS if the port has it.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;
use tonic::transport::server::Connected;

use crate::outsider::Outsider;
use crate::reload::Reloading;
use crate::tls::Tls;

const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
/// Accepting fails when file descriptors run out, and would then spin.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub trait Stream: AsyncRead + AsyncWrite + Send {}

impl<T: AsyncRead + AsyncWrite + Send> Stream for T {}

#[tonic::async_trait]
pub trait Socket: Send + Sync {
    fn address(&self) -> io::Result<SocketAddr>;

    async fn accept(&self) -> io::Result<(Pin<Box<dyn Stream>>, SocketAddr)>;
}

#[derive(Clone, Copy, Debug)]
pub enum Protocol {
    Grpc,
    Web,
}

pub struct Listener {
    socket: Box<dyn Socket>,
    tls: Option<Arc<Reloading<Tls>>>,
    protocol: Protocol,
    room: Arc<Semaphore>,
    handshakes: JoinSet<io::Result<(Connection, SocketAddr)>>,
}

impl Listener {
    pub fn new(
        socket: Box<dyn Socket>,
        tls: Option<Arc<Reloading<Tls>>>,
        protocol: Protocol,
        connections_max: usize,
    ) -> Self {
        let room = Arc::new(Semaphore::new(connections_max));
        Self { socket, tls, protocol, room, handshakes: JoinSet::new() }
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.socket.address()
    }

    pub async fn accept(&mut self) -> (Connection, SocketAddr) {
        loop {
            tokio::select! {
                accepted = self.socket.accept() => match accepted {
                    Ok((stream, caller)) => self.greet(stream, caller),
                    Err(error) => {
                        tracing::warn!(%error, "cannot accept a connection");
                        tokio::time::sleep(ACCEPT_RETRY).await;
                    }
                },
                Some(shaken) = self.handshakes.join_next() => match shaken.map_err(io::Error::other).flatten() {
                    Ok(connection) => return connection,
                    Err(error) => tracing::debug!(%error, "a caller was turned away"),
                },
            }
        }
    }

    fn greet(&mut self, stream: Pin<Box<dyn Stream>>, caller: SocketAddr) {
        let Ok(_room) = self.room.clone().try_acquire_owned() else {
            return tracing::debug!(%caller, "there are too many connections");
        };
        let (tls, protocol) = (self.tls.clone(), self.protocol);
        self.handshakes.spawn(async move {
            let Some(tls) = tls else {
                return Ok((Connection { stream, outsider: None, _room }, caller));
            };
            let current = tls.get();
            let acceptor = match protocol {
                Protocol::Grpc => &current.grpc,
                Protocol::Web => &current.web,
            };
            let stream = tokio::time::timeout(HANDSHAKE_LIMIT, acceptor.accept(stream)).await??;
            let chain = stream.get_ref().1.peer_certificates().unwrap_or_default();
            let outsider =
                current.is_outsider(chain).then(|| Outsider { chain: chain.into(), tls });
            Ok((Connection { stream: Box::pin(stream), outsider, _room }, caller))
        });
    }
}

/// A stream that counts against its listener's limit.
pub struct Connection {
    stream: Pin<Box<dyn Stream>>,
    outsider: Option<Outsider>,
    _room: OwnedSemaphorePermit,
}

impl Connected for Connection {
    type ConnectInfo = Option<Outsider>;

    fn connect_info(&self) -> Option<Outsider> {
        self.outsider.clone()
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        into: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.stream.as_mut().poll_read(cx, into)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.stream.as_mut().poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        slices: &[io::IoSlice],
    ) -> Poll<io::Result<usize>> {
        self.stream.as_mut().poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.stream.as_mut().poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.stream.as_mut().poll_shutdown(cx)
    }
}
