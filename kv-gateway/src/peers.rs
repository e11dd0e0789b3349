//! The Peers service. A peer is checked in full before either cluster records anything.

use std::sync::Arc;

use kv_core::base::limits;
use kv_core::cluster::audit::Event;
use kv_core::cluster::links::Flow;
use kv_core::cluster::peer::{self, Peer, PeerChange, Types};
use kv_core::cluster::peer_calls::{Call, Standing};
use kv_core::control::Command;
use kv_core::policy::catalog::Catalog;
use kv_core::records::address::type_or_default;
use kv_core::scans::fold::Select;
use kv_core::{Result, Stamp, View, ensure};
use kv_replicas::HasReplicas;
use proto::internal::{FullSyncRequest, Synced};
use proto::page::{self, Tokens};
use proto::respond;
use proto::v1::{self, peers_server};
use tonic::Request;

use crate::{Gateway, Reply};

const ADDRESSES_MAX: usize = 64;

/// A cluster that one side has shut out must not get back in through the other.
fn check_nobody_removed(ours: &Standing, theirs: &Standing) -> Result<()> {
    for (remover, other) in [(ours, theirs), (theirs, ours)] {
        let mut connected = other.peers.iter().map(|peer| &peer.id).chain([&other.id]);
        if let Some(id) = connected.find(|id| remover.removed.contains(*id)) {
            return Err(kv_core::cluster::topology::removed(id));
        }
    }
    Ok(())
}

/// How a type will flow once this cluster sends it to the other.
fn flow_with_link(view: &View, theirs: &Standing, bucket_type: &str) -> Flow {
    let mut topology = (*view.topology).clone();
    topology.far_links.extend(view.topology.news_in(theirs.links.clone()));
    topology.removed_peers.extend(theirs.removed.iter().cloned());
    let mut flow = topology.flow(bucket_type);
    // It knows of a link to it before it has learnt the sender's own list.
    let senders = theirs.peers.iter().filter(|peer| peer.receives(bucket_type));
    for sender in senders.map(|peer| &*peer.id).chain([topology.own_id()]) {
        flow.add(sender, &theirs.id);
    }
    flow
}

impl Gateway {
    pub(crate) fn peer(&self, view: &View, peer: &Peer) -> v1::Peer {
        // Members differ in what they last heard from a store that is down, so none goes by that.
        let backlog = |name| {
            self.node.contact(name).current()?.store.as_ref()?.backlogs.get(&peer.id).copied()
        };
        let stores = view.topology.storage_nodes().filter(|_| peer.sends.is_some());
        let backlogs =
            Vec::from_iter(stores.map(|name| (self.node.is_storing(name), backlog(name))));
        let is_known = !backlogs.is_empty() && backlogs.iter().all(|(is_up, _)| *is_up);
        let current = || backlogs.iter().filter(|(is_up, _)| *is_up).map(|(_, backlog)| backlog);
        v1::Peer {
            label: view.topology.label_of(&peer.id),
            name: peer.name.to_string(),
            addresses: peer.addresses.clone(),
            bucket_types: peer.sends.iter().flat_map(|types| types.0.clone()).collect(),
            cluster_id: peer.id.clone(),
            sending: peer.sends.is_some(),
            receiving: peer.receives.is_some(),
            paused: peer.paused,
            up: self.node.link_report(view, peer).up,
            lag: is_known.then(|| proto::time::from_duration(self.node.lag(view, peer))),
            backlog_bytes: current().flatten().map(|backlog| backlog.bytes).sum(),
            resending: current().any(|backlog| backlog.is_none_or(|it| it.is_resending)),
            blockers: [self.node.store_blockers(view), self.node.peer_blockers(view, peer)]
                .into_iter()
                .flatten()
                .map(Into::into)
                .collect(),
        }
    }

