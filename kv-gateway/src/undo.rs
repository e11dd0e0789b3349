//! UndoJob and FinalizeJob.

use kv_core::base::limits;
use kv_core::cluster::job::{Job, JobId, JobQuery, Task};
use kv_core::control::{Applied, Command};
use kv_core::policy::scope::Scope;
use kv_core::policy::window::{Decision, Ticket};
use kv_core::{Reason, Result, Stamp, ensure};
use proto::v1;

use crate::Gateway;
use crate::tokens::{caller_name, check_type};

const WINDOWS_LISTED: usize = 1000;

/// The job that sees a decision through, unless none was needed, and what it is about.
struct Decided {
    job: Option<JobId>,
    scope: Scope,
}

impl Gateway {
    pub(crate) fn undo_windows(
        &self,
        bucket_type: &str,
        bucket: Option<&str>,
    ) -> Vec<v1::UndoWindow> {
        let (view, scope) = (self.node.view(), Scope::new(bucket_type, bucket));
        let window = |(ticket, until): (&Ticket, Stamp)| v1::UndoWindow {
            job_id: ticket.job.to_string(),
            until: proto::time::timestamp(until),
            decided_by: match view.decides(ticket, &scope) {
                true => String::new(),
                false => view.topology.name_of(&ticket.origin).to_string(),
            },
        };
        view.catalog.open_in(&scope).into_iter().take(WINDOWS_LISTED).map(window).collect()
    }

    async fn find_job(&self, query: JobQuery) -> Result<Option<Job>> {
        Ok(self.node.find_jobs(&JobQuery { limit: 1, ..query }).await?.pop())
    }

    async fn decide(&self, id: JobId, decision: Decision, reason: String) -> Result<Decided> {
        limits::check_reason(&reason)?;
        // This also brings the view up to date. A change can outlast the record of its job.
        let job = self.find_job(JobQuery { id: Some(id), ..JobQuery::default() }).await?;
        let (view, now) = self.node.serving()?;
        let Some((ticket, scope)) = view.open_change_of(id) else {
            return self.decided_before(id, job, decision).await;
        };
        check_type(Some(&scope.bucket_type))?;
        if decision == Decision::Undo {
            view.check_may_undo(&ticket, &scope)?;
        }
        let offset = view.topology.max_clock_offset;
        let mut change = view.deciding((&ticket, &scope), decision, now.plus(offset))?;
        if let Some(job) = &mut change.job {
            (job.reason, job.started_by) = (reason, caller_name());
        }
        let job = match self.administer(Command::ChangeCatalog(Box::new(change))).await {
            Err(error) if error.reason == Reason::NoUndo && self.is_closed(id).await? => {
                return self.decided_before(id, job, decision).await;
            }
            applied => {
                if let Applied::Job(id) = applied? {
                    Some(id)
                } else {
                    None
                }
            }
        };
        if decision == Decision::Undo {
            // A TTL that it replaces leaves a cut, which no later write may fall under.
            tokio::time::sleep(now.plus(2 * offset).since(self.node.clock.now()?)).await;
        }
        Ok(Decided { job, scope })
    }

    async fn is_closed(&self, id: JobId) -> Result<bool> {
        self.find_job(JobQuery { id: Some(id), ..JobQuery::default() }).await?;
        Ok(self.node.view().open_change_of(id).is_none())
    }

    /// The answer for a job that has no open window.
    async fn decided_before(
        &self,
        id: JobId,
        job: Option<Job>,
        asked: Decision,
    ) -> Result<Decided> {
        let ticket = self.node.view().ticket(id);
        let made = async |decision: Decision| {
            let request_id = decision.request_id(&ticket);
            self.find_job(JobQuery { request_id, ..JobQuery::default() }).await
        };
        let (undo, finalizing) = (made(Decision::Undo).await?, made(Decision::Finalize).await?);
        let known = job.as_ref().or(undo.as_ref()).or(finalizing.as_ref());
        let spec = &known.ok_or_else(|| Job::unknown(id))?.spec;
        check_type(spec.bucket_type())?;
        let is_change = job.as_ref().is_none_or(|job| {
            matches!(job.spec.task, Task::Drop | Task::Apply { .. }) && job.spec.decides.is_none()
        });
        ensure!(
            is_change,
            NoUndo,
            "job {id} is no drop and no change of a TTL; only those can be undone"
        );
        ensure!(
            !spec.is_part,
            NoUndo,
            "job {id} is this cluster's part of {} ({}); undo or finalize it there, or, if that \
             cluster has been removed, here by that id",
            spec.request_id.as_deref().unwrap_or_default(),
            spec.started_by
        );
        let scope = spec.filter.scope.clone();
        match (asked, &undo) {
            (Decision::Undo, Some(undo)) => Ok(Decided { job: Some(undo.id), scope }),
            (Decision::Undo, None) => Err(Reason::NoUndo
                .because(format!("job {id} is final: its undo window has ended, or it had none"))),
            (_, Some(undo)) => {
                Err(Reason::NoUndo.because(format!("job {id} has been undone, by job {}", undo.id)))
            }
            (_, None) => Ok(Decided { job: finalizing.as_ref().map(|job| job.id), scope }),
        }
    }

    pub(crate) async fn undo(&self, id: JobId, reason: String) -> Result<v1::UndoJobResponse> {
        let Decided { job, scope } = self.decide(id, Decision::Undo, reason).await?;
        let view = self.node.view();
        let open = view.catalog.open_in(&scope).into_keys();
        let others = open.filter(|ticket| view.decides(ticket, &scope));
        Ok(v1::UndoJobResponse {
            job_id: job.map(|id| id.to_string()).unwrap_or_default(),
            reaches: view.topology.reach(&scope.bucket_type),
            ttl: view.catalog.rules_in(&scope)?.expiry.ttl.map(proto::time::from_duration),
            other_job_ids: others
                .map(|ticket| ticket.job.to_string())
                .take(limits::WINDOWS)
                .collect(),
        })
    }

    pub(crate) async fn finalize(
        &self,
        id: JobId,
        reason: String,
    ) -> Result<v1::FinalizeJobResponse> {
        let Decided { job, scope } = self.decide(id, Decision::Finalize, reason).await?;
        Ok(v1::FinalizeJobResponse {
            job_id: job.map(|id| id.to_string()).unwrap_or_default(),
            reaches: self.node.view().topology.reach(&scope.bucket_type),
        })
    }
}
