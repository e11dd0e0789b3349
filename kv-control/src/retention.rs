//! The leader removes the audit trail's events when they are older than `audit.retention`.
//!
//! It removes only what was due at its previous look too, which is up to a day before. So clocks
//! that have all run ahead can be set right before they cost the trail.

use std::sync::Arc;
use std::time::Duration;

use kv_cluster::Worker;
use kv_core::base::limits::DAY;
use kv_core::cluster::audit::{Event, Link, Query};
use kv_core::control::Command;
use kv_core::{Result, Stamp};

use crate::control::{Control, Running};

const UNTIL_REGISTERED: Duration = Duration::from_secs(1);
const PAGE_EVENTS: usize = 100;

pub(crate) struct Trimmer {
    pub control: Arc<Control>,
    /// What was due at the previous look.
    pub was_due: Stamp,
}

/// The last of the oldest events that are all due. Trims alone are not worth another.
async fn last_due(running: &Running, due: Stamp, now: Stamp) -> Result<Option<Link>> {
    let span = running.machine.read(|state| state.trail.span.clone());
    // One from before a rewind is older than those that follow it.
    let may_go = |event: &&Event| event.at < due || event.at > now.plus(DAY);
    let (mut next, mut last, mut has_others) = (Some(0), None, false);
    while let Some(after) = next {
        let query = Query { after, limit: PAGE_EVENTS, ..Query::default() };
        let page = running.log.events(span.clone(), query).await?;
        next = page.next.filter(|_| page.events.iter().all(|event| may_go(&event)));
        for event in page.events.iter().take_while(may_go).filter(|event| event.at < due) {
            (last, has_others) = (Some(event.link()), has_others || !event.is_trim());
        }
    }
    Ok(last.filter(|_| has_others))
}

impl Worker for Trimmer {
    const NAME: &'static str = "audit retention";

    async fn step(&mut self) -> Result<Duration> {
        let (running, node) = (self.control.running()?, &self.control.node);
        let view = node.view();
        let Some(retention) = view.audit_retention() else { return Ok(UNTIL_REGISTERED) };
        let (now, is_due) = (view.times.agreed, view.times.agreed.minus(retention));
        if running.raft.is_leader()
            && let Some(through) = last_due(running, self.was_due.min(is_due), now).await?
        {
            let asked = node.asked_by(String::new());
            node.propose_as(Some(asked), Command::TrimTrail(through)).await?;
        }
        self.was_due = is_due;
        Ok((retention / 10).min(DAY))
    }
}
