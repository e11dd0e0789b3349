//! Serves gRPC on a socket until the node shuts down.

use std::convert::Infallible;
use std::time::Duration;

use kv_core::{Reason, Result};
use tokio_util::sync::CancellationToken;

use tonic::transport::Server;

use crate::channel::Channel;
use crate::listener::Listener;

/// Open streams would hold a graceful shutdown up for ever.
const DRAIN: Duration = Duration::from_secs(3);

pub(crate) const WINDOW_BYTES: u32 = 8 << 20;
const FRAME_BYTES: u32 = 256 << 10;
const STREAMS_MAX: u32 = 1024;

pub(crate) async fn serve(
    listener: &mut Listener,
    service: Channel,
    stop: &CancellationToken,
) -> Result<()> {
    let incoming = futures::stream::unfold(listener, |listener| async move {
        Some((Ok::<_, Infallible>(listener.accept().await.0), listener))
    });
    let serving = Server::builder()
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .max_concurrent_streams(STREAMS_MAX)
        // Otherwise a few calls whose deadlines passed during a pause would end their connection.
        .http2_max_pending_accept_reset_streams(Some(STREAMS_MAX as usize))
        .http2_keepalive_interval(Some(Duration::from_secs(60)))
        .serve_with_incoming_shutdown(service, incoming, stop.cancelled());
    let deadline = async {
        stop.cancelled().await;
        tokio::time::sleep(DRAIN).await;
    };
    tokio::select! {
        served = serving => served.map_err(|error| Reason::Internal.because(format!("{error:?}"))),
        () = deadline => Ok(()),
    }
}
