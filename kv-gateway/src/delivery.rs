//! Takes a reply to a caller that may be slow to read it, or never will.
//!
//! 1. A small reply goes to the transport whole.
//! 2. A large one, or a stream, is handed over in slices, each when the last has been taken.
//! 3. If none is taken for a while, and the gateway is crowded, the rest is dropped.
//!
//! Invariant: every byte of a reply counts against the budget until it is sent or dropped.

use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use http_body::Frame;
use http_body_util::{BodyStream, StreamBody};
use kv_core::{Reason, Result};
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tonic::Status;
use tonic::body::Body;

use crate::Gateway;
use crate::budget::SMALL_BYTES;

const IDLE_LIMIT: Duration = Duration::from_secs(10);
const RECHECK: Duration = Duration::from_secs(1);

type Part = Result<Frame<Bytes>, Status>;

fn cut_short() -> Part {
    let mut trailers = http::HeaderMap::new();
    let error = Reason::DeadlineExceeded.because(
        "the reply was not read in time; ask again, a fold with its last page token. A change \
         that the call asked for may have applied",
    );
    proto::to_status(error).add_header(&mut trailers)?;
    Ok(Frame::trailers(trailers))
}

impl Gateway {
    /// `may_refuse` says that the call has changed nothing.
    pub(crate) async fn deliver(&self, reply: Body, may_refuse: bool) -> Result<Body> {
        let mut rest = BodyStream::new(reply);
        // This encodes the message, and so shows its size.
        let Some(first) = rest.next().await else { return Ok(Body::empty()) };
        let bytes = first.as_ref().ok().and_then(Frame::data_ref).map_or(0, Bytes::len);
        let mut charge = self.budget.charge();
        match may_refuse {
            true => charge.add_reply(bytes)?,
            false => charge = charge.overdraw(bytes),
        }
        let first = first.map(|frame| frame.map_data(|data| charge.attach(data)));
        let parts = stream::iter([first]).chain(rest);
        Ok(match bytes > SMALL_BYTES {
            true => self.in_slices(parts, None),
            false => Body::new(StreamBody::new(parts)),
        })
    }

    /// A streamed fold does its work as it is read, so it keeps its room until then.
    pub(crate) fn deliver_fold(&self, reply: Body, room: OwnedSemaphorePermit) -> Body {
        let budget = self.budget.clone();
        let charged = move |data: Bytes| budget.charge().overdraw(data.len()).attach(data);
        let parts = BodyStream::new(reply).map(move |part| Ok(part?.map_data(&charged)));
        self.in_slices(parts, Some(room))
    }

    fn in_slices(
        &self,
        parts: impl Stream<Item = Part> + Send + 'static,
        room: Option<OwnedSemaphorePermit>,
    ) -> Body {
        let (gateway, (sender, slices)) = (self.clone(), mpsc::channel(1));
        self.node.spawn(async move {
            tokio::select! {
                _ = gateway.hand_over(parts, &sender, room.is_some()) => {}
                () = sender.closed() => {}
            }
        });
        let next = async |slices: Option<mpsc::Receiver<Part>>| {
            let mut slices = slices?;
            let part = slices.recv().await.unwrap_or_else(cut_short);
            let goes_on = part.as_ref().is_ok_and(Frame::is_data);
            Some((part, goes_on.then_some(slices)))
        };
        Body::new(StreamBody::new(stream::unfold(Some(slices), next).fuse()))
    }

    async fn hand_over(
        &self,
        parts: impl Stream<Item = Part>,
        sender: &mpsc::Sender<Part>,
        is_fold: bool,
    ) -> Option<Infallible> {
        let mut parts = std::pin::pin!(parts);
        loop {
            match parts.next().await?.map(Frame::into_data) {
                // Copies, since a slice that is never sent would keep the whole message.
                Ok(Ok(data)) => {
                    for slice in data.chunks(SMALL_BYTES) {
                        let place = self.place_in(sender, is_fold).await?;
                        let charge = self.budget.charge().overdraw(slice.len());
                        place.send(Ok(Frame::data(charge.attach(Bytes::copy_from_slice(slice)))));
                    }
                }
                Ok(Err(trailers)) => self.place_in(sender, is_fold).await?.send(Ok(trailers)),
                Err(status) => self.place_in(sender, is_fold).await?.send(Err(status)),
            }
        }
    }

    /// Gives none if the caller has gone, or is to be given up.
    async fn place_in<'a>(
        &self,
        sender: &'a mpsc::Sender<Part>,
        is_fold: bool,
    ) -> Option<mpsc::Permit<'a, Part>> {
        let mut patience = IDLE_LIMIT;
        loop {
            if let Ok(place) = tokio::time::timeout(patience, sender.reserve()).await {
                return place.ok();
            }
            if self.budget.is_crowded() || (is_fold && self.rooms.are_folds_crowded()) {
                self.count(Reason::DeadlineExceeded);
                return None;
            }
            patience = RECHECK;
        }
    }
}
