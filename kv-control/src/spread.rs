//! The leader's part of [`kv_core::replication::spread`]: it samples the shared time of every
//! connected cluster.

use std::sync::Arc;
use std::time::Duration;

use kv_cluster::Worker;
use kv_core::replication::spread::Rounds;
use kv_core::{Result, Stamp};
use kv_replicas::HasReplicas;

use crate::control::Control;

pub(crate) struct Spreader {
    control: Arc<Control>,
    rounds: Rounds,
    rewind_version: u64,
}

impl Spreader {
    pub fn new(control: Arc<Control>) -> Self {
        Self { control, rounds: Rounds::default(), rewind_version: 0 }
    }
}

impl Worker for Spreader {
    const NAME: &'static str = "spread";

    async fn step(&mut self) -> Result<Duration> {
        let (node, agreed) = (&self.control.node, self.control.node.view().times.agreed);
        let view = node.view_where(|view| view.times.agreed != agreed).await;
        if !self.control.running()?.raft.is_leader() {
            return Ok(Duration::ZERO);
        }
        if std::mem::replace(&mut self.rewind_version, view.rewind_version()) != self.rewind_version
        {
            self.rounds = Rounds::default();
        }
        // A peer that does not answer holds the spread back, and is a blocker already.
        let Ok(group) = node.replicas().survey(&view, |_| true).await else {
            return Ok(Duration::ZERO);
        };
        let ours = node.standing(&view);
        let standings = group.iter().map(|(_, theirs)| theirs).chain([&ours]);
        let shared = standings.map(|of| of.shared.min(of.delivered)).fold(Stamp::MAX, Stamp::min);
        let taken_by = node.clock.now()?.plus(view.topology.max_clock_offset);
        if let Some(spread) = self.rounds.observe(shared, taken_by, group.len()) {
            *self.control.spread.lock() = (self.rewind_version, spread);
        }
        Ok(Duration::ZERO)
    }
}
