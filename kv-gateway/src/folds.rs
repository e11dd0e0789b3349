//! The AaeFold service: the folds that add up to one answer, and those that start a job.

use std::collections::BTreeSet;

use kv_core::base::limits;
use kv_core::cluster::job::Task;
use kv_core::layout::tree::{self, CACHED_BRANCHES, SEGMENTS_PER_BRANCH, Tree};
use kv_core::policy::filter::Filter;
use kv_core::policy::scope::Scope;
use kv_core::scans::fold::{Fold, Output, Page, Select};
use kv_core::scans::stats::Stats;
use kv_core::{Result, ensure};
use kv_replicas::HasReplicas;
use kv_replicas::trees::{ClusterTree, TreeSource};
use proto::page::{self, Tokens};
use proto::respond;
use proto::v1::{self, aae_fold_server};
use tonic::Request;

use crate::jobs::JobOptions;
use crate::key_streams::KeyStream;
use crate::tokens::check_type;
use crate::{Gateway, Reply};

const RANGE_TREE_DEFAULT: u32 = 1 << 16;
/// A larger tree would not fit a message.
const RANGE_TREE_MAX: u32 = 1 << 18;
const BRANCHES_MAX: usize = 1024;

impl Gateway {
    pub(crate) fn filter(&self, filter: Option<v1::Filter>) -> Result<Filter> {
        check_type(filter.as_ref().map(|filter| &*filter.bucket_type))?;
        v1::Filter::resolve(filter, self.node.serving()?.1)
    }

    /// Hands every page to `take`, and returns how many entries were examined.
    pub(crate) async fn fold(
        &self,
        filter: Filter,
        select: Select,
        output: Output,
        mut take: impl FnMut(&Page) -> bool,
    ) -> Result<u64> {
        let (view, now) = self.node.serving()?;
        view.catalog.existing(&filter.scope.bucket_type)?;
        let mut examined = 0;
        let count_and_take = |page: Page| {
            examined += page.examined;
            take(&page)
        };
        self.node
            .replicas()
            .fold(&view, &Fold { filter, select, output, now }, count_and_take)
            .await?;
        Ok(examined)
    }

    /// With the number of entries examined.
    pub(crate) async fn stats_of(&self, filter: Filter) -> Result<(Stats, u64)> {
        let mut stats = Stats::default();
        let add = |page: &Page| {
            stats.add(&page.stats);
            true
        };
        let examined = self.fold(filter.clone(), Select::Stored, Output::Stats, add).await?;
        let (tombstones, also_examined) =
            self.node.replicas().count(filter, Select::Tombstones).await?;
        Ok((Stats { tombstones, ..stats }, examined + also_examined))
    }

    async fn stats(&self, request: v1::ObjectStatsRequest) -> Result<v1::ObjectStatsResponse> {
        let (stats, examined) = self.stats_of(self.filter(request.filter)?).await?;
        Ok(v1::ObjectStatsResponse::of(&stats, examined))
    }

    /// At most `count` of the buckets that hold something selected, and the entries examined.
    pub(crate) async fn first_buckets(
        &self,
        filter: Filter,
        select: Select,
        count: usize,
    ) -> Result<(BTreeSet<String>, u64)> {
        let mut first = BTreeSet::new();
        let keep_first = |page: &Page| {
            first.extend(page.heads.iter().map(|(address, _)| address.bucket().to_owned()));
            while first.len() > count {
                first.pop_last();
            }
            let reached = page.heads.last().map(|(address, _)| address.bucket());
            first.len() < count || reached < first.last().map(String::as_str)
        };
        let examined = self.fold(filter, select, Output::Buckets(count), keep_first).await?;
        Ok((first, examined))
    }

    async fn repair(
        &self,
        request: v1::RepairKeysRangeRequest,
    ) -> Result<v1::RepairKeysRangeResponse> {
        let v1::RepairKeysRangeRequest { filter, rate_limit, reason, request_id } = request;
        let options = JobOptions { rate_limit, reason, request_id };
        Ok(v1::RepairKeysRangeResponse {
            job_id: self.start_range_job(Task::Repair, filter, options, None).await?,
        })
    }

