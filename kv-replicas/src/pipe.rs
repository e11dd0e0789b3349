//! A stream to one vnode, on which each request is answered before the next is sent. A lane's
//! batches are small, and a call of its own would cost more than a batch does.

use futures::FutureExt;
use kv_core::{Name, Reason, Result};
use proto::internal::vnode_client::VnodeClient;
use proto::internal::{PipeRequest, PipeResponse, pipe_request, pipe_response};
use tokio::sync::mpsc;
use tonic::{Response, Status, Streaming};

use crate::replicas::CALL_LIMIT;
use kv_cluster::Node;
use kv_rpc::{Link, unlimited};

/// Both ends of a stream keep a buffer for its largest message, so a larger one ends it.
const KEPT_BYTES_MAX: usize = 2 << 20;

struct Open {
    connection: u64,
    requests: mpsc::Sender<PipeRequest>,
    responses: Streaming<PipeResponse>,
}

#[derive(Default)]
pub(crate) struct Pipe(Option<Open>);

impl Open {
    async fn over(link: Link) -> Result<Self, Status> {
        let ((requests, mut queue), connection) = (mpsc::channel(1), link.connection);
        let outgoing = futures::stream::poll_fn(move |context| queue.poll_recv(context));
        let opened = unlimited!(VnodeClient::new(link)).pipe(outgoing).await.map_err(|status| {
            let error = proto::from_status(&status);
            // No request has left yet.
            if error.reason.is_ambiguous() {
                proto::to_status(Reason::Unreachable.because(error.message))
            } else {
                status
            }
        })?;
        Ok(Self { connection, requests, responses: opened.into_inner() })
    }

    /// Between requests, anything that the stream has to say is its end.
    fn is_usable_for(&mut self, link: &Link) -> bool {
        self.connection == link.connection && self.responses.message().now_or_never().is_none()
    }
}

impl Pipe {
    pub async fn call(
        &mut self,
        node: &Node,
        name: &Name,
        request: pipe_request::Kind,
    ) -> Result<pipe_response::Kind> {
        // It is put back only with its answer, so a late answer is never taken for the next.
        let (mut kept, sent) = (self.0.take(), request.encoded_len());
        let exchange = async |link: Link| {
            let mut open = match kept.take_if(|open| open.is_usable_for(&link)) {
                Some(open) => open,
                None => Open::over(link).await?,
            };
            let ended = || Status::unavailable("it ended the stream");
            open.requests.try_send(PipeRequest { kind: Some(request) }).map_err(|_| ended())?;
            let answer = open
                .responses
                .message()
                .await?
                .and_then(|response| response.kind)
                .ok_or_else(ended)?;
            Ok(Response::new((open, answer)))
        };
        let (open, answer) = node.call(name, CALL_LIMIT, exchange).await?;
        self.0 = Some(open).filter(|_| sent.max(answer.encoded_len()) <= KEPT_BYTES_MAX);
        Ok(answer)
    }
}
