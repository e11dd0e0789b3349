//! The leader removes the audit trail's events when they are older than `audit.retention`.

use std::sync::Arc;
use std::time::Duration;

use kv_cluster::Worker;
use kv_core::Result;
use kv_core::Stamp;
use kv_core::base::limits::DAY;
use kv_core::cluster::audit::{Link, Query, Span};
use kv_core::control::{Asked, Command};

use crate::control::{Control, Running};

const LOOK: Duration = Duration::from_secs(5);
const PAGE_EVENTS: usize = 100;

pub(crate) struct Trimmer(pub Arc<Control>);

/// The last of the oldest events that are all due. Trims alone are not worth another.
async fn last_due(running: &Running, span: Span, due: Stamp) -> Result<Option<Link>> {
    let (mut next, mut last, mut has_others) = (Some(0), None, false);
    while let Some(after) = next {
        let query = Query { after, limit: PAGE_EVENTS, ..Query::default() };
        let page = running.log.events(span.clone(), query).await?;
        next = page.next.filter(|_| page.events.iter().all(|event| event.at < due));
        for event in page.events.iter().take_while(|event| event.at < due) {
            (last, has_others) = (Some(event.link()), has_others || !event.is_trim());
        }
    }
    Ok(last.filter(|_| has_others))
}

impl Worker for Trimmer {
    const NAME: &'static str = "audit retention";

    async fn step(&mut self) -> Result<Duration> {
        let (running, node) = (self.0.running()?, &self.0.node);
        let view = node.view();
        let Some(retention) = view.audit_retention().filter(|_| running.raft.is_leader()) else {
            return Ok(LOOK);
        };
        let (span, at) =
            (running.machine.read(|state| state.trail.span.clone()), view.times.agreed);
        if let Some(through) = last_due(running, span, at.minus(retention)).await? {
            let asked = Asked { by: String::new(), at };
            node.propose_as(Some(asked), Command::TrimTrail(through)).await?;
        }
        Ok((retention / 10).min(DAY))
    }
}
