//! The sweep schedule.
//!
//! 1. List each type, and each bucket with properties of its own, that has a sweeper TTL or
//!    tombstones. Each falls to one sweeper, and starts at a random point of its period.
//! 2. When one is due, count what it would take. That reads only the old end of an index.
//! 3. If there is anything, start a job. The control plane refuses one that would overlap another.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kv_cluster::{Node, Worker};
use kv_core::base::limits;
use kv_core::cluster::job::{JobSpec, Sweep, Task};
use kv_core::cluster::member::Role;
use kv_core::policy::props::OFF;
use kv_core::policy::scope::Scope;
use kv_core::records::encoding;
use kv_core::scans::filter::Filter;
use kv_core::scans::fold::{Fold, Order, Output, Position, Select};
use kv_core::{Result, Stamp, View};
use kv_replicas::HasReplicas;
use parking_lot::Mutex;
use proto::Wire;
use proto::internal::{ListSweepsRequest, ListSweepsResponse, sweeper_server};
use tonic::{Request, Response, Status};

const PERIOD_MIN: Duration = Duration::from_secs(1);
/// A sweeper that restarts more often than a long period must still get round to it.
const FIRST_WITHIN: Duration = Duration::from_secs(60);

const BLOCKED_REST: Duration = Duration::from_secs(5);

type Id = (Scope, Task);

#[derive(Clone)]
pub struct Schedule {
    node: Arc<Node>,
    sweeps: Arc<Mutex<BTreeMap<Id, Sweep>>>,
}

impl Worker for Schedule {
    const NAME: &'static str = "sweep schedule";

    async fn step(&mut self) -> Result<Duration> {
        self.node.until_serving().await;
        let (view, now) = self.node.serving()?;
        self.plan(&view, now)?;
        let due = |(id, sweep): (&Id, &Sweep)| (sweep.next <= now).then(|| id.clone());
        let due: Vec<_> = self.sweeps.lock().iter().filter_map(due).collect();
        let mut outcome = Ok(());
        for id in due {
            outcome = self.sweep(id).await.and(outcome);
        }
        self.node.metrics.expiry_overdue_seconds.set(self.overdue(now).as_secs_f64());
        let next = self.sweeps.lock().values().map(|sweep| sweep.next).min().unwrap_or(Stamp::MAX);
        outcome.map(|()| next.since(self.node.clock.unchecked()).min(PERIOD_MIN))
    }
}

/// A sweep rests beyond its period only for as long as reaping is blocked.
fn next_run(planned: Stamp, in_a_period: Stamp, is_blocked: impl FnOnce() -> bool) -> Stamp {
    if planned > in_a_period && !is_blocked() { in_a_period } else { planned }
}

impl Schedule {
    pub fn new(node: Arc<Node>) -> Self {
        Self { node, sweeps: Arc::default() }
    }

    /// A sweep is seen to have done its work by the next, so two periods are the normal gap.
    fn overdue(&self, now: Stamp) -> Duration {
        let sweeps = self.sweeps.lock();
        let of_expiry = sweeps.values().filter(|sweep| sweep.task == Task::SweepExpired);
        of_expiry
            .map(|sweep| now.since(sweep.caught_up.plus(2 * sweep.period)))
            .max()
            .unwrap_or_default()
    }

    /// Every sweep that the cluster needs, with the age at which things fall due.
    fn needed(&self, view: &View) -> Result<BTreeMap<Id, Duration>> {
        let reports: Vec<_> =
            view.ring().nodes().iter().filter_map(|name| self.node.contact(name).report).collect();
        let mut needed = BTreeMap::new();
        for (name, _) in view.catalog.types() {
            let mut stores = reports.iter().filter_map(|report| report.store.as_ref());
            let has_tombstones = stores.any(|store| store.types_with_tombstones.contains(name));
            for part in view.catalog.parts(&Scope::new(name, None))? {
                let props = &view.catalog.rules_in(&part)?.props;
                if props.sweeper_object_ttl != OFF {
                    needed.insert((part.clone(), Task::SweepExpired), props.sweeper_object_ttl);
                }
                if let Some(age) = props.least_tombstone_age().filter(|_| has_tombstones) {
                    needed.insert((part, Task::SweepTombstones), age);
                }
            }
        }
        Ok(needed)
    }

    fn plan(&self, view: &View, now: Stamp) -> Result<()> {
        let node = &self.node;
        let mut mine = self.needed(view)?;
        mine.retain(|(scope, task), _| {
            let work = encoding::subject(&(&scope.bucket_type, &scope.bucket, task));
            node.responsible(view.topology.with_role(Role::Sweeper), work) == Some(&node.name)
        });
        let mut sweeps = self.sweeps.lock();
        sweeps.retain(|id, _| mine.contains_key(id));
        for ((scope, task), age) in mine {
            let period = (age / 10).clamp(PERIOD_MIN, limits::DAY);
            let sweep = sweeps.entry((scope.clone(), task)).or_insert_with(|| Sweep {
                task,
                scope,
                sweeper: node.name.clone(),
                period,
                last: None,
                next: now.plus(period.min(FIRST_WITHIN).mul_f64(self.node.random.fraction())),
                backlog: 0,
                examined: 0,
                job: None,
                caught_up: now,
            });
            if std::mem::replace(&mut sweep.period, period) != period {
                sweep.next = now;
            }
            sweep.next = next_run(sweep.next, now.plus(period), || self.is_reaping_blocked(view));
        }
        Ok(())
    }

