//! Measures what this member does, for the consoles' charts. The figures travel in its pings.

use std::sync::Arc;
use std::time::Duration;

use kv_core::Result;
use kv_core::cluster::report::Vitals;

use crate::node::Node;
use crate::worker::Worker;

pub struct VitalsMeter {
    node: Arc<Node>,
    removed: u64,
}

impl VitalsMeter {
    pub const PERIOD: Duration = Duration::from_secs(10);

    pub fn new(node: Arc<Node>) -> Self {
        Self { node, removed: 0 }
    }
}

impl Worker for VitalsMeter {
    const NAME: &'static str = "vitals";

    async fn step(&mut self) -> Result<Duration> {
        let metrics = &self.node.metrics;
        let ((requests, p99_micros), removed) =
            (metrics.latencies.take(), metrics.erased.get() + metrics.reaped.get());
        let removals = removed - std::mem::replace(&mut self.removed, removed);
        let free_bytes = Some(metrics.disk_free_bytes.get().unsigned_abs());
        self.node.edit_report(|own| {
            let free_bytes = free_bytes.filter(|_| own.store.as_ref().is_some_and(|it| it.is_open));
            own.vitals = Vitals { requests, p99_micros, removals, free_bytes };
        });
        Ok(Self::PERIOD)
    }
}
