//! Compacts the AAE store after removals, which brings the space back and spares the next sweep
//! a crawl over deleted entries.

use std::sync::Arc;

use std::time::Duration;

use kv_cluster::{Tidying, Worker};
use kv_core::Result;
use kv_core::layout::keys;
use kv_core::policy::garbage::is_worth_compacting;
use kv_store::{Db, Thoroughness};

use crate::aae::Aae;
use crate::heads::{BY_SEGMENT, BY_TIME, Compacted};

/// Roughly what a head takes in both families.
const HEAD_BYTES: u64 = 128;

pub struct Janitor {
    aae: Arc<Aae>,
    tidying: Tidying,
}

impl Janitor {
    pub fn new(aae: Arc<Aae>) -> Self {
        Self { aae, tidying: Tidying::default() }
    }
}

impl Worker for Janitor {
    const NAME: &'static str = "aae janitor";

    async fn step(&mut self) -> Result<Duration> {
        let Aae { node, db, owner, .. } = &*self.aae;
        if let Some(fault) = db.fault() {
            node.fail(fault.and("the node stops, and recovers when it is started again"));
        }
        let wear = owner.look(|heads| heads.wear).await?;
        let tidy = |_| async move {
            if owner.chore(move |db| compact(db, wear.removed)).await? {
                owner.ask(Compacted(wear.removed)).await?;
                node.metrics.janitor_compactions.inc();
            }
            Ok(())
        };
        self.tidying.if_rested(wear.commits, tidy).await.map(|()| Tidying::TICK)
    }
}

/// Returns whether that was worth it.
fn compact(db: &Db, removed: u64) -> Result<bool> {
    let all = keys::everything();
    let bytes = db.bytes_in(BY_SEGMENT, &all) + db.bytes_in(BY_TIME, &all);
    if !is_worth_compacting(removed.saturating_mul(HEAD_BYTES), bytes, false) {
        return Ok(false);
    }
    db.flush()?;
    db.compact(BY_TIME, &all, Thoroughness::Usual)?;
    db.compact(BY_SEGMENT, &all, Thoroughness::Usual).map(|()| true)
}
