//! The three clusters, and what strikes them. It also plays their supervisor, restarting what exits.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kv_core::Stamp;
use proto::v1::JobState;

use super::gateway::Gateway;
use super::history::{History, Site};
use super::schedule::{self, AAE, Blow, Fault, PROCESSES, SWEEPER, Storm};
use crate::{Client, Cluster, LinkState, Proxy, SmallDisk, eventually, now};

/// The storage node whose AAE service is a process of its own. It is never a victim.
const SPLIT: usize = 3;
const SPARE: usize = 4;
const STEP: Duration = Duration::from_millis(100);
const RESTART_DELAY: Duration = Duration::from_secs(2);
/// What a cluster gets to heal in, on a machine that runs several of them.
const HEAL_LIMIT: Duration = Duration::from_secs(180);

pub struct World {
    pub main: Cluster,
    pub peer: Cluster,
    pub mirror: Cluster,
    pub fired: BTreeMap<String, u64>,
    /// The node that is not a member, and so is not running.
    absent: Option<usize>,
    active: Vec<Fault>,
    /// Those whose disks have been tampered with, and which may therefore exit.
    may_exit: BTreeSet<usize>,
    exited_at: BTreeMap<usize, Instant>,
    network: Proxy,
    links: [Proxy; 3],
    disks: Vec<SmallDisk>,
    journal: File,
}

impl World {
    pub async fn start(dir: &Path, planted: Option<String>) -> Self {
        let small = |builder: crate::Builder| {
            let timed =
                builder.set("aae.exchange_interval", "2s").set("repl.full_sync_interval", "10s");
            timed.set("cluster.ring_size", "16").set("storage.memory", "16MiB").stopped()
        };
        let mut main = small(
            Cluster::of(3)
                .member("n4", &[("node.roles", "gateway,vnode,control,repl")])
                .member("n5", &[])
                .member("n4-aae", &[("node.roles", "aae"), ("aae.vnode", "n4")])
                .member("sweeper", &[("node.roles", "gateway,sweeper")]),
        );
        let mut peer = small(Cluster::of(0).member("peer", &[]));
        let mut mirror = small(Cluster::of(0).member("mirror", &[]));
        for node in main.nodes.iter_mut().chain(&mut peer.nodes).chain(&mut mirror.nodes) {
            node.log_path = dir.join(format!("{}.log", node.name));
            node.planted = planted.clone();
        }
        let disks =
            main.nodes.iter_mut().take(AAE).map(|node| SmallDisk::under(node, 96)).collect();
        let network = Proxy::within(&mut main, SPARE).await;
        let links = [Proxy::to(&main).await, Proxy::to(&peer).await, Proxy::to(&mirror).await];
        mirror.start_all().await;
        let journal = File::create(dir.join("faults.log")).unwrap();
        let (fired, active, may_exit, exited_at) = Default::default();
        let mut world = Self {
            main,
            peer,
            mirror,
            fired,
            absent: Some(SPARE),
            active,
            may_exit,
            exited_at,
            network,
            links,
            disks,
            journal,
        };
        world.calm().await.unwrap();
        let [to_main, to_peer, to_mirror] =
            world.links.each_ref().map(|link| link.addresses.clone());
        world.main.client().add_peer("peer", to_peer).await;
        world.peer.client_at(0).add_peer("main", to_main[..AAE].to_vec()).await;
        world.peer.client_at(0).add_peer("mirror", to_mirror).await;
        world.members().for_each(|node| world.save_copy(node));
        world.calm().await.unwrap();
        world
    }

    pub fn gateways(&self, history: &Arc<History>) -> Vec<Gateway> {
        let gateway = |node: &crate::Process, site| Gateway {
            name: node.name.clone(),
            client: node.client(),
            site,
            history: history.clone(),
        };
        let own = (0..AAE).chain([SWEEPER]).map(|node| gateway(&self.main[node], Site::Main));
        own.chain([gateway(&self.peer[0], Site::Peer), gateway(&self.mirror[0], Site::Mirror)])
            .collect()
    }

    /// The storage nodes that are members.
    pub fn members(&self) -> impl Iterator<Item = usize> + use<> {
        let absent = self.absent;
        (0..AAE).filter(move |&node| Some(node) != absent)
    }

