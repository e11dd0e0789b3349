//! Calls to peer clusters. Each goes through a member with the repl role.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use kv_core::cluster::member::Role;
use kv_core::cluster::peer::Peer;
use kv_core::cluster::peer_calls::{Call, Delivered, Standing};
use kv_core::replication::repair;
use kv_core::{Address, Error, Name, Object, Reason, Result, View, ensure};
use proto::Wire;
use proto::internal::repl_client::ReplClient;
use proto::internal::{PeerRequest, PeerResponse, RelayRequest, Write};
use tonic::{Response, Status};

use crate::reconcile::{in_chunks, outlast_fence};
use crate::replicas::Replicas;
use kv_rpc::{Link, unlimited};

/// The member that makes the call limits it; this only has to be longer.
const RELAY_LIMIT: Duration = Duration::from_secs(24 * 3600);
const RESENDS: u32 = 7;
/// Heads are read for this many keys at a time.
const DELIVERY_KEYS: usize = 256;

/// Other clusters that this one is linked to, directly or through others.
pub type Group = Vec<(Peer, Standing)>;

impl Replicas<'_> {
    pub async fn repl<T, F>(self, call: impl FnOnce(ReplClient<Link>) -> F) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let view = self.node.view();
        let serving = view.topology.with_role(Role::Repl).filter(|name| self.node.is_serving(name));
        let none = || Reason::NotReady.because("no member with the repl role is up; start one");
        let member = serving.max_by_key(|name| **name == self.node.name).ok_or_else(none)?;
        self.node.call(member, RELAY_LIMIT, |link| call(unlimited!(ReplClient::new(link)))).await
    }

    pub async fn call_peer(
        self,
        peer: &Peer,
        call: &Call,
        writes: Vec<Write>,
    ) -> Result<PeerResponse> {
        let from = self.node.cluster_id().unwrap_or_default().to_owned();
        let request = Some(PeerRequest { from, call: call.to_wire(), writes, shared_reaps: None });
        let relayed = RelayRequest {
            cluster_id: peer.id.clone(),
            addresses: peer.addresses.clone(),
            request,
        };
        self.repl(|mut repl| async move { repl.relay(relayed).await }).await
    }

    pub async fn ask_peer<T: Wire<PeerResponse>>(
        self,
        peer: &Peer,
        call: &Call,
        writes: Vec<Write>,
    ) -> Result<T> {
        T::from_wire(self.call_peer(peer, call, writes).await?)
    }

    /// Asks each cluster that such links lead to how it stands. A failure names the one that did
    /// not answer.
    pub async fn survey(
        self,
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

    /// Offers copies to a peer, which takes those of the types whose rules it shares.
    pub async fn offer(self, peer: &Peer, writes: Vec<Write>) -> Result<Delivered> {
        let (view, mut digests) = (self.node.view(), BTreeMap::new());
        for name in writes.iter().filter_map(|write| write.address.split('\0').next()) {
            if !digests.contains_key(name) {
                digests.insert(name.to_owned(), view.catalog.bucket_type(name)?.digest());
            }
        }
        self.ask_peer(peer, &Call::Deliver { digests }, writes).await
    }

    /// Sends a peer what the primaries hold of some keys, and returns how many changed there.
    pub async fn deliver(self, peer: &Peer, addresses: &[Address]) -> Result<u64> {
        let (mut chunks, mut changed) = (Vec::new(), 0);
        for some in addresses.chunks(DELIVERY_KEYS) {
            let heads = self.copies(&self.node.serving()?.0, some, true).await?;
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
                let (view, mut sent, mut writes) = (self.node.serving()?.0, Vec::new(), Vec::new());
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
