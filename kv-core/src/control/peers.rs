//! The control plane's record of peer clusters.

use super::state::State;
use crate::base::limits;
use crate::cluster::peer::{ClusterId, Peer, PeerChange, Types};
use crate::cluster::topology::Topology;
use crate::policy::catalog::Catalog;
use crate::{Reason, Result, Stamp, ensure};

impl Topology {
    pub fn peer_named(&self, name: &str) -> Result<&Peer> {
        let unknown = || {
            Reason::UnknownPeer.because(format!(
                "there is no peer \"{name:.255}\"; ListPeers or `ebb peer list` shows the known ones"
            ))
        };
        let named = self.peers.values().find(|peer| *peer.name == *name);
        let mut labelled = self.peers.values().filter(|peer| self.label_of(&peer.id) == name);
        // A cluster that was replaced may have left its address to the next.
        named.or(labelled.next().filter(|_| labelled.next().is_none())).ok_or_else(unknown)
    }

    /// Where this cluster tells its peers to find it.
    pub fn addresses_for_peers(&self) -> Vec<String> {
        let members = self
            .members
            .values()
            .filter(|member| member.roles.contains(&crate::cluster::member::Role::Repl));
        members.map(|member| member.address.clone()).collect()
    }

    pub fn check_not_removed(&self, id: &str) -> Result<()> {
        if self.removed_peers.contains(id) {
            Err(crate::cluster::topology::removed(id))
        } else {
            Ok(())
        }
    }

    pub fn peer(&self, id: &str) -> Result<&Peer> {
        self.peers.get(id).ok_or_else(|| Reason::UnknownPeer.because("the peer has been removed"))
    }

    fn peer_or_new(&self, id: &ClusterId, since: Stamp) -> Result<Peer> {
        ensure!(
            self.cluster_id.as_ref() != Some(id),
            InvalidArgument,
            "that address is this cluster's own"
        );
        self.check_not_removed(id)?;
        let new = || Peer { id: id.clone(), name: id.as_str().into(), since, ..Peer::default() };
        limits::at_most(
            "the number of peers",
            self.peers.len() + usize::from(!self.peers.contains_key(id)),
            limits::PEERS,
        )?;
        Ok(self.peers.get(id).cloned().unwrap_or_else(new))
    }

    /// The record of a peer that this cluster is to send to.
    pub fn sending_to(
        &self,
        id: &ClusterId,
        name: &str,
        addresses: &[String],
        types: &Types,
        at: Stamp,
    ) -> Result<Peer> {
        limits::check_name("the peer's name", name)?;
        let peer = self.peer_or_new(id, at)?;
        let is_taken = self.members.contains_key(name)
            || self.peer_named(name).is_ok_and(|other| other.id != *id);
        ensure!(
            !is_taken,
            PeerExists,
            "a member or another peer is named {name}; choose another name"
        );
        if let Some(sent) = &peer.sends {
            ensure!(
                *peer.name == *name,
                PeerExists,
                "that cluster is a peer already, named {}",
                peer.name
            );
            // A type that left the link would keep data there that is later deleted here.
            ensure!(
                types.includes(sent),
                PeerExists,
                "{name} is a peer already; its types can be added to, not taken away"
            );
        }
        let since =
            if peer.sends.as_ref() == Some(types) { peer.since } else { at.max(peer.since.next()) };
        Ok(Peer {
            name: name.into(),
            addresses: addresses.to_vec(),
            sends: Some(types.clone()),
            since,
            ..peer
        })
    }
}

impl State {
    pub(super) fn change_peers(&mut self, change: PeerChange) -> Result<()> {
        let topology = &self.view.topology;
        let peer = match change {
            PeerChange::Send { id, name, addresses, types, at } => {
                topology.sending_to(&id, &name, &addresses, &types, at)?
            }
            PeerChange::Receive { id, addresses, types, at } => {
                let peer = topology.peer_or_new(&id, at)?;
                // Addresses that an operator gave are better than those that the peer advertises.
                let addresses =
                    if peer.sends.is_some() { peer.addresses.clone() } else { addresses };
                let wider = peer.receives.clone().filter(|known| known.includes(&types));
                Peer { receives: wider.or(Some(types)), addresses, ..peer }
            }
            PeerChange::Pause { id, paused } => Peer { paused, ..topology.peer(&id)?.clone() },
            PeerChange::Remove(mut ids) => {
                ids.retain(|id| {
                    topology.cluster_id.as_ref() != Some(id) && !topology.removed_peers.contains(id)
                });
                if !ids.is_empty() {
                    self.topology().peers.retain(|id, _| !ids.contains(id));
                    self.topology().removed_peers.extend(ids);
                }
                return Ok(());
            }
            PeerChange::Learn(links) => {
                let news = topology.news_in(links);
                if !news.is_empty() {
                    self.topology().far_links.extend(news);
                }
                return Ok(());
            }
            PeerChange::Adopt { name, theirs, at } => {
                let next = self.view.catalog.adopted(&name, &theirs, self.cut_time(at))?;
                return self.take_type(&name, next);
            }
            PeerChange::Follow { name, theirs, at } => {
                let next = self.view.catalog.following(&name, &theirs, self.cut_time(at))?;
                return self.take_type(&name, next);
            }
        };
        if topology.peers.get(&peer.id) != Some(&peer) {
            self.topology().peers.insert(peer.id.clone(), peer);
        }
        Ok(())
    }

    fn take_type(&mut self, name: &str, next: Catalog) -> Result<()> {
        if next.bucket_type(name)?.needs_aae() {
            self.view.topology.require_aae("a peer's sweeper_object_ttl")?;
        }
        if next != *self.view.catalog {
            *self.view.catalog.edit(self.view.version) = next;
        }
        Ok(())
    }
}
