//! Brings the control plane back from one member, after the others' disks have been lost.
//!
//! 1. The survivor, stopped, takes all of its log for committed, and makes itself the only voter.
//! 2. Its state gets a version that is later than any which the old quorum can reach, so its views
//!    replace theirs. The other control members' stores count as old copies.
//! 3. A member whose log is from before that version stops, and starts again without it.
//!
//! Invariant: once a member has seen a recovered view, it acts on nothing from the old quorum.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::state::State;
use crate::cluster::audit::Event;
use crate::cluster::job::Job;
use crate::cluster::member::Role;
use crate::cluster::topology::{Recovery, Store};
use crate::{Name, Result, Stamp, View, ensure};

impl View {
    /// Whether a Raft log of this length is the old quorum's.
    pub fn fences_log(&self, length: u64) -> bool {
        (1..=self.topology.recovery.version).contains(&length)
    }

    pub fn lost_in_a_recovery(&self, survivor: &Name) -> BTreeSet<Name> {
        self.topology.with_role(Role::Control).filter(|name| *name != survivor).cloned().collect()
    }

    /// The types of which some part is stored only on these nodes.
    pub fn types_lost_with(&self, nodes: &BTreeSet<Name>) -> Vec<&str> {
        let (ring, is_left) =
            (self.ring(), |it: &Name| self.topology.is_filled(it) && !nodes.contains(it));
        let is_whole =
            |n_val| ring.partitions().all(|it| ring.primaries(it, n_val).iter().any(is_left));
        let types = self.catalog.existing_types();
        types.filter(|(_, it)| !is_whole(it.n_val())).map(|(name, _)| name).collect()
    }
}

impl State {
    /// Steps 1 and 2. Gives the event for the audit trail.
    pub fn recover(&mut self, survivor: &Name, raft_id: u64, now: Stamp) -> Result<Event> {
        ensure!(
            self.view.topology.with_role(Role::Control).any(|name| name == survivor),
            InvalidArgument,
            "{survivor} has no control plane to recover: it is empty, or has never joined"
        );
        // No log grows by an entry each microsecond. Of two recoveries, the later therefore wins.
        let version = u64::try_from(now.0).unwrap_or(0).max(self.view.version + 1);
        let (lost, agreed) = (self.view.lost_in_a_recovery(survivor), self.view.times.agreed);
        self.view.version = version;
        let topology = self.topology();
        for (name, member) in &mut topology.members {
            member.raft_id = (name == survivor).then_some(raft_id);
        }
        for name in &lost {
            let since = Some(agreed).filter(|_| topology.is_storage_node(name));
            topology.stores.entry(name.clone()).and_modify(|store| {
                *store = Store {
                    id: None,
                    epoch: 0,
                    unfilled_since: store.unfilled_since.or(since),
                    ..*store
                };
            });
        }
        let details = [
            ("recovered_from".to_owned(), survivor.to_string()),
            ("lost".to_owned(), Vec::from_iter(lost.iter().cloned()).join(",")),
        ];
        (topology.layout, topology.recovery) = (version, Recovery { version, lost });
        self.mark_orphans();
        self.break_feeds();

        let View { catalog, journal, jobs, last_ending, times, .. } = &mut self.view;
        (catalog.changed_at, *journal, *last_ending) = (version, Default::default(), Some(version));
        for job in jobs.edit(version).values_mut() {
            *job = Arc::new(Job { changed_at: Some(version), ..Job::clone(job) });
        }
        (times.voters, times.applied) = ([survivor.clone()].into(), Default::default());
        let event = Event { at: now, details: details.into(), ..Event::new("cluster", "done") };
        Ok(self.trail.span.append(event))
    }
}
