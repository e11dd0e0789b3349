//! What a node needs of its network, and the real one.

#![expect(clippy::disallowed_methods, reason = "the one place for real sockets")]

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tonic::transport::Endpoint;

use crate::channel::Channel;
use crate::listener::{Listener, Socket, Stream};

const SILENCE: Duration = Duration::from_secs(60);

#[tonic::async_trait]
pub trait Network: Send + Sync {
    /// A channel that connects at its first call, and again after a failure.
    fn channel(&self, endpoint: Endpoint) -> Channel;

    async fn resolve(&self, address: &str) -> io::Result<Vec<SocketAddr>>;

    /// Listens on the first of the addresses that it can.
    async fn listen(&self, addresses: &[SocketAddr]) -> io::Result<Box<dyn Socket>>;

    /// Serves gRPC until `stop`, and then finishes the calls in progress.
    async fn serve(
        &self,
        port: &mut Listener,
        services: Channel,
        stop: &CancellationToken,
    ) -> kv_core::Result<()>;
}

pub struct Tcp;

#[tonic::async_trait]
impl Network for Tcp {
    fn channel(&self, endpoint: Endpoint) -> Channel {
        Channel::to(endpoint.connect_lazy())
    }

    async fn resolve(&self, address: &str) -> io::Result<Vec<SocketAddr>> {
        Ok(tokio::net::lookup_host(address).await?.collect())
    }

    async fn listen(&self, addresses: &[SocketAddr]) -> io::Result<Box<dyn Socket>> {
        Ok(Box::new(TcpListener::bind(addresses).await?))
    }

    async fn serve(
        &self,
        port: &mut Listener,
        services: Channel,
        stop: &CancellationToken,
    ) -> kv_core::Result<()> {
        crate::server::serve(port, services, stop).await
    }
}

#[tonic::async_trait]
impl Socket for TcpListener {
    fn address(&self) -> io::Result<SocketAddr> {
        self.local_addr()
    }

    async fn accept(&self) -> io::Result<(Pin<Box<dyn Stream>>, SocketAddr)> {
        loop {
            let (stream, caller) = TcpListener::accept(self).await?;
            // HTTP/2 pings only a caller that has spoken, so one that vanished would keep its room.
            let keepalive = TcpKeepalive::new().with_time(SILENCE).with_interval(SILENCE / 6);
            match stream
                .set_nodelay(true)
                .and_then(|()| SockRef::from(&stream).set_tcp_keepalive(&keepalive))
            {
                Ok(()) => return Ok((Box::pin(stream), caller)),
                Err(error) => tracing::debug!(%error, "a caller was gone at once"),
            }
        }
    }
}
