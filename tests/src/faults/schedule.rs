//! The faults of a seed. They come in storms, with a calm after each in which the cluster must
//! heal. A storm has a blow, which may cost a store, at times a second that leaves some copy of
//! everything, and many passing faults that overlap them and each other.

use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};

use super::machines::{AAE, PEER, SWEEPER};
use crate::LinkState;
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
    PowerCut(usize),
    /// A power cut of every machine of every cluster.
    Blackout,
    StalledDisk(usize),
    FailingDisk(usize),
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
    /// It strikes the next of them.
    pub second_blow: Option<Blow>,
    pub faults: Vec<(std::ops::Range<Duration>, Fault)>,
    pub length: Duration,
}

/// The name of an enum's variant.
pub fn name(of: &impl std::fmt::Debug) -> String {
    format!("{of:?}").chars().take_while(char::is_ascii_alphabetic).collect()
}

fn fault(rng: &mut StdRng, bad_clock: usize, has_sick_disks: bool) -> Fault {
    let (node, state) =
        (rng.random_range(0..AAE), *[LinkState::Cut, LinkState::Stalled].choose(rng).unwrap());
    match rng.random_range(0..if has_sick_disks { 18 } else { 16 }) {
        0 | 1 => Fault::Kill(node),
        2 | 14 => Fault::PowerCut(node),
        3 => Fault::KillService(*[AAE, SWEEPER].choose(rng).unwrap()),
        4 => Fault::KillPeer,
        5 => Fault::Pause(rng.random_range(0..PEER)),
        6 | 7 => Fault::Partition(node, rng.random_range(0..PEER), state),
        8 => Fault::OneWay { node, outward: rng.random(), state },
        9 => Fault::Delay(node, Duration::from_millis(rng.random_range(20..400))),
        10 => Fault::Skew(
            bad_clock,
            ["+1day", "-1day", "+30s", "-30s", "+2s", "-2s"].choose(rng).unwrap(),
        ),
        11 => Fault::Drift(node, ["+150ms", "-150ms"].choose(rng).unwrap()),
        12 => Fault::PeerCut(state),
        13 => Fault::PeerLag,
        15 if rng.random() => Fault::Blackout,
        15 => Fault::Kill(node),
        16 => Fault::StalledDisk(node),
        _ => Fault::FailingDisk(node),
    }
}

/// The control plane must keep its majority, and every partition one of its three stores.
fn second_blow(rng: &mut StdRng, first: Blow) -> Option<Blow> {
    let among: &[_] = match first {
        Blow::Wipe("vnode") | Blow::Restore("vnode") | Blow::Corrupt("vnode", _) => {
            &[Blow::Wipe("vnode"), Blow::Restore("vnode"), Blow::Wipe("control")]
        }
        Blow::Wipe("") | Blow::Restore("") => &[Blow::Wipe("vnode"), Blow::Restore("vnode")],
        _ => &[Blow::Wipe("aae"), Blow::Restore("aae"), Blow::Corrupt("aae", "sst")],
    };
    among.choose(rng).copied().filter(|_| rng.random_bool(0.3))
}

impl Blow {
    pub fn costs_records(self) -> bool {
        matches!(
            self,
            Self::Wipe("" | "vnode") | Self::Restore("" | "vnode") | Self::Corrupt("vnode", _)
        )
    }
}

pub fn draw(seed: u64, length: Duration, has_sick_disks: bool) -> Vec<Storm> {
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
            let fault = fault(rng, bad_clock, has_sick_disks);
            let millis = if fault == Fault::Blackout { 300..1500 } else { 1000..10_000 };
            faults
                .push((at..STORM.min(at + Duration::from_millis(rng.random_range(millis))), fault));
            at += Duration::from_millis(rng.random_range(500..5000));
        }
        let blow = blows.pop().unwrap();
        Storm {
            blow,
            second_blow: second_blow(rng, blow),
            victim: rng.random_range(0..12),
            faults,
            length: STORM,
        }
    };
    (0..length.as_secs().div_ceil(CYCLE.as_secs())).map(storm).collect()
}

pub fn describe(storms: &[Storm]) -> String {
    let mut text = String::new();
    for Storm { blow, second_blow, victim, faults, .. } in storms {
        text += &format!("{blow:?} on victim {victim}, and {second_blow:?}\n");
        text.extend(faults.iter().map(|(span, fault)| format!("  {span:.1?} {fault:?}\n")));
    }
    text
}
