//! The Cluster service. It answers from what this gateway has heard, with or without a quorum.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::future::join_all;
use kv_core::cluster::blocker::Blocker;
use kv_core::cluster::member::{Member, Role};
use kv_core::cluster::report::Report;
use kv_core::policy::rules::State;
use kv_core::{Name, Result, Stamp, View};
use kv_replicas::HasReplicas;
use proto::respond;
use proto::time::{from_signed_micros, timestamp};
use proto::v1::{self, ReplicaState, cluster_server};
use tonic::Request;

use crate::route::{Key, Target};
use crate::{Gateway, Reply};

/// The agreed time is normally a second or two behind.
pub const AGREED_LAG_MAX: Duration = Duration::from_secs(8);

impl Gateway {
    pub fn status(&self) -> v1::GetStatusResponse {
        let (view, now) = (self.node.view(), self.node.clock.unchecked());
        let members = view.topology.members.iter();
        v1::GetStatusResponse {
            members: members.map(|(name, member)| self.member(&view, name, member, now)).collect(),
            peers: view.topology.peers.values().map(|peer| self.peer(&view, peer)).collect(),
            feeds: view.catalog.feeds.values().map(|feed| v1::Feed::of(feed, &view)).collect(),
            settled_time: timestamp(self.node.settled_everywhere(&view)),
            blockers: self.blockers(&view).into_iter().map(Into::into).collect(),
            agreed_time: timestamp(view.times.agreed),
            cluster_id: view.topology.cluster_id.clone().unwrap_or_default(),
            ring_size: view.ring().size().into(),
        }
    }

    fn member(&self, view: &View, name: &Name, member: &Member, now: Stamp) -> v1::Member {
        let contact = self.node.contact(name);
        let store = contact.current().and_then(|report| report.store.as_ref());
        let offset = if *name == self.node.name {
            Some(0)
        } else {
            contact.reading(now).map(|reading| reading.offset)
        };
        let stores = member.roles.contains(&Role::Vnode);
        v1::Member {
            name: name.to_string(),
            up: contact.up,
            roles: member.roles.iter().map(|role| role.name().to_owned()).collect(),
            version: member.version.clone(),
            clock_offset: offset.map(from_signed_micros),
            address: member.address.clone(),
            zone: member.zone.clone(),
            ready: contact.current().is_some_and(Report::is_ready)
                && (!stores || view.topology.is_filled(name)),
            partitions: view.ring().owned_by(name, 1).len() as u32,
            protocol: member.protocol,
            leaving: view.topology.is_leaving(name),
            voter: view.times.voters.contains(name),
            owes: store
                .iter()
                .flat_map(|store| store.notes.keys())
                .map(ToString::to_string)
                .collect(),
            hints_for: store
                .iter()
                .flat_map(|store| store.hints.keys())
                .map(ToString::to_string)
                .collect(),
        }
    }

    fn quorum_blocker(&self, view: &View) -> Option<Blocker> {
        let (node, topology) = (&self.node, &view.topology);
        let mut controls = BTreeSet::from_iter(topology.with_role(Role::Control));
        controls.extend(node.sought_seeds().filter(|_| topology.members.is_empty()));
        let voters = &view.times.voters;
        controls.retain(|name| voters.is_empty() || voters.contains(*name));
        let has_its_log = |name: &&&Name| {
            let known = topology.members.get(**name).map(|member| member.raft_id);
            let is_it = |it: &Report| known.map_or(it.has_log, |id| id == it.member.raft_id);
            node.contact(name).current().is_some_and(is_it)
        };
        let survivors = Vec::from_iter(controls.iter().filter(has_its_log));
        let applied = |name: &Name| node.contact(name).current().map(|report| report.applied);
        let furthest = survivors.iter().min_by_key(|name| std::cmp::Reverse(applied(name)));
        let survivor = furthest.filter(|_| 2 * survivors.len() <= controls.len());
        // A survivor that has started alone has nobody to check its clock against.
        let now = node.clock.now().ok().or(survivor.map(|_| node.clock.unchecked()))?;
        let agreed = view.times.agreed.known().unwrap_or(node.contact(&node.name).since);
        let mut remedy = "bring a majority of the control members back".to_owned();
        remedy.extend(survivor.map(|name| {
            format!("; if their disks are lost, stop {name} and run `ebb cluster recover` on its data directory")
        }));
        let reason = "it sees no control quorum with good clocks, so nothing is removed and no setting can change";
        (now.since(agreed) > AGREED_LAG_MAX)
            .then(|| Blocker::new(&node.name, agreed, reason, remedy))
    }

