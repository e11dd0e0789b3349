//! Whatever answers calls: a connection to a port, or the services behind one.

use std::sync::Arc;
use std::task::{Context, Poll};

use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use http::{Request, Response};
use tonic::body::Body;
use tower::{BoxError, Service, ServiceExt};

pub type Answer = BoxFuture<'static, Result<Response<Body>, BoxError>>;

#[derive(Clone)]
pub struct Channel(pub Arc<dyn Fn(Request<Body>) -> Answer + Send + Sync>);

impl Channel {
    pub fn to<S>(service: S) -> Self
    where
        S: Service<Request<Body>, Response = Response<Body>, Error: Into<BoxError>, Future: Send>,
        S: Clone + Send + Sync + 'static,
    {
        Self(Arc::new(move |request| service.clone().oneshot(request).err_into().boxed()))
    }
}

impl Service<Request<Body>> for Channel {
    type Response = Response<Body>;
    type Error = BoxError;
    type Future = Answer;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Answer {
        self.0(request)
    }
}
