//! What the three clusters run on: real processes, or the simulator.

use futures::future::BoxFuture;

use crate::{Client, LinkState};

/// The storage node whose AAE service is a process of its own. It is never a victim.
pub const SPLIT: usize = 3;
/// The storage node that is no member at first. Those before it form the main cluster.
pub const SPARE: usize = 4;
/// The machines before this one are the main cluster's storage nodes.
pub const AAE: usize = 5;
pub const SWEEPER: usize = 6;
/// The machines before this one are the main cluster's.
pub const PEER: usize = 7;
pub const MIRROR: usize = 8;

pub const NAMES: [&str; 9] = ["n1", "n2", "n3", "n4", "n5", "n4-aae", "sweeper", "peer", "mirror"];

pub fn settings(machine: usize) -> Vec<(&'static str, &'static str)> {
    let own: &[_] = match machine {
        SPLIT => &[("node.roles", "gateway,vnode,control,repl")],
        AAE => &[("node.roles", "aae"), ("aae.vnode", "n4")],
        // Its logs get long.
        1 => &[("storage.erase_within", "5m")],
        SWEEPER => &[("node.roles", "gateway,sweeper")],
        _ => &[],
    };
    let common = [
        ("aae.exchange_interval", "2s"),
        ("repl.full_sync_interval", "10s"),
        ("cluster.ring_size", "16"),
        ("storage.memory", "16MiB"),
        ("storage.reserve", "1MiB"),
        ("storage.erase_within", "30s"),
    ];
    [&common, own].concat()
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DiskState {
    #[default]
    Sound,
    Full,
    /// Its work waits until it is sound again.
    Stalled,
    /// Some of its work fails.
    Failing,
}

pub struct Exit {
    /// Whether it stopped in good order, with an error.
    pub has_given_up: bool,
    pub how: String,
}

/// Machines go by their places in [`NAMES`]. An empty store's name means the whole data directory.
pub trait Machines: Send {
    /// Only then can a disk be [`DiskState::Stalled`] or [`DiskState::Failing`].
    fn is_simulated(&self) -> bool;
    fn client(&self, machine: usize) -> Client;
    /// Where another cluster reaches it.
    fn address_for_peers(&self, machine: usize) -> String;
    /// Where the main cluster can keep backups.
    fn repositories(&self) -> Vec<String>;

    fn start(&mut self, machine: usize);
    fn is_running(&self, machine: usize) -> bool;
    /// How it ended, if it has ended by itself since the last call.
    fn exit(&mut self, machine: usize) -> Option<Exit>;
    fn kill(&mut self, machine: usize);
    /// Kills it, and loses some or all of what it has not fsynced.
    fn cut_power(&mut self, machine: usize);
    fn set_paused(&mut self, machine: usize, is_paused: bool);
    fn set_clock(&mut self, machine: usize, offset: &str);

    /// Sets the connections of each caller to each callee in the main cluster, and all that go from
    /// one cluster to another.
    fn set_links(&mut self, within: &dyn Fn(usize, usize) -> LinkState, between: LinkState);

    fn set_disk(&mut self, machine: usize, state: DiskState);
    fn wipe(&mut self, machine: usize, store: &str);
    /// Garbles a store's tables, or its write-ahead log.
    fn corrupt(&mut self, machine: usize, store: &str, extension: &str);
    fn save_copy(&mut self, machine: usize);
    fn has_copy(&self, machine: usize) -> bool;
    fn restore(&mut self, machine: usize, store: &str);

    fn log(&self, machine: usize) -> String;
    /// The sum of a counter over the main cluster's running machines.
    fn count(&self, metric: &'static str) -> BoxFuture<'_, u64>;
    /// Adds a line to the record of the faults.
    fn note(&mut self, what: std::fmt::Arguments);
}
