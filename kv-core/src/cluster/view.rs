//! The view: one version of the cluster's metadata, as every service sees it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::cluster::feeds::Standing;
use crate::cluster::job::{Job, JobId, Task};
use crate::cluster::old_copies::SharedReaps;
use crate::cluster::peer::ClusterId;
use crate::cluster::schedule::Schedule;
use crate::cluster::topology::Topology;
use crate::layout::ring::Ring;
use crate::policy::catalog::Catalog;
use crate::policy::erasure::Deadline;
use crate::policy::expiry::Agreed;
use crate::policy::feeds::FeedId;
use crate::policy::filter::Filter;
use crate::policy::journal::{Journal, Step};
use crate::replication::reap::{Fence, Marks};
use crate::{Address, Name, Result, Stamp};

/// The part of the view that moves every second.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Times {
    /// What a majority's clocks have passed. Data is destroyed by this time only.
    pub agreed: Stamp,
    /// No sibling written at or before this is waiting in a hint.
    pub settled: Stamp,
    pub fence: Fence,
    /// See [`crate::replication::spread`].
    #[serde(default)]
    pub spread: Fence,
    pub marks: BTreeMap<Name, Marks>,
    /// How far each Raft id is known to have applied the log.
    pub applied: BTreeMap<u64, u64>,
    pub voters: BTreeSet<Name>,
    /// The latest purge to have begun.
    #[serde(default)]
    pub last_purge: JobId,
    /// When the latest whole backup began; with a schedule, the latest in its repository.
    #[serde(default)]
    pub last_backup: Stamp,
    #[serde(default)]
    pub shared_reaps: BTreeMap<ClusterId, SharedReaps>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub feeds: BTreeMap<FeedId, Standing>,
    /// The catalogs of these versions differ only in their feeds and pages.
    #[serde(default)]
    pub feed_edits_from: u64,
    #[serde(default)]
    pub feed_edits_until: u64,
}

/// A part of the view that rarely changes, and is sent only when it has.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Section<T> {
    pub changed_at: u64,
    pub value: Arc<T>,
}

impl<T: Clone> Section<T> {
    pub(crate) fn edit(&mut self, version: u64) -> &mut T {
        self.changed_at = version;
        Arc::make_mut(&mut self.value)
    }

    fn since(&self, version: u64) -> Option<Self> {
        (self.changed_at > version).then(|| self.clone())
    }
}

impl<T> Deref for Section<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct View {
    /// The index of the last Raft entry in it.
    pub version: u64,
    pub topology: Section<Topology>,
    pub catalog: Section<Catalog>,
    #[serde(skip)]
    pub journal: Journal,
    /// The jobs that have not ended.
    pub jobs: Section<BTreeMap<JobId, Arc<Job>>>,
    /// No job has ended after this version, or been hashed since it ended.
    #[serde(default)]
    pub last_ending: Option<u64>,
    pub times: Times,
}

/// What turns any view from version `since` on into a later one.
#[derive(Clone, Debug)]
pub struct ViewUpdate {
    pub since: u64,
    pub version: u64,
    pub topology: Option<Section<Topology>>,
    pub catalog: Option<Section<Catalog>>,
    /// In place of the catalog.
    pub steps: Vec<Arc<Step>>,
    pub jobs: Option<JobsUpdate>,
    pub times: Times,
}

/// Jobs save their progress every second, so each is sent only when it has changed itself, and
/// its filter, which can be large, only to a view from before the job.
#[derive(Clone, Debug)]
pub struct JobsUpdate {
    pub changed_at: u64,
    pub changed: Vec<Arc<Job>>,
    /// Listed only if some job may have ended.
    pub unchanged: Vec<JobId>,
    pub last_ending: Option<u64>,
}

/// A filter changes only when it is hashed.
fn has_known_filter(job: &Job, since: u64) -> bool {
    job.id <= since && job.salt.is_none()
}

fn may_have_ended(last_ending: Option<u64>, since: u64) -> bool {
    last_ending.is_none_or(|version| version > since)
}

impl Section<BTreeMap<JobId, Arc<Job>>> {
    fn changes_since(&self, version: u64, last_ending: Option<u64>) -> Option<JobsUpdate> {
        (self.changed_at > version).then(|| {
            let is_known = |job: &Arc<Job>| job.changed_at.is_some_and(|at| at <= version);
            let (known, changed): (Vec<_>, _) = self.values().cloned().partition(is_known);
            let listed = known.iter().filter(|_| may_have_ended(last_ending, version));
            let unchanged = listed.map(|job| job.id).collect();
            let lighten = |job: Arc<Job>| match has_known_filter(&job, version) {
                true => Arc::new(job.with_filter(Filter::default())),
                false => job,
            };
            let changed = changed.into_iter().map(lighten).collect();
            JobsUpdate { changed_at: self.changed_at, changed, unchanged, last_ending }
        })
    }

