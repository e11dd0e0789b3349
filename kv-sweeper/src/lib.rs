//! The sweep schedule, the keepers of feeds, and every job: erase, purge, reap, repair, hold, transfer, backup and restore.

mod backup;
mod backup_schedule;
mod dispatch;
mod eraser;
mod feed_waits;
mod feeds;
mod holds;
mod outlook;
mod pace;
mod peer_parts;
mod persisting;
mod purge;
mod reaper;
mod restore;
mod round;
mod run;
mod scans;
mod schedule;
mod scrubs;
mod service;
mod sight;
mod transfer;
mod turn;

use std::sync::Arc;

use kv_cluster::Node;
use kv_rpc::unlimited;
use proto::internal::sweeper_server::SweeperServer;
use tonic::service::Routes;

/// Starts the workers, and adds the Sweeper service.
pub fn start(node: &Arc<Node>, routes: Routes) -> Routes {
    let (schedule, scans) = (schedule::Schedule::new(node.clone()), scans::Scans::new(node));
    node.spawn_worker(dispatch::Dispatcher::new(node.clone(), scans.clone()));
    node.spawn_worker(schedule.clone());
    node.spawn_worker(backup_schedule::BackupSchedule(node.clone()));
    node.spawn_worker(feeds::Keepers::new(node.clone()));
    routes.add_service(unlimited!(SweeperServer::new(service::Service { schedule, scans })))
}
