//! Jobs: long work that the control plane remembers, so that any sweeper can carry it on.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::cluster::audit::Texts;
use crate::cluster::blocker::Blocker;
use crate::cluster::place::{Place, WhichLedger};
use crate::policy::filter::Filter;
use crate::policy::props::Props;
use crate::policy::scope::Scope;
use crate::policy::window::Decision;
use crate::records::pins::HoldId;
use crate::scans::fold::Position;
use crate::{Address, Name, Object, Result, Rules, Stamp};

pub type JobId = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Task {
    Erase {
        purge: bool,
    },
    Reap,
    Repair,
    /// Sends a range to a peer.
    Replicate,
    /// Sees a change of properties through: every member has it, and what it expired is erased.
    Apply {
        sweep: bool,
    },
    /// Sees a drop through: every member has it.
    Drop,
    /// A scheduled erase of what has expired.
    SweepExpired,
    /// A scheduled reap of the tombstones that are old enough.
    SweepTombstones,
    /// Moves partitions to their new owners.
    Transfer,
    Backup,
    /// Removes the backups that began before its filter's `modified_before`.
    Prune,
    /// Brings what its filter matches back from a backup.
    Restore,
    /// Has every record pinned that a hold covers.
    Pin(HoldId),
    /// Takes a released hold's pins out, and with them what is overdue.
    Unpin(HoldId),
}

impl Task {
    /// Whether it is about the stores, not about a type.
    pub fn is_of_whole_cluster(self) -> bool {
        matches!(self, Self::Transfer | Self::Backup | Self::Prune)
    }

    pub fn hold(self) -> Option<HoldId> {
        if let Self::Pin(hold) | Self::Unpin(hold) = self { Some(hold) } else { None }
    }

    pub fn is_purge(self) -> bool {
        self == Self::Erase { purge: true }
    }

    /// A sweep does what it can and ends; the next one picks up what was out of reach.
    pub fn is_sweep(self) -> bool {
        matches!(self, Self::SweepExpired | Self::SweepTombstones)
    }

    pub fn does_the_work_of(self, sweep: Self) -> bool {
        sweep.is_sweep()
            && (self == sweep || (self, sweep) == (Self::Apply { sweep: true }, Self::SweepExpired))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum JobState {
    Running,
    Blocked,
    Paused,
    Done,
    Cancelled,
    Failed,
}

impl JobState {
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Done | Self::Cancelled | Self::Failed)
    }

    pub fn needs_sweeper(self) -> bool {
        matches!(self, Self::Running | Self::Blocked)
    }
}

/// The keys that a purge has [found](super::found), by their digests: when the latest value that it
/// took of each was first written. A later one was not seen, and may be somebody else's.
pub type Found = BTreeMap<String, Stamp>;

/// What was asked for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobSpec {
    pub task: Task,
    pub filter: Filter,
    /// The job touches nothing written after this.
    pub start: Stamp,
    /// Keys a second.
    pub rate_limit: Option<u32>,
    pub reason: String,
    pub request_id: Option<String>,
    /// A digest of the request, which a retry with the same `request_id` must match.
    pub fingerprint: u64,
    /// Where [`Task::Replicate`] sends to.
    pub peer: Option<crate::cluster::peer::ClusterId>,
    /// Whether it is this cluster's part of a peer's job, and so goes no further.
    pub is_part: bool,
    /// The backup that it writes or restores, or the repository that it prunes.
    pub directory: String,
    #[serde(default)]
    pub ledger: WhichLedger,
    /// What [`Task::Restore`] reads in the backup. Its filter has where that goes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from: Option<Scope>,
    /// The name of the caller's token.
    pub started_by: String,
    /// The job of an earlier change, if this one sees its end through.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub decides: Option<(JobId, Decision)>,
    /// The name of the hold that it places or releases, or whose release it follows.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub hold: String,
    /// Grows while a purge runs, and goes with its names.
    #[serde(default, skip_serializing_if = "Found::is_empty")]
    pub found: Found,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub update: Option<Update>,
}

/// What the change did that a [`Task::Apply`] sees through.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Update {
    /// Only the properties that differ.
    pub before: Texts,
    pub after: Texts,
    /// The objects that it expired at once.
    pub expired: u64,
}

