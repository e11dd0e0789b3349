//! What each limit's load costs at a tenth of the limit, at half and at the limit, on new nodes.

use std::time::Duration;

use ebb_tests::Process;
use proto::v1::Props;

use crate::figures::Figures;
use crate::figures::Target::AtMost;
use crate::limits::{self, Shape};
use crate::rig::{MIB, Rig};

/// A pod's. A load that takes a node past it is ended there.
const MEMORY_CAP_MIB: f64 = 2048.0;
/// Ten times the work, and a fifth for what runs vary by.
const GROWTH_MAX: f64 = 12.0;

pub async fn of_each_limit(figures: &mut Figures, only: &str) {
    for shape in limits::ALL.iter().filter(|shape| shape.name.contains(only)) {
        let tenth = measure(figures, shape, shape.limit / 10).await;
        // It tells a step, such as from memory to files, from a cost that keeps rising.
        measure(figures, shape, shape.limit / 2).await;
        let whole = measure(figures, shape, shape.limit).await;
        figures.judge(&whole, Some(&tenth), AtMost(GROWTH_MAX));
    }
}

/// Returns the name of its figure for processor time.
async fn measure(figures: &mut Figures, shape: &Shape, size: usize) -> String {
    let rig = Rig::start(Props::default()).await;
    let nodes = || rig.cluster.nodes.iter();
    let time = || nodes().map(Process::processor_time).sum::<Duration>();
    let written = || nodes().map(Process::bytes_written).sum::<u64>();
    let peak = || rig.highest(|node| node.memory("VmHWM"));
    let (time_before, written_before) = (time(), written());
    let load = async {
        (shape.load)(&rig, size).await;
        rig.quiet().await;
    };
    let cap = async {
        while peak() <= MEMORY_CAP_MIB {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    tokio::select! {
        () = load => {}
        () = cap => {}
    }
    let name = |figure: &str| format!("{} {size}: {figure}", shape.name);
    figures.add(&name("processor, s"), (time() - time_before).as_secs_f64());
    figures.add(&name("written, MiB"), (written() - written_before) as f64 / MIB);
    figures.add_judged(&name("peak memory, MiB"), peak(), AtMost(MEMORY_CAP_MIB));
    name("processor, s")
}
