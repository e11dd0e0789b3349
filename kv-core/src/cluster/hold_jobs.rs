//! The jobs that holds need. They follow from the catalog alone, so a hold that arrives from a peer
//! or in a backup gets its job like one that is placed here.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::View;
use crate::cluster::job::{Job, JobSpec, Task};
use crate::policy::filter::Filter;
use crate::policy::holds::{Hold, Phase};
use crate::records::encoding;
use crate::records::pins::HoldId;

impl Hold {
    /// The job that ends its phase, if that needs one.
    pub fn job(&self) -> Option<JobSpec> {
        let (task, reason) = match self.phase {
            Phase::Placing => (Task::Pin(self.id), self.reason.clone()),
            Phase::Pinned(_) => return None,
            Phase::Releasing => (Task::Unpin(self.id), String::new()),
        };
        let spec = JobSpec::new(task, Filter::clone(&self.filter), self.since);
        Some(JobSpec { hold: self.name.clone(), reason, ..spec })
    }
}

impl View {
    /// What the holds that are placed here have in their ids.
    pub fn hold_origin(&self) -> u64 {
        encoding::subject(&self.topology.own_id())
    }

    /// The id of the other cluster in which a hold was placed, if this one knows it.
    pub fn placer_of(&self, hold: HoldId) -> Option<&str> {
        let mut peers = self.topology.peers.keys();
        peers.find(|id| encoding::subject(&id.as_str()) == hold.origin).map(String::as_str)
    }

    /// The active job of a hold's latest phase.
    pub fn job_of(&self, hold: &Hold) -> Option<&Arc<Job>> {
        let is_its = |spec: &JobSpec| (spec.task.hold(), spec.start) == (Some(hold.id), hold.since);
        self.jobs.values().find(|job| is_its(&job.spec))
    }

    pub fn holds_without_a_job(&self) -> impl Iterator<Item = &Arc<Hold>> {
        let specs = self.jobs.values().map(|job| &job.spec);
        let active = BTreeSet::from_iter(specs.map(|spec| (spec.task.hold(), spec.start)));
        self.catalog.holds().filter(move |hold| {
            !matches!(hold.phase, Phase::Pinned(_))
                && !active.contains(&(Some(hold.id), hold.since))
        })
    }
}
