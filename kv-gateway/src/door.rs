//! What every public call passes first: its token, its role, and the bounds on calls in progress
//! and on the bytes of their requests. Nothing queues here; past a bound, a call is refused.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::StreamExt;
use futures::future::BoxFuture;
use http_body_util::{BodyStream, StreamBody};
use kv_core::access::{Caller, Need, Role};
use kv_core::{Error, Reason, Result};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::body::Body;
use tonic::service::Routes;
use tonic::{Code, Status};
use tower::{Service, ServiceExt};

use crate::deadline::{self, Call};
use crate::tokens::{self, CALLER};
use crate::{Gateway, Settings};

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
    pub fn new(settings: &Settings) -> Self {
        Self {
            key_value: Semaphore::new(settings.calls_max).into(),
            folds: Semaphore::new(FOLDS_MAX).into(),
            waits: Semaphore::new(OTHER_CALLS_MAX).into(),
            open: Semaphore::new(OTHER_CALLS_MAX).into(),
            others: Semaphore::new(OTHER_CALLS_MAX).into(),
            request_bytes_max: settings.request_bytes_max,
            request_bytes: Arc::new(AtomicUsize::new(settings.request_bytes_max)),
        }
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
fn needs_no_token(service: &str) -> bool {
    service.starts_with("grpc.")
}

pub fn overloaded() -> Error {
    Reason::Overloaded
        .because("too many requests are in progress; nothing was done, so retry after a pause")
}

/// The bytes that one request has taken of what is free, until its call ends.
struct Charge {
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

    fn meter(self: Arc<Self>, body: Body) -> Body {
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

#[derive(Clone)]
pub struct Door(pub(crate) Arc<(Gateway, Routes)>);

impl Gateway {
    pub(crate) fn identify(&self, token: Option<&[u8]>) -> Result<Arc<Caller>> {
        match &self.tokens {
            Some(tokens) => tokens.get().identify(token),
            None => Ok(Arc::new(Caller::ANYONE)),
        }
    }
}

/// tonic answers a message that is too large by itself, with a code that Ebb uses for nothing.
fn check_size(response: &http::Response<Body>) -> Result<()> {
    let code =
        response.headers().get(Status::GRPC_STATUS).map(|code| Code::from_bytes(code.as_bytes()));
    if code == Some(Code::OutOfRange)
        && let Some(status) = Status::from_header_map(response.headers())
    {
        let detail = status.message().trim_start_matches("Error, ");
        return Err(Reason::LimitExceeded
            .because(format!("the request is too large ({detail}); send less")));
    }
    Ok(())
}

impl Door {
    async fn pass(self, request: http::Request<Body>) -> Result<http::Response<Body>> {
        let (gateway, routes) = &*self.0;
        let path = request.uri().path().trim_start_matches('/');
        let (service, method) = path.split_once('/').unwrap_or_default();
        let caller = if needs_no_token(service) {
            Arc::new(Caller::ANYONE)
        } else {
            let caller = gateway.identify(tokens::credentials(request.headers(), "Bearer"))?;
            caller.check(Need::of(method)).map(|()| caller)?
        };
        let room = gateway.rooms.enter(service, method)?;
        let is_fold = service == proto::v1::aae_fold_server::SERVICE_NAME;
        let (free, limit) = (gateway.rooms.request_bytes.clone(), gateway.rooms.request_bytes_max);
        let charge = Arc::new(Charge { free, taken: AtomicUsize::new(0), limit });
        let request = request.map(|body| charge.clone().meter(body));
        let Ok(response) = CALLER.scope(caller, routes.clone().oneshot(request)).await;
        check_size(&response)?;
        if !is_fold {
            return Ok(response);
        }
        // A streamed fold does its work as its response is read.
        let keep_room = move |frame| {
            let _kept = &room;
            frame
        };
        Ok(response.map(|body| Body::new(http_body_util::BodyExt::map_frame(body, keep_room))))
    }
}

impl Service<http::Request<Body>> for Door {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(
        &mut self,
        _: &mut std::task::Context,
    ) -> std::task::Poll<Result<(), Infallible>> {
        Ok(()).into()
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let method = request.uri().path().rsplit('/').next().unwrap_or_default();
        let call = Call {
            gateway: self.0.0.clone(),
            deadline: deadline::of(request.headers()),
            is_write: Need::of(method).role == Role::Writer,
            work: Some(Box::pin(self.clone().pass(request))),
        };
        Box::pin(async move {
            Ok(call.answer().await.unwrap_or_else(|error| proto::to_status(error).into_http()))
        })
    }
}
