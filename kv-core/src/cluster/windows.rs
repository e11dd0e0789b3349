//! The changes that can still be undone, and which cluster decides each.
//!
//! Invariant: while the cluster that made a change can reach this one, only it decides. After that
//! any may make the change final, and one with no link may undo it.

use std::collections::BTreeMap;

use crate::base::limits;
use crate::cluster::job::JobId;
use crate::policy::catalog::{Catalog, Change, Edit};
use crate::policy::props::OFF;
use crate::policy::scope::Scope;
use crate::policy::window::Ticket;
use crate::{Result, Rules, Stamp, View, ensure};

impl Catalog {
    /// Each with what it was made to, and the first end of its windows.
    pub fn open_changes(&self) -> BTreeMap<(Ticket, Scope), Stamp> {
        let mut changes = BTreeMap::new();
        for (name, bucket_type) in self.types() {
            for (bucket, window) in bucket_type.windows(None) {
                let scope = Scope::new(name, bucket.filter(|_| !window.is_of_type));
                let until = changes.entry((window.ticket.clone(), scope)).or_insert(window.until);
                *until = window.until.min(*until);
            }
        }
        changes
    }

    /// The changes that hide something in a scope, each with the first end of its windows there.
    pub fn open_in(&self, scope: &Scope) -> BTreeMap<&Ticket, Stamp> {
        let of_type = self.types.get(&scope.bucket_type);
        let mut windows = of_type.map(|it| it.windows(scope.bucket.as_deref())).unwrap_or_default();
        windows.sort_by_key(|(_, window)| std::cmp::Reverse(window.until));
        windows.into_iter().map(|(_, window)| (&window.ticket, window.until)).collect()
    }
}

/// How far a change could be undone.
pub struct Prospect {
    pub undo_until: Option<Stamp>,
    /// Where it is final all the same.
    pub not_kept: Vec<Scope>,
}

impl View {
    pub fn prospect(&self, change: &Change, is_undoable: bool, now: Stamp) -> Result<Prospect> {
        let ticket = self.ticket(JobId::MAX);
        let next = self.catalog.changed_under(is_undoable.then_some(&ticket), change, now)?;
        let scope = Scope::new(&change.bucket_type, change.bucket.as_deref());
        let undo_until = next.open_in(&scope).get(&ticket).copied();
        let is_lost = |(_, old, new): &(Scope, &Rules, &Rules)| {
            let hides = change.edit == Edit::Drop || new.expiry.shorter_than(&old.expiry).is_some();
            hides && undo_until.is_some() && new.props.undo_window == OFF
        };
        let lost = self.catalog.differences(&next).into_iter().filter(is_lost);
        Ok(Prospect {
            undo_until,
            not_kept: lost.map(|(scope, ..)| scope).take(limits::WINDOWS).collect(),
        })
    }

    pub fn ticket(&self, job: JobId) -> Ticket {
        Ticket { origin: self.topology.own_id().to_owned(), job }
    }

    pub fn undo_until(&self, job: JobId, scope: &Scope) -> Option<Stamp> {
        self.catalog.open_in(scope).get(&self.ticket(job)).copied()
    }

    /// Whether this cluster may make a change final.
    pub fn decides(&self, ticket: &Ticket, scope: &Scope) -> bool {
        let own = self.topology.own_id();
        ticket.origin == own || !self.topology.flow(&scope.bucket_type).leads(&ticket.origin, own)
    }

    /// The change that a job made here or, failing that, in a cluster that has left this one to
    /// decide: a removed peer, or the one that this was restored from.
    pub fn open_change_of(&self, job: JobId) -> Option<(Ticket, Scope)> {
        let changes = self.catalog.open_changes().into_keys();
        let its =
            changes.filter(|(ticket, scope)| ticket.job == job && self.decides(ticket, scope));
        its.max_by_key(|(ticket, _)| ticket.origin == self.topology.own_id())
    }

    pub fn check_may_undo(&self, ticket: &Ticket, scope: &Scope) -> Result<()> {
        let (name, Ticket { origin, job }) = (&scope.bucket_type, ticket);
        ensure!(
            origin == self.topology.own_id()
                || !self.topology.peers.values().any(|peer| peer.shares(name)),
            NoUndo,
            "job {job} is of the cluster {origin}, which is gone, so a peer may make it final at \
             any time; remove the peers that share the type {name} first"
        );
        self.check_writable(name)
    }
}