    /// A client of a node that is always a member.
    pub fn client(&self) -> Client {
        self.main.client_at(SPLIT)
    }

    fn note(&mut self, what: std::fmt::Arguments) {
        writeln!(self.journal, "{} {what}", super::history::time(now())).unwrap();
    }

    fn count(&mut self, fault: &impl std::fmt::Debug) {
        *self.fired.entry(schedule::name(fault)).or_default() += 1;
    }

    fn save_copy(&self, node: usize) {
        self.main[node].pause();
        self.main[node].save_copy("");
        self.main[node].resume();
    }

    /// Starts what should be running. A process may end by itself only if its disk gave it cause.
    fn supervise(&mut self) -> Result<(), String> {
        for node in 0..PROCESSES {
            // A clock that is set just as a process starts finds no handler for its signal yet.
            if let Some(status) = self.main[node].exit().filter(|status| status.signal() != Some(1))
            {
                let name = self.main[node].name.clone();
                self.note(format_args!("{name} has exited: {status}"));
                self.exited_at.insert(node, Instant::now());
                if status.code() != Some(1) || !self.may_exit.contains(&node) {
                    return Err(format!("{name} ended by itself: {status}"));
                }
            }
            let is_killed = self
                .active
                .iter()
                .any(|fault| matches!(fault, Fault::Kill(n) | Fault::KillService(n) if *n == node));
            let rests = self.exited_at.get(&node).is_some_and(|at| at.elapsed() < RESTART_DELAY);
            if !self.main[node].is_running() && !is_killed && !rests && self.absent != Some(node) {
                self.network.spawn(&mut self.main, node);
            }
        }
        if let Some(status) = self.peer[0].exit().or(self.mirror[0].exit()) {
            return Err(format!("the peer or the mirror ended by itself: {status}"));
        }
        if !self.peer[0].is_running() && !self.active.contains(&Fault::KillPeer) {
            self.peer[0].spawn();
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
        self.note(format_args!("{status:#?}\n{jobs:#?}"));
        Err("the cluster did not heal; faults.log ends with its status".to_owned())
    }

    /// Waits until every member is ready, and no write from before then is waiting anywhere.
    pub async fn calm(&mut self) -> Result<(), String> {
        let (client, peer, expected) =
            (self.client(), self.peer.client_at(0), self.members().count() + 2);
        self.attend(async {
            let mut ready_since = None::<Stamp>;
            loop {
                let status = client.cluster().get_status(proto::v1::GetStatusRequest {}).await;
                let status = status.map(tonic::Response::into_inner).unwrap_or_default();
                let is_ready = status.members.iter().filter(|member| member.ready).count()
                    == expected
                    && peer
                        .buckets()
                        .list_types(proto::v1::ListTypesRequest::default())
                        .await
                        .is_ok();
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
        self.network.set(LinkState::Open);
        self.links.iter().for_each(|link| link.set(LinkState::Open));
        let (mut clocks, mut paused) = (["0s"; PROCESSES], [false; PROCESSES]);
        let pairs = || (0..PROCESSES).flat_map(|from| (0..PROCESSES).map(move |to| (from, to)));
        let set = |state, is_hit: &dyn Fn(usize, usize) -> bool| {
            pairs()
                .filter(|&(from, to)| is_hit(from, to))
                .for_each(|(from, to)| self.network.set_between(from, to, state));
        };
        for &fault in &self.active {
            match fault {
                Fault::Kill(node) | Fault::KillService(node) => self.main[node].kill(),
                Fault::KillPeer => self.peer[0].kill(),
                Fault::Pause(node) => paused[node] = true,
                Fault::Partition(a, b, state) => {
                    set(state, &|from, to| [a, b].contains(&from) != [a, b].contains(&to))
                }
                Fault::OneWay { node, outward, state } => {
                    set(state, &|from, to| node == if outward { from } else { to })
                }
                Fault::Delay(node, delay) => {
                    set(LinkState::Delayed(delay), &|from, to| from == node || to == node)
                }
                Fault::Skew(node, offset) | Fault::Drift(node, offset) => clocks[node] = offset,
                Fault::PeerCut(state) => self.links.iter().for_each(|link| link.set(state)),
                Fault::PeerLag => {
                    self.links.iter().for_each(|link| link.set(LinkState::Throttled(3000)))
                }
            }
        }
        for (node, (clock, is_paused)) in
            self.main.nodes.iter_mut().zip(clocks.into_iter().zip(paused))
        {
            if node.settings.get("testing.clock_offset").map_or("0s", String::as_str) != clock {
                node.set_clock(clock);
            }
            match (node.is_running(), is_paused) {
                (true, true) => node.pause(),
                (true, false) => node.resume(),
                (false, _) => {}
            }
        }
    }

    /// Returns the transfer that it has started, if any, and the node that is to go with it.
    async fn strike(
        &mut self,
        blow: Blow,
        victim: usize,
    ) -> Result<Option<(String, Option<usize>)>, String> {
        if matches!(blow, Blow::Wipe(_) | Blow::Restore(_) | Blow::Corrupt(..) | Blow::Evict) {
            self.main[victim].kill();
        }
        let node = &self.main[victim];
        match blow {
            Blow::Wipe(store) => node.wipe(store),
            Blow::Restore(store) => node.restore_part_of_copy(store),
            Blow::Corrupt(store, files) => {
                if node.corrupt(store, files) == 0 {
                    node.corrupt(store, "log");
                }
                // The rebuild reads the whole vnode, so the damage is found before the next blow.
                if store == "vnode" {
                    node.wipe("aae");
                }
                self.may_exit.insert(victim);
            }
            Blow::FullDisk => {
                self.disks[victim].fill();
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
        let (client, name) = (self.client(), self.main[victim].name.clone());
        let joiner = joiner.map(|node| self.main[node].name.clone());
        let job = self.attend(async {
            let names = Vec::from_iter(goes.map(|_| &*name));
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
        let (client, name, log_path) =
            (self.client(), self.main[node].name.clone(), self.main[node].log_path.clone());
        let has_rejoined = self.attend(async {
            loop {
                let log = std::fs::read_to_string(&log_path).unwrap();
                let mut runs = log.rsplit("kv_cli::server: starting");
                if runs.next().is_some_and(|run| run.contains("no longer a member")) {
                    return false;
                }
                let status = client.cluster().get_status(proto::v1::GetStatusRequest {}).await;
                let members = status.map(|status| status.into_inner().members).unwrap_or_default();
                if members.iter().any(|m| m.name == name && !m.leaving && m.partitions == 0) {
                    return true;
                }
                tokio::time::sleep(2 * STEP).await;
            }
        });
        let has_rejoined = has_rejoined.await?;
        self.main[node].kill();
        if has_rejoined {
            self.note(format_args!("n{} has joined again, and is evicted", node + 1));
            let (job_id, _) = self.change_members(Blow::Evict, node).await?;
            self.await_transfer(job_id).await?;
        }
        self.absent = Some(node);
        Ok(())
    }

    pub async fn endure(&mut self, storm: &Storm) -> Result<(), String> {
        let candidates: Vec<_> = self.members().filter(|&node| node != SPLIT).collect();
        let victim = candidates[storm.victim % candidates.len()];
        self.note(format_args!("{:?} n{}", storm.blow, victim + 1));
        self.count(&storm.blow);
        let (transfer, began) = (self.strike(storm.blow, victim).await?, Instant::now());
        let mut elapsed = Duration::ZERO;
        while elapsed < storm.length {
            elapsed = began.elapsed();
            let due = storm.faults.iter().filter(|(span, _)| span.contains(&elapsed));
            let due: Vec<_> = due.map(|(_, fault)| *fault).collect();
            if due != self.active {
                self.note(format_args!("  {due:?}"));
                let before = std::mem::replace(&mut self.active, due.clone());
                due.iter()
                    .filter(|fault| !before.contains(fault))
                    .for_each(|fault| self.count(fault));
                self.apply();
            }
            self.supervise()?;
            tokio::time::sleep(STEP).await;
        }
        self.disks[victim].free();
        if let Some((job_id, goes)) = transfer {
            self.await_transfer(job_id).await?;
            if let Some(node) = goes.filter(|_| storm.blow != Blow::Evict) {
                self.retire(node).await?;
            }
        }
        self.calm().await?;
        // The first copy of a node that joined later. The next calm makes it an old one.
        let new: Vec<_> = self.members().filter(|&node| !self.main[node].has_copy()).collect();
        new.iter().for_each(|&node| self.save_copy(node));
        self.calm().await
    }
}
