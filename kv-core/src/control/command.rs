//! What can be asked of the control plane, and what it answers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::signing::SigningKey;
use crate::cluster::audit::{Event, Link};
use crate::cluster::backup::{Known, Seed};
use crate::cluster::feeds::Mark;
use crate::cluster::job::{Found, JobId, JobSpec, JobState, Progress};
use crate::cluster::member::Member;
use crate::cluster::peer::{ClusterId, PeerChange};
use crate::cluster::place::Place;
use crate::cluster::plan::Plan;
use crate::cluster::purges::Purge;
use crate::policy::catalog::{Change, Edit};
use crate::policy::feeds::{Feed, FeedId};
use crate::policy::scope::Scope;
use crate::replication::reap::{Answer, Fence, Marks};
use crate::{Name, Stamp};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Founding {
    pub cluster_id: String,
    pub ring_size: u16,
    pub max_clock_offset: Duration,
    pub members: BTreeMap<Name, Member>,
    pub store_ids: BTreeMap<Name, u64>,
    /// The backup that the stores were made from.
    pub restored: Option<Box<Seed>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CatalogChange {
    pub change: Change,
    /// A time that no correct clock had passed when the change was proposed.
    pub at: Stamp,
    /// The shorter TTLs whose effect the caller has confirmed.
    pub confirmed: Vec<(Scope, Duration)>,
    /// For a hold, only its reason and its caller count.
    pub job: Option<JobSpec>,
    /// The live objects that it drops or expires.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub counted: Option<Counted>,
    /// Whether it keeps what it hides for the buckets' `undo_window`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_undoable: bool,
}

impl CatalogChange {
    /// One that is final, and has no job.
    pub fn new(change: Change, at: Stamp) -> Self {
        Self { change, at, confirmed: Vec::new(), job: None, counted: None, is_undoable: false }
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Counted {
    pub objects: u64,
    /// Those that it passes over.
    #[serde(default)]
    pub held: u64,
    /// Otherwise there may be more.
    pub is_whole: bool,
}

/// What the leader has heard in the last second.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tick {
    pub agreed: Stamp,
    /// Each store's epoch and marks.
    pub marks: BTreeMap<Name, (u64, Marks)>,
    pub applied: BTreeMap<u64, u64>,
    pub voters: BTreeSet<Name>,
    #[serde(default)]
    pub spread: Fence,
    /// The last rewind that the leader knew of. Its times mean nothing after a later one.
    #[serde(default)]
    pub rewind_version: u64,
}

/// What to do with an old copy of a store when other primaries cannot replace all of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum IfRestored {
    #[default]
    Wait,
    /// Serve it, although it may bring deleted data back.
    Keep,
    /// Start empty, although some data has no other replica.
    Discard,
}

/// A store asks whether it may serve.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Opening {
    pub node: Name,
    pub id: u64,
    pub epoch: u64,
    /// Never set, in a store that has never served.
    pub durable: Stamp,
    pub if_restored: IfRestored,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StoreVerdict {
    Serve,
    /// It is an old copy: it must set its data aside and open again, empty.
    SetAside,
    /// It is an old copy of data that nobody else has: it must wait for the operator.
    Stranded,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Steer {
    Pause,
    Resume,
    Cancel,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum BackupChange {
    Begin {
        backup: Known,
        first_purge: u64,
    },
    /// By its id.
    Complete(String),
    Gone(BTreeSet<Place>),
    Forget {
        ledger: Place,
        reason: String,
    },
    /// Gives a purge its number, and keeps its hashes.
    Record {
        job: JobId,
        has_met_holds: bool,
    },
    Found {
        job: JobId,
        keys: Found,
    },
    /// A new peer's earlier purges.
    Remember {
        purges: Vec<Arc<Purge>>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum FeedChange {
    Create(Feed),
    Delete {
        feed: FeedId,
        at: Stamp,
    },
    Start(FeedId),
    /// A page that has been stored, and was dated after a time.
    Append {
        feed: FeedId,
        page: Mark,
        after: Stamp,
    },
    Ack {
        feed: FeedId,
        through: Mark,
        lineage: u64,
    },
    /// Drops what has been acknowledged, and the pages from before the horizon, up to `lapsed`.
    Trim {
        feed: FeedId,
        lapsed: Mark,
        horizon: Stamp,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Command {
    Form(Founding),
    Register {
        name: Name,
        member: Member,
    },
    Forget(Name),
    CommitPlan(Box<(Option<Plan>, JobSpec)>),
    AdvanceTransfer {
        topology: u64,
        answers: Vec<Answer>,
    },
    Tick(Tick),
    Rewind(Stamp),
    OpenStore(Opening),
    StoreFilled {
        node: Name,
        epoch: u64,
    },
    CommitFence {
        topology: u64,
        fence: Fence,
        answers: Vec<Answer>,
        /// The clusters that take part in the reap.
        #[serde(default)]
        among: BTreeSet<ClusterId>,
    },
    /// All of those have committed it.
    ConfirmFence {
        fence: Fence,
        among: BTreeSet<ClusterId>,
    },
    ChangeBackups(BackupChange),
    ChangeCatalog(Box<CatalogChange>),
    ChangeFeeds(FeedChange),
    ChangePeers(PeerChange),
    StartJob(Box<JobSpec>),
    ClaimJob {
        id: JobId,
        lease: u64,
        holder: Name,
    },
    SaveJob {
        id: JobId,
        lease: u64,
        state: JobState,
        progress: Box<Progress>,
        at: Stamp,
    },
    SteerJob {
        id: JobId,
        steer: Steer,
        at: Stamp,
    },
    AdoptKey(SigningKey),
    Record(Vec<Event>),
    TrimTrail(Link),
}

impl Command {
    /// Whether it can hold a user's key or term, in a filter or a cursor.
    pub fn may_name_keys(&self) -> bool {
        match self {
            Self::StartJob(_) | Self::SaveJob { .. } => true,
            Self::ChangeCatalog(request) => matches!(request.change.edit, Edit::Hold(_)),
            Self::ChangePeers(
                PeerChange::Adopt { theirs, .. } | PeerChange::Follow { theirs, .. },
            ) => !theirs.record.holds.is_unused(),
            _ => false,
        }
    }
}

/// Who wants a command, for the audit trail.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Asked {
    pub by: String,
    pub at: Stamp,
}

/// A command with a random id, which makes proposing it again harmless.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Proposal {
    pub id: u64,
    pub command: Command,
    /// Routine commands have none, and make no event.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub asked: Option<Asked>,
}

impl std::fmt::Display for Proposal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "proposal {:x}", self.id)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Applied {
    Done,
    Job(JobId),
    Store(StoreVerdict),
}
