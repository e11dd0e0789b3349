//! Carries a job to every cluster that its types' links lead to.
//!
//! 1. Wait until all of them have the same rules for the type.
//! 2. For an erase or a hold, wait until every write from before the job has reached wherever it is going.
//! 3. Have each cluster run the same job on its own data, and wait for it. The parts of a purge
//!    take turns, upstream first, since a reap stores tombstones downstream.
//!
//! Invariant: when the parts are done, no cluster holds or will be sent what the job removes.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use kv_core::cluster::blocker::Blocker;
use kv_core::cluster::job::{Job, JobId, JobState, Task};
use kv_core::cluster::peer::{ClusterId, Peer};
use kv_core::cluster::peer_calls::{Call, reached};
use kv_core::{Error, Name, Reason, Result, Stamp};
use kv_replicas::HasReplicas;
use kv_replicas::peers::Group;
use tokio::time::Instant;

use crate::run::{Run, wait_longer};

impl Run {
    fn sends_to(&self, peer: &Peer) -> bool {
        self.spec.filter.bucket_types().any(|name| peer.sends(name))
    }

    pub fn has_peers(&self) -> bool {
        !self.spec.is_part && self.node.view().topology.peers.values().any(|it| self.sends_to(it))
    }

    /// The job's types that travel from here to each cluster.
    fn types_by_cluster(&self, group: &Group) -> BTreeMap<ClusterId, BTreeSet<String>> {
        let (view, mut types) = (self.node.view(), BTreeMap::<_, BTreeSet<_>>::new());
        for name in self.spec.filter.bucket_types() {
            for id in reached(view.topology.peers.values(), group, name) {
                types.entry(id.clone()).or_default().insert(name.to_owned());
            }
        }
        types
    }

    /// What the links of the job's types are known to wait for.
    pub fn peer_blockers(&self) -> Vec<Blocker> {
        let view = self.node.view();
        let shares = |peer: &&Peer| self.spec.filter.bucket_types().any(|name| peer.shares(name));
        let peers = view.topology.peers.values().filter(shares);
        peers.flat_map(|peer| self.node.peer_blockers(&view, peer)).collect()
    }

    /// Polls those clusters until `is_ready`, blocked meanwhile by whatever is known.
    pub async fn await_group(&self, mut is_ready: impl FnMut(&Group) -> bool) -> Group {
        let began = Instant::now();
        loop {
            let view = self.node.view();
            let mut blockers = self.peer_blockers();
            match self.node.replicas().survey(&view, |peer| self.sends_to(peer)).await {
                Ok(group) if is_ready(&group) => {
                    self.block(Vec::new());
                    return group;
                }
                Ok(group) => {
                    blockers.extend(self.node.reap_blockers(&view));
                    let further = group
                        .into_iter()
                        .filter(|(peer, _)| !view.topology.peers.contains_key(&peer.id));
                    for (peer, standing) in further {
                        blockers.extend(
                            standing
                                .blockers
                                .into_iter()
                                .map(|blocker| blocker.at_peer(&peer.name)),
                        );
                    }
                }
                Err((name, error)) if blockers.is_empty() => {
                    blockers.push(self.failure_blocker(&name, &error))
                }
                Err(_) => {}
            }
            self.block(blockers);
            wait_longer(began).await;
        }
    }

    /// Step 1.
    pub async fn await_same_rules(&self) -> Group {
        let same_rules = |group: &Group| {
            let (digests, types) =
                (self.node.view().catalog.digests(), self.types_by_cluster(group));
            group.iter().all(|(peer, theirs)| {
                let mut types = types.get(&peer.id).into_iter().flatten();
                types.all(|name| theirs.digests.get(name) == digests.get(name))
            })
        };
        self.await_group(same_rules).await
    }

