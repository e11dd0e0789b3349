//! Plans for changing the members, and whether members may be stopped.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::base::quorum::Quorum;
use crate::cluster::member::Role;
use crate::cluster::topology::{Phase, Topology};
use crate::layout::placement;
use crate::layout::ring::Ring;
use crate::{Name, Result, View, ensure};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    /// The layout that it starts from.
    pub base: u64,
    pub ring: Ring,
    pub leaving: BTreeSet<Name>,
    pub evicted: BTreeSet<Name>,
}

/// With the members that run their AAE services.
fn with_companions(topology: &Topology, names: &BTreeSet<Name>) -> BTreeSet<Name> {
    names.iter().chain(names.iter().filter_map(|name| topology.aae_of(name))).cloned().collect()
}

impl Plan {
    /// Every storage node that has joined gets a share. Whoever is leaving already goes on leaving.
    pub fn new(view: &View, leave: &BTreeSet<Name>, evict: &BTreeSet<Name>) -> Result<Self> {
        let topology = &view.topology;
        leave.iter().chain(evict).try_for_each(|name| topology.member(name).map(drop))?;
        for name in leave {
            ensure!(!evict.contains(name), InvalidArgument, "{name} is in both leave and evict");
            let has_state = topology.member(name)?.has_state();
            ensure!(has_state, InvalidArgument, "{name} keeps no data; simply stop it");
        }
        let (evicted, mut leaving) =
            (with_companions(topology, evict), with_companions(topology, leave));
        leaving.extend(topology.transfer.iter().flat_map(|transfer| transfer.leaving.clone()));
        leaving.retain(|name| !evicted.contains(name));
        let stays = |name: &&Name| !leaving.contains(*name) && !evicted.contains(*name);
        let zoned = |name: &Name| Ok((name.clone(), topology.member(name)?.zone.clone()));
        let storing = topology.with_role(Role::Vnode).filter(|n| topology.stores.contains_key(*n));
        let nodes: BTreeMap<_, _> = storing.filter(stays).map(zoned).collect::<Result<_>>()?;
        ensure!(!nodes.is_empty(), InvalidArgument, "no storage node would be left");
        let has_control = topology.with_role(Role::Control).any(|name| stays(&name));
        ensure!(has_control, InvalidArgument, "no control member would be left");
        if view.catalog.types().any(|(_, bucket_type)| bucket_type.needs_aae()) {
            topology.require_aae_on(nodes.keys(), "sweeper_object_ttl")?;
        }
        let ring =
            placement::place(view.ring().size(), view.ring(), &nodes, &view.catalog.n_vals());
        Ok(Self { base: topology.layout, ring, leaving, evicted })
    }

    /// In place of the transfer that is under way, to keep the ring as it is. Nodes that were joining
    /// leave, since what they have been sent would miss its deletes.
    pub fn taking_back(view: &View) -> Result<Self> {
        let (topology, ring) = (&view.topology, view.ring().clone());
        ensure!(
            topology.transfer.as_ref().is_some_and(|transfer| transfer.phase == Phase::Copy),
            InvalidArgument,
            "the partitions have their new owners already; let the transfer end, and plan again"
        );
        ensure!(
            ring.nodes().iter().all(|name| topology.stores.contains_key(name)),
            InvalidArgument,
            "the transfer replaces a node that was evicted; commit another plan in its place"
        );
        let joining = topology.storage_nodes().filter(|name| !ring.contains(name));
        let leaving = with_companions(topology, &joining.cloned().collect());
        Ok(Self { base: topology.layout, ring, leaving, evicted: BTreeSet::new() })
    }

    pub fn changes_nothing(&self, topology: &Topology) -> bool {
        self.ring == topology.ring && self.leaving.is_empty() && self.evicted.is_empty()
    }

    /// How many replicas of partitions get a new owner.
    pub fn moves(&self, from: &Ring, n_val: u32) -> usize {
        let gained = |partition| {
            let owners = self.ring.primaries(partition, n_val).iter();
            owners.filter(|name| !from.is_primary(name, partition, n_val)).count()
        };
        from.partitions().map(gained).sum()
    }

    /// What an operator should know before committing it.
    pub fn warnings(&self, view: &View) -> Vec<String> {
        let (ring, nodes, mut warnings) = (view.ring(), self.ring.nodes().len(), Vec::new());
        for n_val in view.catalog.n_vals() {
            let is_lost =
                |&p: &u16| ring.primaries(p, n_val).iter().all(|n| self.evicted.contains(n));
            let lost = ring.partitions().filter(is_lost).count();
            if lost > 0 {
                warnings.push(format!(
                    "types with n_val {n_val} lose every replica of {lost} of the {} partitions",
                    ring.size()
                ));
            }
            if nodes < n_val as usize {
                warnings.push(format!(
                    "types with n_val {n_val} will have only {nodes} of their replicas"
                ));
            }
        }
        warnings
    }
}

/// Why stopping these members would cost a default quorum, given which others can do their part.
pub fn objections_to_stopping(
    view: &View,
    stopping: &BTreeSet<Name>,
    is_ready: impl Fn(&Name) -> bool,
    is_current: impl Fn(&Name) -> bool,
) -> Vec<String> {
    let remains = |name: &&Name| !stopping.contains(*name) && is_ready(name);
    let stores = |name: &&Name| remains(name) && is_current(name);
    let (voters, mut objections) = (&view.times.voters, Vec::new());
    let voting = voters.iter().filter(remains).count();
    if !voters.is_disjoint(stopping) && voting < Quorum::Majority.of(voters.len()) {
        objections.push(format!("{voting} of the {} control voters would be up", voters.len()));
    }
    for (ring, n_val) in view
        .topology
        .rings()
        .flat_map(|ring| view.catalog.n_vals().into_iter().map(move |n| (ring, n)))
    {
        let is_short = |&partition: &u16| {
            let owners = ring.primaries(partition, n_val);
            owners.iter().any(|name| stopping.contains(name))
                && owners.iter().filter(stores).count() < Quorum::Majority.of(owners.len())
        };
        let short = ring.partitions().filter(is_short).count();
        if short > 0 {
            objections.push(format!(
                "{short} partitions would lack a majority of current replicas at n_val {n_val}"
            ));
        }
    }
    objections
}

/// The first ring of a cluster, for nodes with their zones.
pub fn first_ring<'a>(size: u16, nodes: impl IntoIterator<Item = (&'a Name, &'a str)>) -> Ring {
    let nodes = nodes.into_iter().map(|(name, zone)| (name.clone(), zone.to_owned())).collect();
    let n_vals = crate::policy::catalog::Catalog::default().n_vals();
    placement::place(size, &Ring::default(), &nodes, &n_vals)
}
