//! The control plane's state machine. Raft orders the commands; this decides what they do.
//! A command that fails changes nothing.

mod jobs;
mod members;
mod peers;
mod stores;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::jobs::Steer;
pub use self::members::voter_count;
pub use self::stores::{IfRestored, Opening, StoreVerdict, Tick};
use crate::backup::Manifest;
use crate::catalog::{Change, Edit};
use crate::filter::Scope;
use crate::job::{Job, JobId, JobSpec, JobState, Progress};
use crate::plan::Plan;
use crate::reap::{Answer, Fence};
use crate::ring::Ring;
use crate::view::{Member, Store, Topology};
use crate::{Name, Result, Stamp, View, ensure};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Founding {
    pub cluster_id: String,
    pub ring_size: u16,
    pub max_clock_offset: Duration,
    pub members: BTreeMap<Name, Member>,
    pub store_ids: BTreeMap<Name, u64>,
    /// The backup that the stores were made from.
    pub restored: Option<Box<Manifest>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CatalogChange {
    pub change: Change,
    /// A time that no correct clock had passed when the change was proposed.
    pub at: Stamp,
    /// The shorter TTLs whose effect the caller has confirmed.
    pub confirmed: Vec<(Scope, Duration)>,
    pub job: Option<JobSpec>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Command {
    Form(Founding),
    Register { name: Name, member: Member },
    Forget(Name),
    CommitPlan(Box<(Option<Plan>, JobSpec)>),
    AdvanceTransfer { topology: u64, answers: Vec<Answer> },
    Tick(Tick),
    Rewind(Stamp),
    OpenStore(Opening),
    StoreFilled { node: Name, epoch: u64 },
    CommitFence { topology: u64, fence: Fence, answers: Vec<Answer> },
    ChangeCatalog(Box<CatalogChange>),
    ChangePeers(crate::peer::PeerChange),
    StartJob(Box<JobSpec>),
    ClaimJob { id: JobId, lease: u64, holder: Name },
    SaveJob { id: JobId, lease: u64, state: JobState, progress: Box<Progress>, at: Stamp },
    SteerJob { id: JobId, steer: Steer, at: Stamp },
}

/// A command with a random id, which makes proposing it again harmless.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Proposal {
    pub id: u64,
    pub command: Command,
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

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State {
    pub view: View,
    ended_jobs: BTreeMap<JobId, Arc<Job>>,
    recent: VecDeque<(u64, Applied)>,
}

impl State {
    /// Far more proposals than fit in the few seconds for which one is retried.
    const RECENT_MAX: usize = 1024;

    /// Applies the entry at `version` of the Raft log.
    pub fn apply(&mut self, version: u64, proposal: Proposal) -> Result<Applied> {
        self.view.version = version;
        if let Some((_, applied)) = self.recent.iter().find(|(id, _)| *id == proposal.id) {
            return Ok(*applied);
        }
        let applied = self.execute(proposal.command)?;
        if self.recent.len() == Self::RECENT_MAX {
            self.recent.pop_front();
        }
        self.recent.push_back((proposal.id, applied));
        Ok(applied)
    }

    fn execute(&mut self, command: Command) -> Result<Applied> {
        let formed = self.view.topology.cluster_id.is_some();
        let is_forming = matches!(command, Command::Form(_));
        ensure!(formed || is_forming, NotReady, "the cluster has not formed yet");
        match command {
            Command::Form(_) if formed => {}
            Command::Form(founding) => self.form(founding)?,
            Command::Register { name, member } => self.register(name, member)?,
            Command::Forget(name) => self.forget(&name),
            Command::CommitPlan(commit) => {
                return self.commit_plan(commit.0, commit.1).map(Applied::Job);
            }
            Command::AdvanceTransfer { topology, answers } => {
                self.advance_transfer(topology, &answers)?
            }
            Command::Tick(tick) => self.tick(tick),
            Command::Rewind(to) => self.rewind(to)?,
            Command::OpenStore(opening) => return Ok(Applied::Store(self.open_store(opening))),
            Command::StoreFilled { node, epoch } => self.store_filled(&node, epoch)?,
            Command::CommitFence { topology, fence, answers } => {
                self.commit_fence(topology, fence, &answers)?;
            }
            Command::ChangeCatalog(change) => return self.change_catalog(*change),
            Command::ChangePeers(change) => self.change_peers(change)?,
            Command::StartJob(spec) => return self.start_job(*spec).map(Applied::Job),
            Command::ClaimJob { id, lease, holder } => self.claim_job(id, lease, holder)?,
            Command::SaveJob { id, lease, state, progress, at } => {
                self.save_job(id, lease, state, *progress, at)?;
            }
            Command::SteerJob { id, steer, at } => self.steer_job(id, steer, at)?,
        }
        Ok(Applied::Done)
    }

    fn topology(&mut self) -> &mut Topology {
        self.view.topology.edit(self.view.version)
    }

    fn form(&mut self, founding: Founding) -> Result<()> {
        let Founding { cluster_id, ring_size, max_clock_offset, members, store_ids, restored } =
            founding;
        Ring::check_size(ring_size)?;
        ensure!(!store_ids.is_empty(), InvalidArgument, "no initial member has the vnode role");
        let storing = members.iter().filter(|(name, _)| store_ids.contains_key(*name));
        let ring = match restored {
            None => {
                Ring::new(ring_size, storing.map(|(name, member)| (name, member.zone.as_str())))
            }
            Some(manifest) => {
                let mut nodes = manifest.ring.nodes().to_vec();
                nodes.sort();
                ensure!(
                    nodes.iter().eq(store_ids.keys()),
                    InvalidArgument,
                    "the backup's storage nodes are {}; give exactly those in --initial-members",
                    nodes.join(", ")
                );
                *self.view.catalog.edit(self.view.version) = manifest.catalog;
                manifest.ring
            }
        };
        let filled = |id| Store { id: Some(id), epoch: 0, unfilled_since: None };
        let stores = store_ids.into_iter().map(|(name, id)| (name, filled(id))).collect();
        *self.topology() = Topology {
            cluster_id: Some(cluster_id),
            max_clock_offset,
            members,
            ring,
            stores,
            ..Topology::default()
        };
        Ok(())
    }

    /// A cut must include whatever an earlier view allowed to be destroyed.
    fn cut_time(&self, proposed: Stamp) -> Stamp {
        proposed.max(self.view.times.agreed.next().next())
    }

    fn change_catalog(&mut self, request: CatalogChange) -> Result<Applied> {
        let CatalogChange { change, at, confirmed, job } = request;
        if let Some(id) = job.as_ref().map(|spec| self.repeated_job(spec)).transpose()?.flatten() {
            return Ok(Applied::Job(id));
        }
        let next = self.view.catalog.changed(&change, self.cut_time(at))?;
        if let Edit::Update { .. } = change.edit {
            let scope = Scope::new(&change.bucket_type, change.bucket.as_deref());
            let shortened = self.view.catalog.shortened(&next, &scope)?;
            ensure!(
                shortened.iter().all(|part| confirmed.contains(part)),
                Conflict,
                "the TTLs of {scope} changed while this change was checked; try again"
            );
        }
        let job = job.map(|spec| self.start_job(spec)).transpose()?;
        *self.view.catalog.edit(self.view.version) = next;
        Ok(job.map_or(Applied::Done, Applied::Job))
    }
}
