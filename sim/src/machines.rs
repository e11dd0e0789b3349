//! The simulated machines, each of which runs the shipped server.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ebb_tests::faults::machines::{self, DiskState, Exit, Machines, NAMES, PEER, SPARE};
use ebb_tests::{Client, LinkState};
use futures::future::BoxFuture;
use kv_cluster::{Clock, Node, Random, Surroundings};
use kv_core::Stamp;
use kv_rpc::Network;
use kv_server::{Server, Settings, Sources};
use parking_lot::{Mutex, MutexGuard};
use rand::RngExt;
use rand::rngs::StdRng;

use crate::drive::{Drive, Image};
use crate::links::CLIENTS;
use crate::network::{Plug, Wires};
use crate::trace::{TRACE, now};
use crate::vault::Vault;

pub const DATA: &str = "/data";

pub fn store_path(store: &str) -> PathBuf {
    Path::new(DATA).join(store)
}

fn cluster_address(machine: usize) -> String {
    format!("{}:7701", NAMES[machine])
}

pub struct Machine {
    pub drive: Drive,
    pub log: String,
    /// The runtime of its latest process, which is how a log event is known for its own.
    pub runtime: Option<tokio::runtime::Id>,
    /// Whether the simulation must drop its tasks, and start what is wanted, before its next step.
    pub must_restart: bool,
    pub node: Option<Arc<Node>>,
    /// When it last started, or had trouble with its disk, its clock or a pause.
    pub troubled_at: Stamp,
    settings: BTreeMap<String, String>,
    is_running: bool,
    exit: Option<Exit>,
    copy: Option<Image>,
    disk_state: DiskState,
    seed: u64,
}

impl Machine {
    fn new(place: usize, seeds: &mut StdRng) -> Self {
        let founders = if place < PEER { 0..SPARE } else { place..place + 1 };
        let own = [
            ("node.name", NAMES[place]),
            ("node.data_dir", DATA),
            ("node.listen", "0.0.0.0:7700"),
            ("node.cluster_listen", "0.0.0.0:7701"),
            ("node.http_listen", "0.0.0.0:7702"),
            ("node.advertise", &cluster_address(place)),
            ("security.insecure", "true"),
        ];
        let settings = own.into_iter().chain(machines::settings(place));
        let mut machine = Self {
            drive: Drive::new(seeds.random()),
            log: String::new(),
            runtime: None,
            must_restart: false,
            settings: settings.map(|(name, value)| (name.to_owned(), value.to_owned())).collect(),
            is_running: false,
            node: None,
            troubled_at: Stamp::MIN,
            exit: None,
            copy: None,
            disk_state: DiskState::Sound,
            seed: seeds.random(),
        };
        machine.found_with(founders);
        machine
    }

    pub fn found_with(&mut self, founders: std::ops::Range<usize>) {
        let founders =
            Vec::from_iter(founders.map(|at| format!("{}={}", NAMES[at], cluster_address(at))));
        self.settings.insert("cluster.initial_members".to_owned(), founders.join(","));
    }

    fn settings(&self) -> Settings {
        Settings::load(Sources { flags: self.settings.clone(), ..Sources::default() }).unwrap()
    }

    fn stop(&mut self) {
        self.must_restart |= self.is_running;
        (self.is_running, self.node) = (false, None);
    }
}

#[derive(Clone)]
pub struct Park {
    machines: Arc<[Mutex<Machine>]>,
    pub wires: Arc<Wires>,
    pub vault: Vault,
}

impl Park {
    pub fn new(seeds: &mut StdRng) -> Self {
        let machines = (0..NAMES.len()).map(|place| Mutex::new(Machine::new(place, seeds)));
        Self {
            machines: machines.collect(),
            wires: Arc::default(),
            vault: Vault::new(seeds.random()),
        }
    }

