//! The transport under every internal client: a socket, or this process's own services.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use http::HeaderValue;
use kv_core::{Reason, Result};
use tonic::body::Body;
use tonic::transport::{ClientTlsConfig, Endpoint};
use tower::{BoxError, Service};

use crate::channel::{Answer, Channel};
use crate::network::Network;
use crate::server::WINDOW_BYTES;
use crate::tls::Tls;

/// Every internal call names its cluster, so that a reused address cannot mix two up.
pub const CLUSTER_HEADER: &str = "ebb-cluster";

/// How to connect to `HOST:PORT`.
pub fn endpoint(address: &str) -> Result<Endpoint> {
    endpoint_under("http", address)
}

pub fn secure_endpoint(address: &str, tls: ClientTlsConfig) -> Result<Endpoint> {
    endpoint_under("https", address)?.tls_config(tls).map_err(|error| {
        let cause = std::error::Error::source(&error).unwrap_or(&error);
        Reason::InvalidArgument.because(format!("TLS cannot be set up: {cause}"))
    })
}

/// Connects to members and peers with one version of the certificates. A channel keeps those that
/// it was made with, so it is made again when the node's dialer is no longer equal to its own.
#[derive(Clone)]
pub struct Dialer {
    network: Arc<dyn Network>,
    tls: Option<Arc<Tls>>,
}

impl Dialer {
    pub fn new(network: Arc<dyn Network>, tls: Option<Arc<Tls>>) -> Self {
        Self { network, tls }
    }

    pub fn dial(&self, address: &str) -> Result<Channel> {
        self.dial_with(address, |tls| tls.client.clone())
    }

    pub fn dial_peer(&self, address: &str, cluster_id: &str) -> Result<Channel> {
        self.dial_with(address, |tls| tls.client_of_peer(cluster_id))
    }

    fn dial_with(
        &self,
        address: &str,
        client: impl Fn(&Tls) -> ClientTlsConfig,
    ) -> Result<Channel> {
        let secure = |tls: &Arc<Tls>| secure_endpoint(address, client(tls));
        Ok(self.network.channel(self.tls.as_ref().map_or_else(|| endpoint(address), secure)?))
    }
}

impl PartialEq for Dialer {
    fn eq(&self, other: &Self) -> bool {
        self.tls.as_ref().map(Arc::as_ptr) == other.tls.as_ref().map(Arc::as_ptr)
    }
}

fn endpoint_under(scheme: &str, address: &str) -> Result<Endpoint> {
    let endpoint = Endpoint::from_shared(format!("{scheme}://{address}")).ok();
    let endpoint =
        endpoint.filter(|endpoint| endpoint.uri().port().is_some()).ok_or_else(|| {
            Reason::InvalidArgument
                .because(format!("{address:?} is not an address of the form HOST:PORT"))
        })?;
    Ok(endpoint
        .tcp_nodelay(true)
        .connect_timeout(Duration::from_secs(2))
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .http2_keep_alive_interval(Duration::from_secs(20))
        .keep_alive_timeout(Duration::from_secs(20)))
}

#[derive(Clone)]
pub struct Link {
    channel: Channel,
    cluster: Option<HeaderValue>,
    /// Changes when the member is dialled afresh.
    pub connection: u64,
}

impl Link {
    pub fn new(channel: Channel, cluster: Option<HeaderValue>, connection: u64) -> Self {
        Self { channel, cluster, connection }
    }

    /// To a member of another cluster, whose id may be empty at first contact.
    pub fn to_cluster(channel: Channel, id: &str) -> Self {
        Self::new(channel, HeaderValue::from_str(id).ok().filter(|id| !id.is_empty()), 0)
    }
}

impl Service<http::Request<Body>> for Link {
    type Response = http::Response<Body>;
    type Error = BoxError;
    type Future = Answer;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: http::Request<Body>) -> Self::Future {
        if let Some(cluster) = &self.cluster {
            request.headers_mut().insert(CLUSTER_HEADER, cluster.clone());
        }
        self.channel.call(request)
    }
}

/// Builds an internal client or server that takes messages of any size that Ebb sends.
#[macro_export]
macro_rules! unlimited {
    ($client_or_server:expr) => {
        $client_or_server.max_decoding_message_size(1 << 30)
    };
}
