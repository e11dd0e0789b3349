//! The generated clients of one gateway, and the calls that are not about a bucket.

use ebb_client::{Channel, Options, Paged};
use futures::TryStreamExt;
use kv_core::Stamp;
use proto::v1::aae_fold_client::AaeFoldClient;
use proto::v1::audit_client::AuditClient;
use proto::v1::backups_client::BackupsClient;
use proto::v1::buckets_client::BucketsClient;
use proto::v1::cluster_client::ClusterClient;
use proto::v1::feeds_client::FeedsClient;
use proto::v1::holds_client::HoldsClient;
use proto::v1::jobs_client::JobsClient;
use proto::v1::key_value_client::KeyValueClient;
use proto::v1::peers_client::PeersClient;
use proto::v1::{self, JobState};
use tonic::Status;

use crate::{PATIENCE, eventually};

pub fn seconds(seconds: i64) -> Option<prost_types::Duration> {
    Some(prost_types::Duration { seconds, nanos: 0 })
}

pub fn at(time: Option<prost_types::Timestamp>) -> Stamp {
    proto::time::stamp("a time", time).unwrap().unwrap()
}

pub(crate) fn status(error: ebb_client::Error) -> Status {
    proto::to_status(error.reason.because(error.message))
}

/// The `ErrorInfo` reason of a call that must have failed.
#[track_caller]
pub fn reason<T: std::fmt::Debug>(result: Result<T, Status>) -> &'static str {
    proto::from_status(&result.unwrap_err()).reason.name()
}

/// Its generated clients show each answer as it is. The library waits through outages.
#[derive(Clone)]
pub struct Client(pub ebb_client::Client);

impl Client {
    pub fn new(address: &str) -> Self {
        Self::with(address, &Options::default())
    }

    pub fn with(address: &str, options: &Options) -> Self {
        Self(ebb_client::Client::connect(&[address], options).unwrap().within(PATIENCE))
    }

    pub fn on(channel: kv_rpc::Channel) -> Self {
        let channels = vec![("the gateway".to_owned(), channel)];
        Self(ebb_client::Client::over(channels, None).unwrap().within(PATIENCE))
    }

    /// All pages of a call that is to succeed at once.
    pub async fn pages<R: Paged>(&self, request: R) -> Vec<R::Response> {
        self.0
            .without_retries()
            .pages(request)
            .items(|page| vec![page])
            .try_collect()
            .await
            .unwrap()
    }

    pub async fn plan(&self, leave: &[&str], evict: &[&str]) -> Result<v1::PlanResponse, Status> {
        let names = |names: &[&str]| names.iter().map(ToString::to_string).collect();
        let request = v1::PlanRequest { leave: names(leave), evict: names(evict) };
        Ok(self.cluster().plan(request).await?.into_inner())
    }

    /// Returns the transfer's id.
    pub async fn commit(
        &self,
        plan: &v1::PlanResponse,
        rate_limit: Option<u32>,
    ) -> Result<String, Status> {
        let request =
            v1::CommitRequest { plan_id: plan.plan_id.clone(), rate_limit, ..Default::default() };
        Ok(self.cluster().commit(request).await?.into_inner().job_id)
    }

    pub async fn change_members(
        &self,
        leave: &[&str],
        evict: &[&str],
        rate_limit: Option<u32>,
    ) -> String {
        self.commit(&self.plan(leave, evict).await.unwrap(), rate_limit).await.unwrap()
    }

    pub async fn is_safe_to_stop(&self, name: &str) -> bool {
        let request = v1::SafeToStopRequest { members: vec![name.to_owned()] };
        self.cluster().safe_to_stop(request).await.unwrap().get_ref().safe
    }

    pub fn key_value(&self) -> KeyValueClient<Channel> {
        kv_rpc::unlimited!(KeyValueClient::new(self.0.channel()))
    }

    pub fn buckets(&self) -> BucketsClient<Channel> {
        BucketsClient::new(self.0.channel())
    }

    pub fn folds(&self) -> AaeFoldClient<Channel> {
        AaeFoldClient::new(self.0.channel())
    }

    pub fn jobs(&self) -> JobsClient<Channel> {
        JobsClient::new(self.0.channel())
    }

    pub fn cluster(&self) -> ClusterClient<Channel> {
        ClusterClient::new(self.0.channel())
    }

    pub fn holds(&self) -> HoldsClient<Channel> {
        HoldsClient::new(self.0.channel())
    }

    pub fn feeds(&self) -> FeedsClient<Channel> {
        FeedsClient::new(self.0.channel())
    }

    pub fn audit(&self) -> AuditClient<Channel> {
        AuditClient::new(self.0.channel())
    }

    pub fn backups(&self) -> BackupsClient<Channel> {
        BackupsClient::new(self.0.channel())
    }

