//! Acts on one page of a round, and counts what became of its keys.

use std::collections::BTreeMap;
use std::sync::Arc;

use kv_cluster::Node;
use kv_core::cluster::job::{Job, Progress, Task};
use kv_core::scans::fold::{Page, Select};
use kv_core::{Address, Error, Name, Object, Result, View};
use kv_replicas::HasReplicas;
use parking_lot::Mutex;
use proto::Wire;
use proto::internal::{Origin, Outcome, WorkResponse, Write, WriteRequest};

pub type Heads = [(Address, Object)];

/// What became of a page.
#[derive(Debug, Default)]
pub struct Tally {
    /// For each key: how many primaries answered for it, and how many of them it changed.
    pub votes: Vec<(u8, u8)>,
    /// The keys that have a held value, each with its holds.
    pub held: BTreeMap<usize, Vec<String>>,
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

pub struct Turn<'a> {
    pub node: &'a Arc<Node>,
    pub job: Arc<Job>,
    /// Whether no other scan of the job has been through the page's partitions.
    is_first_scan: bool,
    progress: Mutex<Progress>,
    report: Mutex<WorkResponse>,
}

impl<'a> Turn<'a> {
    pub fn new(node: &'a Arc<Node>, job: Arc<Job>, is_first_scan: bool) -> Self {
        Self { node, job, is_first_scan, progress: Mutex::default(), report: Mutex::default() }
    }

    pub fn report(self) -> WorkResponse {
        // A reap waits for this time, which by a wrong clock can be days away.
        let clock = self.node.clock.now().unwrap_or(self.node.view().times.agreed).0;
        let done = self.progress.into_inner().to_wire();
        WorkResponse { done, clock, ..self.report.into_inner() }
    }

    /// Notes that something was left out at a member.
    pub fn missed(&self, name: &Name, error: Error) {
        self.report.lock().failures.entry(name.to_string()).or_insert_with(|| error.into());
    }

    fn task_for(&self, select: &Select) -> Task {
        let is_purges_reap = self.job.spec.task.is_purge() && select.is_of_tombstones();
        if is_purges_reap { Task::Reap } else { self.job.spec.task }
    }

    pub async fn work_on(&self, select: &Select, page: &Page) -> Result<()> {
        self.progress.lock().counts.examined += page.examined;
        let (task, heads) = (self.task_for(select), &page.heads[..]);
        if heads.is_empty() {
            return Ok(());
        }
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
        if task == self.job.spec.task {
            let only_held = tally.held.keys().filter(|&&at| tally.votes[at].1 == 0).count();
            self.report.lock().found += (heads.len() - only_held) as u64;
            if !matches!(select, Select::Overdue { .. }) {
                self.count(select, heads, tally);
            }
        } else {
            // A purge's counts are of what it erases.
            let reaped = tally.votes.iter().filter(|(_, changed_at)| *changed_at > 0).count();
            self.report.lock().found += reaped as u64;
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
        Ok(Tally { votes, ..Tally::default() })
    }

    async fn replicate(&self, view: &View, heads: &Heads) -> Result<Tally> {
        let peer = view.topology.peer(self.job.spec.peer.as_deref().unwrap_or_default())?;
        let addresses: Vec<_> = heads.iter().map(|(address, _)| address.clone()).collect();
        self.node.replicas().deliver(peer, &addresses).await?;
        Ok(Tally { votes: vec![(1, 1); heads.len()], ..Tally::default() })
    }

    /// Counts each key once. After the first scan of a partition, a key counts only if it was
    /// still untouched at every primary that answered: otherwise it is a straggling replica.
    fn count(&self, select: &Select, heads: &Heads, tally: Tally) {
        let mut progress = self.progress.lock();
        let is_first_scan = self.is_first_scan;
        let (mut changed, mut skipped, mut passed) = (0, 0, 0);
        let held =
            if is_first_scan && !self.is_for_hidden_terms(select) { tally.held.len() } else { 0 };
        for (at, ((address, _), (answered, changed_at))) in
            heads.iter().zip(tally.votes).enumerate()
        {
            if changed_at > 0 && (is_first_scan || changed_at == answered) {
                changed += 1;
                if self.job.spec.task.is_purge() || self.job.spec.task.is_sweep() {
                    progress.count_in(
                        &match self.job.spec.bucket_type() {
                            Some(_) => address.bucket().to_owned(),
                            None => proto::words::scope(address.bucket_type(), address.bucket()),
                        },
                        1,
                    );
                }
            } else if tally.held.contains_key(&at) {
                passed += u64::from(held > 0);
            } else if is_first_scan && answered > 0 {
                skipped += 1;
            }
        }
        if let Task::Erase { .. } = self.job.spec.task {
            progress.note_holds(tally.held.into_values().flatten());
        }
        progress.counts.matched += changed + skipped + passed;
        progress.counts.held += held as u64;
        progress.counts.changed += changed;
        progress.counts.skipped += skipped;
        match self.job.spec.task {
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
        let sync = matches!(self.job.spec.task, Task::Erase { .. });
        let (origin, purges) = (Origin::Job.into(), self.job.spec.task.is_purge());
        let erase = sync.then_some(self.job.id);
        let request =
            WriteRequest { writes, sync, origin, relay, purges, erase, ..Default::default() };
        for (name, share, response) in self.node.replicas().write_primaries(view, request).await? {
            let response = match response {
                Ok(response) => response,
                Err(error) => {
                    self.missed(&name, error);
                    continue;
                }
            };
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
