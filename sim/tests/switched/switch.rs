//! Runs the servers of one cluster, and carries their calls.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use ebb_sim::{Drive, Port};
use ebb_tests::{Client, eventually};
use http_body_util::BodyExt;
use kv_cluster::{Clock, Node, Random, Surroundings};
use kv_core::Stamp;
use kv_rpc::{Channel, Listener, Network, Socket};
use kv_server::{Descriptors, Server, Settings, Sources};
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tonic::body::Body;
use tonic::transport::Endpoint;

const CALLS_OF_JOBS: [&str; 5] = ["Work", "Fold", "Write", "Confirm", "Attest"];

thread_local! {
    static BEGAN: Instant = Instant::now();
}

fn now() -> Stamp {
    Stamp(1 << 50).plus(BEGAN.with(Instant::elapsed))
}

/// One way of a method's calls.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Leg {
    Request(&'static str),
    Answer(&'static str),
}

#[derive(Default)]
pub struct Switch {
    ports: Mutex<BTreeMap<(String, u16), Channel>>,
    /// Of the calls of jobs, by node, counted at both ends.
    pub bytes: Mutex<BTreeMap<String, usize>>,
    pub delays: Mutex<BTreeMap<Leg, Duration>>,
    pub nodes: Mutex<BTreeMap<String, Arc<Node>>>,
}

impl Switch {
    pub fn channel(self: &Arc<Self>, address: &str) -> Channel {
        Plug(self.clone(), "client".to_owned()).channel(kv_rpc::endpoint(address).unwrap())
    }

    async fn delay(&self, is_meant: impl Fn(Leg) -> bool) {
        let delay = self.delays.lock().iter().find(|(leg, _)| is_meant(**leg)).map(|(_, it)| *it);
        if let Some(delay) = delay {
            tokio::time::sleep(delay).await;
        }
    }
}

#[derive(Clone)]
struct Plug(Arc<Switch>, String);

impl Plug {
    fn counted(self, body: Body, callee: String) -> Body {
        Body::new(body.map_frame(move |frame| {
            for end in [&self.1, &callee] {
                let bytes = frame.data_ref().map_or(0, bytes::Bytes::len);
                *self.0.bytes.lock().entry(end.clone()).or_default() += bytes;
            }
            frame
        }))
    }
}

#[tonic::async_trait]
impl Network for Plug {
    fn channel(&self, endpoint: Endpoint) -> Channel {
        let (plug, to) = (self.clone(), endpoint.uri());
        let port = (to.host().unwrap().to_owned(), to.port_u16().unwrap());
        Channel(Arc::new(move |request| {
            let (plug, callee) = (plug.clone(), port.0.clone());
            let services = plug.0.ports.lock().get(&port).cloned();
            let is_counted = CALLS_OF_JOBS.iter().any(|call| request.uri().path().ends_with(call));
            let method = request.uri().path().rsplit('/').next().unwrap().to_owned();
            let switch = plug.0.clone();
            let count = move |body| {
                if is_counted { plug.clone().counted(body, callee.clone()) } else { body }
            };
            Box::pin(async move {
                switch.delay(|leg| matches!(leg, Leg::Request(of) if of == method)).await;
                let refused =
                    tonic::ConnectError(io::Error::from(io::ErrorKind::ConnectionRefused).into());
                let answer = services.ok_or(refused)?.0(request.map(&count)).await?;
                switch.delay(|leg| matches!(leg, Leg::Answer(of) if of == method)).await;
                Ok(answer.map(count))
            })
        }))
    }

    async fn resolve(&self, address: &str) -> io::Result<Vec<SocketAddr>> {
        Ok(vec![address.parse().unwrap()])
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
        self.0.ports.lock().insert((self.1.clone(), port.address().unwrap().port()), services);
        stop.cancelled().await;
        Ok(())
    }
}

async fn serve(plug: Plug, place: usize, nodes: usize) {
    let members = Vec::from_iter((0..nodes).map(|at| format!("n{at}=n{at}:7701"))).join(",");
    let flags = [
        ("node.name", &*plug.1),
        (
            "node.roles",
            if place < 3 { "gateway,vnode,aae,sweeper,control" } else { "vnode,aae,sweeper" },
        ),
        ("cluster.initial_members", &members),
        ("cluster.ring_size", "256"),
        ("aae.exchange_interval", "1d"),
    ];
    let flags = flags.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
    let settings = Settings::load(Sources { flags, ..Sources::default() }).unwrap();
    let (seed, storage) = (place as u64, Arc::new(settings.storage()));
    let surroundings = Surroundings {
        clock: Clock::new(now),
        random: Random::seeded(seed),
        network: Arc::new(plug.clone()),
    };
    let server = Server::open(
        settings,
        surroundings,
        Arc::new(Drive::new(seed)),
        storage,
        Descriptors::AMPLE,
    );
    let server = server.await.unwrap();
    plug.0.nodes.lock().insert(plug.1, server.node.clone());
    server.run().await.unwrap();
}

/// Runs a test against a new cluster, once all of its nodes are ready.
pub fn on_cluster<T>(nodes: usize, test: impl AsyncFnOnce(Client, &Arc<Switch>) -> T) -> T {
    let switch = Arc::new(Switch::default());
    let plug = |name| Plug(switch.clone(), name);
    let servers = (0..nodes).map(|place| serve(plug(format!("n{place}")), place, nodes));
    let test = async {
        let client = Client::on(switch.channel("n0:7700"));
        tokio::time::sleep(Duration::from_secs(1)).await;
        eventually!(client.ready_members().await.len() == nodes);
        test(client, &switch).await
    };
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().start_paused(true).build().unwrap().block_on(async {
        tokio::select! {
            outcome = test => outcome,
            _ = futures::future::join_all(servers) => panic!("the servers have stopped"),
        }
    })
}