    pub fn peers(&self) -> PeersClient<Channel> {
        PeersClient::new(self.0.channel())
    }

    pub async fn try_add_peer(
        &self,
        name: &str,
        addresses: Vec<String>,
        types: &[&str],
    ) -> Result<v1::Peer, Status> {
        let bucket_types = types.iter().map(ToString::to_string).collect();
        Ok(self
            .peers()
            .add_peer(v1::AddPeerRequest { name: name.to_owned(), addresses, bucket_types })
            .await?
            .into_inner())
    }

    pub async fn add_peer(&self, name: &str, addresses: Vec<String>) {
        self.try_add_peer(name, addresses, &[]).await.unwrap();
    }

    pub async fn pause_peer(&self, name: &str, paused: bool) {
        let name = name.to_owned();
        let peer = match paused {
            true => self.peers().pause_peer(v1::PausePeerRequest { name }).await,
            false => self.peers().resume_peer(v1::ResumePeerRequest { name }).await,
        };
        assert_eq!(peer.unwrap().get_ref().paused, paused);
    }

    /// The differences that it found, and how many it repaired.
    pub async fn full_sync(&self, name: &str) -> (u64, u64) {
        let synced = self
            .peers()
            .full_sync(v1::FullSyncRequest { name: name.to_owned() })
            .await
            .unwrap()
            .into_inner();
        (synced.differences, synced.repaired)
    }

    pub async fn bucket_names(&self, bucket_type: &str, page_size: u32) -> Vec<String> {
        let bucket_type = bucket_type.to_owned();
        let request = v1::ListBucketsRequest { bucket_type, page_size, ..Default::default() };
        self.pages(request).await.into_iter().flat_map(|page| page.buckets).collect()
    }

    pub async fn status(&self) -> v1::GetStatusResponse {
        self.cluster().get_status(v1::GetStatusRequest {}).await.unwrap().into_inner()
    }

    /// The root of the whole cluster's tree.
    pub async fn root(&self, n_val: u32) -> Result<Vec<u32>, Status> {
        let request = v1::MergeRootNvalRequest { n_val };
        Ok(self.folds().merge_root_nval(request).await?.into_inner().root)
    }

    pub async fn member(&self, name: &str) -> v1::Member {
        self.status().await.members.into_iter().find(|member| member.name == name).unwrap()
    }

    pub async fn ready_members(&self) -> Vec<String> {
        self.status()
            .await
            .members
            .into_iter()
            .filter(|member| member.ready)
            .map(|member| member.name)
            .collect()
    }

    /// Whether the status names this holder, for a reason that contains this text.
    pub async fn is_blocked_by(&self, holder: &str, reason: &str) -> bool {
        let is_it =
            |blocker: &v1::Blocker| blocker.holder == holder && blocker.reason.contains(reason);
        self.status()
            .await
            .blockers
            .iter()
            .any(|blocker| is_it(blocker) && blocker.since.is_some() && !blocker.remedy.is_empty())
    }

    /// Waits until the control plane has agreed on a time after this one.
    pub async fn await_agreed(&self, time: Stamp) {
        eventually!(self.status().await.agreed_time.is_some_and(|agreed| at(Some(agreed)) > time));
    }

    /// Waits until every store has published marks from after now.
    pub async fn await_settled(&self) {
        let now = crate::now();
        eventually!(
            self.status().await.settled_time.is_some_and(|settled| at(Some(settled)) > now)
        );
    }

    pub async fn try_undo(&self, id: &str) -> Result<v1::UndoJobResponse, Status> {
        let request = v1::UndoJobRequest { job_id: id.to_owned(), reason: String::new() };
        Ok(self.jobs().undo_job(request).await?.into_inner())
    }

    pub async fn try_finalize(&self, id: &str) -> Result<v1::FinalizeJobResponse, Status> {
        let request = v1::FinalizeJobRequest { job_id: id.to_owned(), reason: String::new() };
        Ok(self.jobs().finalize_job(request).await?.into_inner())
    }

    pub async fn job(&self, id: &str) -> v1::Job {
        self.0.job(id).status().await.unwrap()
    }

    pub async fn await_done(&self, id: &str) -> v1::Job {
        let job = self.0.job(id).poll(PATIENCE).await.unwrap();
        assert_eq!(job.state(), JobState::Done, "{job:?}");
        job
    }

    pub async fn await_blocked(&self, id: &str, holder: &str) -> v1::Job {
        let mut job;
        eventually!({
            job = self.job(id).await;
            assert!(!job.state().has_ended(), "{job:?}");
            job.state() == JobState::Blocked
                && job.blockers.iter().any(|blocker| blocker.holder == holder)
        });
        job
    }
}
