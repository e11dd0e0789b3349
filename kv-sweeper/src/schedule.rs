//! The sweep schedule.
//!
//! 1. List each type, and each bucket that differs from its type, that has a sweeper TTL or
//!    tombstones. Each falls to one sweeper, and starts at a random point of its period.
//! 2. For all that are due, ask each store in one call which of them could find anything there.
//! 3. Count what those would take. That reads only the old end of an index.
//! 4. If there is anything, start a job. The control plane refuses one that would overlap another.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use kv_cluster::{Node, Worker};
use kv_core::base::limits;
use kv_core::cluster::job::{JobSpec, Sweep, Task};
use kv_core::cluster::member::Role;
use kv_core::cluster::report::Report;
use kv_core::policy::erasure::Deadline;
use kv_core::policy::filter::Filter;
use kv_core::policy::props::OFF;
use kv_core::policy::scope::Scope;
use kv_core::records::encoding;
use kv_core::scans::fold::{Fold, Output, Select};
use kv_core::{Name, Result, Rules, Stamp, View};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::sight::Sight;

const PERIOD_MIN: Duration = Duration::from_secs(1);
/// A sweeper that restarts more often than a long period must still get round to it.
const FIRST_WITHIN: Duration = Duration::from_secs(60);

const BLOCKED_REST: Duration = Duration::from_secs(5);

/// Sweeps that fall due within this time share their calls.
const TICK: Duration = Duration::from_millis(250);

/// The type, the bucket and the task.
type Id = (String, Option<String>, Task);

fn id_of(scope: &Scope, task: Task) -> Id {
    (scope.bucket_type.clone(), scope.bucket.clone(), task)
}

/// All that decides which sweeps fall to this sweeper.
#[derive(Clone, Default, PartialEq, Eq)]
struct Basis {
    catalog: u64,
    types_with_tombstones: BTreeSet<String>,
    sweepers: Vec<Name>,
    deadline: Option<Deadline>,
}

#[derive(Clone)]
pub struct Schedule {
    node: Arc<Node>,
    sweeps: Arc<Mutex<BTreeMap<Id, Sweep>>>,
    planned_by: Basis,
}

impl Worker for Schedule {
    const NAME: &'static str = "sweep schedule";

    async fn step(&mut self) -> Result<Duration> {
        self.node.until_serving().await;
        let (view, now) = self.node.serving()?;
        let basis = self.basis(&view);
        if basis != self.planned_by {
            self.plan(&view, now, &basis)?;
            self.planned_by = basis;
        }
        let mut outcome = Ok(());
        for task in [Task::SweepExpired, Task::SweepTombstones] {
            let due = self.due(&view, now, task)?;
            let folds = Vec::from_iter(due.iter().map(|(_, fold)| fold));
            let sights = Sight::of_each(&self.node, &view, &folds).await;
            for ((sweep, fold), sight) in due.into_iter().zip(sights) {
                outcome = self.sweep(&view, sweep, fold, &sight).await.and(outcome);
            }
        }
        self.node.metrics.expiry_overdue_seconds.set(self.overdue(now).as_secs_f64());
        let next = self.sweeps.lock().values().map(|sweep| sweep.next).min().unwrap_or(Stamp::MAX);
        outcome.map(|()| next.since(self.node.clock.unchecked()).clamp(TICK, PERIOD_MIN))
    }
}

/// The age at which a sweep takes things, if it does under these rules.
fn due_age(task: Task, rules: &Rules) -> Option<Duration> {
    match task {
        Task::SweepExpired => Some(rules.props.sweeper_object_ttl).filter(|&ttl| ttl != OFF),
        _ => rules.props.least_tombstone_age(),
    }
}

/// A sweep rests beyond its period only for as long as reaping is blocked.
fn next_run(planned: Stamp, in_a_period: Stamp, is_blocked: impl FnOnce() -> bool) -> Stamp {
    if planned > in_a_period && !is_blocked() { in_a_period } else { planned }
}