impl Update {
    pub fn between(old: &Rules, new: &Rules, expired: u64) -> Self {
        let [before, after] = [old, new].map(|rules| Props::from(&rules.props).texts());
        let unlike = |own: &Texts, other: &Texts| {
            own.clone().into_iter().filter(|(name, text)| other.get(name) != Some(text)).collect()
        };
        Self { before: unlike(&before, &after), after: unlike(&after, &before), expired }
    }
}

impl JobSpec {
    /// Whether a Touch would change what this job erases. Such a Touch is not made: the job goes by
    /// the dates that keys had when it began, and a sibling keeps only its latest.
    pub fn is_misled_by(
        &self,
        address: &Address,
        before: &Object,
        touched: &Object,
    ) -> Result<bool> {
        let filter = &self.filter;
        let is_in_range = |object: &Object| filter.times().contains(&object.fold_time());
        let is_about_it = matches!(self.task, Task::Erase { .. })
            && is_in_range(before) != is_in_range(touched)
            && filter.bucket_types().any(|name| name == address.bucket_type())
            && filter.scope.has(address.bucket())
            && filter.has_key(address.key())
            && filter.has_segment_of(address)
            && before.siblings.iter().any(|sibling| sibling.stamps.written_at <= self.start);
        Ok(is_about_it && filter.has_any_of(crate::records::content::carriers(before)?.keys()))
    }

    /// A peer's part of the job `id` of `cluster`. Its `request_id` makes it harmless to start again.
    pub fn part(&self, id: JobId, cluster: &str) -> Self {
        let request_id = Some(format!("job {id} of cluster {cluster}"));
        Self { request_id, is_part: true, ..self.clone() }
    }

    /// The job and the cluster that it is a part of.
    pub fn origin(&self) -> Option<(&str, &str)> {
        let request_id = self.request_id.as_ref().filter(|_| self.is_part)?;
        request_id.strip_prefix("job ")?.split_once(" of cluster ")
    }

    pub fn place(&self) -> Result<Place> {
        self.directory.parse()
    }

    /// That of a backup.
    pub fn ledger_place(&self) -> Result<Place> {
        match &self.ledger {
            WhichLedger::At(place) => Ok(place.clone()),
            WhichLedger::Own | WhichLedger::Without => Ok(self.place()?.parent()),
        }
    }

    /// The type that it is about, unless it is about the whole cluster.
    pub fn bucket_type(&self) -> Option<&str> {
        let is_of_one = !self.task.is_of_whole_cluster() && self.filter.types.is_empty();
        is_of_one.then_some(&self.filter.scope.bucket_type)
    }

    pub fn new(task: Task, filter: Filter, start: Stamp) -> Self {
        Self {
            task,
            filter,
            start,
            rate_limit: None,
            reason: String::new(),
            request_id: None,
            fingerprint: 0,
            peer: None,
            is_part: false,
            directory: String::new(),
            ledger: WhichLedger::Own,
            from: None,
            started_by: String::new(),
            decides: None,
            hold: String::new(),
            found: Found::new(),
            update: None,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub examined: u64,
    pub matched: u64,
    pub changed: u64,
    pub skipped: u64,
    #[serde(default)]
    pub held: u64,
    /// Keys that a restore has left out.
    #[serde(default)]
    pub purged: u64,
    #[serde(default)]
    pub bytes: u64,
    #[serde(default)]
    pub bytes_sent: u64,
}

impl std::ops::AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.examined += other.examined;
        self.matched += other.matched;
        self.changed += other.changed;
        self.skipped += other.skipped;
        self.held += other.held;
        self.purged += other.purged;
        self.bytes += other.bytes;
        self.bytes_sent += other.bytes_sent;
    }
}

/// A record's place in a backup.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spot {
    pub part: usize,
    pub span: usize,
    pub record: usize,
}

