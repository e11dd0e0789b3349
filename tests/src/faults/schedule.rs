//! The faults of a seed. They come in storms, with a calm after each in which the cluster must
//! heal. A storm has one blow, which may cost a store, and many passing faults that overlap it and
//! each other. Two blows at once could take every copy of a write, which no promise covers.

use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};

use crate::LinkState;

/// The places of the main cluster's processes: five storage nodes, and then these two.
pub const AAE: usize = 5;
pub const SWEEPER: usize = 6;
pub const PROCESSES: usize = 7;
const STORM: Duration = Duration::from_secs(20);
/// Roughly a storm and its calm.
const CYCLE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Blow {
    Wipe(&'static str),
    Restore(&'static str),
    /// A store, and which kind of its files.
    Corrupt(&'static str, &'static str),
    FullDisk,
    /// The spare node joins or, if it has, the victim leaves.
    Resize,
    /// The victim leaves while the spare joins.
    Replace,
    Evict,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Kill(usize),
    KillService(usize),
    KillPeer,
    Pause(usize),
    /// These two against the rest.
    Partition(usize, usize, LinkState),
    /// Only the calls from the node, or only those to it.
    OneWay {
        node: usize,
        outward: bool,
        state: LinkState,
    },
    Delay(usize, Duration),
    /// Beyond `max_clock_offset`.
    Skew(usize, &'static str),
    /// Within it.
    Drift(usize, &'static str),
    PeerCut(LinkState),
    PeerLag,
}

#[derive(Clone, Debug)]
pub struct Storm {
    pub blow: Blow,
    /// Counts through the storage nodes that can take the blow.
    pub victim: usize,
    pub faults: Vec<(std::ops::Range<Duration>, Fault)>,
    pub length: Duration,
}

/// The name of an enum's variant.
pub fn name(of: &impl std::fmt::Debug) -> String {
    format!("{of:?}").chars().take_while(char::is_ascii_alphabetic).collect()
}

fn fault(rng: &mut StdRng, bad_clock: usize) -> Fault {
    let (node, state) =
        (rng.random_range(0..AAE), *[LinkState::Cut, LinkState::Stalled].choose(rng).unwrap());
    match rng.random_range(0..14) {
        0..3 => Fault::Kill(node),
        3 => Fault::KillService(*[AAE, SWEEPER].choose(rng).unwrap()),
        4 => Fault::KillPeer,
        5 => Fault::Pause(rng.random_range(0..PROCESSES)),
        6 | 7 => Fault::Partition(node, rng.random_range(0..PROCESSES), state),
        8 => Fault::OneWay { node, outward: rng.random(), state },
        9 => Fault::Delay(node, Duration::from_millis(rng.random_range(20..400))),
        10 => Fault::Skew(
            bad_clock,
            ["+1day", "-1day", "+30s", "-30s", "+2s", "-2s"].choose(rng).unwrap(),
        ),
        11 => Fault::Drift(node, ["+150ms", "-150ms"].choose(rng).unwrap()),
        12 => Fault::PeerCut(state),
        _ => Fault::PeerLag,
    }
}

pub fn draw(seed: u64, length: Duration) -> Vec<Storm> {
    let rng = &mut StdRng::seed_from_u64(seed);
    let mut blows = Vec::new();
    let storm = |_| {
        if blows.is_empty() {
            let mut pick = |among: &[&'static str]| *among.choose(rng).unwrap();
            blows = vec![
                Blow::Wipe(pick(&["", "", "vnode", "aae"])),
                Blow::Restore(pick(&["", "vnode"])),
                Blow::Corrupt(
                    pick(&["vnode", "vnode", "aae", "control"]),
                    pick(&["sst", "sst", "log"]),
                ),
                Blow::FullDisk,
                Blow::Resize,
                Blow::Replace,
                Blow::Evict,
            ];
            blows.shuffle(rng);
        }
        // Only one clock may be wrong.
        let (bad_clock, mut faults, mut at) =
            (rng.random_range(0..AAE), Vec::new(), Duration::ZERO);
        while at < STORM {
            let until = STORM.min(at + Duration::from_millis(rng.random_range(1000..10_000)));
            faults.push((at..until, fault(rng, bad_clock)));
            at += Duration::from_millis(rng.random_range(500..5000));
        }
        Storm { blow: blows.pop().unwrap(), victim: rng.random_range(0..12), faults, length: STORM }
    };
    (0..length.as_secs().div_ceil(CYCLE.as_secs())).map(storm).collect()
}

pub fn describe(storms: &[Storm]) -> String {
    let mut text = String::new();
    for Storm { blow, victim, faults, .. } in storms {
        text += &format!("{blow:?} on victim {victim}\n");
        text.extend(faults.iter().map(|(span, fault)| format!("  {span:.1?} {fault:?}\n")));
    }
    text
}
