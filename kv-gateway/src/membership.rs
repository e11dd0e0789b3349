//! Plan, Commit and SafeToStop.

use std::collections::BTreeSet;

use kv_core::cluster::job::{JobId, JobSpec, Task};
use kv_core::cluster::plan::{self, Plan};
use kv_core::cluster::report::Report;
use kv_core::control::{Applied, Command};
use kv_core::policy::filter::Filter;
use kv_core::policy::window::Decision;
use kv_core::records::encoding;
use kv_core::replication::debt::Debts;
use kv_core::{Name, Reason, Result, View, ensure};
use kv_replicas::HasReplicas;
use proto::page::Tokens;
use proto::v1;
use serde::{Deserialize, Serialize};

use crate::Gateway;
use crate::jobs::JobOptions;

/// Writes that are on their way are owed too, for a moment.
const IN_FLIGHT_PATIENCE: std::time::Duration = std::time::Duration::from_secs(1);

/// What a plan's id holds, so that no plan is stored: Commit makes it again, and compares.
#[derive(Serialize, Deserialize)]
struct PlanId {
    leave: BTreeSet<Name>,
    evict: BTreeSet<Name>,
    digest: u64,
}

fn plan_ids() -> Tokens {
    Tokens::of(&"plans")
}

fn names(list: &[String]) -> BTreeSet<Name> {
    list.iter().map(|name| name.as_str().into()).collect()
}

fn texts<'a>(names: impl IntoIterator<Item = &'a Name>) -> Vec<String> {
    names.into_iter().map(ToString::to_string).collect()
}

impl Gateway {
    fn make_plan(
        &self,
        view: &View,
        leave: &BTreeSet<Name>,
        evict: &BTreeSet<Name>,
    ) -> Result<Plan> {
        for name in evict {
            ensure!(
                view.topology.peer_named(name).is_err(),
                InvalidArgument,
                "{name} is a peer cluster; remove it with RemovePeer or `ebb peer remove`"
            );
        }
        let plan = Plan::new(view, leave, evict)?;
        for name in evict {
            ensure!(
                !self.node.is_storing(name),
                InvalidArgument,
                "{name} is up; let it leave, so that it hands its data over, or stop it first"
            );
        }
        Ok(plan)
    }

    pub(crate) fn plan_members(&self, request: &v1::PlanRequest) -> Result<v1::PlanResponse> {
        let (view, leave, evict) =
            (self.node.serving()?.0, names(&request.leave), names(&request.evict));
        let (plan, ring) = (self.make_plan(&view, &leave, &evict)?, view.ring());
        let n_val = view.catalog.widest_n_val();
        let nodes: BTreeSet<_> = ring.nodes().iter().chain(plan.ring.nodes()).collect();
        let share = |name: &&Name| v1::Share {
            node: name.to_string(),
            replicas_before: ring.owned_by(name, n_val).len() as u32,
            replicas_after: plan.ring.owned_by(name, n_val).len() as u32,
        };
        let mut warnings = plan.warnings(&view);
        let is_down = |name: &&&Name| !plan.evicted.contains(**name) && !self.node.is_storing(name);
        let waited_for = |name| format!("{name} is not serving, and the transfer waits for it");
        warnings.extend(nodes.iter().filter(is_down).map(waited_for));
        let id = PlanId { leave, evict, digest: encoding::digest(&plan) };
        Ok(v1::PlanResponse {
            plan_id: plan_ids().issue(Some(&id).filter(|_| !plan.changes_nothing(&view.topology))),
            joining: texts(plan.ring.nodes().iter().filter(|name| !ring.contains(name))),
            leaving: texts(&plan.leaving),
            evicting: texts(&plan.evicted),
            shares: nodes.iter().map(share).collect(),
            replicas_moving: plan.moves(ring, n_val) as u32,
            n_val,
            warnings,
        })
    }

    pub(crate) async fn commit_plan(
        &self,
        request: v1::CommitRequest,
    ) -> Result<v1::CommitResponse> {
        let unknown = || {
            Reason::InvalidArgument
                .because("plan_id is not one that Plan or `ebb cluster plan` has returned")
        };
        let id: PlanId = plan_ids().read(&request.plan_id).ok().flatten().ok_or_else(unknown)?;
        let (view, now) = self.node.serving()?;
        let plan = self.make_plan(&view, &id.leave, &id.evict).ok();
        let plan = plan.filter(|plan| encoding::digest(plan) == id.digest);
        // A plan can be committed once, so it is its own request id.
        let request_id = request.request_id.or(Some(format!("plan {:016x}", id.digest)));
        let options =
            JobOptions { rate_limit: request.rate_limit, reason: request.reason, request_id };
        let job = JobSpec {
            fingerprint: id.digest,
            ..options.spec(Task::Transfer, Filter::whole_cluster(), now)?
        };
        let applied = self.administer(Command::CommitPlan(Box::new((plan, job)))).await?;
        let job_id = if let Applied::Job(id) = applied { id.to_string() } else { String::new() };
        Ok(v1::CommitResponse { job_id })
    }

    /// Another transfer takes its place, and removes what it has copied.
    pub(crate) async fn cancel_transfer(&self, id: JobId) -> Result<()> {
        let (view, now) = self.node.serving()?;
        let is_it = view.topology.transfer.as_ref().is_some_and(|transfer| transfer.job == id);
        ensure!(is_it, JobEnded, "job {id} has ended; start a new one");
        let (reason, request_id) =
            (format!("takes back job {id}"), Decision::Undo.request_id(&view.ticket(id)));
        let options = JobOptions { reason, request_id, rate_limit: None };
        let job = options.spec(Task::Transfer, Filter::whole_cluster(), now)?;
        let plan = Some(Plan::taking_back(&view)?);
        self.administer(Command::CommitPlan(Box::new((plan, job)))).await.map(drop)
    }

    pub(crate) async fn judge_stop(
        &self,
        request: &v1::SafeToStopRequest,
    ) -> Result<v1::SafeToStopResponse> {
        let (view, mut stopping) = (self.node.serving()?.0, names(&request.members));
        if stopping.is_empty() {
            stopping.insert(self.node.name.clone());
        }
        stopping.iter().try_for_each(|name| view.topology.member(name).map(drop))?;
        let is_settled = |debts: &Debts| debts.owed.keys().all(|name| !self.node.is_storing(name));
        let debts = self.node.replicas().debts(&view, IN_FLIGHT_PATIENCE, is_settled).await?.debts;
        let is_ready =
            |name: &Name| self.node.contact(name).current().is_some_and(Report::is_ready);
        let is_current =
            |name: &Name| view.topology.is_filled(name) && !debts.owed.contains_key(name);
        let mut reasons = plan::objections_to_stopping(&view, &stopping, is_ready, is_current);
        if !reasons.is_empty() {
            let owed = debts.owed.keys().filter(|name| !stopping.contains(*name));
            reasons.extend(owed.map(|name| format!("{name} is owed writes that it has missed")));
        }
        Ok(v1::SafeToStopResponse { safe: reasons.is_empty(), reasons })
    }
}
