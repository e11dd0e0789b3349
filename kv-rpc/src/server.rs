//! Serves gRPC on a socket until the node shuts down.

use std::sync::Arc;
use std::time::Duration;

use kv_core::{Reason, Result};
use tokio::net::TcpListener;
use tonic::Request;
use tonic::service::{InterceptorLayer, Routes};
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;

use crate::Node;
use crate::link::{CLUSTER_HEADER, WINDOW_BYTES};

/// Open streams would hold a graceful shutdown up for ever.
const DRAIN: Duration = Duration::from_secs(3);

fn builder() -> Server {
    Server::builder()
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_concurrent_streams(1024)
        .http2_keepalive_interval(Some(Duration::from_secs(60)))
}

fn incoming(listener: TcpListener) -> TcpIncoming {
    TcpIncoming::from(listener).with_nodelay(Some(true))
}

async fn until_drained(
    serving: impl Future<Output = Result<(), tonic::transport::Error>>,
    stop: impl Future,
) -> Result<()> {
    let deadline = async {
        stop.await;
        tokio::time::sleep(DRAIN).await;
    };
    tokio::select! {
        served = serving => served.map_err(|error| Reason::Internal.because(format!("{error:?}"))),
        () = deadline => Ok(()),
    }
}

/// Serves the public port until the node starts to drain.
pub async fn serve_public(node: Arc<Node>, listener: TcpListener, routes: Routes) -> Result<()> {
    let stop = || node.draining.cancelled();
    let serving =
        builder().add_routes(routes).serve_with_incoming_shutdown(incoming(listener), stop());
    until_drained(serving, stop()).await
}

/// Serves the cluster port until the node stops.
pub async fn serve_cluster(node: Arc<Node>, listener: TcpListener, routes: Routes) -> Result<()> {
    let checker = node.clone();
    let same_cluster = move |request: Request<()>| {
        let theirs = request.metadata().get(CLUSTER_HEADER).and_then(|id| id.to_str().ok());
        checker.check_cluster(theirs).map(|()| request).map_err(proto::to_status)
    };
    let stop = || node.stopping.cancelled();
    let mut server = builder().layer(InterceptorLayer::new(same_cluster));
    let serving =
        server.add_routes(routes).serve_with_incoming_shutdown(incoming(listener), stop());
    until_drained(serving, stop()).await
}