    fn with(&self, since: u64, update: JobsUpdate) -> Option<Self> {
        let JobsUpdate { changed_at, changed, mut unchanged, last_ending } = update;
        if !may_have_ended(last_ending, since) {
            unchanged.extend(self.keys());
        }
        let complete = |job: Arc<Job>| match has_known_filter(&job, since) {
            true => Some(Arc::new(job.with_filter(self.get(&job.id)?.spec.filter.clone()))),
            false => Some(job),
        };
        let kept = unchanged.iter().map(|id| self.get(id).cloned());
        let jobs =
            kept.chain(changed.into_iter().map(complete)).map(|job| job.map(|job| (job.id, job)));
        Some(Self { changed_at, value: Arc::new(jobs.collect::<Option<_>>()?) })
    }
}

impl View {
    pub fn ring(&self) -> &Ring {
        &self.topology.ring
    }

    pub fn agreed(&self) -> Agreed {
        Agreed { time: self.times.agreed, spread: self.times.spread.settled }
    }

    pub fn primaries(&self, address: &Address) -> Result<&[Name]> {
        let n_val = self.catalog.bucket_type(address.bucket_type())?.n_val();
        Ok(self.ring().primaries(self.ring().partition(address), n_val))
    }

    /// The stores that take a key's writes: its primaries, and any that a transfer adds.
    pub fn holders(&self, address: &Address) -> Result<impl Iterator<Item = &Name> + use<'_>> {
        let n_val = self.catalog.bucket_type(address.bucket_type())?.n_val();
        Ok(self.topology.holders(self.ring().partition(address), n_val))
    }

    /// The first version with this view's rules and owners.
    pub fn rules_version(&self) -> u64 {
        self.catalog.changed_at.max(self.topology.layout)
    }

    /// The shortest that a member with a store asks for.
    pub fn deadline(&self) -> Option<Deadline> {
        let members = self.topology.members.values().filter(|member| member.has_state());
        members.filter_map(|member| member.erase_within).min().map(Deadline)
    }

    /// The job during which no fence is committed, if there is one.
    pub fn job_that_stops_reaping(&self) -> Option<&Arc<Job>> {
        self.jobs.values().find(|job| job.spec.task == Task::Transfer)
    }

    /// Of the members' schedules, the one that keeps backups longest.
    pub fn backup_schedule(&self) -> Option<&Schedule> {
        let schedules = self.topology.members.values().filter_map(|it| it.backups.as_ref());
        schedules.max_by_key(|schedule| schedule.keep)
    }

    pub fn reaps_shared_with(&self, cluster: &str) -> SharedReaps {
        self.times.shared_reaps.get(cluster).copied().unwrap_or_default()
    }

    pub fn check_tree(&self, n_val: u32) -> Result<()> {
        crate::ensure!(
            self.catalog.n_vals().contains(&n_val),
            InvalidArgument,
            "no bucket type has an n_val of {n_val}"
        );
        self.topology.require_aae("a cached tree")
    }

    pub fn update_since(&self, since: u64) -> Option<ViewUpdate> {
        // A view from before a recovery may have changes that this one never had.
        let since = if since < self.topology.recovery.version { 0 } else { since };
        let steps = self.journal.between(since, self.catalog.changed_at).unwrap_or_default();
        (self.version > since).then(|| ViewUpdate {
            since,
            version: self.version,
            topology: self.topology.since(since),
            catalog: self.catalog.since(since).filter(|_| steps.is_empty()),
            steps,
            jobs: self.jobs.changes_since(since, self.last_ending),
            times: self.times.clone(),
        })
    }

    /// The later view, unless the update is old news or starts beyond this one.
    pub fn updated(&self, update: ViewUpdate) -> Option<Self> {
        if !(update.since..update.version).contains(&self.version) {
            return None;
        }
        let mut catalog = update.catalog.unwrap_or_else(|| self.catalog.clone());
        let mut journal = self.journal.clone();
        for step in update.steps.into_iter().filter(|step| step.version > self.version) {
            let value =
                Arc::new(catalog.changed_under(step.ticket.as_ref(), &step.change, step.at).ok()?);
            catalog = Section { changed_at: step.version, value };
            journal.add(step);
        }
        Some(Self {
            version: update.version,
            topology: update.topology.unwrap_or_else(|| self.topology.clone()),
            catalog,
            journal,
            last_ending: update.jobs.as_ref().map_or(self.last_ending, |jobs| jobs.last_ending),
            jobs: update.jobs.map_or_else(
                || Some(self.jobs.clone()),
                |jobs| self.jobs.with(update.since, jobs),
            )?,
            times: update.times,
        })
    }
}