    async fn sweep(&self, id: Id) -> Result<()> {
        let (view, now) = self.node.serving()?;
        let Some(mut sweep) = self.sweeps.lock().get(&id).cloned() else { return Ok(()) };
        sweep.next = now.plus(sweep.period);
        let outcome = match view.jobs.values().find(|job| job.forestalls(sweep.task, &sweep.scope))
        {
            // Whatever falls due while that job runs is not left for a whole period.
            Some(_) => {
                sweep.next = now.plus(PERIOD_MIN);
                Ok(())
            }
            None => self.start(&view, now, &mut sweep).await,
        };
        if outcome.is_err() {
            sweep.next = now.plus(sweep.period.min(FIRST_WITHIN / 10));
        }
        self.sweeps.lock().insert(id, sweep);
        outcome
    }

    async fn start(&self, view: &View, now: Stamp, sweep: &mut Sweep) -> Result<()> {
        let mut filter = Filter::over(sweep.scope.clone());
        let rules = view.catalog.rules_in(&sweep.scope)?;
        let select = if sweep.task == Task::SweepExpired {
            filter.modified_before = Some(rules.expiry.horizon(view.times.agreed));
            Select::Expired { cuts: false }
        } else {
            let Some(age) = rules.props.least_tombstone_age() else { return Ok(()) };
            filter.modified_before = Some(view.times.agreed.minus(age));
            Select::Reapable {
                settled: self.node.settled_with_peers(view, &sweep.scope.bucket_type),
            }
        };
        let fold = Fold { filter: filter.clone(), select, output: Output::Count, now };
        let is_complete;
        (sweep.backlog, sweep.examined, is_complete) =
            self.count_due(view, &fold, rules.props.n_val).await;
        if is_complete && sweep.task == Task::SweepExpired {
            if sweep.backlog == 0 {
                sweep.caught_up = now;
            } else if let Some(last) = sweep.last {
                let modified_before = Some(
                    rules.expiry.horizon(last.minus(now.since(view.times.agreed) + PERIOD_MIN)),
                );
                let left_over =
                    Fold { filter: Filter { modified_before, ..filter.clone() }, ..fold };
                if let (0, _, true) = self.count_due(view, &left_over, rules.props.n_val).await {
                    sweep.caught_up = last;
                }
            }
        }
        sweep.last = Some(now);
        let took = self.node.clock.unchecked().since(now);
        if !is_complete {
            sweep.next = now.plus(sweep.period.min(FIRST_WITHIN));
        }
        if sweep.task == Task::SweepTombstones
            && sweep.examined > 0
            && self.is_reaping_blocked(view)
        {
            // It would only read the same tombstones again; the more there are, the longer it rests.
            sweep.next = sweep.next.max(now.plus(BLOCKED_REST.max(took * 50)));
        }
        self.node.metrics.sweeps.inc();
        self.node.metrics.sweep_seconds.inc_by(took.as_secs_f64());
        self.node.metrics.sweep_examined.inc_by(sweep.examined);
        if sweep.backlog > 0 {
            let reason = "scheduled sweep".to_owned();
            let spec = JobSpec { reason, ..JobSpec::new(sweep.task, filter, now) };
            sweep.job = Some(self.node.start_job(spec).await?);
        }
        Ok(())
    }

    fn is_reaping_blocked(&self, view: &View) -> bool {
        let of_peers = |peer| !self.node.peer_blockers(view, peer).is_empty();
        !self.node.reap_blockers(view).is_empty() || view.topology.peers.values().any(of_peers)
    }

    /// What is due at the first rank of primaries that has anything, the entries read to find
    /// that out, and whether every node answered. It never falls back on a scan of a vnode.
    async fn count_due(&self, view: &View, fold: &Fold, n_val: u32) -> (u64, u64, bool) {
        let (mut due, mut examined, mut is_complete) = (0, 0, true);
        for rank in 0..view.ring().replicas(n_val) {
            for (name, partitions) in view.ring().rank(rank) {
                let mut from = Some(Position::start(Order::Time));
                while let Some(position) = from.take() {
                    match self
                        .node
                        .replicas()
                        .fold_page(&name, fold, &partitions, Some(&position))
                        .await
                    {
                        Ok(page) => {
                            (due, examined, from) =
                                (due + page.matched, examined + page.examined, page.next)
                        }
                        Err(error) => {
                            tracing::debug!(node = &*name, %error, "a sweep passes a node over");
                            is_complete = false;
                        }
                    }
                }
            }
            if due > 0 {
                break;
            }
        }
        (due, examined, is_complete)
    }
}

#[tonic::async_trait]
impl sweeper_server::Sweeper for Schedule {
    async fn list_sweeps(
        &self,
        _: Request<ListSweepsRequest>,
    ) -> Result<Response<ListSweepsResponse>, Status> {
        let view = self.node.view();
        let mut sweeps: Vec<_> = self.sweeps.lock().values().cloned().collect();
        for sweep in &mut sweeps {
            let running = sweep.job.and_then(|id| view.jobs.get(&id));
            sweep.backlog =
                running.map_or(0, |job| sweep.backlog.saturating_sub(job.progress.counts.matched));
        }
        Ok(Response::new(ListSweepsResponse { sweeps: sweeps.to_wire() }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_rest_ends_with_the_block_that_caused_it() {
        let (soon, in_a_period, much_later) = (Stamp(1), Stamp(2), Stamp(500));
        assert_eq!(next_run(much_later, in_a_period, || true), much_later);
        assert_eq!(next_run(much_later, in_a_period, || false), in_a_period);
        assert_eq!(next_run(soon, in_a_period, || false), soon);
    }
}
