//! A node that has yet to upgrade its data directory waits here.
//!
//! Invariant: no data directory is upgraded while the cluster could still run the earlier release.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use kv_core::base::quorum::Quorum;
use kv_core::cluster::blocker::Blocker;
use kv_core::cluster::report::Report;
use kv_core::{Name, Reason, Result};
use kv_rpc::protocol::REMEDY;
use proto::internal::Greeting;
use proto::internal::node_server::{self, NodeServer};
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use crate::node::Node;

const RETRY: Duration = Duration::from_millis(250);
const TOPIC: &str = "upgrade";

impl Node {
    /// Why it waits to be upgraded, if it does. That is then all that it knows.
    pub fn upgrade_blocker(&self) -> Option<Blocker> {
        self.report.read().troubles.get(TOPIC).cloned()
    }
}

/// What a waiting node knows of the cluster that its data directory belongs to.
#[derive(Debug, Default)]
pub struct Company {
    pub addresses: BTreeMap<Name, String>,
    /// Empty unless it has a control store to tell them from.
    pub voters: BTreeSet<Name>,
}

#[derive(Clone)]
pub struct Gate {
    node: Arc<Node>,
    /// Cancelled when a member of the cluster is known to have upgraded.
    has_begun: CancellationToken,
}

impl Gate {
    pub fn new(node: &Arc<Node>) -> Self {
        Self { node: node.clone(), has_begun: CancellationToken::new() }
    }

    /// What the cluster port serves meanwhile.
    pub fn routes(&self) -> Routes {
        Routes::new(NodeServer::new(self.clone()))
    }

    fn hear(&self, report: &Report) {
        if report.cluster_id.is_some() && report.cluster_id.as_deref() == self.node.cluster_id() {
            self.has_begun.cancel();
        }
    }

    /// Returns when some member has upgraded; or when none runs the earlier release and, if the
    /// node belongs to a cluster, a majority of its voters wait like this one.
    pub async fn pass(&self, mut company: Company) {
        let node = &self.node;
        company.addresses.extend(node.seeds.clone());
        company.addresses.remove(&node.name);
        loop {
            let probe = async |(name, address): (&Name, &String)| {
                (name.clone(), node.report_at(address).await)
            };
            let (mut earlier, mut upgrading) = (Vec::new(), BTreeSet::from([node.name.clone()]));
            for (name, answer) in
                join_all(Vec::from_iter(company.addresses.iter().map(probe))).await
            {
                match answer.inspect(|report| self.hear(report)).map_err(|error| error.reason) {
                    Err(Reason::OtherRelease) => earlier.push(name),
                    Ok(_) | Err(Reason::NotReady) => drop(upgrading.insert(name)),
                    Err(_) => {}
                }
            }
            let has_quorum = node.cluster_id().is_none()
                || company.addresses.is_empty()
                || company.voters.intersection(&upgrading).count()
                    >= Quorum::Majority.of(company.voters.len());
            if self.has_begun.is_cancelled() || (earlier.is_empty() && has_quorum) {
                return node.clear_trouble(TOPIC);
            }
            let reason = match earlier.join(", ") {
                names if names.is_empty() => "too few control members run this release".to_owned(),
                names => format!("an earlier release of Ebb runs at {names}"),
            };
            let remedy = format!("{REMEDY}; or start this one on the earlier release again");
            let reason =
                format!("{reason}, so this node waits, and has changed nothing on its disk");
            if node.report().troubles.get(TOPIC).is_none_or(|known| known.reason != reason) {
                node.clear_trouble(TOPIC);
                node.report_trouble(TOPIC, reason, &remedy);
            }
            tokio::time::sleep(RETRY).await;
        }
    }
}

#[tonic::async_trait]
impl node_server::Node for Gate {
    async fn ping(&self, request: Request<Greeting>) -> Result<Response<Greeting>, Status> {
        let (report, _) = crate::gossip::read(request.into_inner()).map_err(proto::to_status)?;
        self.hear(&report);
        proto::respond(Err(Reason::NotReady.because("it waits for the others to be upgraded")))
    }
}
