//! The leader starts the job of each hold that needs one and has none.

use std::sync::Arc;
use std::time::Duration;

use kv_cluster::Worker;
use kv_core::{Reason, Result};

use crate::control::Control;

const TICK: Duration = Duration::from_millis(500);

pub(crate) struct HoldJobs(pub Arc<Control>);

impl Worker for HoldJobs {
    const NAME: &'static str = "holds";

    async fn step(&mut self) -> Result<Duration> {
        let node = &self.0.node;
        node.view_where(|view| view.holds_without_a_job().next().is_some()).await;
        let view = node.view();
        if !self.0.running()?.raft.is_leader() {
            return Ok(TICK);
        }
        for spec in Vec::from_iter(view.holds_without_a_job().filter_map(|hold| hold.job())) {
            match node.start_job(Some(node.asked_by(String::new())), spec).await {
                Err(error) if error.reason == Reason::Overloaded => break,
                Err(error) if error.reason != Reason::Conflict => return Err(error),
                _ => {}
            }
        }
        Ok(TICK)
    }
}
