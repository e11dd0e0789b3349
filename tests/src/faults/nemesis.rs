//! The three clusters, and what strikes them. It also plays their supervisor, restarting what exits.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use kv_core::Stamp;
use proto::v1::JobState;
use tokio::time::Instant;

use super::gateway::{CALL_LIMIT, Gateway};
use super::history::{History, Site};
use super::machines::{AAE, DiskState, MIRROR, Machines, NAMES, PEER, SPARE, SPLIT, SWEEPER};
use super::schedule::{self, Blow, Fault, Storm};
use super::workload::Workload;
use crate::{Client, LinkState, eventually, now};

const STEP: Duration = Duration::from_millis(100);
const RESTART_DELAY: Duration = Duration::from_secs(2);
/// What a cluster gets to heal in, on a machine that runs several of them.
const HEAL_LIMIT: Duration = Duration::from_secs(180);

pub struct World {
    pub machines: Box<dyn Machines>,
    pub fired: BTreeMap<String, u64>,
    /// The node that is not a member, and so is not running.
    absent: Option<usize>,
    active: Vec<Fault>,
    full_disk: Option<usize>,
    /// Those whose disks have been tampered with, and which may therefore exit.
    may_exit: BTreeSet<usize>,
    exited_at: BTreeMap<usize, Instant>,
}

fn stops(fault: Fault, machine: usize) -> bool {
    match fault {
        Fault::Kill(hit) | Fault::KillService(hit) | Fault::PowerCut(hit) => hit == machine,
        Fault::KillPeer => machine == PEER,
        fault => fault == Fault::Blackout,
    }
}

fn link_state(fault: Fault, from: usize, to: usize) -> Option<LinkState> {
    match fault {
        Fault::Partition(a, b, state) if [a, b].contains(&from) != [a, b].contains(&to) => {
            Some(state)
        }
        Fault::OneWay { node, outward, state } if node == if outward { from } else { to } => {
            Some(state)
        }
        Fault::Delay(node, delay) if from == node || to == node => Some(LinkState::Delayed(delay)),
        _ => None,
    }
}

impl World {
    pub async fn start(machines: Box<dyn Machines>) -> Result<Self, String> {
        let (fired, active, full_disk, may_exit, exited_at) = Default::default();
        let mut world =
            Self { machines, fired, absent: Some(SPARE), active, full_disk, may_exit, exited_at };
        world.calm().await?;
        let (machines, peer) = (&world.machines, world.machines.client(PEER));
        let addresses = |of: std::ops::Range<usize>| {
            Vec::from_iter(of.map(|at| machines.address_for_peers(at)))
        };
        let [to_main, to_peer, to_mirror] =
            [0..AAE, PEER..MIRROR, MIRROR..NAMES.len()].map(addresses);
        world.client().add_peer("peer", to_peer).await;
        peer.add_peer("main", to_main).await;
        peer.add_peer("mirror", to_mirror).await;
        world.members().for_each(|node| world.machines.save_copy(node));
        world.calm().await.map(|()| world)
    }

    pub fn gateways(&self, history: &Arc<History>) -> Vec<Gateway> {
        let gateway = |machine: usize| Gateway {
            name: NAMES[machine].to_owned(),
            client: self.machines.client(machine),
            site: match machine {
                PEER => Site::Peer,
                MIRROR => Site::Mirror,
                _ => Site::Main,
            },
            history: history.clone(),
        };
        (0..AAE).chain([SWEEPER, PEER, MIRROR]).map(gateway).collect()
    }

    /// The storage nodes that are members.
    pub fn members(&self) -> impl Iterator<Item = usize> + use<> {
        let absent = self.absent;
        (0..AAE).filter(move |&node| Some(node) != absent)
    }

    /// A client of a node that is always a member.
    pub fn client(&self) -> Client {
        self.machines.client(SPLIT)
    }

    fn count(&mut self, name: String) {
        *self.fired.entry(name).or_default() += 1;
    }

    pub fn wipe_the_trees(&mut self) {
        for machine in self.members().filter(|&node| node != SPLIT).chain([AAE]) {
            self.machines.kill(machine);
            self.machines.wipe(machine, "aae");
        }
    }

    /// Starts what should be running. A process may end by itself only if its disk gave it cause.
    fn supervise(&mut self) -> Result<(), String> {
        for (machine, name) in NAMES.iter().enumerate() {
            if let Some(exit) = self.machines.exit(machine) {
                self.machines.note(format_args!("{name} has exited: {}", exit.how));
                self.exited_at.insert(machine, Instant::now());
                if !exit.has_given_up || !self.may_exit.contains(&machine) {
                    return Err(format!("{name} ended by itself: {}", exit.how));
                }
            }
            let is_stopped = self.active.iter().any(|&fault| stops(fault, machine))
                || self.absent == Some(machine);
            let rests = self.exited_at.get(&machine).is_some_and(|at| at.elapsed() < RESTART_DELAY);
            if !self.machines.is_running(machine) && !is_stopped && !rests {
                self.machines.start(machine);
            }
        }
        Ok(())
    }

