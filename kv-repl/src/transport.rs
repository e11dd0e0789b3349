//! Connections to peer clusters.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use kv_cluster::Node;
use kv_core::cluster::peer_calls::Call;
use kv_core::{Reason, Result};
use kv_rpc::{Channel, Dialer, Link, unlimited};
use parking_lot::Mutex;
use proto::Wire;
use proto::internal::repl_client::ReplClient;
use proto::internal::{PeerRequest, PeerResponse, RelayRequest};

use crate::refusals::Refusals;

/// Addresses that were only ever tried, and are forgotten beyond this.
const CHANNELS_MAX: usize = 256;

/// Short calls have connections of their own, so that bulk data never makes a peer look dead.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Weight {
    Short,
    Bulk,
}

fn weigh(call: &Call) -> (Weight, Duration) {
    match call {
        Call::Standing => (Weight::Short, Duration::from_secs(5)),
        Call::Catalog
        | Call::Receive { .. }
        | Call::Share { .. }
        | Call::Remember { .. }
        | Call::CommitFence { .. }
        | Call::StartJob(_)
        | Call::Job(_) => (Weight::Short, Duration::from_secs(20)),
        Call::Deliver { .. } | Call::Vouch | Call::Reap { .. } => {
            (Weight::Bulk, Duration::from_secs(300))
        }
        Call::Count(_) | Call::Hashes { .. } | Call::Heads { .. } => {
            (Weight::Bulk, Duration::from_secs(6 * 3600))
        }
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Route {
    cluster_id: String,
    address: String,
    weight: Weight,
}

type Channels = HashMap<Route, Channel>;

pub struct Transport {
    node: Arc<Node>,
    channels: Mutex<(Dialer, Channels)>,
    /// For each cluster, the address that answered last.
    preferred: Mutex<HashMap<String, String>>,
    refusals: Refusals,
}

impl Transport {
    pub fn new(node: Arc<Node>) -> Self {
        Self {
            channels: Mutex::new((node.dialer(), Channels::new())),
            node,
            preferred: Mutex::default(),
            refusals: Refusals::default(),
        }
    }

    fn channel(&self, to: &Route) -> Result<Channel> {
        let ((made_by, channels), dialer) = (&mut *self.channels.lock(), self.node.dialer());
        if channels.len() >= CHANNELS_MAX || *made_by != dialer {
            (*made_by, *channels) = (dialer, Channels::new());
        }
        Ok(match channels.entry(to.clone()) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(slot) => {
                slot.insert(made_by.dial_peer(&to.address, &to.cluster_id)?).clone()
            }
        })
    }

    /// This member's view may be behind a reap, and so look like that of an old copy.
    pub async fn send(&self, mut relayed: RelayRequest) -> Result<PeerResponse> {
        loop {
            let shared = self.node.view().reaps_shared_with(&relayed.cluster_id);
            let marks = Some(shared).filter(|_| !relayed.cluster_id.is_empty()).to_wire();
            relayed.request.get_or_insert_default().shared_reaps = marks;
            match self.send_once(&relayed).await {
                Err(error)
                    if error.reason == Reason::OldCopy
                        && self
                            .node
                            .current_view()
                            .await?
                            .reaps_shared_with(&relayed.cluster_id)
                            != shared => {}
                outcome => return outcome,
            }
        }
    }

    /// Tries each address in turn. Every call between clusters is safe to repeat.
    async fn send_once(&self, relayed: &RelayRequest) -> Result<PeerResponse> {
        let (cluster_id, mut addresses) = (relayed.cluster_id.clone(), relayed.addresses.clone());
        let request = relayed.request.as_ref().ok_or_else(|| proto::unknown("relayed request"))?;
        let call = Call::from_wire(request.call.clone())?;
        let (weight, limit) = weigh(&call);
        // Whoever adds a peer gets the refusal.
        let is_of_an_operator =
            cluster_id.is_empty() || matches!(call, Call::Count(_) | Call::Receive { .. });
        let preferred = self.preferred.lock().get(&cluster_id).cloned();
        addresses.sort_by_key(|address| Some(address) != preferred.as_ref());
        let (mut causes, mut other_release) = (Vec::new(), None);
        for address in addresses {
            let route = Route { cluster_id: cluster_id.clone(), address: address.clone(), weight };
            let cause = match self.ask(route, request.clone(), limit).await {
                Ok(response) => {
                    self.preferred.lock().insert(cluster_id, address);
                    return Ok(response);
                }
                Err(error) => error,
            };
            use Reason::*;
            if cause.reason == PermissionDenied && !is_of_an_operator {
                self.refusals.note(&self.node, &cluster_id, &cause);
            }
            if cause.reason == OtherRelease {
                other_release = Some(cause.reason.because(format!("{address}: {cause}")));
            } else if !matches!(
                cause.reason,
                Unreachable | NoAnswer | NotReady | ClockSkew | WrongCluster
            ) {
                return Err(cause);
            }
            causes.push(format!("{address}: {cause}"));
        }
        // At first contact, an address that is no cluster port is the likelier cause.
        Err(other_release.filter(|_| !cluster_id.is_empty()).unwrap_or_else(|| {
            Reason::PeerUnreachable
                .because(format!("no address of the peer can answer ({})", causes.join("; ")))
        }))
    }

    async fn ask(&self, to: Route, request: PeerRequest, limit: Duration) -> Result<PeerResponse> {
        let channel = self.channel(&to)?;
        let mut client = unlimited!(ReplClient::new(Link::to_cluster(channel, &to.cluster_id)));
        let error = match tokio::time::timeout(limit, client.ask(request)).await {
            Ok(Ok(response)) => return Ok(response.into_inner()),
            Ok(Err(status)) => match kv_rpc::protocol::error_of(&status) {
                error
                    if error.reason == Reason::NotReady
                        && status.code() == tonic::Code::Unimplemented =>
                {
                    Reason::Unreachable
                        .because("it is not the cluster port of a member with the repl role")
                }
                error => error,
            },
            Err(_) => Reason::NoAnswer.because("it did not answer in time"),
        };
        if error.reason == Reason::NoAnswer {
            self.channels.lock().1.remove(&to);
        }
        Err(error)
    }
}
