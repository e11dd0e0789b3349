//! What every public call passes first: its token, its role, and the bounds on calls in progress
//! and on the bytes that they hold. Nothing queues here; past a bound, a call is refused.

use std::convert::Infallible;
use std::sync::Arc;

use futures::future::BoxFuture;
use kv_core::base::limits;
use kv_core::policy::access::{Caller, Need, Role};
use kv_core::{Reason, Result};
use proto::v1::aae_fold_server::AaeFoldServer;
use proto::v1::audit_server::AuditServer;
use proto::v1::backups_server::BackupsServer;
use proto::v1::buckets_server::BucketsServer;
use proto::v1::cluster_server::ClusterServer;
use proto::v1::feeds_server::FeedsServer;
use proto::v1::holds_server::HoldsServer;
use proto::v1::jobs_server::JobsServer;
use proto::v1::key_value_server::KeyValueServer;
use proto::v1::peers_server::PeersServer;
use tonic::body::Body;
use tonic::service::Routes;
use tonic::{Code, Status};
use tower::{Service, ServiceExt};

use crate::Gateway;
use crate::budget::CHARGE;
use crate::deadline::{self, Call};
use crate::denials::Attempt;
use crate::rooms::needs_no_token;
use crate::tokens::{self, CALLER};

/// Above every limit of the API, so that a request that is too large gets an error that names it.
const MESSAGE_BYTES: usize = 2 * limits::BATCH_BYTES;

#[derive(Clone)]
pub struct Door(Arc<(Gateway, Routes)>);

impl Gateway {
    /// The public services and these others, behind their door.
    pub fn serve_with(&self, others: Routes) -> Door {
        let routes = others
            .add_service(KeyValueServer::new(self.clone()).max_decoding_message_size(MESSAGE_BYTES))
            .add_service(BucketsServer::new(self.clone()))
            .add_service(AaeFoldServer::new(self.clone()))
            .add_service(JobsServer::new(self.clone()))
            .add_service(ClusterServer::new(self.clone()))
            .add_service(BackupsServer::new(self.clone()))
            .add_service(PeersServer::new(self.clone()))
            .add_service(HoldsServer::new(self.clone()))
            .add_service(FeedsServer::new(self.clone()))
            .add_service(AuditServer::new(self.clone()));
        Door(Arc::new((self.clone(), routes.prepare())))
    }
}

fn early_code(response: &http::Response<Body>) -> Option<Code> {
    response.headers().get(Status::GRPC_STATUS).map(|code| Code::from_bytes(code.as_bytes()))
}

/// tonic answers a message that is too large by itself, with a code that Ebb uses for nothing.
fn check_size(response: &http::Response<Body>) -> Result<()> {
    if early_code(response) == Some(Code::OutOfRange)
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
        let need = Need::of(method);
        let attempt = (need.role == Role::Admin).then(|| Attempt::at(method)).flatten();
        let deny = |attempt: Option<Attempt>, actor: &str| {
            attempt.into_iter().for_each(|it| gateway.recorder.note(it.denied(actor.to_owned())));
        };
        let caller = if needs_no_token(service) {
            Arc::new(Caller::ANYONE)
        } else {
            match gateway.identify(tokens::credentials(request.headers(), "Bearer")) {
                Ok(caller) => caller,
                // Its request is not read: a stranger may put no text into the trail.
                Err(error) => {
                    deny(attempt, "");
                    return Err(error);
                }
            }
        };
        if let Err(error) = caller.check(need) {
            if let Some(attempt) = &attempt
                && let Ok(_room) = gateway.rooms.enter_denied()
            {
                attempt.read(attempt.watch(request.into_body())).await;
            }
            deny(attempt, &caller.name);
            return Err(error);
        }
        let room = gateway.rooms.enter(service, method)?;
        let is_fold = service == proto::v1::aae_fold_server::SERVICE_NAME;
        let (is_open, may_refuse) = (needs_no_token(service), need.role == Role::Reader);
        let charge = Arc::new(gateway.budget.charge());
        let request = request.map(|body| attempt.iter().fold(body, |body, it| it.watch(body)));
        let request = request.map(|body| charge.clone().meter(body));
        let call = CHARGE.scope(charge, routes.clone().oneshot(request));
        let Ok(response) = CALLER.scope(caller.clone(), call).await;
        deny(
            attempt.filter(|_| early_code(&response) == Some(Code::PermissionDenied)),
            &caller.name,
        );
        check_size(&response)?;
        // An error has no body, and a health watch is idle by design.
        if is_open || response.headers().contains_key(Status::GRPC_STATUS) {
            return Ok(response);
        }
        let (head, body) = response.into_parts();
        let body = match is_fold {
            true => gateway.deliver_fold(body, room),
            false => gateway.deliver(body, may_refuse).await?,
        };
        Ok(http::Response::from_parts(head, body))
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
