//! The Vnode service: it waits for the view that a call needs, and hands it to a disk thread.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::stream::{BoxStream, StreamExt, TryStreamExt};
use kv_core::{Reason, Result, Stamp};
use kv_store::on_disk;
use proto::internal::{
    AdvanceRequest, AdvanceResponse, Document, Done, ExportRequest, ExportResponse, FoldRequest,
    FoldResponse, OutboxRequest, OutboxResponse, QueryRequest, ReadLogRequest, ReadLogResponse,
    ReadRequest, ReadResponse, TransferRequest, TransferResponse, WriteRequest, WriteResponse,
};
use proto::internal::{
    ConfirmRequest, DebtsRequest, PipeRequest, PipeResponse, pipe_request, pipe_response,
    vnode_server,
};
use tonic::{Request, Response, Status, Streaming};

use crate::Vnode;
use crate::store::Store;

#[derive(Clone)]
pub struct Service(pub Arc<Vnode>);

type Reply<T> = Result<Response<T>, Status>;

impl Service {
    async fn run<T: Send + 'static>(
        &self,
        view_version: u64,
        work: impl FnOnce(&Store) -> Result<T> + Send + 'static,
    ) -> Reply<T> {
        proto::respond(self.with_store(view_version, work).await)
    }

    async fn with_store<T: Send + 'static>(
        &self,
        view_version: u64,
        work: impl FnOnce(&Store) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let store = self.0.store()?;
        self.0.node.view_from(view_version).await?;
        on_disk(move || work(&store)).await
    }

    async fn answer(self, request: PipeRequest) -> PipeResponse {
        let answer = match request.kind {
            Some(pipe_request::Kind::Read(read)) => self
                .with_store(read.rules_version, move |store| store.read(&read))
                .await
                .map(pipe_response::Kind::Read),
            Some(pipe_request::Kind::Write(write)) => self
                .with_store(write.view_version, move |store| store.write(&write))
                .await
                .map(pipe_response::Kind::Write),
            None => Err(Reason::InvalidArgument.because("a request is of no known kind")),
        };
        PipeResponse {
            kind: Some(answer.unwrap_or_else(|error| pipe_response::Kind::Error(error.into()))),
        }
    }
}

#[tonic::async_trait]
impl vnode_server::Vnode for Service {
    type PipeStream = BoxStream<'static, Result<PipeResponse, Status>>;

    async fn pipe(&self, requests: Request<Streaming<PipeRequest>>) -> Reply<Self::PipeStream> {
        let (service, stopping) = (self.clone(), self.0.node.stopping.clone());
        let requests = requests.into_inner().take_until(stopping.cancelled_owned());
        Ok(Response::new(
            requests.and_then(move |request| service.clone().answer(request).map(Ok)).boxed(),
        ))
    }

    async fn read(&self, request: Request<ReadRequest>) -> Reply<ReadResponse> {
        let request = request.into_inner();
        self.run(request.rules_version, move |store| store.read(&request)).await
    }

    async fn write(&self, request: Request<WriteRequest>) -> Reply<WriteResponse> {
        let request = request.into_inner();
        self.run(request.view_version, move |store| store.write(&request)).await
    }

    async fn fold(&self, request: Request<FoldRequest>) -> Reply<FoldResponse> {
        let request = request.into_inner();
        self.run(request.view_version, move |store| {
            let (fold, partitions, position) = request.parts()?;
            store.fold(&fold, &partitions, &position).map(Into::into)
        })
        .await
    }

    async fn query(&self, request: Request<QueryRequest>) -> Reply<Document> {
        let request = request.into_inner();
        self.run(request.rules_version, move |store| {
            let (query, after): (_, Option<_>) =
                (Document::field(&request.query)?, Document::field(&request.after)?);
            let page = store.query(
                &query,
                after.as_ref(),
                request.limit as usize,
                Stamp(request.now),
                request.rules_version,
            )?;
            Ok(Document::of(&page))
        })
        .await
    }

    async fn read_log(&self, request: Request<ReadLogRequest>) -> Reply<ReadLogResponse> {
        let (store, request) = (self.0.store().map_err(proto::to_status)?, request.into_inner());
        let wait = Duration::from_millis(request.wait_millis.into());
        let read = |request: ReadLogRequest| self.run(0, move |store| store.read_log(&request));
        let grew = store.log_grew.notified();
        let page = read(request.clone()).await?;
        let has_news = page.get_ref().gap || page.get_ref().next != request.from;
        if has_news || tokio::time::timeout(wait, grew).await.is_err() {
            return Ok(page);
        }
        read(request).await
    }

    async fn outbox(&self, request: Request<OutboxRequest>) -> Reply<OutboxResponse> {
        let (store, request) = (self.0.store().map_err(proto::to_status)?, request.into_inner());
        let wait = Duration::from_millis(request.wait_millis.into());
        let read = |request: OutboxRequest| {
            self.run(request.view_version, move |store| store.outbox(&request))
        };
        let grew = store.log_grew.notified();
        let page = read(request.clone()).await?;
        if page.get_ref().receipt.is_some() || tokio::time::timeout(wait, grew).await.is_err() {
            return Ok(page);
        }
        read(OutboxRequest { receipt: None, left_some_out: false, ..request }).await
    }

    async fn export(&self, request: Request<ExportRequest>) -> Reply<ExportResponse> {
        let request = request.into_inner();
        self.run(request.view_version, move |store| store.export(&request)).await
    }

    async fn advance(&self, request: Request<AdvanceRequest>) -> Reply<AdvanceResponse> {
        let past = Stamp(request.get_ref().past);
        self.run(0, move |store| {
            let hints = store.writer.lock().hints.oldest();
            store.node.clock.observe(past);
            let hints =
                hints.into_iter().map(|(member, oldest)| (member.to_string(), oldest.0)).collect();
            Ok(AdvanceResponse { clock: store.node.clock.stamp()?.0, hints })
        })
        .await
    }

    async fn confirm(&self, request: Request<ConfirmRequest>) -> Reply<Done> {
        self.run(0, move |store| store.confirm(request.get_ref()).map(|()| Done {})).await
    }

    async fn debts(&self, request: Request<DebtsRequest>) -> Reply<Document> {
        let noted_by = Stamp(request.get_ref().noted_by);
        self.run(0, move |store| Ok(Document::of(&store.debts(noted_by)?))).await
    }

    async fn indexes(&self, request: Request<Document>) -> Reply<Document> {
        self.run(0, move |store| {
            let (scope, wanted): (_, String) = request.get_ref().parse()?;
            Ok(Document::of(&store.indexes(&scope, &wanted)?))
        })
        .await
    }

    async fn transfer(&self, request: Request<TransferRequest>) -> Reply<TransferResponse> {
        let store = self.0.store().map_err(proto::to_status)?;
        proto::respond(store.transfer(request.into_inner()).await)
    }

    async fn backup(&self, request: Request<Document>) -> Reply<Document> {
        let request = request.into_inner();
        self.run(0, move |store| Ok(Document::of(&store.back_up(&request.parse()?)?))).await
    }

    async fn scrub(&self, request: Request<Document>) -> Reply<Done> {
        let scope = request.into_inner();
        self.run(0, move |store| {
            store.check_filled(&store.node.view())?;
            store.scrub(scope.parse()?).map(|()| Done {})
        })
        .await
    }
}