    pub fn at(&self, machine: usize) -> MutexGuard<'_, Machine> {
        self.machines[machine].lock()
    }

    fn plug(&self, machine: usize) -> Plug {
        Plug { wires: self.wires.clone(), machine }
    }

    pub fn surroundings(&self, machine: usize, seed: u64) -> Surroundings {
        Surroundings {
            clock: Clock::new(now),
            random: Random::seeded(seed),
            network: Arc::new(self.plug(machine)),
        }
    }

    /// It never ends, as turmoil would take that for the end of the machine.
    pub async fn boot(self, machine: usize) -> turmoil::Result {
        self.at(machine).runtime = Some(tokio::runtime::Handle::current().id());
        if self.at(machine).is_running {
            let served = self.serve(machine).await;
            let how = served
                .as_ref()
                .map_or_else(|error| format!("{error:#}"), |()| "it stopped".to_owned());
            let mut own = self.at(machine);
            own.exit = Some(Exit { has_given_up: served.is_err(), how });
            own.stop();
        }
        std::future::pending().await
    }

    async fn serve(&self, machine: usize) -> anyhow::Result<()> {
        let (settings, drive, seed) = {
            let mut own = self.at(machine);
            own.seed = own.seed.wrapping_add(1);
            (own.settings(), own.drive.clone(), own.seed)
        };
        let (surroundings, vault) =
            (self.surroundings(machine, seed), Arc::new(self.vault.clone()));
        let server = Server::open(
            settings,
            surroundings,
            Arc::new(drive),
            vault,
            kv_server::Descriptors::AMPLE,
        )
        .await?;
        self.at(machine).troubled_at = now();
        self.at(machine).node = Some(server.node.clone());
        server.run().await
    }
}

impl Machines for Park {
    fn is_simulated(&self) -> bool {
        true
    }

    fn client(&self, machine: usize) -> Client {
        let endpoint = kv_rpc::endpoint(&format!("{}:7700", NAMES[machine])).unwrap();
        Client::on(self.plug(CLIENTS).channel(endpoint))
    }

    fn address_for_peers(&self, machine: usize) -> String {
        cluster_address(machine)
    }

    fn repositories(&self) -> Vec<String> {
        vec!["s3://vault/shared".to_owned(), "/linked".to_owned()]
    }

    fn start(&mut self, machine: usize) {
        let mut own = self.at(machine);
        (own.is_running, own.must_restart) = (true, true);
    }

    fn is_running(&self, machine: usize) -> bool {
        self.at(machine).is_running
    }

    fn exit(&mut self, machine: usize) -> Option<Exit> {
        self.at(machine).exit.take()
    }

    fn kill(&mut self, machine: usize) {
        self.at(machine).stop();
    }

    fn cut_power(&mut self, machine: usize) {
        self.kill(machine);
        self.at(machine).drive.cut_power();
    }

    /// Turmoil cannot stop a machine's timers, so a pause stops all that it could notice or change.
    fn set_paused(&mut self, machine: usize, is_paused: bool) {
        if std::mem::replace(&mut self.wires.links.lock().paused[machine], is_paused) != is_paused {
            self.at(machine).drive.set_paused(is_paused);
        }
    }

    fn set_clock(&mut self, machine: usize, offset: &str) {
        let mut own = self.at(machine);
        let before = own.settings.insert("testing.clock_offset".to_owned(), offset.to_owned());
        if let Some(node) =
            own.node.as_ref().filter(|_| before.as_deref().unwrap_or("0s") != offset)
        {
            node.clock.set_offset(own.settings().clock_offset_micros().unwrap());
            own.troubled_at = now();
        }
    }

    fn set_links(&mut self, within: &dyn Fn(usize, usize) -> LinkState, between: LinkState) {
        let mut links = self.wires.links.lock();
        links.within = std::array::from_fn(|from| std::array::from_fn(|to| within(from, to)));
        links.between = between;
    }

    fn set_disk(&mut self, machine: usize, state: DiskState) {
        let mut own = self.at(machine);
        if std::mem::replace(&mut own.disk_state, state) != state {
            own.drive.set_state(state);
        }
    }

    fn wipe(&mut self, machine: usize, store: &str) {
        self.at(machine).drive.wipe(&store_path(store));
    }

    fn corrupt(&mut self, machine: usize, store: &str, _: &str) {
        self.at(machine).drive.corrupt(&store_path(store));
    }

    fn save_copy(&mut self, machine: usize) {
        let mut own = self.at(machine);
        own.copy = Some(own.drive.image());
    }

    fn has_copy(&self, machine: usize) -> bool {
        self.at(machine).copy.is_some()
    }

    fn restore(&mut self, machine: usize, store: &str) {
        let own = self.at(machine);
        own.drive.restore(own.copy.as_ref().unwrap(), &store_path(store));
    }

    fn log(&self, machine: usize) -> String {
        self.at(machine).log.clone()
    }

    fn count(&self, metric: &'static str) -> BoxFuture<'_, u64> {
        let count = |node: Arc<Node>| {
            let text = node.metrics.encode().unwrap();
            text.lines()
                .find_map(|line| line.strip_prefix(metric)?.trim().parse::<u64>().ok())
                .unwrap()
        };
        let nodes = (0..PEER).filter_map(|machine| self.at(machine).node.clone());
        Box::pin(std::future::ready(nodes.map(count).sum()))
    }

    fn note(&mut self, what: std::fmt::Arguments) {
        TRACE.lock().say("FAULT", what);
    }
}
