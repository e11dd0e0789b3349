//! The Aae service. Each call first waits for the vnode's log, so it sees every write that was
//! acknowledged there before it.

use std::sync::Arc;
use std::time::Duration;

use kv_replicas::HasReplicas;

use kv_core::cluster::member::Role;
use kv_core::{Reason, Result, View, ensure};
use kv_rpc::unlimited;
use kv_store::Db;
use kv_store::fold::{Scan, glance};
use proto::Wire;
use proto::internal::aae_server::AaeServer;
use proto::internal::{
    ClocksRequest, ClocksResponse, Done, FoldRequest, FoldResponse, GlanceRequest, GlanceResponse,
    HashesRequest, HashesResponse, ReadLogRequest, ScrubRequest, aae_server,
};
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use crate::aae::{Aae, Standing};
use crate::heads::{self, BY_TIME, Hash};

/// After this the caller does better to go elsewhere.
const CATCH_UP_LIMIT: Duration = Duration::from_secs(3);

impl Aae {
    pub fn add_services(self: &Arc<Self>, routes: Routes) -> Routes {
        routes.add_service(unlimited!(AaeServer::new(Service(self.clone()))))
    }

    async fn respond<T>(
        &self,
        call: impl Future<Output = Result<T>>,
    ) -> Result<Response<T>, Status> {
        proto::respond(self.node.unless_stalled(Role::Aae, Reason::NotReady, call).await)
    }
    async fn caught_up(&self, is_enough: impl Fn(&Standing) -> bool) -> Result<Standing> {
        let (catalog_version, vnode) =
            (self.node.serving()?.0.catalog.changed_at, &self.settings.vnode);
        let request = ReadLogRequest::default();
        let log = self
            .node
            .replicas()
            .vnode(vnode, |mut vnode| async move { vnode.read_log(request).await })
            .await?;
        let end = log.end.unwrap_or_default();
        let is_ready = |standing: &Standing| {
            standing.position.epoch == end.epoch
                && standing.position.sequence >= end.sequence
                && standing.catalog_version >= catalog_version
                && is_enough(standing)
        };
        let mut standings = self.standing.subscribe();
        if !is_ready(&standings.borrow()) {
            self.hurry.notify_one();
        }
        match tokio::time::timeout(CATCH_UP_LIMIT, standings.wait_for(is_ready)).await {
            Ok(Ok(standing)) => Ok(*standing),
            _ => Err(self.behind()),
        }
    }

    fn behind(&self) -> kv_core::Error {
        Reason::NotReady.because(format!("the AAE store of {} is catching up", self.settings.vnode))
    }

    /// Fails if a scan has begun since `standing`, for what was read may then be incomplete.
    fn check_whole(&self, standing: Standing) -> Result<()> {
        let now = *self.standing.borrow();
        let is_whole = standing.has_all_heads && now.scans == standing.scans;
        if is_whole { Ok(()) } else { Err(self.behind()) }
    }

    fn filled_view(&self) -> Result<Arc<View>> {
        let (view, vnode) = (self.node.serving()?.0, &self.settings.vnode);
        ensure!(view.topology.is_filled(vnode), NotReady, "the store of {vnode} is being refilled");
        Ok(view)
    }

    async fn scan<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Db) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.node.background.spend(self.owner.read(work)).await
    }

    async fn fold(&self, request: FoldRequest) -> Result<FoldResponse> {
        self.node.view_from(request.view_version).await?;
        let (fold, partitions, position) = request.parts()?;
        let standing = match position.read_at.as_ref() != Some(&self.settings.vnode) {
            true => self.caught_up(|standing| standing.has_all_heads).await?,
            false => *self.standing.borrow(),
        };
        let (view, vnode) = (self.filled_view()?, &self.settings.vnode);
        let (scope, covered) = (fold.filter.scope.clone(), partitions.clone());
        let page = self.scan(move |db| {
            let (view, fold, position) = (&*view, &fold, &position);
            Scan { db, families: &[BY_TIME], view, fold, partitions: &partitions, position }.page()
        });
        let mut page = page.await?;
        page.next.iter_mut().for_each(|next| next.read_at = Some(vnode.clone()));
        self.check_whole(standing)?;
        let view = self.node.view();
        view.check_whole(vnode, &scope.bucket_type, &covered)?;
        let catalog = &view.catalog;
        for part in catalog.parts(&scope)? {
            let excluded = catalog.rules_in(&part)?.props.aae_tree_exclude;
            ensure!(
                !excluded,
                Conflict,
                "{part} left the AAE store during the fold; start it again"
            );
        }
        self.node.metrics.fold_examined.inc_by(page.examined);
        Ok(page.into())
    }

    async fn glance(&self, request: GlanceRequest) -> Result<GlanceResponse> {
        self.node.view_from(request.view_version).await?;
        let standing = self.caught_up(|standing| standing.has_all_heads).await?;
        let (view, folds) = (self.filled_view()?, Wire::from_wire(request.folds)?);
        let has_any = self.scan(move |db| glance(db, BY_TIME, &view, folds)).await?;
        self.check_whole(standing).map(|()| GlanceResponse { has_any })
    }

    async fn hashes(&self, request: HashesRequest) -> Result<HashesResponse> {
        self.node.view_from(request.catalog_version).await?;
        let standing = self.caught_up(|standing| standing.has_exact_trees).await?;
        // Trees that follow different rules differ for no reason.
        ensure!(
            self.node.view().are_alike([standing.catalog_version, request.catalog_version]),
            Conflict,
            "the rules have just changed"
        );
        let hashes = self.owner.submit(kv_store::Queue::Clients, Hash(request)).await?;
        self.check_whole(standing).map(|()| HashesResponse { hashes })
    }

    async fn clocks(&self, request: ClocksRequest) -> Result<ClocksResponse> {
        let standing = self.caught_up(|standing| standing.has_exact_trees).await?;
        let page = self.scan(move |db| heads::clocks(db, &request)).await?;
        self.check_whole(standing).map(|()| page)
    }

    async fn scrub(&self, request: ScrubRequest) -> Result<Done> {
        self.node.view_from(request.view_version).await?;
        self.caught_up(|standing| standing.has_exact_trees).await?;
        self.scrubs.scrub(request.prefixes.into_iter().map(Vec::from)).await.map(|()| Done {})
    }
}

struct Service(Arc<Aae>);

#[tonic::async_trait]
impl aae_server::Aae for Service {
    async fn fold(&self, request: Request<FoldRequest>) -> Result<Response<FoldResponse>, Status> {
        self.0.respond(self.0.fold(request.into_inner())).await
    }

    async fn glance(
        &self,
        request: Request<GlanceRequest>,
    ) -> Result<Response<GlanceResponse>, Status> {
        self.0.respond(self.0.glance(request.into_inner())).await
    }

    async fn hashes(
        &self,
        request: Request<HashesRequest>,
    ) -> Result<Response<HashesResponse>, Status> {
        self.0.respond(self.0.hashes(request.into_inner())).await
    }

    async fn clocks(
        &self,
        request: Request<ClocksRequest>,
    ) -> Result<Response<ClocksResponse>, Status> {
        self.0.respond(self.0.clocks(request.into_inner())).await
    }

    async fn scrub(&self, request: Request<ScrubRequest>) -> Result<Response<Done>, Status> {
        self.0.respond(self.0.scrub(request.into_inner())).await
    }
}
