//! Which way each type flows between clusters.
//!
//! A change reaches only the clusters that links lead to from where it was made. The clusters that
//! a type does not arrive at, or whose links lead back to all that it arrives from, are its
//! sources. Every other cluster follows their rules, and takes no write of its own.
//!
//! Invariant: a type's sources all reach each other, so there is one set of rules to follow.

use std::collections::{BTreeMap, BTreeSet};

use crate::cluster::peer::{ClusterId, Links, Outgoing, Peer};
use crate::cluster::topology::Topology;
use crate::{Name, Reason, Result, View, ensure};

/// The links that carry one type.
#[derive(Clone, Debug, Default)]
pub struct Flow(BTreeSet<(ClusterId, ClusterId)>);

impl Flow {
    pub fn of(links: &Links, bucket_type: &str) -> Self {
        let mut flow = Self::default();
        for (from, outgoing) in links {
            let carrying = outgoing.to.iter().filter(|(_, (_, types))| types.has(bucket_type));
            carrying.for_each(|(to, _)| flow.add(from, to));
        }
        flow
    }

    pub fn add(&mut self, from: &str, to: &str) {
        self.0.insert((from.to_owned(), to.to_owned()));
    }

    /// Each cluster that a walk from `start` comes to, with the links that it takes.
    fn walk<'a>(&'a self, start: &'a str, along: bool, against: bool) -> BTreeMap<&'a str, usize> {
        let mut found = BTreeMap::from([(start, 0)]);
        for steps in 1..=self.0.len() {
            for (from, to) in &self.0 {
                for (is_taken, near, far) in [(along, from, to), (against, to, from)] {
                    if is_taken && found.get(&**near) == Some(&(steps - 1)) {
                        found.entry(far).or_insert(steps);
                    }
                }
            }
        }
        found
    }

    pub fn leads(&self, from: &str, to: &str) -> bool {
        self.walk(from, true, false).contains_key(to)
    }

    /// By links of either direction.
    pub fn connects(&self, one: &str, other: &str) -> bool {
        self.walk(one, true, true).contains_key(other)
    }

    pub fn is_source(&self, id: &str) -> bool {
        self.walk(id, false, true).into_keys().all(|upstream| self.leads(id, upstream))
    }

    /// One source of each group that is connected to a cluster and reaches no other.
    pub fn origins<'a>(&'a self, id: &'a str) -> Vec<&'a str> {
        let mut origins: Vec<&str> = Vec::new();
        for source in self.walk(id, true, true).into_keys().filter(|id| self.is_source(id)) {
            if !origins.iter().any(|known| self.leads(known, source)) {
                origins.push(source);
            }
        }
        origins
    }

    /// The sender that a cluster which is no source takes its rules from: the nearest to a source.
    pub fn feed(&self, id: &str) -> Option<&str> {
        let distance = |sender: &&str| {
            let upstream = self.walk(sender, false, true).into_iter();
            upstream.filter(|(id, _)| self.is_source(id)).map(|(_, steps)| steps).min()
        };
        let senders = self.0.iter().filter(|(_, to)| to == id).map(|(from, _)| &**from);
        senders.min_by_key(distance).filter(|_| !self.is_source(id))
    }

    pub fn check_one_origin(&self, id: &str, bucket_type: &str) -> Result<()> {
        let origins = self.origins(id);
        ensure!(
            origins.len() == 1,
            PeerConflict,
            "the type {bucket_type} would come from the clusters {}, whose links do not lead to \
             each other, so a change at one would cost the other its data downstream; \
             link them first, or send different types",
            origins.join(" and ")
        );
        Ok(())
    }
}

impl Topology {
    pub fn own_id(&self) -> &str {
        self.cluster_id.as_deref().unwrap_or_default()
    }

    /// Every link that this cluster knows of.
    pub fn links(&self, version: u64) -> Links {
        let sent = |peer: &Peer| Some((peer.id.clone(), (peer.name.clone(), peer.sends.clone()?)));
        let mut links = self.far_links.clone();
        let to = self.peers.values().filter_map(sent).collect();
        links.insert(self.own_id().to_owned(), Outgoing { version, to, kin: self.kin.clone() });
        links
    }

    /// Those of a peer's links that this cluster has yet to record.
    pub fn news_in(&self, mut links: Links) -> Links {
        links.retain(|id, theirs| {
            let known = self.far_links.get(id);
            id != self.own_id()
                && known.is_none_or(|ours| ours.version < theirs.version && ours.to != theirs.to)
        });
        links
    }

    pub fn flow(&self, bucket_type: &str) -> Flow {
        let mut flow = Flow::of(&self.links(0), bucket_type);
        for peer in self.peers.values().filter(|peer| peer.receives(bucket_type)) {
            flow.add(&peer.id, self.own_id());
        }
        flow.0.retain(|(from, to)| ![from, to].iter().any(|id| self.removed_peers.contains(*id)));
        flow
    }

    /// A cluster's name here or, failing that, where it has one.
    pub fn name_of(&self, id: &str) -> Name {
        let here = self.peers.get(id).filter(|peer| peer.sends.is_some()).map(|peer| &peer.name);
        let elsewhere = || self.far_links.values().find_map(|links| Some(&links.to.get(id)?.0));
        here.or_else(elsewhere).cloned().unwrap_or_else(|| id.into())
    }

    /// For people: a cluster that has no name anywhere goes by an address.
    pub fn label_of(&self, id: &str) -> String {
        let (name, peer) = (self.name_of(id), self.peers.get(id));
        let address = peer.and_then(|peer| peer.addresses.first()).filter(|_| *name == *id);
        address.cloned().unwrap_or_else(|| name.to_string())
    }

    /// The other clusters that a change to a type reaches.
    pub fn reach(&self, bucket_type: &str) -> Vec<String> {
        let flow = self.flow(bucket_type);
        let reached = flow.walk(self.own_id(), true, false).into_keys();
        let others = reached.filter(|id| *id != self.own_id());
        let mut names: Vec<_> = others.map(|id| self.name_of(id).to_string()).collect();
        names.sort();
        names
    }
}

impl View {
    /// Refuses to change the data or the shared rules of a type that arrives only one way.
    pub fn check_writable(&self, bucket_type: &str) -> Result<()> {
        let topology = &self.topology;
        if topology.peers.is_empty() || !self.catalog.bucket_type(bucket_type)?.is_followed() {
            return Ok(());
        }
        let flow = topology.flow(bucket_type);
        let Some(feed) = flow.feed(topology.own_id()) else { return Ok(()) };
        let describe = |id: &str| match topology.peers.get(id) {
            Some(peer) => format!("{} at {}", peer.name, peer.addresses.join(",")),
            None => topology.name_of(id).to_string(),
        };
        let source = flow.origins(feed).into_iter().find(|origin| flow.leads(origin, feed));
        let source = source.filter(|_| !flow.is_source(feed)).unwrap_or(feed);
        Err(Reason::ReadOnlyType.because(format!(
            "the type {bucket_type} is read-only here, because it arrives one way from the \
             cluster {}; make the change there, add a link back, or remove the peer {}; \
             nothing was written",
            describe(source),
            topology.peer(feed).map_or(feed, |peer| &peer.name)
        )))
    }
}