/// How far a round has come. A round reads each part of the scope from every primary: first
/// from each partition's first primary, then from its second, and so on.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    /// A digest of the ring, stores and parts that the round began with. If they change, so
    /// does the meaning of the fields below, and the round starts again.
    pub layout: u64,
    /// Whether the round has left something out, so that another must follow.
    pub partial: bool,
    pub part: usize,
    pub rank: usize,
    /// Where each node's scan goes on; `None` when it has finished.
    pub lanes: BTreeMap<Name, Option<Position>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub counts: Counts,
    pub cursor: Option<Cursor>,
    /// Where a restore goes on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spot: Option<Spot>,
    /// The rounds that have ended.
    pub rounds: u32,
    /// Whether a round has covered every primary.
    pub covered: bool,
    /// For a purge: when each member was found to have what it removed in no file.
    pub clean: BTreeMap<Name, Stamp>,
    /// For a purge: the matching objects that were written after it began, and so were left.
    #[serde(default)]
    pub written_since: u64,
    /// For a purge or a sweep: what it has removed in each of the first buckets that it came to.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub by_bucket: BTreeMap<String, u64>,
    /// For an erase: the first of the holds that it has passed over.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub holds: BTreeSet<String>,
    /// For a purge: its number in the ledgers.
    #[serde(default)]
    pub recorded_as: u64,
    /// For a purge: its filter has done its work, and only the control stores are left to scrub.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_sealed: bool,
    pub blockers: Vec<Blocker>,
    pub error: Option<String>,
}

impl Progress {
    const BUCKETS_MAX: usize = 100;
    const HOLDS_MAX: usize = 1000;

    pub fn note_holds(&mut self, names: impl IntoIterator<Item = String>) {
        self.holds.extend(names);
        while self.holds.len() > Self::HOLDS_MAX {
            self.holds.pop_last();
        }
    }

    pub fn count_in(&mut self, bucket: &str, keys: u64) {
        if self.by_bucket.len() < Self::BUCKETS_MAX || self.by_bucket.contains_key(bucket) {
            *self.by_bucket.entry(bucket.to_owned()).or_default() += keys;
        }
    }

    /// Takes in what was done with one page.
    pub fn add(&mut self, page: Self) {
        self.counts += page.counts;
        self.note_holds(page.holds);
        page.by_bucket.iter().for_each(|(bucket, keys)| self.count_in(bucket, *keys));
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    /// The version of the view that the job first appeared in.
    pub id: JobId,
    pub spec: JobSpec,
    pub state: JobState,
    pub updated_at: Stamp,
    pub holder: Option<Name>,
    /// Rises whenever the job changes hands; only the current lease may save progress.
    pub lease: u64,
    pub progress: Progress,
    /// The version of the view that it last changed in. Format 1 did not say.
    #[serde(default)]
    pub changed_at: Option<u64>,
    /// Set once its filter has been [hashed](Filter::hashed).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub salt: Option<String>,
}

impl Job {
    pub(crate) fn with_filter(&self, filter: Filter) -> Self {
        Self { spec: JobSpec { filter, ..self.spec.clone() }, ..self.clone() }
    }

    /// Whether a purge that was given these names must wait for it. One that runs hashes its own.
    pub fn keeps_any_of(&self, names: &BTreeSet<String>) -> bool {
        (!self.spec.task.is_purge() || self.state == JobState::Paused)
            && self.spec.filter.names().any(|name| names.contains(&name))
    }

    /// Whether a sweep would overlap this job. One that is blocked has done what it can.
    pub fn forestalls(&self, sweep: Task, scope: &Scope) -> bool {
        self.spec.task.does_the_work_of(sweep)
            && self.state != JobState::Blocked
            && self.spec.filter.scope.overlaps(scope)
    }
}

/// Which jobs to list, newest first.
#[derive(Clone, Debug, Default)]
pub struct JobQuery {
    pub id: Option<JobId>,
    pub request_id: Option<String>,
    pub before: Option<JobId>,
    pub active_only: bool,
    pub limit: usize,
}

/// The schedule of one kind of sweep over one scope.
#[derive(Clone, Debug)]
pub struct Sweep {
    pub task: Task,
    pub scope: Scope,
    pub sweeper: Name,
    pub period: std::time::Duration,
    pub last: Option<Stamp>,
    pub next: Stamp,
    /// What the last sweep found due, and how many entries it read to find out.
    pub backlog: u64,
    pub examined: u64,
    pub job: Option<JobId>,
    /// Whatever was due at this time has been removed.
    pub caught_up: Stamp,
}
