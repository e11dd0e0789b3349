//! One store's scrubs.
//!
//! 1. Once a second, date the store's new garbage. Go on when the oldest is due, or a job asks.
//! 2. Have the service delete what is dead, and take the places where garbage is suspected.
//! 3. Have the engine rewrite the files there that hold any, a few in each chore.
//! 4. If that covered the whole store, forget those places and their date.
//!
//! Invariant: garbage keeps its date, through restarts too, until no file holds it.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use kv_cluster::{Node, Worker};
use kv_core::layout::keys::KeyRange;
use kv_core::{Result, Stamp};
use kv_store::{Db, Family};
use tokio::time::Instant;

use crate::keeper::Keeper;
use crate::requests::{Requests, Waiting};

const TICK: Duration = Duration::from_secs(1);
const REMEDY: &str = "see its log for a scrub that fails, and that its disk has room; or raise \
                      storage.erase_within above what a rewrite of the store takes";

pub struct Scrubber<K> {
    node: Arc<Node>,
    keeper: K,
    requests: Arc<Requests>,
    /// Of the last scrub of the whole store.
    took: Duration,
    chance: f64,
    retry_at: Instant,
}

impl<K: Keeper> Worker for Scrubber<K> {
    const NAME: &'static str = "scrubber";

    async fn step(&mut self) -> Result<Duration> {
        self.keeper.watch().await?;
        let (since, deadline) = (self.date().await?, self.node.deadline());
        let due_from =
            self.node.clock.unchecked().minus(deadline.scrub_after(self.took, self.chance));
        let is_due =
            since.is_some_and(|since| since <= due_from) && self.retry_at <= Instant::now();
        kv_cluster::planted!("no-deadline", let is_due = false);
        let Waiting { mut prefixes, replies } = std::mem::take(&mut *self.requests.waiting.lock());
        if !is_due && replies.is_empty() {
            tokio::time::timeout(TICK, self.requests.arrived.notified()).await.ok();
            return Ok(Duration::ZERO);
        }
        prefixes.extend(is_due.then(Vec::new));
        let began = Instant::now();
        let scrubbed = tokio::select! {
            scrubbed = self.scrub(&prefixes) => scrubbed,
            Err(error) = self.keep_dating() => Err(error),
        };
        match &scrubbed {
            Ok(()) if is_due => self.took = began.elapsed(),
            Ok(()) => {}
            Err(error) => {
                tracing::warn!(store = K::DIRECTORY, %error, "a scrub has failed");
                self.retry_at = Instant::now() + deadline.retry_after();
            }
        }
        // A job may have stopped waiting.
        replies.into_iter().for_each(|reply| drop(reply.send(scrubbed.clone())));
        Ok(Duration::ZERO)
    }
}

impl<K: Keeper> Scrubber<K> {
    pub fn new(node: &Arc<Node>, keeper: K, requests: &Arc<Requests>) -> Self {
        Self {
            node: node.clone(),
            keeper,
            requests: requests.clone(),
            took: Duration::ZERO,
            chance: node.random.fraction(),
            retry_at: Instant::now(),
        }
    }

    async fn date(&self) -> Result<Option<Stamp>> {
        let owner = self.keeper.owner();
        let since = owner.litter.lock().since(self.node.clock.unchecked());
        self.node.report_garbage(K::DIRECTORY, since, REMEDY);
        if !owner.litter.lock().is_stored() {
            owner.look(|_| ()).await?;
        }
        Ok(since)
    }

    async fn keep_dating(&self) -> Result<Infallible> {
        loop {
            tokio::time::sleep(TICK).await;
            self.date().await?;
        }
    }

    async fn scrub(&self, prefixes: &BTreeSet<Vec<u8>>) -> Result<()> {
        let (owner, everything) = (self.keeper.owner(), BTreeSet::from([Vec::new()]));
        let is_whole = prefixes.is_superset(&everything);
        // What cannot go yet holds nothing else up.
        let has_let_go = self.keeper.let_go().await;
        let places = match is_whole {
            true => owner.litter.lock().begin_scrub(),
            false => owner.litter.lock().places(),
        };
        // The last batch that those tell of may not be committed yet.
        owner.look(|_| ()).await?;
        let families = owner.chore(|db| db.begin_scrub().map(|()| db.families().to_vec())).await?;
        for family in families {
            let scopes = if K::BY_BUCKET.contains(&family) { prefixes } else { &everything };
            let ranges = places.get(family).map(|suspects| suspects.within(scopes));
            self.rewrite(family, ranges.unwrap_or_default().into()).await?;
        }
        owner.chore(Db::end_scrub).await.and(has_let_go)?;
        if is_whole {
            owner.litter.lock().end_scrub();
        }
        self.node.metrics.scrubs.inc();
        Ok(())
    }

    async fn rewrite(&self, family: Family, ranges: Arc<[KeyRange]>) -> Result<()> {
        let mut next = Some(Vec::new());
        while let (Some(from), ranges) = (next, ranges.clone()) {
            let step =
                self.keeper.owner().chore(move |db| db.scrub(family, &ranges, &from)).await?;
            self.node.metrics.scrubbed_bytes.inc_by(step.bytes);
            next = step.next;
        }
        Ok(())
    }
}