impl Schedule {
    pub fn new(node: Arc<Node>) -> Self {
        Self { node, sweeps: Arc::default(), planned_by: Basis::default() }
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

    fn basis(&self, view: &View) -> Basis {
        let reports = view.ring().nodes().iter().filter_map(|name| self.node.contact(name).report);
        let of_store =
            |report: Arc<Report>| Some(report.store.as_ref()?.types_with_tombstones.clone());
        let sweepers = view.topology.with_role(Role::Sweeper);
        Basis {
            catalog: view.catalog.changed_at,
            deadline: view.deadline(),
            types_with_tombstones: reports.filter_map(of_store).flatten().collect(),
            sweepers: sweepers.filter(|name| self.node.is_serving(name)).cloned().collect(),
        }
    }

    /// Every sweep that the cluster needs, with the age at which things fall due.
    fn needed(view: &View, basis: &Basis) -> Result<BTreeMap<Id, (Scope, Duration)>> {
        let mut needed = BTreeMap::new();
        for (name, _) in view.catalog.types() {
            let reaps = basis.types_with_tombstones.contains(name).then_some(Task::SweepTombstones);
            for task in reaps.into_iter().chain([Task::SweepExpired]) {
                let parts = view.catalog.parts_by(&Scope::new(name, None), |of, bucket| {
                    bucket.filter(|_| {
                        due_age(task, of.rules(bucket)) != due_age(task, of.rules(None))
                    })
                });
                for part in parts? {
                    if let Some(age) = due_age(task, view.catalog.rules_in(&part)?) {
                        needed.insert(id_of(&part, task), (part, age));
                    }
                }
            }
        }
        Ok(needed)
    }

    fn plan(&self, view: &View, now: Stamp, basis: &Basis) -> Result<()> {
        let node = &self.node;
        let mut mine = Self::needed(view, basis)?;
        mine.retain(|id, _| {
            node.responsible(basis.sweepers.iter(), encoding::subject(id)) == Some(&node.name)
        });
        let mut sweeps = self.sweeps.lock();
        sweeps.retain(|id, _| mine.contains_key(id));
        for (id, (scope, age)) in mine {
            let longest = basis.deadline.filter(|_| id.2 == Task::SweepExpired);
            let longest = longest.map_or(limits::DAY, Deadline::sweep_period);
            let period = (age / 10).min(longest).clamp(PERIOD_MIN, limits::DAY);
            let sweep = sweeps.entry(id).or_insert_with_key(|&(.., task)| Sweep {
                task,
                scope: Scope::default(),
                sweeper: node.name.clone(),
                period,
                last: None,
                next: now.plus(period.min(FIRST_WITHIN).mul_f64(self.node.random.fraction())),
                backlog: 0,
                examined: 0,
                job: None,
                caught_up: now,
            });
            sweep.scope = scope;
            if std::mem::replace(&mut sweep.period, period) != period {
                sweep.next = now;
            }
        }
        Ok(())
    }

    /// The sweeps of one task whose time has come, each with the fold that counts for it.
    fn due(&self, view: &View, now: Stamp, task: Task) -> Result<Vec<(Sweep, Fold)>> {
        let (mut due, is_blocked) =
            (Vec::new(), LazyCell::new(|| self.node.is_reaping_blocked(view)));
        let sweeping =
            Vec::from_iter(view.jobs.values().filter(|job| job.spec.task.does_the_work_of(task)));
        for sweep in self.sweeps.lock().values_mut().filter(|sweep| sweep.task == task) {
            sweep.next = next_run(sweep.next, now.plus(sweep.period), || *is_blocked);
            if sweep.next > now {
                continue;
            }
            if sweeping.iter().any(|job| job.forestalls(task, &sweep.scope)) {
                // Whatever falls due while that job runs is not left for a whole period.
                sweep.next = now.plus(PERIOD_MIN);
                continue;
            }
            let (rules, mut filter) =
                (view.catalog.rules_in(&sweep.scope)?, Filter::over(sweep.scope.clone()));
            let select = if task == Task::SweepExpired {
                filter.modified_before = Some(rules.expiry.horizon(view.times.agreed));
                Select::Expired { cuts: false }
            } else {
                filter.modified_before =
                    due_age(task, rules).map(|age| view.times.agreed.minus(age));
                Select::Reapable {
                    settled: self.node.settled_with_peers(view, &filter.scope.bucket_type),
                }
            };
            due.push((sweep.clone(), Fold { filter, select, output: Output::Count, now }));
        }
        Ok(due)
    }

    async fn sweep(&self, view: &View, mut sweep: Sweep, fold: Fold, sight: &Sight) -> Result<()> {
        let now = fold.now;
        sweep.next = now.plus(sweep.period);
        let outcome = self.start(view, &mut sweep, fold, sight).await;
        if outcome.is_err() {
            sweep.next = now.plus(sweep.period.min(FIRST_WITHIN / 10));
        }
        self.sweeps.lock().insert(id_of(&sweep.scope, sweep.task), sweep);
        outcome
    }

    async fn start(&self, view: &View, sweep: &mut Sweep, fold: Fold, sight: &Sight) -> Result<()> {
        let (rules, now, began) = (view.catalog.rules_in(&sweep.scope)?, fold.now, Instant::now());
        let is_complete;
        (sweep.backlog, sweep.examined, is_complete) =
            sight.count_due(&self.node, view, &fold, rules.props.n_val).await;
        if is_complete && sweep.task == Task::SweepExpired {
            if sweep.backlog == 0 {
                sweep.caught_up = now;
            } else if let Some(last) = sweep.last {
                let modified_before = Some(
                    rules.expiry.horizon(last.minus(now.since(view.times.agreed) + PERIOD_MIN)),
                );
                let filter = Filter { modified_before, ..fold.filter.clone() };
                let left_over = Fold { filter, ..fold.clone() };
                if let (0, _, true) =
                    sight.count_due(&self.node, view, &left_over, rules.props.n_val).await
                {
                    sweep.caught_up = last;
                }
            }
        }
        sweep.last = Some(now);
        let took = began.elapsed() + sight.took;
        if !is_complete {
            sweep.next = now.plus(sweep.period.min(FIRST_WITHIN));
        }
        if sweep.task == Task::SweepTombstones
            && sweep.examined > 0
            && self.node.is_reaping_blocked(view)
        {
            // It would only read the same tombstones again; the more there are, the longer it rests.
            sweep.next = sweep.next.max(now.plus(BLOCKED_REST.max(took * 50)));
        }
        self.node.metrics.sweeps.inc();
        self.node.metrics.sweep_seconds.inc_by(took.as_secs_f64());
        self.node.metrics.sweep_examined.inc_by(sweep.examined);
        if sweep.backlog > 0 {
            let reason = "scheduled sweep".to_owned();
            let spec = JobSpec { reason, ..JobSpec::new(sweep.task, fold.filter, now) };
            sweep.job = Some(self.node.start_job(None, spec).await?);
        }
        Ok(())
    }

    pub fn list(&self) -> Vec<Sweep> {
        let view = self.node.view();
        let mut sweeps: Vec<_> = self.sweeps.lock().values().cloned().collect();
        for sweep in &mut sweeps {
            let running = sweep.job.and_then(|id| view.jobs.get(&id));
            sweep.backlog =
                running.map_or(0, |job| sweep.backlog.saturating_sub(job.progress.counts.matched));
        }
        sweeps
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
