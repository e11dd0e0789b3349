//! What peer clusters ask of each other, and what they answer.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::Stamp;
use crate::cluster::blocker::Blocker;
use crate::cluster::job::{JobId, JobSpec};
use crate::cluster::peer::{ClusterId, Links, Peer, Types};
use crate::cluster::purges::Purge;
use crate::policy::bucket_type::BucketType;
use crate::policy::filter::Filter;
use crate::policy::scope::Scope;
use crate::records::pins::HoldId;
use crate::replication::reap::{Answer, Fence};

/// What a cluster tells its peers of itself.
#[derive(Clone, Debug)]
pub struct Standing {
    pub id: ClusterId,
    /// The version of its members, stores and peers.
    pub topology: u64,
    pub peers: Vec<Peer>,
    pub removed: BTreeSet<ClusterId>,
    pub digests: BTreeMap<String, u64>,
    /// The holds whose records it has yet to pin.
    pub placing: BTreeSet<HoldId>,
    /// When the first of the holds was placed that are not in force everywhere yet.
    pub pinning_since: Stamp,
    pub has_aae: bool,
    pub links: Links,
    pub settled: Stamp,
    pub shared: Stamp,
    /// Its peers have acknowledged every change from before this.
    pub delivered: Stamp,
    /// What holds its settled and delivered times back.
    pub blockers: Vec<Blocker>,
}

#[derive(Clone, Debug, Default)]
pub struct Delivered {
    pub changed: u64,
    /// The places of the copies that must be read again.
    pub stale: BTreeSet<usize>,
    /// The types that were left out, because the rules for them differ.
    pub differing: BTreeSet<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Vouched {
    pub answers: Vec<Answer>,
    /// The places of the tombstones that must stay, because a value that they cover does.
    pub contradicted: BTreeSet<usize>,
}

/// Which heads a full-sync compares.
#[derive(Clone, Debug)]
pub enum Trees {
    /// The cached trees of every `n_val` together.
    Cached,
    /// A tree that is built by a fold.
    Range(Scope),
}

/// A call from one cluster to another. Each says what it answers with.
#[derive(Clone, Debug)]
pub enum Call {
    /// [`Standing`].
    Standing,
    /// Its [`Catalog`].
    Catalog,
    /// The number of live objects.
    Count(Box<Filter>),
    /// The caller is about to send these types, or has new addresses; nothing.
    Receive { addresses: Vec<String>, types: Types },
    /// The caller's rules for a type that it sends; nothing.
    Share { name: String, theirs: Box<BucketType> },
    /// The purges from before the link, which imports and restores there are to respect; nothing.
    Remember { purges: Vec<Arc<Purge>> },
    /// Carries copies; [`Delivered`].
    Deliver { digests: BTreeMap<String, u64> },
    /// Step 2 of a reap. Carries tombstones to merge or, upstream, to check; [`Vouched`].
    Vouch,
    /// Step 3; nothing.
    CommitFence { topology: u64, fence: Fence, answers: Vec<Answer>, among: BTreeSet<ClusterId> },
    /// Step 4. Carries removals; nothing.
    Reap { fence: Fence, among: BTreeSet<ClusterId> },
    /// The job's id.
    StartJob(Box<JobSpec>),
    /// The job, if it is known.
    Job(JobId),
    /// Hashes.
    Hashes { trees: Trees, branches: Vec<u32>, segments: bool },
    /// Heads, and where they go on.
    Heads { trees: Trees, segments: Vec<u32>, from: Vec<u8>, limit: u32 },
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Synced {
    pub differences: u64,
    pub repaired: u64,
}

/// The clusters that a type travels to over these links, and on over theirs.
pub fn reached<'a>(
    links: impl IntoIterator<Item = &'a Peer>,
    group: &'a [(Peer, Standing)],
    bucket_type: &str,
) -> BTreeSet<&'a ClusterId> {
    let (mut reached, mut links) = (BTreeSet::new(), Vec::from_iter(links));
    while let Some(peer) = links.pop() {
        if peer.sends(bucket_type) && reached.insert(&peer.id) {
            let beyond = group.iter().filter(|(known, _)| known.id == peer.id);
            links.extend(beyond.flat_map(|(_, standing)| &standing.peers));
        }
    }
    reached
}
