//! The harness's machines as real processes, with a proxy in every connection.

use std::fs::File;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;

use futures::future::BoxFuture;

use super::machines::{self, AAE, DiskState, Exit, MIRROR, Machines, NAMES, PEER, SPARE};
use crate::{Client, Cluster, LinkState, Process, Proxy, SmallDisk, now};

pub struct Processes {
    /// The main one, the peer and the mirror.
    clusters: [Cluster; 3],
    network: Proxy,
    links: [Proxy; 3],
    disks: Vec<SmallDisk>,
    journal: File,
}

/// A machine's cluster, and its place there.
fn place(machine: usize) -> (usize, usize) {
    if machine < PEER { (0, machine) } else { (machine - PEER + 1, 0) }
}

impl Processes {
    pub async fn new(dir: &Path) -> Self {
        let mut clusters = [0..PEER, PEER..MIRROR, MIRROR..NAMES.len()].map(|members| {
            let add =
                |builder: crate::Builder, at| builder.member(NAMES[at], &machines::settings(at));
            members.fold(Cluster::of(0), add).set("testing.power_cuts", "true").stopped()
        });
        for node in clusters.iter_mut().flat_map(|cluster| &mut cluster.nodes) {
            node.log_path = dir.join(format!("{}.log", node.name));
        }
        let [main, peer, mirror] = &mut clusters;
        let disks =
            main.nodes.iter_mut().take(AAE).map(|node| SmallDisk::under(node, 96)).collect();
        let network = Proxy::within(main, SPARE).await;
        let links = [Proxy::to(main).await, Proxy::to(peer).await, Proxy::to(mirror).await];
        Self {
            clusters,
            network,
            links,
            disks,
            journal: File::create(dir.join("faults.log")).unwrap(),
        }
    }

    fn at(&self, machine: usize) -> &Process {
        &self.clusters[place(machine).0][place(machine).1]
    }

    fn edit(&mut self, machine: usize) -> &mut Process {
        &mut self.clusters[place(machine).0][place(machine).1]
    }
}

impl Machines for Processes {
    fn is_simulated(&self) -> bool {
        false
    }

    fn repositories(&self) -> Vec<String> {
        vec![self.clusters[0].dir().join("backups").display().to_string()]
    }

    fn client(&self, machine: usize) -> Client {
        self.at(machine).client()
    }

    fn address_for_peers(&self, machine: usize) -> String {
        self.links[place(machine).0].addresses[place(machine).1].clone()
    }

    fn start(&mut self, machine: usize) {
        match machine < PEER {
            true => self.network.spawn(&mut self.clusters[0], machine),
            false => self.edit(machine).spawn(),
        }
    }

    fn is_running(&self, machine: usize) -> bool {
        self.at(machine).is_running()
    }

    fn exit(&mut self, machine: usize) -> Option<Exit> {
        // A clock that is set just as a process starts finds no handler for its signal yet.
        let status = self.edit(machine).exit().filter(|status| status.signal() != Some(1))?;
        Some(Exit { has_given_up: status.code() == Some(1), how: status.to_string() })
    }

    fn kill(&mut self, machine: usize) {
        self.edit(machine).kill();
    }

    /// Under `testing.power_cuts`, every kill is one.
    fn cut_power(&mut self, machine: usize) {
        self.kill(machine);
    }

    fn set_paused(&mut self, machine: usize, is_paused: bool) {
        match (self.is_running(machine), is_paused) {
            (true, true) => self.at(machine).pause(),
            (true, false) => self.at(machine).resume(),
            (false, _) => {}
        }
    }

    fn set_clock(&mut self, machine: usize, offset: &str) {
        let node = self.edit(machine);
        if node.settings.get("testing.clock_offset").map_or("0s", String::as_str) != offset {
            node.set_clock(offset);
        }
    }

    fn set_links(&mut self, within: &dyn Fn(usize, usize) -> LinkState, between: LinkState) {
        self.links.iter().for_each(|link| link.set(between));
        self.network.set(LinkState::Open);
        let pairs = (0..PEER).flat_map(|from| (0..PEER).map(move |to| (from, to)));
        for (from, to) in pairs.filter(|&(from, to)| within(from, to) != LinkState::Open) {
            self.network.set_between(from, to, within(from, to));
        }
    }

    fn set_disk(&mut self, machine: usize, state: DiskState) {
        match state {
            DiskState::Sound => self.disks[machine].free(),
            DiskState::Full => self.disks[machine].fill(),
            DiskState::Stalled | DiskState::Failing => panic!("a real disk cannot be {state:?}"),
        }
    }

    fn wipe(&mut self, machine: usize, store: &str) {
        self.at(machine).wipe(store);
    }

    fn corrupt(&mut self, machine: usize, store: &str, extension: &str) {
        if self.at(machine).corrupt(store, extension) == 0 {
            self.at(machine).corrupt(store, "log");
        }
    }

    fn save_copy(&mut self, machine: usize) {
        self.set_paused(machine, true);
        self.at(machine).save_copy("");
        self.set_paused(machine, false);
    }

    fn has_copy(&self, machine: usize) -> bool {
        self.at(machine).has_copy()
    }

    fn restore(&mut self, machine: usize, store: &str) {
        self.at(machine).restore_part_of_copy(store);
    }

    fn log(&self, machine: usize) -> String {
        self.at(machine).log()
    }

    fn count(&self, metric: &'static str) -> BoxFuture<'_, u64> {
        Box::pin(self.clusters[0].metric(metric))
    }

    fn note(&mut self, what: std::fmt::Arguments) {
        writeln!(self.journal, "{} {what}", super::history::time(now())).unwrap();
    }
}
