//! The cluster port.

use std::sync::Arc;

use kv_core::Result;
use kv_rpc::protocol::{PROTOCOL_HEADER, check_open_to_peers, check_package};
use kv_rpc::{CLUSTER_HEADER, Channel, Listener, Outsider};
use tokio_util::sync::CancellationToken;
use tonic::body::Body;
use tonic::service::Routes;
use tower::ServiceExt;

use crate::node::Node;

/// Serves the cluster port, to this cluster and this protocol only.
pub async fn serve_cluster(
    node: Arc<Node>,
    listener: &mut Listener,
    routes: Routes,
    stop: &CancellationToken,
) -> Result<()> {
    let network = node.network.clone();
    let service = tower::service_fn(move |request: http::Request<Body>| {
        let theirs = request.headers().get(CLUSTER_HEADER).and_then(|id| id.to_str().ok());
        let (path, outsider) = (request.uri().path(), Outsider::of(request.extensions()));
        let checked = node
            .check_cluster(theirs)
            .and(check_package(path, &node.name))
            .and(outsider.map_or(Ok(()), |_| check_open_to_peers(path)));
        let routes = routes.clone();
        async move {
            let mut response = match checked {
                Ok(()) => routes.oneshot(request).await?,
                Err(error) => proto::to_status(error).into_http(),
            };
            response
                .headers_mut()
                .insert(PROTOCOL_HEADER, kv_core::cluster::member::PROTOCOL.into());
            Ok::<_, std::convert::Infallible>(response)
        }
    });
    network.serve(listener, Channel::to(service), stop).await
}
