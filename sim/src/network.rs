//! The simulated network: turmoil's TCP, with faults applied where bytes arrive. Turmoil's own
//! partitions drop segments for good, which a real connection never does unnoticed.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use ebb_tests::LinkState;
use ebb_tests::faults::machines::{NAMES, PEER};
use hyper_util::rt::TokioIo;
use kv_rpc::{Network, Socket, Stream};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::Sleep;
use tonic::transport::{Channel, Endpoint};
use turmoil::net::{TcpListener, TcpStream};

use crate::trace::TRACE;

/// The place of the workload's machine, after those in [`NAMES`]. No fault hits its links.
pub const CLIENTS: usize = NAMES.len();

#[derive(Default)]
pub struct Links {
    pub addresses: Vec<IpAddr>,
    /// By caller and callee.
    pub within: [[LinkState; PEER]; PEER],
    pub between: LinkState,
    pub paused: [bool; CLIENTS + 1],
    /// By connection, whatever waits for its bytes.
    readers: Vec<Arc<Mutex<Option<Waker>>>>,
}

impl Links {
    fn state(&self, caller: usize, callee: usize) -> LinkState {
        match (caller, callee) {
            _ if self.paused[caller] || self.paused[callee] => LinkState::Stalled,
            (CLIENTS, _) => LinkState::Open,
            (..PEER, ..PEER) => self.within[caller][callee],
            _ => self.between,
        }
    }

    fn machine_at(&self, address: SocketAddr) -> usize {
        self.addresses.iter().position(|known| *known == address.ip()).unwrap()
    }

    /// Has each connection look at its link again.
    pub fn changed(&mut self) {
        self.readers.retain(|reader| Arc::strong_count(reader) > 1);
        self.readers.iter().filter_map(|reader| reader.lock().take()).for_each(Waker::wake);
    }
}

#[derive(Clone)]
pub struct Wires(pub Arc<Mutex<Links>>);

impl Wires {
    fn end(&self, stream: TcpStream, is_caller: bool) -> io::Result<End> {
        let (mut links, reader) = (self.0.lock(), Arc::default());
        let (own, other) =
            (links.machine_at(stream.local_addr()?), links.machine_at(stream.peer_addr()?));
        let link = if is_caller { (own, other) } else { (other, own) };
        links.readers.push(Arc::clone(&reader));
        Ok(End { stream, wires: self.clone(), link, reader, held: Bytes::new(), delay: None })
    }
}

#[tonic::async_trait]
impl Network for Wires {
    fn channel(&self, endpoint: Endpoint) -> Channel {
        let wires = self.clone();
        endpoint.connect_with_connector_lazy(tower::service_fn(move |to: http::Uri| {
            let wires = wires.clone();
            async move {
                let stream = TcpStream::connect(to.authority().unwrap().as_str()).await?;
                wires.end(stream, true).map(TokioIo::new)
            }
        }))
    }

    async fn resolve(&self, address: &str) -> io::Result<Vec<SocketAddr>> {
        Ok(vec![address.parse().map_err(io::Error::other)?])
    }

    async fn listen(&self, addresses: &[SocketAddr]) -> io::Result<Box<dyn Socket>> {
        Ok(Box::new(Port(TcpListener::bind(addresses[0]).await?, self.clone())))
    }
}

struct Port(TcpListener, Wires);

#[tonic::async_trait]
impl Socket for Port {
    fn address(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }

    async fn accept(&self) -> io::Result<(Pin<Box<dyn Stream>>, SocketAddr)> {
        let (stream, caller) = self.0.accept().await?;
        Ok((Box::pin(self.1.end(stream, false)?), caller))
    }
}

/// One end of a connection.
struct End {
    stream: TcpStream,
    wires: Wires,
    link: (usize, usize),
    reader: Arc<Mutex<Option<Waker>>>,
    /// What has crossed a slow link, to be delivered when `delay` ends.
    held: Bytes,
    delay: Option<Pin<Box<Sleep>>>,
}

impl End {
    fn poll_bytes(&mut self, cx: &mut Context, into: &mut ReadBuf) -> Poll<io::Result<()>> {
        let state = self.wires.0.lock().state(self.link.0, self.link.1);
        match state {
            LinkState::Cut => return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into())),
            LinkState::Stalled => return Poll::Pending,
            _ if !self.held.is_empty() => {}
            LinkState::Open => return Pin::new(&mut self.stream).poll_read(cx, into),
            LinkState::Delayed(delay) => ready!(self.hold(cx, |_| delay))?,
            LinkState::Throttled(rate) => {
                ready!(self.hold(cx, |bytes| Duration::from_secs(bytes as u64) / rate))?
            }
        }
        if let Some(delay) = &mut self.delay {
            ready!(delay.as_mut().poll(cx));
        }
        let count = self.held.len().min(into.remaining());
        into.put_slice(&self.held[..count]);
        self.held.advance(count);
        Poll::Ready(Ok(()))
    }

    /// Takes all that has arrived, up to a point, and holds it for a time that its length gives.
    fn hold(
        &mut self,
        cx: &mut Context,
        delay: impl Fn(usize) -> Duration,
    ) -> Poll<io::Result<()>> {
        let mut buffer = [0; 16 << 10];
        let (mut arrived, mut before) = (ReadBuf::new(&mut buffer), 0);
        ready!(Pin::new(&mut self.stream).poll_read(cx, &mut arrived))?;
        while std::mem::replace(&mut before, arrived.filled().len()) < before
            && arrived.remaining() > 0
        {
            if !matches!(
                Pin::new(&mut self.stream).poll_read(cx, &mut arrived),
                Poll::Ready(Ok(()))
            ) {
                break;
            }
        }
        self.held = Bytes::copy_from_slice(arrived.filled());
        self.delay = Some(Box::pin(tokio::time::sleep(delay(self.held.len()))))
            .filter(|_| !self.held.is_empty());
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for End {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        into: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let before = into.filled().len();
        let read = self.poll_bytes(cx, into);
        if read.is_ready() {
            TRACE
                .lock()
                .absorb([&[self.link.0 as u8, self.link.1 as u8], &into.filled()[before..]]);
        } else if !self.reader.lock().as_ref().is_some_and(|known| known.will_wake(cx.waker())) {
            *self.reader.lock() = Some(cx.waker().clone());
        }
        read
    }
}

impl AsyncWrite for End {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