    /// Supervises until some work is done, which must be in good time.
    pub async fn attend<T>(&mut self, work: impl Future<Output = T>) -> Result<T, String> {
        let (mut work, began) = (std::pin::pin!(work), Instant::now());
        while began.elapsed() < HEAL_LIMIT {
            self.supervise()?;
            if let Ok(done) = tokio::time::timeout(STEP, &mut work).await {
                return Ok(done);
            }
        }
        let (client, request) =
            (self.client(), proto::v1::ListJobsRequest { active_only: true, ..Default::default() });
        let status = client
            .cluster()
            .get_status(proto::v1::GetStatusRequest {})
            .await
            .map(tonic::Response::into_inner);
        let jobs = client.jobs().list_jobs(request).await.map(tonic::Response::into_inner);
        self.machines.note(format_args!("{status:#?}\n{jobs:#?}"));
        Err("the cluster did not heal; the record of the faults ends with its status".to_owned())
    }

    /// Waits until every member is ready, and no write from before then is waiting anywhere.
    pub async fn calm(&mut self) -> Result<(), String> {
        self.calm_with(|_| true).await
    }

    async fn calm_with(
        &mut self,
        is_well: impl Fn(&proto::v1::Member) -> bool,
    ) -> Result<(), String> {
        let (client, expected) = (self.client(), self.members().count() + 2);
        let others = [PEER, MIRROR].map(|machine| self.machines.client(machine));
        let serves = async |other: &Client| {
            other.buckets().list_types(proto::v1::ListTypesRequest::default()).await.is_ok()
        };
        self.attend(async {
            let mut ready_since = None::<Stamp>;
            loop {
                let status = client.cluster().get_status(proto::v1::GetStatusRequest {}).await;
                let status = status.map(tonic::Response::into_inner).unwrap_or_default();
                let is_ready =
                    status.members.iter().filter(|member| member.ready && is_well(member)).count()
                        == expected
                        && serves(&others[0]).await
                        && serves(&others[1]).await;
                ready_since = ready_since.or(Some(now())).filter(|_| is_ready);
                if ready_since
                    .zip(status.settled_time)
                    .is_some_and(|(since, settled)| crate::at(Some(settled)) > since)
                {
                    return;
                }
                tokio::time::sleep(2 * STEP).await;
            }
        })
        .await
    }

    /// Makes the world match the active faults.
    fn apply(&mut self) {
        let (active, machines) = (&self.active, &mut self.machines);
        let between = active.iter().rev().find_map(|fault| match fault {
            Fault::PeerCut(state) => Some(*state),
            Fault::PeerLag => Some(LinkState::Throttled(3000)),
            _ => None,
        });
        let within = |from, to| active.iter().rev().find_map(|&fault| link_state(fault, from, to));
        machines.set_links(
            &|from, to| within(from, to).unwrap_or_default(),
            between.unwrap_or_default(),
        );
        for machine in 0..NAMES.len() {
            let (mut clock, mut disk) = ("0s", DiskState::Sound);
            for &fault in active {
                match fault {
                    Fault::PowerCut(_) | Fault::Blackout if stops(fault, machine) => {
                        machines.cut_power(machine)
                    }
                    _ if stops(fault, machine) => machines.kill(machine),
                    Fault::Skew(hit, offset) | Fault::Drift(hit, offset) if hit == machine => {
                        clock = offset
                    }
                    Fault::StalledDisk(hit) if hit == machine => disk = DiskState::Stalled,
                    Fault::FailingDisk(hit) if hit == machine => disk = DiskState::Failing,
                    _ => {}
                }
            }
            self.may_exit.extend((disk == DiskState::Failing).then_some(machine));
            if machine < AAE && self.full_disk != Some(machine) {
                machines.set_disk(machine, disk);
            }
            machines.set_clock(machine, clock);
            machines.set_paused(machine, active.contains(&Fault::Pause(machine)));
        }
    }

    /// Returns the transfer that it has started, if any, and the node that is to go with it.
    async fn strike(
        &mut self,
        blow: Blow,
        victim: usize,
    ) -> Result<Option<(String, Option<usize>)>, String> {
        self.machines.note(format_args!("{blow:?} {}", NAMES[victim]));
        self.count(schedule::name(&blow));
        if matches!(blow, Blow::Wipe(_) | Blow::Restore(_) | Blow::Corrupt(..) | Blow::Evict) {
            self.machines.kill(victim);
        }
        match blow {
            Blow::Wipe(store) => self.machines.wipe(victim, store),
            Blow::Restore(store) => self.machines.restore(victim, store),
            Blow::Corrupt(store, files) => {
                self.machines.corrupt(victim, store, files);
                // The rebuild reads the whole vnode, so the damage is found before the next blow.
                if store == "vnode" {
                    self.machines.wipe(victim, "aae");
                }
                self.may_exit.insert(victim);
            }
            Blow::FullDisk => {
                self.machines.set_disk(victim, DiskState::Full);
                self.full_disk = Some(victim);
                self.may_exit.insert(victim);
            }
            Blow::Resize | Blow::Replace | Blow::Evict => {
                return self.change_members(blow, victim).await.map(Some);
            }
        }
        Ok(None)
    }

