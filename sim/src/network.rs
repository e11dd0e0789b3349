//! The simulated network. It carries gRPC's headers and encoded messages, without HTTP/2 and TCP
//! under them: those would take more than half of the simulator's time, and the tests on real
//! processes cover them.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;

use bytes::Bytes;
use ebb_tests::faults::machines::NAMES;
use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures::{FutureExt, StreamExt};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use kv_rpc::{Answer, Channel, Listener, Network, Socket, Stream};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tonic::body::Body;
use tonic::transport::Endpoint;
use tower::BoxError;

use crate::links::{Links, Way};
use crate::trace::TRACE;

enum Part {
    Head(http::response::Parts),
    Frame(Frame<Bytes>),
    End,
    Refused,
    Reset,
}

/// A call as it reaches a port, with the way back.
type Incoming = (Request<Body>, Sender);

#[derive(Default)]
pub struct Wires {
    pub links: Mutex<Links>,
    /// By machine and port.
    ports: Mutex<BTreeMap<(usize, u16), UnboundedSender<Incoming>>>,
}

impl Wires {
    pub fn deliver(&self) {
        let arrivals = self.links.lock().next_tick();
        arrivals.into_iter().for_each(|(arrive, got_through)| arrive(got_through));
    }
}

struct Call {
    wires: Arc<Wires>,
    to_callee: UnboundedSender<Part>,
    to_caller: UnboundedSender<Part>,
    /// Ends the callee's work.
    reset: CancellationToken,
}

impl Call {
    /// Like a broken connection, both ends notice.
    fn break_off(&self) {
        self.reset.cancel();
        self.to_caller.unbounded_send(Part::Reset).ok();
    }
}

/// One side of a call. If it goes before it is done, the other is told.
struct Sender {
    call: Arc<Call>,
    way: Arc<Way>,
    is_callers: bool,
    is_done: bool,
}

impl Sender {
    fn send(&self, part: Part) {
        let data = if let Part::Frame(frame) = &part { frame.data_ref() } else { None };
        data.inspect(|data| TRACE.lock().absorb([&data[..]]));
        let (bytes, call, is_callers) =
            (data.map_or(0, Bytes::len), self.call.clone(), self.is_callers);
        let arrive = move |got_through: bool| match part {
            _ if !got_through => call.break_off(),
            Part::Reset => call.break_off(),
            // The other side may have stopped listening.
            part if is_callers => drop(call.to_callee.unbounded_send(part)),
            part => drop(call.to_caller.unbounded_send(part)),
        };
        self.call.wires.links.lock().send(&self.way, bytes, Box::new(arrive));
    }

    async fn send_body(&self, mut body: Body) {
        while let Some(frame) = body.frame().await {
            self.send(frame.map_or(Part::Reset, Part::Frame));
        }
        self.send(Part::End);
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        if !self.is_done {
            self.send(Part::Reset);
        }
    }
}

fn broken() -> BoxError {
    io::Error::from(ErrorKind::ConnectionReset).into()
}

/// `own` is the side that reads it.
fn body(parts: UnboundedReceiver<Part>, mut own: Option<Sender>) -> Body {
    let frames = parts.scan((), move |(), part| {
        own.iter_mut()
            .for_each(|own| own.is_done |= !matches!(&part, Part::Frame(frame) if frame.is_data()));
        std::future::ready(match part {
            Part::Frame(frame) => Some(Ok(frame)),
            Part::End => None,
            _ => Some(Err(broken())),
        })
    });
    Body::new(StreamBody::new(frames))
}

/// One machine's place in the network.
#[derive(Clone)]
pub struct Plug {
    pub wires: Arc<Wires>,
    pub machine: usize,
}

