//! Sends storage nodes on errands to repositories.

use std::time::Duration;

use kv_core::cluster::errand::{Errand, Findings};
use kv_core::cluster::place::Place;
use kv_core::{Error, Name, Reason, Result};
use kv_rpc::unlimited;
use proto::Wire;
use proto::internal::ErrandRequest;
use proto::internal::repositories_client::RepositoriesClient;

use crate::replicas::Replicas;

/// One may copy a whole partition.
const ERRAND_LIMIT: Duration = Duration::from_secs(24 * 3600);

pub type Failure = (Name, Error);

/// Whether trying again is of no use.
pub fn is_lasting(error: &Error) -> bool {
    use Reason::*;
    matches!(error.reason, InvalidArgument | LimitExceeded | NoLedger | ReadOnlyType | UnknownType)
}

impl Replicas<'_> {
    pub async fn run_errand(self, name: &Name, errand: &Errand) -> Result<Findings> {
        let request =
            ErrandRequest { errand: errand.to_wire(), view_version: self.node.view().version };
        let run =
            |link| async move { unlimited!(RepositoriesClient::new(link)).run(request).await };
        Findings::from_wire(self.node.call(name, ERRAND_LIMIT, run).await?)
    }

    /// Those that are up come first.
    fn runners(self) -> Vec<Name> {
        let mut names = Vec::from_iter(self.node.view().topology.storage_nodes().cloned());
        names.sort_by_key(|name| (!self.node.is_serving(name), *name != self.node.name));
        names
    }

    /// Tries one node after the other, since a directory may be on only some. Gives every failure.
    pub async fn run_anywhere(
        self,
        errand: &Errand,
        first: Option<&Name>,
    ) -> Result<(Name, Findings), Vec<Failure>> {
        let (mut names, mut failures) = (self.runners(), Vec::new());
        names.sort_by_key(|name| Some(name) != first);
        for name in names {
            match self.run_errand(&name, errand).await {
                Ok(findings) => return Ok((name, findings)),
                Err(error) => failures.push((name, error)),
            }
        }
        Err(failures)
    }

    /// Runs it once in S3, and on every node in a directory, which each may have of its own.
    pub async fn run_at(self, place: &Place, errand: &Errand) -> (Vec<Findings>, Vec<Failure>) {
        if place.is_in_s3() {
            return match self.run_anywhere(errand, None).await {
                Ok((_, findings)) => (vec![findings], Vec::new()),
                Err(failures) => (Vec::new(), failures),
            };
        }
        let (mut found, mut failures) = (Vec::new(), Vec::new());
        for name in self.runners() {
            match self.run_errand(&name, errand).await {
                Ok(findings) => found.push(findings),
                Err(error) => failures.push((name, error)),
            }
        }
        (found, failures)
    }
}