    /// Refuses a link whose shared rules would hide or change objects on either side.
    async fn check_rules(
        &self,
        view: &View,
        peer: &Peer,
        standing: &Standing,
        types: &Types,
        now: Stamp,
    ) -> Result<()> {
        let theirs: Catalog =
            self.node.replicas().ask_peer(peer, &Call::Catalog, Vec::new()).await?;
        let (mut ours_after, mut theirs_after) = (Catalog::clone(&view.catalog), theirs.clone());
        for (name, own) in view.catalog.types().filter(|(name, _)| types.has(name)) {
            theirs
                .bucket_type(name)
                .map_or(Ok(()), |other| peer::check_compatible(name, own, other))?;
            let flow = flow_with_link(view, standing, name);
            flow.check_one_origin(&peer.id, name)?;
            if flow.leads(&peer.id, view.topology.own_id()) {
                theirs_after = theirs_after.adopted(name, own, now)?;
                ours_after = ours_after.adopted(name, theirs_after.bucket_type(name)?, now)?;
            } else {
                theirs
                    .bucket_type(name)
                    .map_or(Ok(()), |it| peer::check_may_follow(name, it, own))?;
                theirs_after = theirs_after.following(name, own, now)?;
            }
            let merged = theirs_after.bucket_type(name)?;
            let has_aae = standing.has_aae && view.topology.has_aae();
            ensure!(
                has_aae || !merged.needs_aae(),
                PeerConflict,
                "the type {name} has a sweeper_object_ttl, which needs AAE in both clusters"
            );
        }
        for (is_here, filters) in [
            (true, peer::affected(&view.catalog, &ours_after)),
            (false, peer::affected(&theirs, &theirs_after)),
        ] {
            for filter in filters {
                let (scope, side) =
                    (filter.scope.clone(), if is_here { "this cluster" } else { "the peer" });
                let count: u64 = match is_here {
                    true => self.node.replicas().count(filter, Select::Live).await?.0,
                    false => {
                        self.node
                            .replicas()
                            .ask_peer(peer, &Call::Count(filter.into()), Vec::new())
                            .await?
                    }
                };
                ensure!(
                    count == 0,
                    PeerConflict,
                    "{side} holds {count} objects in {scope} that the other's properties or drops would apply to; \
                     make the properties the same, remove the objects, or leave the type out of bucket_types"
                );
            }
        }
        Ok(())
    }

    async fn add(&self, request: v1::AddPeerRequest) -> Result<v1::Peer> {
        let (node, (view, now)) = (&self.node, self.node.serving()?);
        let v1::AddPeerRequest { name, addresses, bucket_types } = request;
        ensure!(!addresses.is_empty(), InvalidArgument, "give the peer's cluster addresses");
        limits::at_most("the number of addresses", addresses.len(), ADDRESSES_MAX)?;
        addresses.iter().try_for_each(|address| kv_rpc::endpoint(address).map(drop))?;
        let types =
            Types(bucket_types.iter().map(|name| type_or_default(name).to_owned()).collect());
        types.0.iter().try_for_each(|name| view.catalog.existing(name).map(drop))?;

        let stranger = Peer { addresses: addresses.clone(), ..Peer::default() };
        let (ours, theirs): (_, Standing) = (
            node.standing(&view),
            node.replicas().ask_peer(&stranger, &Call::Standing, Vec::new()).await?,
        );
        let peer = view.topology.sending_to(&theirs.id, &name, &addresses, &types, now)?;

        check_nobody_removed(&ours, &theirs)?;
        ours.check_no_kin_of(&theirs).and(theirs.check_no_kin_of(&ours))?;
        self.check_rules(&view, &peer, &theirs, &types, now).await?;

        // The peer learns of the link first, so that no reap there leaves this cluster out.
        let receive =
            Call::Receive { addresses: view.topology.addresses_for_peers(), types: types.clone() };
        node.replicas().ask_peer::<()>(&peer, &receive, Vec::new()).await?;
        self.tell_purges(&view, &peer, &types).await?;
        let (id, name) = (peer.id.clone(), peer.name.clone());
        self.change(PeerChange::Learn(theirs.links)).await?;
        self.change(PeerChange::Send { id, name, addresses, types: types.clone(), at: now })
            .await?;
        // From its rules the peer knows a type to be read-only, which it must be when this returns.
        let view = node.view();
        for (name, own) in view.catalog.types().filter(|(name, _)| types.has(name)) {
            let share = Call::Share { name: name.to_owned(), theirs: Box::new(own.clone()) };
            node.replicas().ask_peer::<()>(&peer, &share, Vec::new()).await?;
        }
        Ok(v1::Peer { up: true, ..self.peer(&view, view.topology.peer(&peer.id)?) })
    }

    /// Or an import or a restore there would send back what has been purged here.
    async fn tell_purges(&self, view: &View, peer: &Peer, types: &Types) -> Result<()> {
        let names = view.catalog.types().map(|(name, _)| name.to_owned());
        let names = names.filter(|name| types.has(name)).collect();
        let all = self.node.purges_from(0).await?;
        let told = Vec::from_iter(all.iter().filter_map(|it| it.within(&names)).map(Arc::new));
        let mut left = told.into_iter().peekable();
        while left.peek().is_some() {
            let (mut purges, mut weight) = (Vec::new(), 0);
            while let Some(purge) = left.next_if(|_| weight < limits::LISTED) {
                weight += purge.weight();
                purges.push(purge);
            }
            self.node
                .replicas()
                .ask_peer::<()>(peer, &Call::Remember { purges }, Vec::new())
                .await?;
        }
        Ok(())
    }