    async fn change_members(
        &mut self,
        blow: Blow,
        victim: usize,
    ) -> Result<(String, Option<usize>), String> {
        let joiner = self.absent.take();
        let goes = Some(victim).filter(|_| blow != Blow::Resize || joiner.is_none());
        self.absent = goes.filter(|_| blow == Blow::Evict);
        let (client, name) = (self.client(), NAMES[victim]);
        let joiner = joiner.map(|node| NAMES[node]);
        let job = self.attend(async {
            let names = Vec::from_iter(goes.map(|_| name));
            let (leave, evict) =
                if blow == Blow::Evict { (&[][..], &*names) } else { (&*names, &[][..]) };
            let mut plan;
            eventually!({
                plan = client.plan(leave, evict).await;
                plan.as_ref().is_ok_and(|plan| plan.joining == joiner.as_slice())
            });
            let (plan, mut job) = (plan.unwrap(), None);
            while job.is_none() {
                // Slow enough for the storm to catch it.
                job = client.commit(&plan, Some(100)).await.ok();
            }
            job.unwrap()
        });
        Ok((job.await?, goes))
    }

    async fn await_transfer(&mut self, job_id: String) -> Result<(), String> {
        let (client, request) = (self.client(), proto::v1::GetJobRequest { job_id });
        self.attend(async {
            while !client
                .jobs()
                .get_job(request.clone())
                .await
                .is_ok_and(|job| job.get_ref().state() == JobState::Done)
            {
                tokio::time::sleep(2 * STEP).await;
            }
        })
        .await
    }

    /// Stops a node that has left. If the storm restarted it since, it is a member again.
    async fn retire(&mut self, node: usize) -> Result<(), String> {
        let (client, name, began) = (self.client(), NAMES[node], Instant::now());
        let has_rejoined = loop {
            let log = self.machines.log(node);
            if log
                .rsplit("kv_server::server: starting")
                .next()
                .is_some_and(|run| run.contains("no longer a member"))
            {
                break false;
            }
            let status =
                self.attend(client.cluster().get_status(proto::v1::GetStatusRequest {})).await?;
            let members = status.map(|status| status.into_inner().members).unwrap_or_default();
            if members.iter().any(|m| m.name == name && !m.leaving && m.partitions == 0) {
                break true;
            }
            if began.elapsed() > HEAL_LIMIT {
                return Err(format!("{name} does not learn that it has left"));
            }
            self.attend(tokio::time::sleep(2 * STEP)).await?;
        };
        self.machines.kill(node);
        if has_rejoined {
            self.machines.note(format_args!("{name} has joined again, and is evicted"));
            let (job_id, _) = self.change_members(Blow::Evict, node).await?;
            self.await_transfer(job_id).await?;
        }
        self.absent = Some(node);
        Ok(())
    }

    pub async fn endure(&mut self, storm: &Storm, workload: &Workload) -> Result<(), String> {
        let candidates: Vec<_> = self.members().filter(|&node| node != SPLIT).collect();
        let victim = candidates[storm.victim % candidates.len()];
        if storm.second_blow.is_some_and(Blow::costs_records) {
            // A write is acknowledged with two copies, so all must have their third by now.
            workload.hold(true);
            self.attend(tokio::time::sleep(2 * CALL_LIMIT)).await?;
            self.calm_with(|member| member.hints_for.is_empty() && member.owes.is_empty()).await?;
        }
        let transfer = self.strike(storm.blow, victim).await?;
        if let Some(blow) = storm.second_blow {
            self.strike(blow, candidates[(storm.victim + 1) % candidates.len()]).await?;
            self.count(if blow.costs_records() { "TwoStoresLost" } else { "TwoBlows" }.to_owned());
        }
        workload.hold(false);
        let began = Instant::now();
        let mut elapsed = Duration::ZERO;
        while elapsed < storm.length {
            elapsed = began.elapsed();
            let due = storm.faults.iter().filter(|(span, _)| span.contains(&elapsed));
            let due: Vec<_> = due.map(|(_, fault)| *fault).collect();
            if due != self.active {
                self.machines.note(format_args!("  {due:?}"));
                let before = std::mem::replace(&mut self.active, due.clone());
                due.iter()
                    .filter(|fault| !before.contains(fault))
                    .for_each(|fault| self.count(schedule::name(fault)));
                self.apply();
                if due.is_empty() {
                    workload.note_lull();
                }
            }
            self.supervise()?;
            tokio::time::sleep(STEP).await;
        }
        self.full_disk
            .take()
            .into_iter()
            .for_each(|node| self.machines.set_disk(node, DiskState::Sound));
        if let Some((job_id, goes)) = transfer {
            self.await_transfer(job_id).await?;
            if let Some(node) = goes.filter(|_| storm.blow != Blow::Evict) {
                self.retire(node).await?;
            }
        }
        self.calm().await?;
        // The first copy of a node that joined later. The next calm makes it an old one.
        let new: Vec<_> = self.members().filter(|&node| !self.machines.has_copy(node)).collect();
        new.iter().for_each(|&node| self.machines.save_copy(node));
        if new.is_empty() { Ok(()) } else { self.calm().await }
    }
}
