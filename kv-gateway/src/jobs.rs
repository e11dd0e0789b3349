//! The Jobs service, and the start of a job.

use kv_core::control::{Command, Steer};
use kv_replicas::HasReplicas;

use kv_core::base::limits;
use kv_core::cluster::job::{Job, JobId, JobQuery, JobSpec, Task};
use kv_core::cluster::peer::ClusterId;
use kv_core::policy::filter::Filter;
use kv_core::policy::window::Decision;
use kv_core::{Result, Stamp, ensure};
use prost::Message;
use proto::respond;
use proto::v1::{self, jobs_server};
use tonic::Request;

use crate::{Gateway, Reply, tokens};

#[derive(Default)]
pub struct JobOptions {
    pub rate_limit: Option<u32>,
    pub reason: String,
    pub request_id: Option<String>,
}

impl JobOptions {
    pub fn spec(self, task: Task, filter: Filter, start: Stamp) -> Result<JobSpec> {
        let Self { rate_limit, reason, request_id } = self;
        limits::check_reason(&reason)?;
        ensure!(
            rate_limit != Some(0),
            InvalidArgument,
            "rate_limit must be at least 1; leave it out for none"
        );
        let request_id = request_id.filter(|id| !id.is_empty());
        request_id.as_deref().map_or(Ok(()), |id| limits::check_name("request_id", id))?;
        let started_by = tokens::caller_name();
        Ok(JobSpec {
            rate_limit,
            reason,
            request_id,
            started_by,
            ..JobSpec::new(task, filter, start)
        })
    }
}

fn parse_id(id: &str) -> Result<JobId> {
    id.trim().parse().map_err(|_| Job::unknown(id))
}

impl Gateway {
    pub(crate) async fn start_range_job(
        &self,
        task: Task,
        filter: Option<v1::Filter>,
        options: JobOptions,
        peer: Option<ClusterId>,
    ) -> Result<String> {
        let resolved = self.filter(filter.clone())?;
        self.start_job_over(task, (filter, resolved), options, peer).await
    }

    /// Takes the filter as it was asked for, and resolved.
    pub(crate) async fn start_job_over(
        &self,
        task: Task,
        (asked, filter): (Option<v1::Filter>, Filter),
        options: JobOptions,
        peer: Option<ClusterId>,
    ) -> Result<String> {
        let asked = (task, asked.as_ref().map(Message::encode_to_vec), &peer);
        // It would let a guess at a purge's term be tested, so it is kept only where it is needed.
        let digest = |_| kv_core::records::encoding::subject(&asked);
        let fingerprint = options.request_id.as_ref().map_or(0, digest);
        let (view, now) = self.node.serving()?;
        view.catalog.existing(&filter.scope.bucket_type)?;
        self.start_job(JobSpec { fingerprint, peer, ..options.spec(task, filter, now)? }).await
    }

    /// The job begins at the highest hybrid clock of the stores, and they all pass that before
    /// this returns. So it covers every write acknowledged before the call, and none made after.
    pub(crate) async fn start_job(&self, spec: JobSpec) -> Result<String> {
        let view = self.node.view();
        crate::rewind::check_time(&view, spec.start)?;
        let answers = self.node.replicas().advance_clocks(&view, spec.start).await.into_values();
        let start =
            answers.flatten().map(|answer| Stamp(answer.clock)).fold(spec.start, Stamp::max);
        let all_passed =
            self.node.replicas().advance_clocks(&view, start).await.values().all(Result::is_ok);
        let id = self.node.start_job(Some(self.asked()), JobSpec { start, ..spec }).await?;
        self.node.spread_view().await;
        if !all_passed {
            // One that did not answer may still take writes, by a clock that is behind.
            let passed_everywhere = start.plus(self.node.max_clock_offset());
            let now = self.node.clock.now().unwrap_or(spec.start);
            tokio::time::sleep(passed_everywhere.since(now)).await;
        }
        Ok(id.to_string())
    }

    pub(crate) fn shown(&self, job: &Job) -> v1::Job {
        let view = self.node.view();
        let is_change = matches!(job.spec.task, Task::Drop | Task::Apply { .. });
        let until = is_change.then(|| view.undo_until(job.id, &job.spec.filter.scope));
        let placer = job.spec.task.hold().and_then(|hold| view.placer_of(hold));
        let origin = job.spec.origin().map(|(_, id)| id).or(placer);
        v1::Job {
            undo_until: until.flatten().and_then(proto::time::timestamp),
            origin_cluster: origin.map(|id| view.topology.label_of(id)).unwrap_or_default(),
            ..job.into()
        }
    }