    fn blockers(&self, view: &View) -> Vec<Blocker> {
        let (node, topology) = (&self.node, &view.topology);
        if let Some(waiting) = node.upgrade_blocker() {
            return vec![waiting];
        }
        let mut blockers = node.reap_blockers(view);
        blockers.extend(node.debt_blockers(view).into_iter().chain(self.time_blocker(view)));
        blockers.extend(topology.peers.values().flat_map(|peer| node.peer_blockers(view, peer)));
        let mut names: Vec<_> = topology.members.keys().chain(node.sought_seeds()).collect();
        names.sort();
        names.dedup();
        for name in names {
            if !topology.is_storage_node(name) {
                blockers.extend(node.member_blocker(name));
            }
            for trouble in
                node.contact(name).current().iter().flat_map(|report| report.troubles.values())
            {
                if !blockers.contains(trouble) {
                    blockers.push(trouble.clone());
                }
            }
        }
        blockers.extend(self.quorum_blocker(view));
        if !view.jobs.is_empty() && topology.with_role(Role::Sweeper).next().is_none() {
            let since = view.jobs.values().map(|job| job.spec.start).min().unwrap_or_default();
            blockers.push(Blocker::new(
                &node.name,
                since,
                "no member runs jobs",
                "start a member with the sweeper role",
            ));
        }
        blockers
    }

    async fn inspect(&self, request: v1::InspectKeyRequest) -> Result<v1::InspectKeyResponse> {
        let key = Key::new(&self.lanes, &request.bucket_type, &request.bucket, &request.key)?;
        let (ring, n_val) = (key.view.ring(), key.rules.props.n_val);
        let partition = ring.partition(&key.address);
        let primaries = ring.primaries(partition, n_val);
        let mut targets: Vec<_> = primaries.iter().map(|node| Target::new(node, None)).collect();
        for node in ring.fallbacks(partition, n_val) {
            targets.extend(primaries.iter().map(|primary| Target::new(node, Some(primary))));
        }
        let looks: Vec<_> = targets.iter().map(|target| replica(&key, target)).collect();
        let mut replicas = join_all(looks).await;
        replicas.retain(|replica| replica.primary || !replica.context.is_empty());
        replicas.dedup();
        Ok(v1::InspectKeyResponse { replicas, partition: partition.into() })
    }
}

async fn replica(key: &Key, target: &Target) -> v1::Replica {
    let read = async {
        let outcomes = key
            .lanes
            .node
            .replicas()
            .read_all(&target.node, &[target.read(&key.address, true)], true)
            .await?;
        outcomes.into_iter().next().unwrap_or_default().into_result()?.to_replica()
    };
    let mut replica = v1::Replica {
        node: target.node.to_string(),
        primary: target.is_primary(),
        ..v1::Replica::default()
    };
    let state = match read.await {
        Err(_) => ReplicaState::Unreachable,
        Ok(None) => ReplicaState::Absent,
        Ok(Some(held)) => {
            let state = key.rules.state(&held.object, key.now);
            if state != State::Absent {
                replica.sibling_count = held.object.siblings.len() as u32;
                replica.last_modified = timestamp(held.object.fold_time());
                replica.context = key.context(&held.object);
            }
            match state {
                State::Absent => ReplicaState::Absent,
                State::Live => ReplicaState::Live,
                State::Expired => ReplicaState::Expired,
                State::Kept => ReplicaState::Kept,
                State::Tombstone => ReplicaState::Tombstone,
            }
        }
    };
    replica.set_state(state);
    replica
}

#[tonic::async_trait]
impl cluster_server::Cluster for Gateway {
    async fn get_status(&self, _: Request<v1::GetStatusRequest>) -> Reply<v1::GetStatusResponse> {
        respond(Ok(self.status()))
    }

    async fn inspect_key(
        &self,
        request: Request<v1::InspectKeyRequest>,
    ) -> Reply<v1::InspectKeyResponse> {
        respond(self.inspect(request.into_inner()).await)
    }

    async fn plan(&self, request: Request<v1::PlanRequest>) -> Reply<v1::PlanResponse> {
        respond(self.plan_members(request.get_ref()))
    }

    async fn commit(&self, request: Request<v1::CommitRequest>) -> Reply<v1::CommitResponse> {
        respond(self.commit_plan(request.into_inner()).await)
    }

    async fn safe_to_stop(
        &self,
        request: Request<v1::SafeToStopRequest>,
    ) -> Reply<v1::SafeToStopResponse> {
        respond(self.judge_stop(request.get_ref()).await)
    }

    async fn rewind(&self, request: Request<v1::RewindRequest>) -> Reply<v1::RewindResponse> {
        respond(self.set_time_back(request.get_ref()).await)
    }

    async fn get_signing_key(
        &self,
        _: Request<v1::GetSigningKeyRequest>,
    ) -> Reply<v1::GetSigningKeyResponse> {
        let key = self.node.public_key().await;
        respond(key.map(|public_key| v1::GetSigningKeyResponse { public_key }))
    }

    async fn backup(&self, request: Request<v1::BackupRequest>) -> Reply<v1::BackupResponse> {
        respond(self.start_backup(request.into_inner()).await)
    }
}