    async fn change(&self, change: PeerChange) -> Result<()> {
        self.administer(Command::ChangePeers(change)).await.map(drop)
    }

    async fn pause(&self, name: &str, paused: bool) -> Result<v1::Peer> {
        let id = self.node.serving()?.0.topology.peer_named(name)?.id.clone();
        self.change(PeerChange::Pause { id: id.clone(), paused }).await?;
        let view = self.node.view();
        Ok(self.peer(&view, view.topology.peer(&id)?))
    }

    async fn remove(&self, request: v1::RemovePeerRequest) -> Result<v1::RemovePeerResponse> {
        let view = self.node.serving()?.0;
        let (peer, name) = (view.topology.peer_named(&request.name)?, &request.name);
        let effect = match peer.sends {
            Some(_) => format!(
                "{name} gets no further changes, erases or purges, and keeps the data that it has"
            ),
            None => format!(
                "this cluster takes no further changes from {name}, and their types become writable here"
            ),
        };
        let consequence = format!(
            "{effect}. Reaping no longer waits for {name}, so this cluster and those that it sends to \
     refuse it for good: it can come back only as a new, empty cluster. Its own reaps and jobs \
     wait until it removes this cluster too"
        );
        let backlog_bytes = self.node.backlog(&view, peer).bytes;
        if !request.validate_only {
            self.change(PeerChange::Remove([peer.id.clone()].into())).await?;
        }
        Ok(v1::RemovePeerResponse { consequence, backlog_bytes })
    }

    fn peers(&self, request: &v1::ListPeersRequest) -> Result<v1::ListPeersResponse> {
        let (view, tokens) = (self.node.view(), Tokens::of(&"peers"));
        let after: Option<String> = tokens.read(&request.page_token)?;
        let later =
            view.topology.peers.values().filter(|peer| Some(&*peer.name) > after.as_deref());
        let mut peers: Vec<_> = later.map(|peer| self.peer(&view, peer)).collect();
        peers.sort_by(|a, b| a.name.cmp(&b.name));
        let size = page::size(request.page_size);
        let next_page_token =
            tokens.cut(&mut peers, size, prost::Message::encoded_len, |last| last.name.clone());
        Ok(v1::ListPeersResponse { peers, next_page_token })
    }

    async fn sync(&self, name: &str) -> Result<v1::FullSyncResponse> {
        let peer_id = self.node.serving()?.0.topology.peer_named(name)?.id.clone();
        let (actor, details) = (self.asked().by, [("peer".to_owned(), name.to_owned())]);
        let note = |outcome, counts| {
            let (actor, details) = (actor.clone(), details.clone().into());
            let event = Event::of_call("FullSync", outcome).unwrap_or_default();
            self.recorder.note(Event { actor, details, counts, ..event });
        };
        note("accepted", Default::default());
        let synced = self
            .node
            .replicas()
            .repl(|mut repl| async move { repl.full_sync(FullSyncRequest { peer_id }).await })
            .await
            .inspect_err(|_| note("failed", Default::default()))?;
        let Synced { differences, repaired } = synced;
        note("done", [("differences".into(), differences), ("repaired".into(), repaired)].into());
        Ok(v1::FullSyncResponse { differences, repaired })
    }
}

#[tonic::async_trait]
impl peers_server::Peers for Gateway {
    async fn add_peer(&self, request: Request<v1::AddPeerRequest>) -> Reply<v1::Peer> {
        respond(self.add(request.into_inner()).await)
    }

    async fn list_peers(
        &self,
        request: Request<v1::ListPeersRequest>,
    ) -> Reply<v1::ListPeersResponse> {
        respond(self.peers(request.get_ref()))
    }

    async fn pause_peer(&self, request: Request<v1::PausePeerRequest>) -> Reply<v1::Peer> {
        respond(self.pause(&request.get_ref().name, true).await)
    }

    async fn resume_peer(&self, request: Request<v1::ResumePeerRequest>) -> Reply<v1::Peer> {
        respond(self.pause(&request.get_ref().name, false).await)
    }

    async fn remove_peer(
        &self,
        request: Request<v1::RemovePeerRequest>,
    ) -> Reply<v1::RemovePeerResponse> {
        respond(self.remove(request.into_inner()).await)
    }

    async fn full_sync(
        &self,
        request: Request<v1::FullSyncRequest>,
    ) -> Reply<v1::FullSyncResponse> {
        respond(self.sync(&request.get_ref().name).await)
    }
}