    /// Steps 1 and 2.
    pub async fn align_peers(&self) {
        let (node, hops) = (&self.node, self.await_same_rules().await.len());
        if !matches!(self.spec.task, Task::Erase { .. } | Task::Pin(_)) {
            return;
        }
        let ours = || node.standing(&node.view());
        let least = |group: &Group, time: fn(&kv_core::cluster::peer_calls::Standing) -> Stamp| {
            group.iter().map(|(_, theirs)| time(theirs)).fold(time(&ours()), Stamp::min)
        };
        self.await_group(|group| least(group, |standing| standing.settled) > self.spec.start).await;
        for _ in 0..hops {
            let now = self.time_ahead_of_all().await;
            self.await_group(|group| least(group, |standing| standing.delivered) > now).await;
        }
    }

    /// Step 3.
    pub async fn run_parts(&self) -> Result<()> {
        let began = Instant::now();
        loop {
            let (mut blockers, mut is_done) = (Vec::new(), true);
            let group = self.await_group(|_| true).await;
            let (mut types, mut peers) = (self.types_by_cluster(&group), Vec::from_iter(&group));
            peers.sort_by_cached_key(|(peer, theirs)| {
                let beyond =
                    |name| reached([peer].into_iter().chain(&theirs.peers), &group, name).len();
                Reverse(self.spec.filter.bucket_types().map(beyond).sum::<usize>())
            });
            for (peer, _) in peers {
                let Some(types) = types.remove(&peer.id) else { continue };
                if self.spec.task.is_purge() && !is_done {
                    break;
                }
                let part = match self.part_at(peer, types).await {
                    Ok(part) => part,
                    Err(error) => {
                        blockers.push(self.failure_blocker(&peer.name, &error));
                        is_done = false;
                        continue;
                    }
                };
                let (name, id) = (&peer.name, part.id);
                let at_peer = |member: &Name| Name::from(format!("{name}/{member}"));
                self.progress
                    .lock()
                    .clean
                    .extend(part.progress.clean.iter().map(|(member, at)| (at_peer(member), *at)));
                blockers.extend(
                    part.progress.blockers.into_iter().map(|blocker| blocker.at_peer(name)),
                );
                is_done &= part.state == JobState::Done;
                match part.state {
                    JobState::Cancelled | JobState::Failed => return Err(ended_early(name, id)),
                    JobState::Paused => blockers.push(Blocker::new(
                        name,
                        part.updated_at,
                        "its part is paused",
                        format!("run `ebb job resume {id}` there"),
                    )),
                    _ => {}
                }
            }
            self.block(blockers);
            if is_done {
                return Ok(());
            }
            wait_longer(began).await;
        }
    }

    /// Starts the part, which its `request_id` makes harmless to repeat, and gives it as it stands.
    async fn part_at(&self, peer: &Peer, types: BTreeSet<String>) -> Result<Job> {
        let node = &self.node;
        let known = self.parts.lock().get(&peer.id).copied();
        let id = match known {
            Some(id) => id,
            None => {
                let mut spec = self.spec.part(self.id, node.cluster_id().unwrap_or_default());
                // Their tombstones are there before the part is.
                if let Some(job) = node.current_view().await?.jobs.get(&self.id) {
                    spec.found = job.spec.found.clone();
                }
                if spec.bucket_type().is_none() {
                    spec.filter = spec.filter.across(types);
                }
                node.replicas().ask_peer(peer, &Call::StartJob(Box::new(spec)), Vec::new()).await?
            }
        };
        let part: Option<Job> = node.replicas().ask_peer(peer, &Call::Job(id), Vec::new()).await?;
        match &part {
            Some(_) => self.parts.lock().insert(peer.id.clone(), id),
            None => self.parts.lock().remove(&peer.id),
        };
        part.ok_or_else(|| Job::unknown(id))
    }
}

fn ended_early(peer: &Name, id: JobId) -> Error {
    Reason::JobEnded.because(format!(
        "its part at {peer}, job {id} there, was cancelled or failed; start the job again"
    ))
}
