//! Acts on one page of a round, a turn at a time, and counts what became of its keys.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;

use kv_core::cluster::job::Task;
use kv_core::scans::fold::{Page, Select};
use kv_core::{Address, Object, Result, View};
use kv_replicas::HasReplicas;
use proto::internal::{Origin, Outcome, Write, WriteRequest};

use crate::round::REAP_PAGE_KEYS;
use crate::run::Run;

pub type Heads = [(Address, Object)];

/// What became of a page.
#[derive(Debug, Default)]
pub struct Tally {
    /// For each key: how many primaries answered for it, and how many of them it changed.
    pub votes: Vec<(u8, u8)>,
    /// The keys that have a held value, each with its holds.
    pub held: BTreeMap<usize, Vec<String>>,
    pub busy: bool,
}

impl Tally {
    pub fn new(keys: usize) -> Self {
        Self { votes: vec![(0, 0); keys], ..Self::default() }
    }

    fn take(&mut self, key: usize, outcome: Outcome) {
        self.vote(key, outcome.is_changed());
        if !outcome.holds.is_empty() {
            self.held.insert(key, outcome.holds);
        }
    }

    pub fn vote(&mut self, key: usize, changed: bool) {
        self.votes[key].0 += 1;
        self.votes[key].1 += u8::from(changed);
    }
}

impl Run {
    pub async fn work_on(&self, select: &Select, page: &Page, rank: usize) -> Result<()> {
        self.progress.lock().counts.examined += page.examined;
        let reaps = matches!(self.task_for(select), Task::Reap | Task::SweepTombstones);
        let keys = if reaps { REAP_PAGE_KEYS } else { self.pace.turn_keys() };
        for heads in page.heads.chunks(keys) {
            self.take_turn(select, heads, rank).await?;
        }
        Ok(())
    }

    fn task_for(&self, select: &Select) -> Task {
        let is_purges_reap = self.spec.task.is_purge() && select.is_of_tombstones();
        if is_purges_reap { Task::Reap } else { self.spec.task }
    }

    async fn take_turn(&self, select: &Select, heads: &Heads, rank: usize) -> Result<()> {
        let task = self.task_for(select);
        let _turn = self.pace.admit(heads.len()).await?;
        let (view, _) = self.node.serving()?;
        let tally = match task {
            Task::Erase { .. } => self.erase(&view, select, heads).await?,
            Task::Apply { .. }
            | Task::Drop
            | Task::SweepExpired
            | Task::Pin(_)
            | Task::Unpin(_) => self.expire(&view, select, heads).await?,
            Task::Reap | Task::SweepTombstones => self.reap(&view, heads).await?,
            Task::Repair => self.repair(heads).await?,
            Task::Transfer | Task::Backup | Task::Prune | Task::Restore => return Ok(()),
            Task::Replicate => self.replicate(&view, heads).await?,
        };
        self.pace.note_busy(tally.busy);
        if task == self.spec.task {
            let only_held = tally.held.keys().filter(|&&at| tally.votes[at].1 == 0).count();
            self.found.fetch_add(heads.len() - only_held, Ordering::Relaxed);
            if !matches!(select, Select::Overdue { .. }) {
                self.count(select, heads, tally, rank);
            }
        } else {
            // A purge's counts are of what it erases.
            let reaped = tally.votes.iter().filter(|(_, changed_at)| *changed_at > 0).count();
            self.found.fetch_add(reaped, Ordering::Relaxed);
            self.node.metrics.reaped.inc_by(reaped as u64);
        }
        Ok(())
    }

    async fn repair(&self, heads: &Heads) -> Result<Tally> {
        let addresses: Vec<_> = heads.iter().map(|(address, _)| address.clone()).collect();
        let reconciled = self.node.replicas().reconcile(&addresses).await?;
        for (name, error) in reconciled.full {
            self.missed(&name, error);
        }
        let votes = addresses
            .iter()
            .map(|address| (1, reconciled.changed.contains(address).into()))
            .collect();
        Ok(Tally { votes, busy: reconciled.busy, ..Tally::default() })
    }

    async fn replicate(&self, view: &View, heads: &Heads) -> Result<Tally> {
        let peer = view.topology.peer(self.spec.peer.as_deref().unwrap_or_default())?;
        let addresses: Vec<_> = heads.iter().map(|(address, _)| address.clone()).collect();
        self.node.replicas().deliver(peer, &addresses).await?;
        Ok(Tally { votes: vec![(1, 1); heads.len()], ..Tally::default() })
    }

    /// Counts each key once. After the first scan of a partition, a key counts only if it was
    /// still untouched at every primary that answered: otherwise it is a straggling replica.
    fn count(&self, select: &Select, heads: &Heads, tally: Tally, rank: usize) {
        let mut progress = self.progress.lock();
        let is_first_scan = rank == 0 && progress.rounds == 0;
        let (mut changed, mut skipped, mut passed) = (0, 0, 0);
        let held =
            if is_first_scan && !self.is_for_hidden_terms(select) { tally.held.len() } else { 0 };
        for (at, ((address, _), (answered, changed_at))) in
            heads.iter().zip(tally.votes).enumerate()
        {
            if changed_at > 0 && (is_first_scan || changed_at == answered) {
                changed += 1;
                if self.spec.task.is_purge() || self.spec.task.is_sweep() {
                    progress.count_in(&match self.spec.bucket_type() {
                        Some(_) => address.bucket().to_owned(),
                        None => proto::words::scope(address.bucket_type(), address.bucket()),
                    });
                }
            } else if tally.held.contains_key(&at) {
                passed += u64::from(held > 0);
            } else if is_first_scan && answered > 0 {
                skipped += 1;
            }
        }
        if let Task::Erase { .. } = self.spec.task {
            progress.note_holds(tally.held.into_values().flatten());
        }
        progress.counts.matched += changed + skipped + passed;
        progress.counts.held += held as u64;
        progress.counts.changed += changed;
        progress.counts.skipped += skipped;
        match self.spec.task {
            Task::Reap | Task::SweepTombstones => self.node.metrics.reaped.inc_by(changed),
            Task::Repair | Task::Replicate => 0,
            _ => self.node.metrics.erased.inc_by(changed),
        };
    }

    /// Sends writes, each with its place in the page, to the primaries, and adds up their answers.
    pub async fn send(
        &self,
        view: &View,
        writes: Vec<(usize, Write)>,
        relay: bool,
        tally: &mut Tally,
    ) -> Result<()> {
        let (places, writes): (Vec<_>, _) = writes.into_iter().unzip();
        // Or a power cut would have the job erase, and count, the same keys again.
        let sync = matches!(self.spec.task, Task::Erase { .. });
        let (origin, purges) = (Origin::Job.into(), self.spec.task.is_purge());
        let request = WriteRequest { writes, sync, origin, relay, purges, ..Default::default() };
        for (name, share, response) in self.node.replicas().write_primaries(view, request).await? {
            let response = match response {
                Ok(response) => response,
                Err(error) => {
                    self.missed(&name, error);
                    continue;
                }
            };
            tally.busy |= response.busy;
            for (at, outcome) in share.into_iter().zip(response.outcomes) {
                match outcome.into_result() {
                    Ok(outcome) => tally.take(places[at], outcome),
                    Err(error) => self.missed(&name, error),
                }
            }
        }
        Ok(())
    }
}
