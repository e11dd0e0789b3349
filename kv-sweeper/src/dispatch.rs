//! Shares jobs among the sweepers. A job that nobody runs is claimed by one of them; the claim
//! raises its lease, so whoever ran it before can save nothing more, and stops.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kv_cluster::{Node, Worker};
use kv_core::cluster::job::{Job, JobId};
use kv_core::cluster::member::Role;
use kv_core::control::Command;
use kv_core::{Reason, Result, View};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinHandle;

use crate::outlook::Outlook;
use crate::run::Run;
use crate::scans::Scans;

/// How often the health of other jobs' holders is looked at.
const RECHECK: Duration = Duration::from_millis(500);
/// The pages that all of this sweeper's jobs together have others work on at once. Each is a call,
/// and a connection must keep room for more.
const PAGES_AT_ONCE: usize = 256;

pub struct Dispatcher {
    node: Arc<Node>,
    scans: Arc<Scans>,
    running: BTreeMap<JobId, JoinHandle<()>>,
    turns: Arc<Semaphore>,
    outlook: watch::Sender<Outlook>,
}

impl Dispatcher {
    pub fn new(node: Arc<Node>, scans: Arc<Scans>) -> Self {
        let turns = Arc::new(Semaphore::new(PAGES_AT_ONCE));
        Self { node, scans, running: BTreeMap::new(), turns, outlook: watch::Sender::default() }
    }

    fn should_claim(&self, job: &Job, view: &View) -> bool {
        let node = &self.node;
        let is_sweeping = |name: &&kv_core::Name| {
            node.is_serving(name)
                && view.topology.with_role(Role::Sweeper).any(|sweeper| sweeper == *name)
        };
        let responsible = || node.responsible(view.topology.with_role(Role::Sweeper), job.id);
        job.state.needs_sweeper()
            && !self.running.contains_key(&job.id)
            && job.holder.as_ref().filter(is_sweeping).or_else(responsible) == Some(&node.name)
    }

    async fn claim(&mut self, job: &Job) -> Result<()> {
        let (id, node) = (job.id, &self.node);
        match node
            .propose(Command::ClaimJob { id, lease: job.lease, holder: node.name.clone() })
            .await
        {
            Err(error) if error.reason == Reason::Conflict => return Ok(()),
            claimed => claimed?,
        };
        if let Some(job) = node.view().jobs.get(&id).filter(|now| now.lease == job.lease + 1) {
            let run = Run::new(node.clone(), job, self.turns.clone(), self.outlook.subscribe());
            let stopping = node.stopping.clone();
            let task = async move {
                stopping.run_until_cancelled(run.until_over()).await.unwrap_or_default()
            };
            self.running.insert(id, tokio::spawn(task));
        }
        Ok(())
    }
}

impl Worker for Dispatcher {
    const NAME: &'static str = "jobs";

    async fn step(&mut self) -> Result<Duration> {
        let node = self.node.clone();
        self.scans.tidy(&node.view());
        node.view_where(|view| !view.jobs.is_empty()).await;
        let view = node.serving()?.0;
        let outlook = Outlook::of(&node);
        self.outlook.send_if_modified(|known| std::mem::replace(known, outlook) != *known);
        self.running.retain(|_, task| !task.is_finished());
        for job in view.jobs.values() {
            if self.should_claim(job, &view) {
                self.claim(job).await?;
            }
        }
        let changed = node.view_where(|next| next.jobs.changed_at != view.jobs.changed_at);
        tokio::time::timeout(RECHECK, changed).await.ok();
        Ok(Duration::ZERO)
    }
}
