//! The Vnode service: it waits for the view that a call needs, and hands the call to the store.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::stream::{BoxStream, StreamExt, TryStreamExt};
use kv_core::cluster::member::Role;
use kv_core::{Reason, Result, Stamp};
use kv_rpc::unlimited;
use kv_store::{Command, Queue};
use proto::Wire;
use proto::internal::vnode_server::{self, VnodeServer};
use proto::internal::{
    AdvanceRequest, AdvanceResponse, AttestRequest, AttestResponse, BequeathRequest,
    ConfirmRequest, Debts, DebtsRequest, Done, ExportRequest, ExportResponse, FoldRequest,
    FoldResponse, GlanceRequest, GlanceResponse, IndexesRequest, InheritRequest, Names,
    OfferResponse, OutboxRequest, OutboxResponse, PipeRequest, PipeResponse, QueryPage,
    QueryRequest, ReadLogRequest, ReadLogResponse, ReadRequest, ReadResponse, RecordsRequest,
    RecordsResponse, ScrubRequest, StrikeRequest, TransferRequest, TransferResponse,
    UnreportedResponse, WatchesRequest, WriteRequest, WriteResponse, pipe_request, pipe_response,
};
use proto::{respond, to_status};
use tonic::service::Routes;
use tonic::{Request, Response, Status, Streaming};

use crate::debts::{Advance, Confirm, TellDebts};
use crate::handle::Handle;
use crate::state::State;
use crate::store::Store;
use crate::vnode::Vnode;
use crate::writes::Attest;

#[derive(Clone)]
struct Service(Arc<Vnode>);

type Reply<T> = Result<Response<T>, Status>;

impl Vnode {
    pub fn add_services(self: &Arc<Self>, routes: Routes) -> Routes {
        let service = Service(self.clone());
        self.node
            .own_store
            .get_or_init(|| Box::new(move |request| service.clone().answer(request).boxed()));
        routes.add_service(unlimited!(VnodeServer::new(Service(self.clone()))))
    }
}

impl Service {
    /// For a call that does no harm if it takes effect after it has failed.
    async fn run<'a, T, F: Future<Output = Result<T>>>(
        &'a self,
        view_version: u64,
        call: impl FnOnce(&'a Handle) -> F,
    ) -> Result<T> {
        self.run_or(Reason::NotReady, view_version, call).await
    }

    async fn run_or<'a, T, F: Future<Output = Result<T>>>(
        &'a self,
        cut_short: Reason,
        view_version: u64,
        call: impl FnOnce(&'a Handle) -> F,
    ) -> Result<T> {
        let (node, handle) = (&self.0.node, self.0.handle()?);
        node.view_from(view_version).await?;
        node.unless_stalled(Role::Vnode, cut_short, call(handle)).await
    }

