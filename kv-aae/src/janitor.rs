//! Compacts the AAE store after removals, which brings the space back and spares the next sweep
//! a crawl over deleted entries.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use kv_core::garbage::is_worth_compacting;
use kv_core::{Result, keys};
use kv_rpc::Worker;
use kv_store::Pace;

use crate::Aae;
use crate::heads::{BY_SEGMENT, BY_TIME, Heads};

/// Roughly what a head takes in both families.
const HEAD_BYTES: u64 = 128;

pub struct Janitor {
    aae: Arc<Aae>,
    pace: Pace,
}

impl Janitor {
    pub fn new(aae: Arc<Aae>) -> Self {
        Self { aae, pace: Pace::default() }
    }
}

impl Worker for Janitor {
    const NAME: &'static str = "aae janitor";

    async fn step(&mut self) -> Result<Duration> {
        if let Some(fault) = self.aae.heads.db.fault() {
            self.aae.node.fail(fault.and("the node stops, and recovers when it is started again"));
        }
        let (mut pace, compactions) =
            (self.pace, self.aae.node.metrics.janitor_compactions.clone());
        let ran = self.aae.on_disk(move |heads| {
            let tidied = pace.run(heads.commits.load(Ordering::Relaxed), |_| {
                compactions.inc_by(tidy(heads)?.into());
                Ok(())
            });
            Ok((pace, tidied))
        });
        let tidied;
        (self.pace, tidied) = ran.await?;
        tidied.map(|()| Pace::TICK)
    }
}

/// Returns whether it compacted.
fn tidy(heads: &Heads) -> Result<bool> {
    let (all, removed) = (keys::everything(), heads.removed.load(Ordering::Relaxed));
    let bytes = heads.db.bytes_in(BY_SEGMENT, &all) + heads.db.bytes_in(BY_TIME, &all);
    if !is_worth_compacting(removed.saturating_mul(HEAD_BYTES), bytes) {
        return Ok(false);
    }
    heads.db.flush()?;
    heads.db.compact(BY_TIME, &all)?;
    heads.db.compact(BY_SEGMENT, &all)?;
    heads
        .db
        .set_meta("removed", &(heads.removed.fetch_sub(removed, Ordering::Relaxed) - removed))?;
    Ok(true)
}
