//! Peer clusters: the links to them, and when two may be linked.
//!
//! [`crate::cluster::links`] says which of them a change reaches.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::cluster::blocker::Blocker;
use crate::policy::bucket_type::BucketType;
use crate::policy::catalog::Catalog;
use crate::policy::feeds::PAGES_TYPE;
use crate::policy::filter::Filter;
use crate::policy::lifecycle::lifecycle;
use crate::policy::props::Props;
use crate::policy::scope::Scope;
use crate::records::address::DEFAULT_TYPE;
use crate::{Name, Result, Rules, Stamp, ensure};

pub type ClusterId = String;

/// The bucket types on a link. With none named, it is all of them, present and future.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Types(pub BTreeSet<String>);

impl Types {
    pub fn is_all(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has(&self, name: &str) -> bool {
        (self.is_all() || self.0.contains(name)) && name != PAGES_TYPE
    }

    pub fn includes(&self, other: &Self) -> bool {
        self.is_all() || (!other.is_all() && self.0.is_superset(&other.0))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peer {
    pub id: ClusterId,
    /// Its id, until it is added here under a name.
    pub name: Name,
    pub addresses: Vec<String>,
    pub sends: Option<Types>,
    pub receives: Option<Types>,
    pub paused: bool,
    /// When `sends` last changed, after which everything is sent afresh.
    pub since: Stamp,
}

impl Peer {
    pub fn sends(&self, bucket_type: &str) -> bool {
        self.sends.as_ref().is_some_and(|types| types.has(bucket_type))
    }

    pub fn receives(&self, bucket_type: &str) -> bool {
        self.receives.as_ref().is_some_and(|types| types.has(bucket_type))
    }

    pub fn shares(&self, bucket_type: &str) -> bool {
        self.sends(bucket_type) || self.receives(bucket_type)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum PeerChange {
    Send { id: ClusterId, name: Name, addresses: Vec<String>, types: Types, at: Stamp },
    Receive { id: ClusterId, addresses: Vec<String>, types: Types, at: Stamp },
    Pause { id: ClusterId, paused: bool },
    Remove(BTreeSet<ClusterId>),
    Learn(Links),
    Adopt { name: String, theirs: Box<BucketType>, at: Stamp },
    Follow { name: String, theirs: Box<BucketType>, at: Stamp },
}

/// A link as the member that watches it last saw it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LinkReport {
    pub checked_at: Stamp,
    pub up: bool,
    /// The earlier of the peer's settled and delivered times.
    pub settled: Stamp,
    /// The shared types whose rules have differed for a while.
    pub differing: BTreeSet<String>,
    /// What is wrong with the link.
    pub blockers: Vec<Blocker>,
    /// What the peer says is wrong on its side.
    pub at_peer: Vec<Blocker>,
}

/// How far one store's changes have got towards one peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Backlog {
    pub bytes: u64,
    pub delivered: Stamp,
    pub is_resending: bool,
}

/// The later life would replace the earlier, with all that is stored in it.
fn check_same_life(name: &str, ours: &BucketType, theirs: &BucketType) -> Result<()> {
    ensure!(
        ours.record.life == theirs.record.life,
        PeerConflict,
        "a type named {name} has been deleted in one of the two clusters, and not alike in the \
         other; leave it out of bucket_types"
    );
    Ok(())
}

/// Refuses to link two clusters that have set different rules for a type or bucket.
pub fn check_compatible(name: &str, ours: &BucketType, theirs: &BucketType) -> Result<()> {
    check_same_life(name, ours, theirs)?;
    let buckets: BTreeSet<_> = ours.special_buckets().chain(theirs.special_buckets()).collect();
    for bucket in std::iter::once(None).chain(buckets.into_iter().map(Some)) {
        let rules = |of: &BucketType| lifecycle(&Props::from(&of.rules(bucket).props));
        // Creating a type chooses its rules; nobody chose those of the default type.
        let chose = |of: &BucketType| {
            of.sets_lifecycle(bucket) || (bucket.is_none() && name != DEFAULT_TYPE)
        };
        ensure!(
            rules(ours) == rules(theirs) || !chose(ours) || !chose(theirs),
            PeerConflict,
            "the two clusters have different TTL, sibling or delete rules for {}; \
             make them the same, or leave the type out of bucket_types",
            Scope::new(name, bucket)
        );
    }
    Ok(())
}

/// The objects that going from one catalog to the next could hide or change the meaning of.
pub fn affected(before: &Catalog, after: &Catalog) -> Vec<Filter> {
    let filter = |(scope, old, new): (Scope, &Rules, &Rules)| {
        let new_cuts =
            new.expiry.all_cuts().filter(|cut| !old.expiry.all_cuts().any(|known| known == *cut));
        let under_cuts = new_cuts.map(|cut| cut.written_before.min(cut.modified_before)).max();
        let has_new_props =
            lifecycle(&Props::from(&old.props)) != lifecycle(&Props::from(&new.props));
        let modified_before = if has_new_props { None } else { Some(under_cuts?) };
        Some(Filter { modified_before, ..Filter::over(scope) })
    };
    before.differences(after).into_iter().filter_map(filter).collect()
}

/// The links that lead out of one cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outgoing {
    /// Of that cluster's view.
    pub version: u64,
    pub to: BTreeMap<ClusterId, (Name, Types)>,
    pub kin: BTreeSet<ClusterId>,
}

/// Clusters pass these on, so each learns of the links beyond its own peers.
pub type Links = BTreeMap<ClusterId, Outgoing>;

/// Refuses to have a type follow another cluster's, whose deletes would know nothing of its holds.
pub fn check_may_follow(name: &str, ours: &BucketType, theirs: &BucketType) -> Result<()> {
    if ours.is_followed() {
        return Ok(());
    }
    check_same_life(name, ours, theirs)?;
    ensure!(
        ours.record.holds.standing().next().is_none(),
        PeerConflict,
        "the receiving cluster has holds of its own in the type {name}; release them, link the \
         clusters the other way first, or leave the type out of bucket_types"
    );
    Ok(())
}