    async fn look<T: Send + 'static>(
        &self,
        view_version: u64,
        work: impl FnOnce(&Store) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.run(view_version, |handle| handle.read(work)).await
    }

    async fn scan<T: Send + 'static>(
        &self,
        view_version: u64,
        work: impl FnOnce(&Store) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.run(view_version, |handle| handle.scan(work)).await
    }

    async fn submit<C: Command<State>>(&self, queue: Queue, command: C) -> Result<C::Reply> {
        self.run(0, async |handle| handle.owner.submit(queue, command).await).await
    }

    async fn read_batch(&self, request: ReadRequest) -> Result<ReadResponse> {
        self.run(request.rules_version, |handle| handle.look_up(request)).await
    }

    async fn write_batch(&self, request: WriteRequest) -> Result<WriteResponse> {
        self.run_or(Reason::NoAnswer, request.view_version, |handle| handle.write(request)).await
    }

    /// Reads, and if that brings no news, reads once more when the log has grown.
    async fn long_poll<T, F: Future<Output = Result<T>>>(
        &self,
        wait_millis: u32,
        mut read: impl FnMut() -> F,
        has_news: impl FnOnce(&T) -> bool,
    ) -> Result<T> {
        let grew = self.0.handle()?.store.log_grew.notified();
        let page = read().await?;
        if has_news(&page)
            || tokio::time::timeout(Duration::from_millis(wait_millis.into()), grew).await.is_err()
        {
            return Ok(page);
        }
        read().await
    }

    async fn answer(self, request: PipeRequest) -> PipeResponse {
        use pipe_response::Kind;
        let answer = match request.kind {
            Some(pipe_request::Kind::Read(read)) => self.read_batch(read).await.map(Kind::Read),
            Some(pipe_request::Kind::Write(write)) => {
                self.write_batch(write).await.map(Kind::Write)
            }
            None => Err(Reason::InvalidArgument.because("a request is of no known kind")),
        };
        PipeResponse { kind: Some(answer.unwrap_or_else(|error| Kind::Error(error.into()))) }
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
        respond(self.read_batch(request.into_inner()).await)
    }

    async fn write(&self, request: Request<WriteRequest>) -> Reply<WriteResponse> {
        respond(self.write_batch(request.into_inner()).await)
    }

    async fn attest(&self, request: Request<AttestRequest>) -> Reply<AttestResponse> {
        let attest = async |handle: &Handle| handle.owner.ask(Attest).await;
        respond(self.run(request.get_ref().view_version, attest).await)
    }

    async fn fold(&self, request: Request<FoldRequest>) -> Reply<FoldResponse> {
        let request = request.into_inner();
        let page = self.scan(request.view_version, move |store| {
            let (fold, partitions, position) = request.parts()?;
            store.fold(&fold, &partitions, &position).map(Into::into)
        });
        respond(page.await)
    }

    async fn glance(&self, request: Request<GlanceRequest>) -> Reply<GlanceResponse> {
        let GlanceRequest { folds, view_version } = request.into_inner();
        let has_any = self.scan(view_version, |store| store.glance(Wire::from_wire(folds)?));
        respond(has_any.await.map(|has_any| GlanceResponse { has_any }))
    }

    async fn query(&self, request: Request<QueryRequest>) -> Reply<QueryPage> {
        let request = request.into_inner();
        let page = self.look(request.rules_version, move |store| {
            let (query, after) =
                (Wire::from_wire(request.query)?, Option::from_wire(request.after)?);
            let (limit, now) = (request.limit as usize, Stamp(request.now));
            Ok(store.query(&query, after.as_ref(), limit, now, request.rules_version)?.to_wire())
        });
        respond(page.await)
    }

    async fn read_log(&self, request: Request<ReadLogRequest>) -> Reply<ReadLogResponse> {
        let ReadLogRequest { from, wait_millis } = request.into_inner();
        let read = || self.run(0, move |handle| handle.read_log(from));
        respond(self.long_poll(wait_millis, read, |page| page.gap || page.next != from).await)
    }

    async fn outbox(&self, request: Request<OutboxRequest>) -> Reply<OutboxResponse> {
        let mut request = request.into_inner();
        let wait_millis = request.wait_millis;
        let read = || {
            let again = OutboxRequest { receipt: None, left_some_out: false, ..request.clone() };
            let request = std::mem::replace(&mut request, again);
            self.run(request.view_version, |handle| handle.outbox(request))
        };
        respond(self.long_poll(wait_millis, read, |page| page.receipt.is_some()).await)
    }

    async fn export(&self, request: Request<ExportRequest>) -> Reply<ExportResponse> {
        let request = request.into_inner();
        respond(self.scan(request.view_version, move |store| store.export(&request)).await)
    }

    async fn advance(&self, request: Request<AdvanceRequest>) -> Reply<AdvanceResponse> {
        respond(
            self.submit(Queue::Background, Advance { past: Stamp(request.get_ref().past) }).await,
        )
    }

    async fn confirm(&self, request: Request<ConfirmRequest>) -> Reply<Done> {
        respond(self.submit(Queue::Clients, Confirm(request.into_inner())).await.map(|()| Done {}))
    }

    async fn debts(&self, request: Request<DebtsRequest>) -> Reply<Debts> {
        let told =
            self.submit(Queue::Clients, TellDebts { noted_by: Stamp(request.get_ref().noted_by) });
        respond(told.await.map(|debts| debts.to_wire()))
    }

    async fn indexes(&self, request: Request<IndexesRequest>) -> Reply<Names> {
        let labels = self.look(0, move |store| {
            let IndexesRequest { prefixes, wanted } = request.into_inner();
            Ok(store.indexes(&prefixes, &wanted)?.to_wire())
        });
        respond(labels.await)
    }

    async fn transfer(&self, request: Request<TransferRequest>) -> Reply<TransferResponse> {
        respond(self.run(0, |handle| handle.transfer(request.into_inner())).await)
    }

    async fn records(&self, request: Request<RecordsRequest>) -> Reply<RecordsResponse> {
        respond(self.scan(0, move |store| store.records(request.get_ref())).await)
    }

    async fn offer(&self, request: Request<WatchesRequest>) -> Reply<OfferResponse> {
        let WatchesRequest { feed, until, view_version, .. } = request.into_inner();
        respond(self.run(view_version, |handle| handle.offer(feed, Stamp(until))).await)
    }

    async fn unreported(&self, request: Request<WatchesRequest>) -> Reply<UnreportedResponse> {
        let request = request.into_inner();
        respond(self.run(request.view_version, |handle| handle.unreported(request)).await)
    }

    async fn bequeath(&self, request: Request<BequeathRequest>) -> Reply<Done> {
        let request = request.get_ref();
        respond(
            self.run(request.view_version, |handle| handle.bequeath(request))
                .await
                .map(|()| Done {}),
        )
    }

    async fn inherit(&self, request: Request<InheritRequest>) -> Reply<Done> {
        let request = request.into_inner();
        respond(
            self.run(request.view_version, |handle| handle.inherit(request))
                .await
                .map(|()| Done {}),
        )
    }

    async fn strike(&self, request: Request<StrikeRequest>) -> Reply<Done> {
        respond(self.run(0, |handle| handle.strike(request.into_inner())).await.map(|()| Done {}))
    }

    /// It can keep a disk busy for long, and is not begun again just because that is slow.
    async fn scrub(&self, request: Request<ScrubRequest>) -> Reply<Done> {
        let ScrubRequest { prefixes, view_version } = request.into_inner();
        self.0.node.view_from(view_version).await.map_err(to_status)?;
        let prefixes = prefixes.into_iter().map(Vec::from);
        respond(self.0.handle().map_err(to_status)?.scrub(prefixes).await.map(|()| Done {}))
    }
}
