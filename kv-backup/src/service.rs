//! The Repositories service.

use std::sync::Arc;

use kv_cluster::Node;
use kv_core::Result;
use kv_core::cluster::errand::{Errand, Findings};
use kv_repository::Storage;
use kv_rpc::unlimited;
use proto::internal::repositories_server::{Repositories, RepositoriesServer};
use proto::internal::{self, ErrandRequest};
use proto::{Wire, respond};
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use crate::restoring::Restores;
use crate::runner::Runner;

struct Service {
    runner: Runner,
    restores: Restores,
}

pub fn start(node: &Arc<Node>, storage: Arc<dyn Storage>, routes: Routes) -> Routes {
    let service =
        Service { runner: Runner { node: node.clone(), storage }, restores: Restores::default() };
    routes.add_service(unlimited!(RepositoriesServer::new(service)))
}

impl Service {
    async fn carry_out(&self, request: ErrandRequest) -> Result<Findings> {
        let (runner, nothing) = (&self.runner, Findings::default());
        runner.node.serving()?;
        runner.node.view_from(request.view_version).await?;
        Ok(match Errand::from_wire(request.errand)? {
            Errand::Claim { job, first_purge } => {
                runner.claim(job, first_purge).await.map(|()| nothing)?
            }
            Errand::Write { job, n_val, partition } => {
                Findings { part: runner.write_part(job, n_val, partition).await?, ..nothing }
            }
            Errand::WriteTrail(job) => {
                Findings { trail: runner.write_trail(job).await?, ..nothing }
            }
            Errand::Finish { job, parts, trail } => {
                runner.finish(job, parts, trail).await.map(|()| nothing)?
            }
            Errand::Record(ledger) => runner.record(&ledger).await?,
            Errand::Prune(job) => runner.prune(job).await?,
            Errand::Verify { source, ledger } => runner.verify(&source, &ledger).await?,
            Errand::Open { source, ledger, scope } => {
                runner.try_source(&source, &ledger, &scope).await?
            }
            Errand::Restore { job, from, keys } => {
                self.restores.go_on(runner, job, from, keys).await?
            }
        })
    }
}

#[tonic::async_trait]
impl Repositories for Service {
    async fn run(
        &self,
        request: Request<ErrandRequest>,
    ) -> Result<Response<internal::Findings>, Status> {
        respond(self.carry_out(request.into_inner()).await.map(|findings| findings.to_wire()))
    }
}