    pub(crate) async fn job(&self, id: JobId) -> Result<v1::Job> {
        let one = JobQuery { limit: 1, ..JobQuery::default() };
        let found = self.node.find_jobs(&JobQuery { id: Some(id), ..one.clone() }).await?;
        let job = found.first().ok_or_else(|| Job::unknown(id))?;
        tokens::check_type(job.spec.bucket_type())?;
        let mut shown = self.shown(job);
        if matches!(job.spec.task, Task::Drop | Task::Apply { .. } | Task::Transfer) {
            let request_id = Decision::Undo.request_id(&self.node.view().ticket(id));
            let undos = self.node.find_jobs(&JobQuery { request_id, ..one }).await?;
            shown.undone_by_job_id = undos.first().map(|it| it.id.to_string()).unwrap_or_default();
        }
        Ok(shown)
    }

    async fn wait(&self, request: v1::WaitJobRequest) -> Result<v1::Job> {
        let id = parse_id(&request.job_id)?;
        let timeout = proto::time::duration("timeout", request.timeout)?.unwrap_or(limits::TTL_MAX);
        // This also brings the view up to date, so the job is in it unless it has ended.
        let job = self.job(id).await?;
        if job.state().has_ended() {
            return Ok(job);
        }
        tokio::select! {
            _ = self.node.view_where(|view| !view.jobs.contains_key(&id)) => {}
            () = tokio::time::sleep(timeout.min(limits::TTL_MAX)) => {}
            () = self.node.draining.cancelled() => {
                return Err(kv_core::Reason::NotReady.because("this gateway is stopping; wait at another"));
            }
        }
        self.job(id).await
    }

    async fn steer(&self, id: &str, steer: Steer) -> Result<v1::Job> {
        let (id, (_, at)) = (parse_id(id)?, self.node.serving()?);
        let job = self.job(id).await?;
        match job.kind() {
            v1::JobKind::Transfer if steer == Steer::Cancel && !job.state().has_ended() => {
                self.cancel_transfer(id).await?
            }
            _ => self.administer(Command::SteerJob { id, steer, at }).await.map(drop)?,
        }
        self.job(id).await
    }

    async fn receipt(&self, id: &str) -> Result<v1::GetReceiptResponse> {
        let id = parse_id(id)?;
        // The caller must be allowed to see the job.
        self.job(id).await?;
        Ok(v1::GetReceiptResponse { document: self.node.receipt(id).await? })
    }
}

#[tonic::async_trait]
impl jobs_server::Jobs for Gateway {
    async fn get_job(&self, request: Request<v1::GetJobRequest>) -> Reply<v1::Job> {
        respond(self.job(parse_id(&request.get_ref().job_id).map_err(proto::to_status)?).await)
    }

    async fn wait_job(&self, request: Request<v1::WaitJobRequest>) -> Reply<v1::Job> {
        respond(self.wait(request.into_inner()).await)
    }

    async fn pause_job(&self, request: Request<v1::PauseJobRequest>) -> Reply<v1::Job> {
        respond(self.steer(&request.get_ref().job_id, Steer::Pause).await)
    }

    async fn resume_job(&self, request: Request<v1::ResumeJobRequest>) -> Reply<v1::Job> {
        respond(self.steer(&request.get_ref().job_id, Steer::Resume).await)
    }

    async fn cancel_job(&self, request: Request<v1::CancelJobRequest>) -> Reply<v1::Job> {
        respond(self.steer(&request.get_ref().job_id, Steer::Cancel).await)
    }

    async fn undo_job(&self, request: Request<v1::UndoJobRequest>) -> Reply<v1::UndoJobResponse> {
        let v1::UndoJobRequest { job_id, reason } = request.into_inner();
        respond(self.undo(parse_id(&job_id).map_err(proto::to_status)?, reason).await)
    }

    async fn finalize_job(
        &self,
        request: Request<v1::FinalizeJobRequest>,
    ) -> Reply<v1::FinalizeJobResponse> {
        let v1::FinalizeJobRequest { job_id, reason } = request.into_inner();
        respond(self.finalize(parse_id(&job_id).map_err(proto::to_status)?, reason).await)
    }

    async fn list_jobs(
        &self,
        request: Request<v1::ListJobsRequest>,
    ) -> Reply<v1::ListJobsResponse> {
        respond(self.jobs(request.into_inner()).await)
    }

    async fn get_receipt(
        &self,
        request: Request<v1::GetReceiptRequest>,
    ) -> Reply<v1::GetReceiptResponse> {
        respond(self.receipt(&request.get_ref().job_id).await)
    }

    async fn list_sweeps(
        &self,
        request: Request<v1::ListSweepsRequest>,
    ) -> Reply<v1::ListSweepsResponse> {
        respond(self.sweeps(request.into_inner()).await)
    }
}
