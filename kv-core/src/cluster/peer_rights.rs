//! What a peer cluster may ask of this one.
//!
//! A sender makes a link by itself, so the links alone would let a peer give itself any right. Its
//! [`Grant`] is this cluster's consent.
//!
//! Invariant: a peer changes a type only if it is granted that, and links carry the type from there
//! to here.

use crate::base::limits;
use crate::cluster::job::{JobSpec, Task};
use crate::cluster::peer::{Peer, Types};
use crate::cluster::peer_calls::{Call, Trees};
use crate::cluster::rewind::AHEAD_MAX;
use crate::cluster::topology::Topology;
use crate::policy::catalog::Catalog;
use crate::{Reason, Result, Stamp, View, ensure};

/// The types that a cluster may send here, directly or through others.
#[derive(Clone, Debug)]
pub struct Grant(pub Option<Types>);

impl Grant {
    /// For whoever could as well call as a member.
    pub fn everything() -> Self {
        Self(Some(Types::default()))
    }

    fn has(&self, bucket_type: &str) -> bool {
        self.0.as_ref().is_some_and(|types| types.has(bucket_type))
    }
}

/// The writes that calls between clusters carry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Carried {
    Merge,
    Check,
    Reap,
    Other,
}

pub struct Rights<'a> {
    topology: &'a Topology,
    catalog: &'a Catalog,
    id: &'a str,
    grant: Grant,
    now: Stamp,
}

impl<'a> Rights<'a> {
    pub fn of(id: &'a str, grant: Grant, view: &'a View, now: Stamp) -> Result<Self> {
        view.topology.check_not_removed(id)?;
        Ok(Self { topology: &view.topology, catalog: &view.catalog, id, grant, now })
    }

    pub fn check_call(&self, call: &Call) -> Result<()> {
        match call {
            Call::Standing => Ok(()),
            // Their answers, or the writes that they carry, are checked instead.
            Call::Catalog
            | Call::Job(_)
            | Call::Deliver { .. }
            | Call::Vouch
            | Call::Reap { .. } => Ok(()),
            // A sender counts before it makes its link.
            Call::Count(filter) => filter.bucket_types().try_for_each(|it| self.check_granted(it)),
            Call::Receive { types, .. } if types.is_all() => {
                let has_all = self.grant.0.as_ref().is_some_and(Types::is_all);
                has_all.then_some(()).ok_or_else(|| self.ungranted("all types"))
            }
            Call::Receive { types, .. } => types.0.iter().try_for_each(|it| self.check_granted(it)),
            Call::Share { name, .. } => self.check_sends(name),
            Call::Remember { purges } => purges.iter().try_for_each(|purge| {
                ensure!(
                    !purge.is_of_all_types && !purge.filter.left_by_holds,
                    PermissionDenied,
                    "that purge reaches beyond the link"
                );
                self.check_date(purge.start)?;
                purge.filter.bucket_types().try_for_each(|it| self.check_sends(it))
            }),
            Call::CommitFence { fence, answers, .. } => {
                let is_whole = answers.iter().all(|answer| answer.clock <= fence.clock);
                ensure!(is_whole, PermissionDenied, "the fence is earlier than its answers");
                self.check_date(fence.clock.max(fence.settled))
            }
            Call::StartJob(spec) => self.check_part(spec),
            Call::Hashes { trees, .. } | Call::Heads { trees, .. } => match trees {
                Trees::Range(scope) => self.check_sends(&scope.bucket_type),
                Trees::Cached => self.catalog.types().try_for_each(|(it, _)| self.check_sends(it)),
            },
        }
    }

    pub fn check_write(&self, call: &Call, write: Carried, bucket_type: &str) -> Result<()> {
        match (call, write) {
            (Call::Deliver { .. }, Carried::Merge) => self.check_sends(bucket_type),
            (Call::Vouch, Carried::Check) => self.check_shares(bucket_type),
            (Call::Vouch, Carried::Merge) | (Call::Reap { .. }, Carried::Reap) => {
                self.check_reaches(bucket_type)
            }
            _ => Err(Reason::PermissionDenied.because("that call carries no such write")),
        }
    }

    /// For a job that the peer starts, or asks about.
    pub fn check_part(&self, spec: &JobSpec) -> Result<()> {
        let travels =
            matches!(spec.task, Task::Erase { .. } | Task::Reap | Task::Apply { .. } | Task::Drop);
        ensure!(travels && spec.is_part, PermissionDenied, "that job is no part of a peer's");
        self.check_date(spec.start)?;
        limits::at_most("the number of found keys", spec.found.len(), limits::FOUND)?;
        let mut types = spec.filter.bucket_types().chain([&*spec.filter.scope.bucket_type]);
        types.try_for_each(|name| self.check_reaches(name))
    }

    /// Without the other types, whose holds may name people.
    pub fn catalog(&self) -> Catalog {
        let (mut catalog, peer) = (self.catalog.clone(), self.topology.peers.get(self.id));
        let is_sent = |name: &str| peer.is_some_and(|peer| peer.sends(name));
        catalog.types.retain(|name, _| self.grant.has(name) || is_sent(name));
        catalog.feeds.clear();
        catalog
    }

    fn ungranted(&self, what: &str) -> crate::Error {
        Reason::PermissionDenied.because(format!(
            "the cluster {} may not send {what} to {}; allow it there, in security.peers_file",
            self.id,
            self.topology.own_id()
        ))
    }

    fn check_granted(&self, bucket_type: &str) -> Result<()> {
        let what = || self.ungranted(&format!("the type {bucket_type:.255}"));
        self.grant.has(bucket_type).then_some(()).ok_or_else(what)
    }

    fn check_linked(&self, is_linked: bool, bucket_type: &str) -> Result<()> {
        ensure!(
            is_linked,
            PermissionDenied,
            "{} knows of no link that gives the cluster {:.64} this right to the type \
             {bucket_type:.255}",
            self.topology.own_id(),
            self.id
        );
        Ok(())
    }

    fn check_sends(&self, bucket_type: &str) -> Result<()> {
        self.check_granted(bucket_type)?;
        let peer = self.topology.peers.get(self.id);
        self.check_linked(peer.is_some_and(|peer| peer.receives(bucket_type)), bucket_type)
    }

    /// The last link must be in this cluster's own record; of the others it has only been told.
    fn check_reaches(&self, bucket_type: &str) -> Result<()> {
        self.check_granted(bucket_type)?;
        let flow = self.topology.flow(bucket_type);
        let passes_on = |peer: &Peer| peer.receives(bucket_type) && flow.leads(self.id, &peer.id);
        self.check_linked(self.topology.peers.values().any(passes_on), bucket_type)
    }

    /// To reap, a cluster asks all that it shares a type with whether its tombstones cover a value.
    fn check_shares(&self, bucket_type: &str) -> Result<()> {
        let flow = self.topology.flow(bucket_type);
        let shares = |peer: &Peer| peer.shares(bucket_type) && flow.connects(self.id, &peer.id);
        let is_shared = self.grant.has(bucket_type) || self.topology.peers.values().any(shares);
        self.check_linked(is_shared, bucket_type)
    }

    /// Every store's clock would follow it, whatever its type.
    pub fn check_date(&self, date: Stamp) -> Result<()> {
        ensure!(
            date.since(self.now) <= AHEAD_MAX,
            ClockSkew,
            "the cluster {:.64} has sent a date over a minute ahead; correct its clocks",
            self.id
        );
        Ok(())
    }
}
