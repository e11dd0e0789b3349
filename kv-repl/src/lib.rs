//! Replication between clusters. It is the only crate that talks to a peer, and it keeps no
//! state: links are in the control plane, and each store keeps its own place in its log.

mod answers;
mod full_sync;
mod refusals;
mod rules;
mod service;
mod shipper;
mod transport;
mod trees;
mod watcher;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kv_cluster::{Node, Worker};
use kv_core::cluster::member::Role;
use kv_core::cluster::peer::ClusterId;
use kv_core::records::encoding;
use kv_core::{Name, Result, View};
use kv_rpc::unlimited;
use proto::internal::repl_server::ReplServer;
use tokio::task::AbortHandle;
use tonic::service::Routes;

/// Starts the workers, and adds the Repl service.
pub fn start(node: &Arc<Node>, full_sync_interval: Duration, routes: Routes) -> Routes {
    node.spawn_worker(Duties { node: node.clone(), full_sync_interval, running: BTreeMap::new() });
    routes.add_service(unlimited!(ReplServer::new(service::Service::new(node.clone()))))
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
enum Duty {
    Watch(ClusterId),
    FullSync(ClusterId),
    /// Ships one store's changes.
    Ship(ClusterId, Name),
}

/// Keeps a worker running for each duty that falls to this member.
struct Duties {
    node: Arc<Node>,
    full_sync_interval: Duration,
    running: BTreeMap<Duty, AbortHandle>,
}

impl Duties {
    fn own(&self, view: &View) -> Vec<Duty> {
        let (node, mut duties) = (&self.node, Vec::new());
        for peer in view.topology.peers.values() {
            duties.push(Duty::Watch(peer.id.clone()));
            if peer.sends.is_some() && !peer.paused {
                duties.push(Duty::FullSync(peer.id.clone()));
                duties.extend(
                    view.topology
                        .storage_nodes()
                        .map(|store| Duty::Ship(peer.id.clone(), store.clone())),
                );
            }
        }
        let members = || view.topology.with_role(Role::Repl);
        duties.retain(|duty| match duty {
            // A store's own process ships its changes if it can, which saves a hop.
            Duty::Ship(_, store) if members().any(|member| member == store) => *store == node.name,
            duty => node.responsible(members(), encoding::subject(duty)) == Some(&node.name),
        });
        duties
    }

    fn spawn(&self, duty: Duty) -> AbortHandle {
        let node = &self.node;
        match duty {
            Duty::Watch(peer) => node.spawn_worker(watcher::Watcher::new(node.clone(), peer)),
            Duty::FullSync(peer) => node.spawn_worker(full_sync::Scheduled::new(
                node.clone(),
                peer,
                self.full_sync_interval,
            )),
            Duty::Ship(peer, store) => {
                node.spawn_worker(shipper::Shipper::new(node.clone(), peer, store))
            }
        }
    }
}

impl Worker for Duties {
    const NAME: &'static str = "replication";

    async fn step(&mut self) -> Result<Duration> {
        self.node.until_serving().await;
        let view = self.node.view();
        let own = self.own(&view);
        for (duty, worker) in self.running.extract_if(.., |duty, _| !own.contains(duty)) {
            worker.abort();
            if let Duty::Watch(peer) = duty {
                self.node.edit_report(|report| drop(report.links.remove(&peer)));
            }
        }
        for duty in own {
            if !self.running.contains_key(&duty) {
                self.running.insert(duty.clone(), self.spawn(duty));
            }
        }
        let changed =
            self.node.view_where(|next| next.topology.changed_at != view.topology.changed_at);
        tokio::time::timeout(Duration::from_secs(1), changed).await.ok();
        Ok(Duration::ZERO)
    }
}
