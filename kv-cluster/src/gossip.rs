//! Pings: failure detection, clock comparison and the spread of views, none needing a quorum.
//!
//! 1. Every member pings every other twice a second, and at once when a call fails.
//! 2. A ping and its reply each carry the sender's report, and whatever part of its view the
//!    other lacks.
//! 3. A member that fails one ping is down. Each reply is also a reading of its clock.
//!
//! Invariant: views are committed Raft states, so a later one is right wherever it comes from.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use kv_core::cluster::clock_guard::{self, Verdict};
use kv_core::cluster::member::Role;
use kv_core::cluster::report::Report;
use kv_core::cluster::view::ViewUpdate;
use kv_core::{Name, Reason, Result, ensure};
use kv_rpc::{Channel, Link, unlimited};
use proto::Wire;
use proto::internal::Greeting;
use proto::internal::node_client::NodeClient;
use proto::internal::node_server::{self, NodeServer};
use tokio::task::AbortHandle;
use tokio::time::Instant;
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use crate::contact::ClockSample;
use crate::node::Node;
use crate::worker::Worker;

const PING_INTERVAL: Duration = Duration::from_millis(500);
const PING_TIMEOUT: Duration = Duration::from_secs(3);
/// Pings asked for early still keep this far apart.
const PING_GAP: Duration = Duration::from_millis(10);
/// Our monotonic clock drifts too, so a dead member's last reading does not vote for ever.
const READING_LIFE: Duration = Duration::from_secs(600);

pub(crate) fn read(greeting: Greeting) -> Result<(Report, Option<ViewUpdate>)> {
    Ok((Wire::from_wire(greeting.report)?, Wire::from_wire(greeting.view)?))
}

impl Node {
    /// Starts to take part in the cluster. Returns the internal services, with the node's own.
    pub fn start(self: &Arc<Self>, services: Routes) -> Routes {
        let service = unlimited!(NodeServer::new(PingService(self.clone())));
        let routes = services.add_service(service).prepare();
        self.local_routes.get_or_init(|| Channel::to(routes.clone()));
        self.spawn_worker(Roster { node: self.clone(), pingers: BTreeMap::new() });
        self.spawn(self.clone().stay_registered());
        routes
    }

    /// Lets every member know at once that this node's report has changed.
    pub fn ping_all(&self) {
        self.remotes.read().values().for_each(|remote| remote.ping_now.notify_one());
    }

    /// Returns when every member that answers has this node's view.
    pub async fn spread_view(&self) {
        let view = self.view();
        let others = view.topology.members.keys().filter(|name| **name != self.name);
        let reach = async |name: &Name| {
            // The first ping may only find out how old the member's view is.
            for _ in 0..3 {
                let lacks = |report: &Report| report.view_version < view.version;
                if !self.contact(name).current().is_some_and(lacks)
                    || self.ping(name, view.version).await.is_err()
                {
                    break;
                }
            }
        };
        futures::future::join_all(others.map(reach)).await;
    }

    fn outgoing(&self, their_version: Option<u64>) -> Greeting {
        let view = their_version.and_then(|version| self.view().update_since(version));
        Greeting { report: self.report().to_wire(), view: view.to_wire() }
    }

    async fn exchange(link: Link, ping: Greeting) -> Result<(Report, Option<ViewUpdate>)> {
        let mut client = unlimited!(NodeClient::new(link));
        let reply = tokio::time::timeout(PING_TIMEOUT, client.ping(ping)).await;
        let reply =
            reply.map_err(|_| Reason::NoAnswer.because("it did not answer a ping in time"))?;
        read(reply.map_err(|status| kv_rpc::protocol::error_of(&status))?.into_inner())
    }

    /// The report of whatever answers at an address. It learns nothing of this node.
    pub(crate) async fn report_at(&self, address: &str) -> Result<Report> {
        let link = Link::new(self.dialer().dial(address)?, self.cluster.get().cloned(), 0);
        let anonymous = Greeting { report: Report::default().to_wire(), view: None };
        Ok(Self::exchange(link, anonymous).await?.0)
    }

    /// Brings the member's view up to date if it is older than `expected`.
    async fn ping(&self, name: &Name, expected: u64) -> Result<()> {
        let their_version = self
            .contact(name)
            .current()
            .map(|report| report.view_version)
            .filter(|&version| version < expected);
        let (link, ping) = (self.link(name, true)?, self.outgoing(their_version));
        let sent = Instant::now();
        let (report, view) = Self::exchange(link, ping).await?;
        let uncertainty = sent.elapsed() / 2;
        ensure!(report.name == *name, WrongCluster, "{} answers at its address", report.name);
        self.check_cluster(report.cluster_id.as_deref())?;
        let sample = ClockSample { at: sent + uncertainty, clock: report.clock, uncertainty };
        self.update_view(view);
        self.remote(name).heard(report, Some(sample), self.clock.unchecked());
        self.judge_clock();
        Ok(())
    }

    fn others(&self) -> BTreeSet<Name> {
        let view = self.view();
        let known = view.topology.members.keys().chain(self.sought_seeds());
        known.filter(|name| **name != self.name).cloned().collect()
    }