impl Plug {
    fn call(&self, port: (usize, u16), request: Request<Body>) -> Answer {
        let ((to_callee, asked), (to_caller, mut answered)) = (unbounded(), unbounded());
        let reset = CancellationToken::new();
        let call = Arc::new(Call { wires: self.wires.clone(), to_callee, to_caller, reset });
        let [out, back] = [(); 2].map(|()| self.wires.links.lock().way((self.machine, port.0)));
        let side = |way, is_done| Sender { call: call.clone(), way, is_callers: true, is_done };
        let (mut caller, upload) = (side(out.clone(), false), side(out.clone(), true));

        let (head, sent) = request.into_parts();
        TRACE.lock().absorb([&[self.machine as u8, port.0 as u8], head.uri.path().as_bytes()]);
        let request = Request::from_parts(head, body(asked, None));
        let callee = Sender { call, way: back, is_callers: false, is_done: false };
        let arrive = move |got_through| match got_through {
            true => callee.call.wires.clone().accept(port, (request, callee)),
            false => callee.call.break_off(),
        };
        self.wires.links.lock().send(&out, 0, Box::new(arrive));
        let mut uploading = Box::pin(async move { upload.send_body(sent).await });
        // Only a stream needs a task.
        if (&mut uploading).now_or_never().is_none() {
            tokio::spawn(uploading);
        }

        Box::pin(async move {
            let first = answered.next().await;
            caller.is_done = !matches!(first, Some(Part::Head(_)));
            match first {
                Some(Part::Head(head)) => {
                    Ok(Response::from_parts(head, body(answered, Some(caller))))
                }
                Some(Part::Refused) => {
                    Err(tonic::ConnectError(io::Error::from(ErrorKind::ConnectionRefused).into())
                        .into())
                }
                _ => Err(broken()),
            }
        })
    }
}

impl Wires {
    fn accept(&self, port: (usize, u16), incoming: Incoming) {
        match self.ports.lock().get(&port).filter(|calls| !calls.is_closed()) {
            Some(calls) => calls.unbounded_send(incoming).unwrap(),
            None => incoming.1.send(Part::Refused),
        }
    }
}

async fn answer(services: Channel, (request, mut callee): Incoming) {
    let work = async {
        let (head, body) = services.0(request).await.unwrap().into_parts();
        callee.send(Part::Head(head));
        callee.send_body(body).await;
    };
    callee.call.reset.run_until_cancelled(work).await;
    callee.is_done = true;
}

#[tonic::async_trait]
impl Network for Plug {
    fn channel(&self, endpoint: Endpoint) -> Channel {
        let (plug, to) = (self.clone(), endpoint.uri());
        let machine = NAMES.iter().position(|name| Some(*name) == to.host());
        let port = (machine.unwrap(), to.port_u16().unwrap());
        Channel(Arc::new(move |request| plug.call(port, request)))
    }

    async fn resolve(&self, address: &str) -> io::Result<Vec<SocketAddr>> {
        Ok(vec![address.parse().map_err(io::Error::other)?])
    }

    async fn listen(&self, addresses: &[SocketAddr]) -> io::Result<Box<dyn Socket>> {
        Ok(Box::new(Port(addresses[0])))
    }

    async fn serve(
        &self,
        port: &mut Listener,
        services: Channel,
        stop: &CancellationToken,
    ) -> kv_core::Result<()> {
        let (calls, mut incoming) = unbounded();
        self.wires.ports.lock().insert((self.machine, port.address().unwrap().port()), calls);
        while let Some(call) = stop.run_until_cancelled(incoming.next()).await.flatten() {
            tokio::spawn(answer(services.clone(), call));
        }
        Ok(())
    }
}

/// Calls come to it, but no connections.
pub struct Port(pub SocketAddr);

#[tonic::async_trait]
impl Socket for Port {
    fn address(&self) -> io::Result<SocketAddr> {
        Ok(self.0)
    }

    async fn accept(&self) -> io::Result<(Pin<Box<dyn Stream>>, SocketAddr)> {
        std::future::pending().await
    }
}
