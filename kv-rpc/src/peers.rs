//! Peer clusters as any service sees them. Every call goes through a member with the repl role.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use kv_core::peer::{Backlog, Call, Delivered, LinkReport, Peer, Standing};
use kv_core::report::Blocker;
use kv_core::view::Role;
use kv_core::{Address, Error, Name, Object, Reason, Result, Stamp, View, ensure, repair};
use proto::internal::repl_client::ReplClient;
use proto::internal::{Document, PeerRequest, PeerResponse, RelayRequest, Write};
use serde::de::DeserializeOwned;
use tonic::{Response, Status};

use crate::reconcile::{in_chunks, outlast_fence};
use crate::{Link, Node, unlimited};

/// The member that makes the call limits it; this only has to be longer.
const RELAY_LIMIT: Duration = Duration::from_secs(24 * 3600);
/// A peer that is less than this behind is simply busy.
const LAG_PATIENCE: Duration = Duration::from_secs(10);
const RESENDS: u32 = 7;
/// Heads are read for this many keys at a time.
const DELIVERY_KEYS: usize = 256;

/// Other clusters that this one is linked to, directly or through others.
pub type Group = Vec<(Peer, Standing)>;

impl Node {
    pub async fn repl<T, F>(&self, call: impl FnOnce(ReplClient<Link>) -> F) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let view = self.view();
        let serving = view.topology.with_role(Role::Repl).filter(|name| self.is_serving(name));
        let none = || Reason::NotReady.because("no member with the repl role is up; start one");
        let member = serving.max_by_key(|name| **name == self.name).ok_or_else(none)?;
        self.call(member, RELAY_LIMIT, |link| call(unlimited!(ReplClient::new(link)))).await
    }

    pub async fn call_peer(
        &self,
        peer: &Peer,
        call: &Call,
        writes: Vec<Write>,
    ) -> Result<PeerResponse> {
        let from = self.cluster_id().unwrap_or_default().to_owned();
        let request = Some(PeerRequest { from, call: Some(Document::of(call)), writes });
        let relayed = RelayRequest {
            cluster_id: peer.id.clone(),
            addresses: peer.addresses.clone(),
            request,
        };
        self.repl(|mut repl| async move { repl.relay(relayed).await }).await
    }

    pub async fn ask_peer<T: DeserializeOwned>(
        &self,
        peer: &Peer,
        call: &Call,
        writes: Vec<Write>,
    ) -> Result<T> {
        Document::field(&self.call_peer(peer, call, writes).await?.answer)
    }

    pub fn standing(&self, view: &View) -> Standing {
        let topology = &view.topology;
        let of_links = topology.peers.values().flat_map(|peer| self.link_blockers(view, peer));
        Standing {
            id: topology.cluster_id.clone().unwrap_or_default(),
            topology: topology.changed_at,
            peers: topology.peers.values().cloned().collect(),
            removed: topology.removed_peers.clone(),
            digests: view.catalog.digests(),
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

    /// Asks each cluster that such links lead to how it stands. A failure names the one that did
    /// not answer.
    pub async fn survey(
        &self,
        view: &View,
        is_linked: impl Fn(&Peer) -> bool,
    ) -> Result<Group, (Name, Error)> {
        let mut known: BTreeSet<_> =
            view.topology.cluster_id.iter().chain(&view.topology.removed_peers).cloned().collect();
        let (mut group, mut next) =
            (Group::new(), Vec::from_iter(view.topology.peers.values().cloned()));
        while !next.is_empty() {
            for peer in std::mem::take(&mut next) {
                if is_linked(&peer) && known.insert(peer.id.clone()) {
                    let standing: Standing = self
                        .ask_peer(&peer, &Call::Standing, Vec::new())
                        .await
                        .map_err(|error| (peer.name.clone(), error))?;
                    next.extend(standing.peers.iter().cloned());
                    group.push((peer, standing));
                }
            }
        }
        Ok(group)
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
                "resume it with ResumePeer or `ebb peer resume`",
            );
        } else if self.lag(view, peer) > LAG_PATIENCE && self.store_blockers(view).is_empty() {
            // A store here that is away makes every peer lag, and is a blocker in its own name.
            add(
                "it has not got all the changes, so reaps and jobs wait",
                "wait; ListPeers or `ebb peer list` shows the backlog",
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

    /// Offers copies to a peer, which takes those of the types whose rules it shares.
    pub async fn offer(&self, peer: &Peer, writes: Vec<Write>) -> Result<Delivered> {
        let (view, mut digests) = (self.view(), BTreeMap::new());
        for name in writes.iter().filter_map(|write| write.address.split('\0').next()) {
            if !digests.contains_key(name) {
                digests.insert(name.to_owned(), view.catalog.bucket_type(name)?.digest);
            }
        }
        self.ask_peer(peer, &Call::Deliver { digests }, writes).await
    }

    /// Sends a peer what the primaries hold of some keys, and returns how many changed there.
    pub async fn deliver(&self, peer: &Peer, addresses: &[Address]) -> Result<u64> {
        let (mut chunks, mut changed) = (Vec::new(), 0);
        for some in addresses.chunks(DELIVERY_KEYS) {
            let heads = self.copies(&self.serving()?.0, some, true).await?;
            chunks.extend(in_chunks(some.iter().zip(heads)));
        }
        for mut left in chunks {
            let mut attempt = 0;
            while !left.is_empty() {
                ensure!(
                    attempt < RESENDS,
                    StaleCopy,
                    "reaps kept overtaking copies on their way to {}",
                    peer.name
                );
                outlast_fence(attempt).await;
                let (view, mut sent, mut writes) = (self.serving()?.0, Vec::new(), Vec::new());
                for (address, copies) in left.iter().zip(self.copies(&view, &left, false).await?) {
                    ensure!(
                        !copies.is_empty(),
                        CoverageIncomplete,
                        "no replica of {address:?} can be read"
                    );
                    let (rules, agreed) = (view.catalog.rules_at(address)?, view.agreed());
                    let copy =
                        repair::target(copies.iter().map(|(_, copy)| copy), rules, agreed.time);
                    if copy.object != Object::default() && !rules.is_spent(&copy.object, agreed) {
                        sent.push(address);
                        writes.push(Write::merge(address, &copy));
                    }
                }
                let delivered = if writes.is_empty() {
                    Delivered::default()
                } else {
                    self.offer(peer, writes).await?
                };
                let differing = Vec::from_iter(delivered.differing).join(", ");
                ensure!(
                    differing.is_empty(),
                    PeerConflict,
                    "the rules for {differing} differ at {}; try again",
                    peer.name
                );
                changed += delivered.changed;
                left = delivered
                    .stale
                    .into_iter()
                    .filter_map(|at| sent.get(at).copied().cloned())
                    .collect();
                attempt += 1;
            }
        }
        Ok(changed)
    }
}
