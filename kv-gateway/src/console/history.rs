//! The last hour of every member's vitals, as this gateway has heard them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use kv_cluster::{Node, VitalsMeter, Worker};
use kv_core::cluster::report::Vitals;
use kv_core::{Name, Result};
use parking_lot::Mutex;

const SAMPLES: usize = 3600 / VitalsMeter::PERIOD.as_secs() as usize;

#[derive(Clone)]
pub struct History {
    node: Arc<Node>,
    samples: Arc<Mutex<VecDeque<BTreeMap<Name, Vitals>>>>,
}

fn together(a: Vitals, b: Vitals) -> Vitals {
    Vitals {
        requests: a.requests + b.requests,
        p99_micros: a.p99_micros.max(b.p99_micros),
        removals: a.removals + b.removals,
        free_bytes: a.free_bytes.into_iter().chain(b.free_bytes).min(),
    }
}

impl History {
    pub fn new(node: Arc<Node>) -> Self {
        Self { node, samples: Arc::default() }
    }

    /// Of one member or of all, oldest first. One that was down has none.
    pub fn of(&self, member: Option<&str>) -> Vec<Option<Vitals>> {
        let of_sample = |sample: &BTreeMap<Name, Vitals>| match member {
            Some(name) => sample.get(name).copied(),
            None => sample.values().copied().reduce(together),
        };
        self.samples.lock().iter().map(of_sample).collect()
    }
}

impl Worker for History {
    const NAME: &'static str = "console history";

    async fn step(&mut self) -> Result<Duration> {
        // Halfway between this member's own measurings, so that it takes each once.
        tokio::time::sleep(VitalsMeter::PERIOD / 2).await;
        let view = self.node.view();
        let heard = |name: &Name| Some((name.clone(), self.node.contact(name).current()?.vitals));
        let (sample, mut samples) =
            (view.topology.members.keys().filter_map(heard).collect(), self.samples.lock());
        if samples.len() == SAMPLES {
            samples.pop_front();
        }
        samples.push_back(sample);
        Ok(VitalsMeter::PERIOD / 2)
    }
}
