//! The last hour of every member's vitals, as this gateway has heard them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use kv_cluster::{Node, VitalsMeter, Worker};
use kv_core::cluster::job::{Job, JobId, JobState};
use kv_core::cluster::report::Vitals;
use kv_core::{Name, Result, Stamp};
use parking_lot::Mutex;

const SAMPLES: usize = 3600 / VitalsMeter::PERIOD.as_secs() as usize;

#[derive(Clone)]
pub struct History {
    node: Arc<Node>,
    samples: Arc<Mutex<VecDeque<BTreeMap<Name, Vitals>>>>,
    /// The jobs that were running at the last two samples.
    running: Arc<Mutex<[Running; 2]>>,
}

/// What each had matched, and when it saved that.
type Running = BTreeMap<JobId, (u64, Stamp)>;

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
        Self { node, samples: Arc::default(), running: Arc::default() }
    }

    /// Keys a second. Unlike the average since its start, it leaves pauses out.
    pub fn recent_rate(&self, job: &Job) -> Option<f64> {
        let (matched, at) = *self.running.lock().iter().find_map(|sample| sample.get(&job.id))?;
        let (keys, span) =
            (job.progress.counts.matched.checked_sub(matched)?, job.updated_at.since(at));
        (span >= VitalsMeter::PERIOD / 4).then(|| keys as f64 / span.as_secs_f64())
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
        let running = view.jobs.values().filter(|job| job.state == JobState::Running);
        let running = running.map(|job| (job.id, (job.progress.counts.matched, job.updated_at)));
        let latest = std::mem::replace(&mut self.running.lock()[1], running.collect());
        self.running.lock()[0] = latest;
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