    fn judge_clock(&self) {
        let (view, others) = (self.view(), self.others());
        // Gateways and sweepers come and go; their absence must not keep a lone store waiting.
        let stateful = others.iter().filter(|name| !view.topology.is_lost(name)).filter(|name| {
            let member = view.topology.members.get(*name);
            member
                .is_none_or(|m| m.roles.contains(&Role::Vnode) || m.roles.contains(&Role::Control))
        });
        let contacts: Vec<_> = others.iter().map(|name| self.contact(name)).collect();
        let max_offset = self.max_clock_offset();
        self.clock.judge(max_offset, |wall, standing| {
            let recent =
                contacts.iter().filter(|c| c.sample.is_some_and(|s| s.at.elapsed() < READING_LIFE));
            let readings: Vec<_> = recent.filter_map(|contact| contact.reading(wall)).collect();
            let mut offsets: Vec<_> =
                readings.iter().map(|reading| reading.offset).chain([0]).collect();
            offsets.sort_unstable();
            self.metrics.clock_offset_seconds.set(-(offsets[offsets.len() / 2] as f64) / 1e6);
            clock_guard::judge(&readings, stateful.count(), standing, max_offset)
        });
        let verdict = self.clock.verdict();
        if std::mem::replace(&mut self.report.write().clock_verdict, verdict) != verdict {
            match verdict {
                Verdict::Skewed => {
                    tracing::error!("the clock is off; stepping aside until it is corrected")
                }
                _ => {
                    tracing::info!(?verdict, "the clock has been compared with the other members'")
                }
            }
            self.ping_all();
        }
    }
}

/// Keeps one pinger running for each member.
struct Roster {
    node: Arc<Node>,
    pingers: BTreeMap<Name, AbortHandle>,
}

impl Worker for Roster {
    const NAME: &'static str = "roster";

    async fn step(&mut self) -> Result<Duration> {
        let changed_at = self.node.view().topology.changed_at;
        let others = self.node.others();
        for (name, pinger) in self.pingers.extract_if(.., |name, _| !others.contains(name)) {
            pinger.abort();
            self.node.remote(&name).lost(self.node.clock.unchecked());
            self.node.remotes.write().remove(&name);
            self.node.clear_trouble(&format!("member {name}"));
        }
        for name in others {
            self.pingers.entry(name).or_insert_with_key(|name| {
                self.node.spawn(keep_pinging(self.node.clone(), name.clone()))
            });
        }
        self.node.judge_clock();

        tokio::select! {
            _ = self.node.view_where(|view| view.topology.changed_at != changed_at) => {}
            () = tokio::time::sleep(Duration::from_secs(1)) => {}
        }
        Ok(Duration::ZERO)
    }
}

async fn keep_pinging(node: Arc<Node>, name: Name) {
    let remote = node.remote(&name);
    let topic = format!("member {name}");
    let mut expected = u64::MAX;
    loop {
        match node.ping(&name, expected).await {
            Ok(()) => node.clear_trouble(&topic),
            Err(error) => {
                if remote.lost(node.clock.unchecked()) {
                    tracing::warn!(member = &*name, %error, "member is down");
                    // It may be this process that was paused.
                    continue;
                }
                let remedy = match error.reason {
                    Reason::WrongCluster => {
                        Some("correct the member's address, or its data directory")
                    }
                    Reason::OtherRelease => {
                        Some("start it on this release, or correct its address")
                    }
                    _ => None,
                };
                if let Some(remedy) = remedy {
                    node.report_trouble(&topic, format!("it cannot use {name}: {error}"), remedy);
                }
            }
        }
        // What is newer than this it will soon have from Raft, or by its own pings.
        let version = node.view().version;
        expected = tokio::select! {
            () = remote.ping_now.notified() => {
                tokio::time::sleep(PING_GAP).await;
                u64::MAX
            }
            () = tokio::time::sleep(PING_INTERVAL) => version,
        };
    }
}

struct PingService(Arc<Node>);

#[tonic::async_trait]
impl node_server::Node for PingService {
    async fn ping(&self, request: Request<Greeting>) -> Result<Response<Greeting>, Status> {
        let node = &self.0;
        let (report, view) = read(request.into_inner()).map_err(proto::to_status)?;
        node.update_view(view);
        let their_version = report.view_version;
        if node.others().contains(&report.name) {
            let remote = node.remote(&report.name);
            remote.contact.lock().has_called = true;
            let known = remote.contact.lock().current().map(|known| known.member.address.clone());
            // Only our own pings show that we can reach it, unless it has moved: then its call
            // is how we find it.
            let has_moved =
                || node.address_of(&report.name).as_ref() != Some(&report.member.address);
            if known.as_ref().map_or_else(has_moved, |known| *known == report.member.address) {
                remote.heard(report, None, node.clock.unchecked());
            }
            if known.is_none() {
                remote.ping_now.notify_one();
            }
        }
        Ok(Response::new(node.outgoing(Some(their_version))))
    }
}
