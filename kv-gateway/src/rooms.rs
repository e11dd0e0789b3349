//! The bounds on calls in progress, and on the bytes of their requests.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::StreamExt;
use http_body_util::{BodyStream, StreamBody};
use kv_core::{Error, Reason, Result};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::body::Body;

/// Each can keep a disk thread of every storage node busy.
const FOLDS_MAX: usize = 32;

const OTHER_CALLS_MAX: usize = 1024;

/// Each kind of call has its own room, so that an overloaded gateway can still be operated.
pub struct Rooms {
    key_value: Arc<Semaphore>,
    folds: Arc<Semaphore>,
    /// A wait can last for days.
    waits: Arc<Semaphore>,
    /// Health and reflection, which need no token.
    open: Arc<Semaphore>,
    others: Arc<Semaphore>,
    request_bytes: Arc<AtomicUsize>,
    request_bytes_max: usize,
}

impl Rooms {
    pub fn new(calls_max: usize, request_bytes_max: usize) -> Self {
        Self {
            key_value: Semaphore::new(calls_max).into(),
            folds: Semaphore::new(FOLDS_MAX).into(),
            waits: Semaphore::new(OTHER_CALLS_MAX).into(),
            open: Semaphore::new(OTHER_CALLS_MAX).into(),
            others: Semaphore::new(OTHER_CALLS_MAX).into(),
            request_bytes_max,
            request_bytes: Arc::new(AtomicUsize::new(request_bytes_max)),
        }
    }

    pub fn charge(&self) -> Arc<Charge> {
        let (free, limit) = (self.request_bytes.clone(), self.request_bytes_max);
        Arc::new(Charge { free, taken: AtomicUsize::new(0), limit })
    }

    pub fn enter(&self, service: &str, method: &str) -> Result<OwnedSemaphorePermit> {
        let room = match service {
            proto::v1::key_value_server::SERVICE_NAME => &self.key_value,
            proto::v1::aae_fold_server::SERVICE_NAME => &self.folds,
            _ if method == "WaitJob" => &self.waits,
            _ if needs_no_token(service) => &self.open,
            _ => &self.others,
        };
        room.clone().try_acquire_owned().map_err(|_| overloaded())
    }
}

/// Health and reflection tell nothing of the data.
pub fn needs_no_token(service: &str) -> bool {
    service.starts_with("grpc.")
}

pub fn overloaded() -> Error {
    Reason::Overloaded
        .because("too many requests are in progress; nothing was done, so retry after a pause")
}

/// The bytes that one request has taken of what is free, until its call ends.
pub struct Charge {
    free: Arc<AtomicUsize>,
    taken: AtomicUsize,
    limit: usize,
}

impl Charge {
    fn add(&self, bytes: usize) -> Result<()> {
        kv_core::ensure!(
            self.taken.load(Ordering::Relaxed) + bytes <= self.limit,
            LimitExceeded,
            "the request alone is over gateway.max_request_memory; send less, or raise that"
        );
        let take = |free: usize| free.checked_sub(bytes);
        self.free
            .try_update(Ordering::Relaxed, Ordering::Relaxed, take)
            .map_err(|_| overloaded())?;
        self.taken.fetch_add(bytes, Ordering::Relaxed);
        Ok(())
    }

    pub fn meter(self: Arc<Self>, body: Body) -> Body {
        Body::new(StreamBody::new(BodyStream::new(body).map(move |frame| {
            let frame = frame?;
            let bytes = frame.data_ref().map_or(0, bytes::Bytes::len);
            self.add(bytes).map(|()| frame).map_err(proto::to_status)
        })))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.free.fetch_add(*self.taken.get_mut(), Ordering::Relaxed);
    }
}