    async fn replicate(
        &self,
        request: v1::ReplKeysRangeRequest,
    ) -> Result<v1::ReplKeysRangeResponse> {
        let v1::ReplKeysRangeRequest { filter, rate_limit, reason, request_id, peer: name } =
            request;
        let (scope, view) = (self.filter(filter.clone())?.scope, self.node.view());
        let (peer, bucket_type) = (view.topology.peer_named(&name)?, &scope.bucket_type);
        ensure!(
            peer.sends(bucket_type),
            InvalidArgument,
            "the type {bucket_type} is not sent to {name}; add it with AddPeer or `ebb peer add`"
        );
        let options = JobOptions { rate_limit, reason, request_id };
        Ok(v1::ReplKeysRangeResponse {
            job_id: self
                .start_range_job(Task::Replicate, filter, options, Some(peer.id.clone()))
                .await?,
        })
    }

    async fn range_tree(
        &self,
        request: v1::MergeTreeRangeRequest,
    ) -> Result<v1::MergeTreeRangeResponse> {
        let filtered_size = request.filter.as_ref().and_then(|filter| filter.tree_size);
        let size = request.tree_size.or(filtered_size).unwrap_or(RANGE_TREE_DEFAULT);
        tree::check_size(size, RANGE_TREE_MAX)?;
        let (filter, mut tree) = (self.filter(request.filter)?, Tree::new(size));
        let add = |page: &Page| {
            page.hashes.iter().for_each(|&(segment, hash)| tree.toggle(segment, hash));
            true
        };
        let examined = self
            .fold(filter, Select::Stored, Output::Tree { size, salt: request.hash_salt }, add)
            .await?;
        let branch = |id| {
            let segments =
                tree.branch(id).filter(|segments| segments.iter().any(|&hash| hash != 0))?;
            Some(v1::Branch { id, segments: segments.to_vec() })
        };
        let branches = (0..size / SEGMENTS_PER_BRANCH).filter_map(branch).collect();
        Ok(v1::MergeTreeRangeResponse {
            root: tree.root().to_vec(),
            branches,
            tree_size: size,
            examined,
        })
    }

    async fn cached_hashes(
        &self,
        n_val: u32,
        branches: &[u32],
        segments: bool,
    ) -> Result<Vec<u32>> {
        let (view, _) = self.node.serving()?;
        view.check_tree(n_val)?;
        ClusterTree { node: &self.node, view: &view, n_val }.hashes(branches, segments).await
    }

    async fn cached_branches(
        &self,
        request: v1::MergeBranchNvalRequest,
    ) -> Result<v1::MergeBranchNvalResponse> {
        let ids: Vec<_> = BTreeSet::from_iter(request.branches).into_iter().collect();
        limits::at_most("the number of branches", ids.len(), BRANCHES_MAX)?;
        let exist = ids.last().is_none_or(|&last| last < CACHED_BRANCHES);
        ensure!(exist, InvalidArgument, "branches must be below {CACHED_BRANCHES}");
        let hashes = self.cached_hashes(request.n_val, &ids, true).await?;
        let each = ids.into_iter().zip(hashes.chunks(SEGMENTS_PER_BRANCH as usize));
        let branches =
            each.map(|(id, segments)| v1::Branch { id, segments: segments.to_vec() }).collect();
        Ok(v1::MergeBranchNvalResponse { branches })
    }

    async fn buckets(&self, request: v1::ListBucketsRequest) -> Result<v1::ListBucketsResponse> {
        let (scope, size) = (Scope::new(&request.bucket_type, None), page::size(request.page_size));
        check_type(Some(&scope.bucket_type))?;
        let tokens = Tokens::of(&scope);
        let filter =
            Filter { after_bucket: tokens.read(&request.page_token)?, ..Filter::over(scope) };
        let (first, examined) = self.first_buckets(filter, Select::Live, size + 1).await?;
        let mut buckets: Vec<_> = first.into_iter().collect();
        let next_page_token = tokens.cut(&mut buckets, size, String::len, String::clone);
        Ok(v1::ListBucketsResponse { buckets, next_page_token, examined })
    }
}

