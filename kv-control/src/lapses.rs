//! The leader makes each change final whose undo window the agreed time has passed.

use std::sync::Arc;
use std::time::Duration;

use kv_cluster::Worker;
use kv_core::control::Command;
use kv_core::policy::window::Decision;
use kv_core::{Reason, Result, Stamp};

use crate::control::Control;

const TICK: Duration = Duration::from_secs(1);

pub(crate) struct Lapses {
    control: Arc<Control>,
    /// Under these versions of the catalog and the links, none is due before this.
    next: ((u64, u64), Stamp),
}

impl Lapses {
    pub fn new(control: Arc<Control>) -> Self {
        Self { control, next: Default::default() }
    }
}

impl Worker for Lapses {
    const NAME: &'static str = "undo windows";

    async fn step(&mut self) -> Result<Duration> {
        let (node, view) = (&self.control.node, self.control.node.view());
        let (basis, now) = ((view.catalog.changed_at, view.topology.changed_at), view.times.agreed);
        if !self.control.running()?.raft.is_leader() || (self.next.0 == basis && now < self.next.1)
        {
            return Ok(TICK);
        }
        let mut changes = view.catalog.open_changes();
        changes.retain(|(ticket, scope), _| {
            let decides = view.decides(ticket, scope);
            kv_cluster::planted!("final-at-a-peer", let decides = true);
            decides
        });
        self.next = (basis, changes.values().copied().min().unwrap_or(Stamp::MAX));
        let mut outcome = Ok(TICK);
        for ((ticket, scope), _) in changes.iter().filter(|(_, until)| **until <= now) {
            let lapse = async {
                let change = node.view().deciding((ticket, scope), Decision::Lapse, now)?;
                let asked = Some(node.asked_by(String::new()));
                node.propose_as(asked, Command::ChangeCatalog(Box::new(change))).await
            };
            match lapse.await {
                // One that has too many jobs before it holds up no other.
                Err(error) if error.reason == Reason::Overloaded => outcome = Err(error),
                // Or it has just been decided, or must wait until a hold has been placed.
                Err(error) if ![Reason::NoUndo, Reason::Held].contains(&error.reason) => {
                    return Err(error);
                }
                _ => {}
            }
        }
        outcome
    }
}
