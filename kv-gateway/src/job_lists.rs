//! ListJobs and ListSweeps.

use std::time::Duration;

use futures::future::join_all;
use futures::{StreamExt, stream};
use kv_core::cluster::job::{Job, JobId, JobQuery, Sweep, Task};
use kv_core::cluster::member::Role;
use kv_core::policy::filter::Filter;
use kv_core::policy::scope::Scope;
use kv_core::scans::fold::Select;
use kv_core::{Name, Result, Stamp, View};
use kv_replicas::HasReplicas;
use prost::Message;
use proto::Wire;
use proto::internal::ListSweepsRequest;
use proto::internal::sweeper_client::SweeperClient;
use proto::page::{self, Tokens};
use proto::time::stamp;
use proto::v1;
use tokio::time::{Instant, timeout_at};

use crate::{Gateway, tokens};

const PATIENCE: Duration = Duration::from_secs(5);
/// More than the sweeps that are remembered, so that one call mostly gets past them.
const JOBS_FETCHED: usize = 256;
const COUNTS_AT_ONCE: usize = 4;

/// What a request asks for.
pub struct Selection {
    request: v1::ListJobsRequest,
    scope: Option<Scope>,
    started: std::ops::Range<Stamp>,
}

impl Selection {
    pub fn of(request: v1::ListJobsRequest) -> Result<Self> {
        let from = stamp("started_from", request.started_from)?.unwrap_or(Stamp::MIN);
        let before = stamp("started_before", request.started_before)?.unwrap_or(Stamp::MAX);
        let bucket = Some(&*request.bucket).filter(|name| !name.is_empty());
        let has_scope = bucket.is_some() || !request.bucket_type.is_empty();
        let scope = has_scope.then(|| Scope::new(&request.bucket_type, bucket));
        Ok(Self { request, scope, started: from..before })
    }

    pub fn has(&self, job: &Job, shown: &v1::Job) -> bool {
        let (asked, spec) = (&self.request, &job.spec);
        let is_about = |scope: &Scope| {
            !spec.task.is_of_whole_cluster() && spec.filter.scopes().any(|it| it.overlaps(scope))
        };
        [0, shown.kind].contains(&asked.kind)
            && [0, shown.state].contains(&asked.state)
            && !(asked.without_sweeps && shown.automatic)
            && (shown.purge || !asked.purges_only)
            && self.started.contains(&spec.start)
            && self.scope.as_ref().is_none_or(is_about)
            && tokens::check_type(shown.filter.as_ref().and_then(v1::Filter::only_type)).is_ok()
    }
}

impl Gateway {
    pub(crate) async fn jobs(
        &self,
        mut request: v1::ListJobsRequest,
    ) -> Result<v1::ListJobsResponse> {
        let size = page::size(std::mem::take(&mut request.page_size));
        let token = std::mem::take(&mut request.page_token);
        let (tokens, active_only) =
            (Tokens::of(&("jobs", request.encode_to_vec())), request.active_only);
        let (mut before, selection) = (tokens.read(&token)?, Selection::of(request)?);
        let (limit, mut jobs) = (JOBS_FETCHED.max(size + 1), Vec::<(JobId, v1::Job)>::new());
        while jobs.len() <= size {
            let query = JobQuery { before, active_only, limit, ..JobQuery::default() };
            let found = self.node.find_jobs(&query).await?;
            let shown = found.iter().map(|job| (job, self.shown(job)));
            jobs.extend(
                shown.filter(|(job, it)| selection.has(job, it)).map(|(job, it)| (job.id, it)),
            );
            let Some(last) = found.get(limit - 1) else { break };
            before = Some(last.id);
        }
        let next_page_token =
            tokens.cut(&mut jobs, size, |(_, job)| job.encoded_len(), |(id, _)| *id);
        let jobs = jobs.into_iter().map(|(_, job)| job).collect();
        Ok(v1::ListJobsResponse { jobs, next_page_token })
    }

    pub(crate) async fn sweeps(
        &self,
        request: v1::ListSweepsRequest,
    ) -> Result<v1::ListSweepsResponse> {
        let ((view, _), tokens) = (self.node.serving()?, Tokens::of(&"sweeps"));
        let ask = async |name: &Name| {
            let list = |link| async move {
                kv_rpc::unlimited!(SweeperClient::new(link)).list_sweeps(ListSweepsRequest {}).await
            };
            Vec::<Sweep>::from_wire(self.node.call(name, PATIENCE, list).await?.sweeps)
        };
        let serving =
            view.topology.with_role(Role::Sweeper).filter(|name| self.node.is_serving(name));
        let asks: Vec<_> = serving.map(ask).collect();
        let lists = join_all(asks).await.into_iter().collect::<Result<Vec<_>>>()?;
        let mut sweeps =
            Vec::from_iter(lists.into_iter().flatten().map(|it| (v1::Sweep::from(it.clone()), it)));
        let place =
            |(it, _): &(v1::Sweep, Sweep)| (it.bucket_type.clone(), it.bucket.clone(), it.kind);
        let after = tokens.read(&request.page_token)?;
        sweeps.retain(|it| {
            Some(place(it)) > after && tokens::check_type(Some(&it.0.bucket_type)).is_ok()
        });
        sweeps.sort_by_key(place);
        sweeps.dedup_by_key(|sweep| place(sweep));
        let size = page::size(request.page_size);
        let next_page_token = tokens.cut(&mut sweeps, size, |(it, _)| it.encoded_len(), place);

        let (view, deadline) = (&view, Instant::now() + PATIENCE);
        let counted = |(shown, sweep): (v1::Sweep, Sweep)| async move {
            let blocked = timeout_at(deadline, self.count_blocked(view, sweep)).await;
            v1::Sweep { blocked: blocked.ok().and_then(Result::ok), ..shown }
        };
        let sweeps = stream::iter(sweeps).map(counted).buffered(COUNTS_AT_ONCE).collect().await;
        Ok(v1::ListSweepsResponse { sweeps, next_page_token })
    }

    /// It reads nothing unless the settled time is behind a blocker.
    async fn count_blocked(&self, view: &View, Sweep { task, scope, .. }: Sweep) -> Result<u64> {
        let age = view.catalog.rules_in(&scope)?.props.least_tombstone_age();
        let settled = self.node.settled_with_peers(view, &scope.bucket_type);
        let due =
            age.filter(|_| task == Task::SweepTombstones).map(|age| view.times.agreed.minus(age));
        if due.is_none_or(|due| due <= settled) || !self.node.is_reaping_blocked(view) {
            return Ok(0);
        }
        let _room = self.rooms.enter_fold()?;
        let filter =
            Filter { modified_from: Some(settled), modified_before: due, ..Filter::over(scope) };
        Ok(self.node.replicas().count(filter, Select::Tombstones).await?.0)
    }
}