#[tonic::async_trait]
impl aae_fold_server::AaeFold for Gateway {
    type FindKeysStream = KeyStream<v1::FindKeysResponse>;
    type FindTombsStream = KeyStream<v1::FindTombsResponse>;
    type FetchClocksRangeStream = KeyStream<v1::FetchClocksRangeResponse>;
    type FetchClocksNvalStream = KeyStream<v1::FetchClocksNvalResponse>;

    async fn object_stats(
        &self,
        request: Request<v1::ObjectStatsRequest>,
    ) -> Reply<v1::ObjectStatsResponse> {
        respond(self.stats(request.into_inner()).await)
    }

    async fn find_keys(
        &self,
        request: Request<v1::FindKeysRequest>,
    ) -> Reply<Self::FindKeysStream> {
        let request = request.into_inner();
        let siblings_above = request.sibling_count_above.map(u64::from);
        let mut selects =
            vec![Select::Large { siblings_above, bytes_above: request.object_size_above }];
        selects.extend(request.include_tombstones.then_some(Select::Tombstones));
        respond(
            self.range_stream(request.filter, selects, request.page_size, &request.page_token)
                .await,
        )
    }

    async fn find_tombs(
        &self,
        request: Request<v1::FindTombsRequest>,
    ) -> Reply<Self::FindTombsStream> {
        let request = request.into_inner();
        respond(
            self.range_stream(
                request.filter,
                vec![Select::Tombstones],
                request.page_size,
                &request.page_token,
            )
            .await,
        )
    }

    async fn fetch_clocks_range(
        &self,
        request: Request<v1::FetchClocksRangeRequest>,
    ) -> Reply<Self::FetchClocksRangeStream> {
        let (request, selects) = (request.into_inner(), vec![Select::Stored, Select::Tombstones]);
        respond(
            self.range_stream(request.filter, selects, request.page_size, &request.page_token)
                .await,
        )
    }

    async fn erase_keys(
        &self,
        request: Request<v1::EraseKeysRequest>,
    ) -> Reply<v1::EraseKeysResponse> {
        respond(self.erase(request.into_inner()).await)
    }

    async fn reap_tombs(
        &self,
        request: Request<v1::ReapTombsRequest>,
    ) -> Reply<v1::ReapTombsResponse> {
        respond(self.reap(request.into_inner()).await)
    }

    async fn repair_keys_range(
        &self,
        request: Request<v1::RepairKeysRangeRequest>,
    ) -> Reply<v1::RepairKeysRangeResponse> {
        respond(self.repair(request.into_inner()).await)
    }

    async fn repl_keys_range(
        &self,
        request: Request<v1::ReplKeysRangeRequest>,
    ) -> Reply<v1::ReplKeysRangeResponse> {
        respond(self.replicate(request.into_inner()).await)
    }

    async fn merge_tree_range(
        &self,
        request: Request<v1::MergeTreeRangeRequest>,
    ) -> Reply<v1::MergeTreeRangeResponse> {
        respond(self.range_tree(request.into_inner()).await)
    }

    async fn merge_root_nval(
        &self,
        request: Request<v1::MergeRootNvalRequest>,
    ) -> Reply<v1::MergeRootNvalResponse> {
        let all: Vec<_> = (0..CACHED_BRANCHES).collect();
        let root = self.cached_hashes(request.get_ref().n_val, &all, false).await;
        respond(root.map(|root| v1::MergeRootNvalResponse { root }))
    }

    async fn merge_branch_nval(
        &self,
        request: Request<v1::MergeBranchNvalRequest>,
    ) -> Reply<v1::MergeBranchNvalResponse> {
        respond(self.cached_branches(request.into_inner()).await)
    }

    async fn fetch_clocks_nval(
        &self,
        request: Request<v1::FetchClocksNvalRequest>,
    ) -> Reply<Self::FetchClocksNvalStream> {
        respond(self.segment_stream(request.into_inner()))
    }

    async fn list_buckets(
        &self,
        request: Request<v1::ListBucketsRequest>,
    ) -> Reply<v1::ListBucketsResponse> {
        respond(self.buckets(request.into_inner()).await)
    }
}
