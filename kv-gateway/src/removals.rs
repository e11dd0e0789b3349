//! EraseKeys and ReapTombs: their guards, their counts and the start of their jobs.

use std::collections::BTreeSet;

use futures::future::join_all;
use kv_core::cluster::job::{JobQuery, Task};
use kv_core::policy::filter::Filter;
use kv_core::policy::scope::Scope;
use kv_core::records::index;
use kv_core::scans::fold::Select;
use kv_core::{Name, Reason, Result};
use kv_replicas::HasReplicas;
use proto::internal::IndexesRequest;
use proto::v1::{self, ChangeMethod};

use crate::Gateway;
use crate::jobs::JobOptions;

const INDEXES_NAMED: usize = 20;

fn starts_job(change_method: i32) -> Result<bool> {
    let unknown = |_| Reason::InvalidArgument.because("change_method must be COUNT or JOB");
    Ok(ChangeMethod::try_from(change_method).map_err(unknown)? == ChangeMethod::Job)
}

fn check_named(asked: &Option<v1::Filter>) -> Result<()> {
    let mut of_a_type = asked.iter().filter(|asked| !asked.all_types);
    of_a_type.try_for_each(|asked| Scope::check_named(&asked.bucket_type, asked.all_buckets))
}

impl Gateway {
    /// The filter, and the other clusters that its job would reach.
    async fn removal(&self, mut filter: Filter, starts_job: bool) -> Result<(Filter, Vec<String>)> {
        let view = self.node.view();
        view.catalog.existing(&filter.scope.bucket_type)?;
        filter.check_for_removal()?;
        let mut read_only = BTreeSet::new();
        for scope in filter.scopes().filter(|_| starts_job).collect::<Vec<_>>() {
            let Err(refusal) = view.check_writable(&scope.bucket_type) else { continue };
            // Of all types, one that only arrives here is left out, if nothing in it matches.
            read_only.insert(scope.bucket_type.clone());
            if filter.types.is_subset(&read_only)
                || self.node.replicas().count(filter.within(scope), Select::StoredOrKept).await?.0
                    > 0
            {
                return Err(refusal);
            }
        }
        if !read_only.is_empty() {
            filter = filter.clone().across(&filter.types - &read_only);
        }
        let reaches = filter.bucket_types().flat_map(|name| view.topology.reach(name));
        let reaches = BTreeSet::from_iter(reaches).into_iter().collect();
        Ok((filter, reaches))
    }

    /// A misspelt index would match nothing, and earn a clean receipt or hold nothing.
    pub(crate) async fn check_index(
        &self,
        filter: &Filter,
        request_id: &Option<String>,
    ) -> Result<()> {
        let Some(entry) = &filter.index else { return Ok(()) };
        let (view, wanted) = (self.node.view(), index::label(&entry.name, &entry.term));
        kv_core::ensure!(
            entry.term != index::Term::Text(String::new()),
            UnknownIndex,
            "the term of the index {wanted} is empty; give it a value, or set allow_unknown_index"
        );
        let ask = async |name: &Name| {
            let prefixes = filter.scopes().map(|scope| scope.prefix().into()).collect();
            let request = IndexesRequest { prefixes, wanted: wanted.clone() };
            let labels = self
                .node
                .replicas()
                .vnode(name, |mut vnode| async move { vnode.indexes(request).await });
            labels.await.map(|labels| labels.names)
        };
        let (mut known, mut unheard) = (BTreeSet::new(), String::new());
        for answer in join_all(Vec::from_iter(view.topology.storage_nodes().map(ask))).await {
            match answer {
                Ok(labels) => known.extend(labels),
                Err(error) => unheard = format!(" (not every node has answered: {error})"),
            }
        }
        // The job that a repeated call has started may have erased the last of them.
        let is_repeat = async || {
            let query = JobQuery { request_id: request_id.clone(), ..JobQuery::default() };
            Ok::<_, kv_core::Error>(
                request_id.is_some() && !self.node.find_jobs(&query).await?.is_empty(),
            )
        };
        if known.contains(&wanted) || is_repeat().await? {
            return Ok(());
        }
        let more = if known.len() > INDEXES_NAMED { " and more" } else { "" };
        let named = Vec::from_iter(known.into_iter().take(INDEXES_NAMED)).join(", ");
        let known = if named.is_empty() {
            "it has no index".to_owned()
        } else {
            format!("it has {named}{more}")
        };
        let scope =
            if filter.types.is_empty() { filter.scope.to_string() } else { "any type".into() };
        Err(Reason::UnknownIndex.because(format!(
            "nothing in {scope} carries the index {wanted}{unheard}; {known}. \
             Correct the name, or set allow_unknown_index"
        )))
    }

    pub(crate) async fn erase(
        &self,
        request: v1::EraseKeysRequest,
    ) -> Result<v1::EraseKeysResponse> {
        let v1::EraseKeysRequest { filter: asked, rate_limit, reason, purge, request_id, .. } =
            request;
        let starts_job = starts_job(request.change_method)?;
        check_named(&asked)?;
        crate::tokens::check_type(asked.as_ref().and_then(v1::Filter::only_type))?;
        let (view, now) = self.node.serving()?;
        let all_types = || view.catalog.existing_types().map(|(name, _)| name.to_owned()).collect();
        let filter = v1::Filter::resolve_for_erasing(asked.clone(), now, all_types)?;
        let (filter, reaches) = self.removal(filter, starts_job).await?;
        let mut response = v1::EraseKeysResponse { reaches, ..Default::default() };
        if starts_job {
            if !request.allow_unknown_index {
                self.check_index(&filter, &request_id).await?;
            }
            let options = JobOptions { rate_limit, reason, request_id };
            response.job_id =
                self.start_job_over(Task::Erase { purge }, (asked, filter), options, None).await?;
        } else {
            // A purge also takes what is hidden and still stored.
            let select = if purge { Select::ALL_VALUES } else { Select::Live };
            response.held = self.count_held(&filter).await?;
            let (count, examined) = self.node.replicas().count(filter, select).await?;
            (response.count, response.examined) = (count.saturating_sub(response.held), examined);
        }
        Ok(response)
    }

    pub(crate) async fn reap(
        &self,
        request: v1::ReapTombsRequest,
    ) -> Result<v1::ReapTombsResponse> {
        let v1::ReapTombsRequest { filter: asked, change_method, rate_limit, reason, request_id } =
            request;
        let starts_job = starts_job(change_method)?;
        check_named(&asked)?;
        let (filter, reaches) = self.removal(self.filter(asked.clone())?, starts_job).await?;
        let mut response = v1::ReapTombsResponse { reaches, ..Default::default() };
        if starts_job {
            let options = JobOptions { rate_limit, reason, request_id };
            response.job_id = self.start_range_job(Task::Reap, asked, options, None).await?;
        } else {
            (response.count, response.examined) =
                self.node.replicas().count(filter, Select::Tombstones).await?;
        }
        Ok(response)
    }
}
