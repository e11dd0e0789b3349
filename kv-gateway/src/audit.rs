//! The Audit service, and who a command is from.

use kv_core::Result;
use kv_core::cluster::audit::Query;
use kv_core::control::{Applied, Asked, Command};
use proto::page::{self, Tokens};
use proto::time::stamp;
use proto::v1::{self, audit_server};
use tonic::Request;

use crate::{Gateway, Reply, tokens};

impl Gateway {
    pub(crate) fn asked(&self) -> Asked {
        self.node.asked_by(tokens::caller_name())
    }

    /// Commits the caller's command together with its event, and tells every member.
    pub(crate) async fn administer(&self, command: Command) -> Result<Applied> {
        let applied = self.node.propose_as(Some(self.asked()), command).await?;
        self.node.spread_view().await;
        Ok(applied)
    }

    async fn events(&self, request: v1::ListEventsRequest) -> Result<v1::ListEventsResponse> {
        let filter = Query {
            from: stamp("from", request.from)?,
            before: stamp("before", request.before)?,
            actor: request.actor,
            kind: request.kind.to_lowercase(),
            bucket_type: request.bucket_type,
            bucket: request.bucket,
            ..Query::default()
        };
        filter.validate()?;
        let (tokens, limit) = (Tokens::of(&filter), page::size(request.page_size));
        let after = tokens.read(&request.page_token)?.unwrap_or_default();
        let page = self.node.events(&Query { after, limit, ..filter }).await?;
        Ok(v1::ListEventsResponse {
            events: page.events.into_iter().map(Into::into).collect(),
            next_page_token: tokens.issue(page.next.as_ref()),
            trimmed: Some(page.span.start.into()),
            latest: Some(page.span.end.into()),
        })
    }
}

#[tonic::async_trait]
impl audit_server::Audit for Gateway {
    async fn list_events(
        &self,
        request: Request<v1::ListEventsRequest>,
    ) -> Reply<v1::ListEventsResponse> {
        proto::respond(self.events(request.into_inner()).await)
    }
}
