//! The view, and what members report.

use std::collections::BTreeMap;
use std::sync::Arc;

use kv_core::Name;
use kv_core::cluster::clock_guard::Verdict;
use kv_core::cluster::job::{Job, JobId};
use kv_core::cluster::member::{Member, Role};
use kv_core::cluster::old_copies::SharedReaps;
use kv_core::cluster::peer::{Backlog, LinkReport, Links, Outgoing, Peer, Types};
use kv_core::cluster::plan::Plan;
use kv_core::cluster::report::{Report, StoreReport, Vitals};
use kv_core::cluster::topology::{Phase, Recovery, Rewind, Store, Topology, Transfer};
use kv_core::cluster::view::{JobsUpdate, Section, Times, View, ViewUpdate};
use kv_core::layout::ring::Ring;
use kv_core::policy::catalog::Catalog;
use kv_core::replication::debt::{Debts, Slices};
use kv_core::replication::reap::{Answer, Fence, Marks};

use super::mirror::{enums, messages};

messages! {
    Fence => Fence { clock, settled }
    Answer => Answer { node, epoch, clock }
    Marks => Marks { durable, closed, shared }
    Slices => Slices { words } as [Self(words)]
    Debts => Debts { clock, owed }
    Vec<Name> => Names { names } as [names]
    Ring => Ring { preferences }
    Member => Member { address, zone, roles, version, raft_id, aae_of, protocol, audit_retention, erase_within, backups }
    Types => Types { names } as [Self(names)]
    Peer => Peer { id, name, addresses, sends, receives, paused, since }
    (Name, Types) => Target { name, types } as [(name, types)]
    Outgoing => Outgoing { version, to, kin }
    Links => Links { by_cluster } as [by_cluster]
    Store => Store { id, epoch, unfilled_since, is_orphan }
    Transfer => Transfer { job, phase, since, other, leaving, lasts_until }
    Recovery => Recovery { version, lost }
    Rewind => Rewind { version, to, catalog }
    Topology => Topology {
        cluster_id, max_clock_offset, members, ring, transfer, layout, stores, peers,
        removed_peers, far_links, rewind, recovery, kin,
    }
    SharedReaps => SharedReaps { joined, confirmed }
    Times => Times {
        agreed, settled, fence, spread, marks, applied, voters, last_purge, last_backup,
        shared_reaps, feeds, feed_edits_from, feed_edits_until,
    }
    Section<Topology> => TopologySection { changed_at, value }
    Section<Catalog> => CatalogSection { changed_at, value }
    Section<BTreeMap<JobId, Arc<Job>>> => JobsSection { changed_at, value }
    View => View { version, topology, catalog, journal, jobs, last_ending, times }
    JobsUpdate => JobsUpdate { changed_at, changed, unchanged, last_ending }
    ViewUpdate => ViewUpdate { since, version, topology, catalog, steps, jobs, times }
    Backlog => Backlog { bytes, delivered, is_resending }
    LinkReport => LinkReport { checked_at, up, settled, differing, blockers, at_peer }
    StoreReport => StoreReport {
        id, epoch, is_open, marks, hints, notes, rewind_version, types_with_tombstones, backlogs,
    }
    Vitals => Vitals { requests, p99_micros, removals, free_bytes }
    Report => Report {
        name, member, cluster_id, has_log, restored_from, applied, awaits_seat, joined,
        view_version, clock, clock_verdict, store, stalled, links, troubles, vitals,
    }
    Plan => Plan { base, ring, leaving, evicted }
}

enums! {
    Role { Gateway, Vnode, Aae, Sweeper, Control, Repl }
    Phase { Copy, Switch, Drain }
    Verdict { Unverified, Trusted, Skewed }
}
