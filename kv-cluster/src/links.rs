//! How the links to peer clusters stand, by the members' reports.

use std::collections::BTreeSet;
use std::time::Duration;

use kv_core::base::shell::last_argument;
use kv_core::cluster::blocker::Blocker;
use kv_core::cluster::job::Task;
use kv_core::cluster::member::Role;
use kv_core::cluster::peer::{Backlog, LinkReport, Peer};
use kv_core::cluster::peer_calls::Standing;
use kv_core::policy::holds::Phase;
use kv_core::{Stamp, View};

use crate::node::Node;

/// A peer that is less than this behind is simply busy.
const LAG_PATIENCE: Duration = Duration::from_secs(10);

impl Node {
    pub fn standing(&self, view: &View) -> Standing {
        let topology = &view.topology;
        let of_links = topology.peers.values().flat_map(|peer| self.link_blockers(view, peer));
        let placing = view.catalog.holds().filter(|hold| hold.phase == Phase::Placing);
        let placing: BTreeSet<_> = placing.map(|hold| hold.id).collect();
        let pinning = view.jobs.values().filter_map(|job| match job.spec.task {
            Task::Pin(hold) => Some(hold),
            _ => None,
        });
        let unfinished = pinning.chain(placing.iter().copied());
        Standing {
            pinning_since: unfinished.map(|hold| hold.placed_at).min().unwrap_or(Stamp::MAX),
            id: topology.cluster_id.clone().unwrap_or_default(),
            topology: topology.changed_at,
            peers: topology.peers.values().cloned().collect(),
            removed: topology.removed_peers.clone(),
            digests: view.catalog.digests(),
            placing,
            has_aae: topology.has_aae(),
            links: topology.links(view.version),
            settled: view.times.settled,
            shared: view.shared(),
            delivered: topology
                .peers
                .values()
                .map(|peer| self.backlog(view, peer).delivered)
                .min()
                .unwrap_or(Stamp::MAX),
            blockers: self.reap_blockers(view).into_iter().chain(of_links).collect(),
        }
    }

    /// Over all the stores, as they last reported it.
    pub fn backlog(&self, view: &View, peer: &Peer) -> Backlog {
        let mut sum = Backlog { delivered: Stamp::MAX, ..Backlog::default() };
        for name in view.topology.storage_nodes().filter(|_| peer.sends.is_some()) {
            let of_store = self
                .contact(name)
                .report
                .and_then(|report| report.store.as_ref()?.backlogs.get(&peer.id).copied());
            let backlog = of_store.unwrap_or(Backlog { is_resending: true, ..Backlog::default() });
            sum.bytes += backlog.bytes;
            sum.delivered = sum.delivered.min(backlog.delivered);
            sum.is_resending |= backlog.is_resending;
        }
        sum
    }

    pub fn lag(&self, view: &View, peer: &Peer) -> Duration {
        self.clock.unchecked().since(self.backlog(view, peer).delivered.max(peer.since))
    }

    /// The latest word on a link, from whichever member watches it.
    pub fn link_report(&self, view: &View, peer: &Peer) -> LinkReport {
        let watchers = view.topology.with_role(Role::Repl);
        let reports =
            watchers.filter_map(|name| self.contact(name).current()?.links.get(&peer.id).cloned());
        reports.max_by_key(|report| report.checked_at).unwrap_or_default()
    }

    pub fn peer_blockers(&self, view: &View, peer: &Peer) -> Vec<Blocker> {
        [self.link_blockers(view, peer), self.link_report(view, peer).at_peer].concat()
    }

    pub fn is_reaping_blocked(&self, view: &View) -> bool {
        let of_peers = |peer| !self.peer_blockers(view, peer).is_empty();
        !self.reap_blockers(view).is_empty() || view.topology.peers.values().any(of_peers)
    }

    /// Only this side's, so that two clusters do not echo each other's for ever.
    fn link_blockers(&self, view: &View, peer: &Peer) -> Vec<Blocker> {
        let (mut blockers, backlog, name) =
            (self.link_report(view, peer).blockers, self.backlog(view, peer), &peer.name);
        let mut add = |reason: &str, remedy: &str| {
            blockers.push(Blocker::new(name, backlog.delivered.max(peer.since), reason, remedy))
        };
        if !view.topology.with_role(Role::Repl).any(|member| self.is_serving(member)) {
            add("no member here has the repl role and is up", "start one");
        } else if peer.paused && (backlog.bytes > 0 || backlog.is_resending) {
            add(
                "sending to it is paused, so reaps and jobs wait",
                &format!("run `ebb peer resume {}`", last_argument(name)),
            );
        } else if self.lag(view, peer) > LAG_PATIENCE && self.store_blockers(view).is_empty() {
            // A store here that is away makes every peer lag, and is a blocker in its own name.
            add(
                "it has not got all the changes, so reaps and jobs wait",
                "wait; `ebb peer list` shows the backlog",
            );
        }
        blockers
    }

    /// The settled time of a type, with its peers as holders, as far as this node has heard.
    /// Holding it below what is undelivered keeps a reap's fence from refusing a slow link's copies.
    pub fn settled_with_peers(&self, view: &View, bucket_type: &str) -> Stamp {
        self.settled_among(
            view,
            view.topology.peers.values().filter(|peer| peer.shares(bucket_type)),
        )
    }

    /// The earliest settled time of any type.
    pub fn settled_everywhere(&self, view: &View) -> Stamp {
        self.settled_among(view, view.topology.peers.values())
    }

    fn settled_among<'a>(&self, view: &View, peers: impl Iterator<Item = &'a Peer>) -> Stamp {
        let settled =
            |peer| self.backlog(view, peer).delivered.min(self.link_report(view, peer).settled);
        let least = peers.map(settled).fold(view.times.settled, Stamp::min);
        crate::planted!("reap-without-evidence", let least = view.times.agreed);
        least
    }
}
