//! The Buckets service.
//!
//! A change is checked against the guards, committed, and given to every reachable member. If it
//! leaves a cut, the call then waits until every correct clock is past it, so that a write made
//! after the call can never fall under it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use kv_core::base::limits;
use kv_core::base::stamp::span_text;
use kv_core::cluster::job::{JobSpec, Task, Update};
use kv_core::cluster::windows::Prospect;
use kv_core::control::{Applied, CatalogChange, Command, Counted};
use kv_core::policy::bucket_type::BucketType;
use kv_core::policy::catalog::{Catalog, Change, Edit};
use kv_core::policy::filter::Filter;
use kv_core::policy::props::{OFF, Props};
use kv_core::policy::scope::Scope;
use kv_core::records::address::type_or_default;
use kv_core::scans::fold::{Fold, Output, Page, Select};
use kv_core::{Result, Rules, Stamp, View, ensure};
use kv_replicas::HasReplicas;
use proto::page::{self, Tokens};
use proto::time::timestamp;
use proto::v1::{self, buckets_server};
use proto::{respond, sources};
use tonic::Request;

use crate::jobs::JobOptions;
use crate::rewind::check_time;
use crate::tokens::check_type;
use crate::{Gateway, Reply};

/// A drop is not to take as long as its bucket is large, nor to need the replicas.
const DROP_COUNT_LIMIT: Duration = Duration::from_secs(1);

/// What a change takes from buckets with these rules. A final one leaves earlier ones nothing to undo.
fn at_stake(new: &Rules, no_undo: bool) -> &'static [Select] {
    let has_windows =
        new.expiry.hidden_before.known().is_some() || !new.expiry.reprieves.is_empty();
    match has_windows && (no_undo || new.props.undo_window == OFF) {
        true => &[Select::Live, Select::Kept],
        false => &[Select::Live],
    }
}

fn checked_props(props: Option<v1::Props>, allow_short_ttl: bool) -> Result<Props> {
    let props = Props::try_from(props.unwrap_or_default())?;
    props.validate(props.n_val.unwrap_or(limits::N_VAL))?;
    props.check_short_ttl(allow_short_ttl).map(|()| props)
}

fn check_aae(props: &Props, view: &View) -> Result<()> {
    match props.sweeper_object_ttl {
        Some(ttl) if ttl != OFF => view.topology.require_aae("sweeper_object_ttl"),
        _ => Ok(()),
    }
}

impl Gateway {
    fn rules(&self, bucket_type: &str, bucket: Option<&str>) -> Result<Arc<Rules>> {
        check_type(Some(bucket_type))?;
        bucket.map_or(Ok(()), |bucket| limits::check_name("bucket", bucket))?;
        let (view, _) = self.node.serving()?;
        Ok(view.catalog.existing(type_or_default(bucket_type))?.rules(bucket).clone())
    }

    /// Returns the id of the change's job, if it has one, and until when it can be undone.
    pub(crate) async fn commit(
        &self,
        mut change: CatalogChange,
    ) -> Result<(String, Option<Stamp>)> {
        change
            .job
            .iter_mut()
            .for_each(|job| job.fingerprint = kv_core::records::encoding::digest(&change.change));
        let Change { bucket_type, bucket, .. } = change.change.clone();
        let applied = self.administer(Command::ChangeCatalog(Box::new(change))).await?;
        // Whoever made the cut: this may be the retry of a call that did not finish waiting.
        let after = self.node.view();
        let changed = after.catalog.bucket_type(&bucket_type)?;
        let reached = bucket.is_none().then(|| changed.special_buckets());
        let buckets = reached.into_iter().flatten().map(Some).chain([bucket.as_deref()]);
        let cuts = buckets.flat_map(|bucket| changed.rules(bucket).expiry.all_cuts());
        if let Some(latest) = cuts.map(|cut| cut.written_before).max() {
            let passed_everywhere = latest.plus(after.topology.max_clock_offset);
            tokio::time::sleep(passed_everywhere.since(self.node.clock.now()?)).await;
        }
        let Applied::Job(id) = applied else { return Ok(Default::default()) };
        Ok((id.to_string(), after.undo_until(id, &Scope::new(&bucket_type, bucket.as_deref()))))
    }

    async fn create(&self, request: v1::CreateTypeRequest) -> Result<v1::CreateTypeResponse> {
        let (view, now) = self.node.serving()?;
        check_type(Some(&request.bucket_type))?;
        let props = checked_props(request.props, request.allow_short_ttl)?;
        check_aae(&props, &view)?;
        let change = Change {
            bucket_type: request.bucket_type.clone(),
            bucket: None,
            edit: Edit::Create(props),
        };
        view.catalog.changed(&change, now)?;
        let mut at = now;
        if view.catalog.types.contains_key(&request.bucket_type) {
            // It begins with a drop, which would take what a peer has put in a new one of its own.
            view.check_writable(&request.bucket_type)?;
            self.peers_in_step(&view, &request.bucket_type).await?;
            at = self.node.clock.now()?.plus(view.topology.max_clock_offset);
        }
        self.commit(CatalogChange::new(change, at)).await?;
        let rules = self.rules(&request.bucket_type, None)?;
        Ok(v1::CreateTypeResponse { props: Some((&*rules).into()), sources: sources(&rules) })
    }

    /// A slip of the unit, such as 7m for seven months, must not reach stored data.
    async fn check_shortening(
        &self,
        part: &Scope,
        select: Select,
        old: &Rules,
        new: &Rules,
    ) -> Result<()> {
        let Some(ttl) = old.props.short_ttl_after_long(&new.props) else { return Ok(()) };
        let (holding, _) = self.first_buckets(Filter::over(part.clone()), select, 1).await?;
        ensure!(
            holding.is_empty(),
            ShortTtl,
            "a TTL of {} is under a day, and would replace {} in {part}, where objects are \
             stored; set allow_short_ttl if that is meant",
            span_text(ttl),
            old.expiry.ttl.map_or_else(|| "none".to_owned(), span_text)
        );
        Ok(())
    }

    /// Updates one bucket or, with none, the type.
    async fn update(
        &self,
        request: v1::UpdateTypeRequest,
        bucket: Option<&str>,
    ) -> Result<v1::UpdateTypeResponse> {
        let (view, now) = self.node.serving()?;
        check_type(Some(&request.bucket_type))?;
        let scope = Scope::new(&request.bucket_type, bucket);
        let set = checked_props(request.props, request.allow_short_ttl)?;
        check_aae(&set, &view)?;
        let (mut reset, mut named) = (request.reset, BTreeSet::new());
        reset.retain(|name| named.insert(name.clone()));
        let edit = Edit::Update { set, reset };
        let change =
            Change { bucket_type: scope.bucket_type.clone(), bucket: scope.bucket.clone(), edit };
        let next = view.catalog.changed(&change, now)?;
        let name = &scope.bucket_type;
        let is_shared = !view.catalog.bucket_type(name)?.shares_rules_with(next.bucket_type(name)?);
        if is_shared {
            view.check_writable(&scope.bucket_type)?;
            check_time(&view, now)?;
        }
        let reaches = if is_shared { view.topology.reach(&scope.bucket_type) } else { Vec::new() };

        let confirmed = view.catalog.shortened(&next, &scope)?;
        let (mut would_expire, mut held) = (0, 0);
        let ttls = |of: &BucketType, bucket| {
            let ttl_in = |of: &Catalog| of.rules(&scope.bucket_type, bucket).ok()?.expiry.ttl;
            (
                ttl_in(&view.catalog),
                ttl_in(&next),
                at_stake(of.rules(bucket), request.no_undo).len(),
            )
        };
        for part in next.parts_by(&scope, ttls)? {
            let (old, new) = (view.catalog.rules_in(&part)?, next.rules_in(&part)?);
            let Some(ttl) = new.expiry.shorter_than(&old.expiry) else { continue };
            let modified_before = Some(now.minus(ttl).next());
            let due = Filter { modified_before, ..Filter::over(part.clone()) };
            held += self.count_held(&due).await?;
            for select in at_stake(new, request.no_undo) {
                if !request.allow_short_ttl {
                    self.check_shortening(&part, select.clone(), old, new).await?;
                }
                would_expire += self.node.replicas().count(due.clone(), select.clone()).await?.0;
            }
        }
        would_expire = would_expire.saturating_sub(held);
        let (mut rules, mut job_id) = (next.rules_in(&scope)?.clone(), String::new());
        let Prospect { mut undo_until, not_kept } =
            view.prospect(&change, !request.no_undo, now)?;
        if !request.validate_only {
            let for_good = if undo_until.is_some() { "" } else { ", for good" };
            ensure!(
                would_expire <= request.confirm_expiry.unwrap_or(0),
                ExpiryNotConfirmed,
                "this change would expire {would_expire} objects at once{for_good}; \
                 if that is meant, repeat it with confirm_expiry of at least {would_expire}"
            );
            let at = self.node.clock.now()?.plus(view.topology.max_clock_offset);
            let task = Task::Apply { sweep: view.catalog.leaves_sweeping(&next) };
            let options = JobOptions {
                rate_limit: None,
                reason: request.reason,
                request_id: request.request_id,
            };
            let update = Update::between(view.catalog.rules_in(&scope)?, &rules, would_expire);
            let spec = options.spec(task, Filter::over(scope), at)?;
            let job = Some(JobSpec { update: Some(update), ..spec });
            let counted = Some(Counted { objects: would_expire, held, is_whole: true });
            let is_undoable = !request.no_undo;
            let change = CatalogChange { change, at, confirmed, job, counted, is_undoable };
            (job_id, undo_until) = self.commit(change).await?;
            rules = self.rules(&request.bucket_type, bucket)?;
        }
        Ok(v1::UpdateTypeResponse {
            props: Some((&*rules).into()),
            sources: sources(&rules),
            would_expire,
            job_id,
            reaches,
            undo_until: undo_until.and_then(timestamp),
            not_kept: not_kept.iter().map(Scope::to_string).collect(),
            held,
        })
    }

    async fn count_briefly(&self, view: &View, scope: &Scope, now: Stamp) -> Counted {
        let count = async |select| {
            let (filter, mut objects) = (Filter::over(scope.clone()), 0u64);
            let fold = Fold { filter, select, output: Output::Count, now };
            let count = self.node.replicas().fold(view, &fold, |page: Page| {
                objects += page.matched;
                true
            });
            let outcome = tokio::time::timeout(DROP_COUNT_LIMIT, count).await;
            (objects, matches!(outcome, Ok(Ok(()))))
        };
        let (live, is_whole) = count(Select::Live).await;
        let (held, has_all_held) =
            if view.catalog.has_holds_in(scope) { count(Select::Held).await } else { (0, true) };
        Counted { objects: live.saturating_sub(held), held, is_whole: is_whole && has_all_held }
    }

    async fn drop_all(&self, request: v1::DropBucketRequest) -> Result<v1::DropBucketResponse> {
        let (view, now) = self.node.serving()?;
        check_type(Some(&request.bucket_type))?;
        Scope::check_named(&request.bucket_type, request.all_buckets)?;
        let scope = Scope::requested(&request.bucket_type, &request.bucket, request.all_buckets)?;
        let change = Change {
            bucket_type: scope.bucket_type.clone(),
            bucket: scope.bucket.clone(),
            edit: Edit::Drop,
        };
        let Prospect { undo_until, not_kept } = view.prospect(&change, !request.no_undo, now)?;
        view.check_writable(&scope.bucket_type)?;
        check_time(&view, now)?;
        let mut response = v1::DropBucketResponse {
            reaches: view.topology.reach(&scope.bucket_type),
            undo_until: undo_until.and_then(timestamp),
            not_kept: not_kept.iter().map(Scope::to_string).collect(),
            ..Default::default()
        };
        if request.validate_only {
            let stakes =
                |of: &BucketType, bucket| at_stake(of.rules(bucket), request.no_undo).len();
            for part in view.catalog.parts_by(&scope, stakes)? {
                for select in at_stake(view.catalog.rules_in(&part)?, request.no_undo) {
                    let count =
                        self.node.replicas().count(Filter::over(part.clone()), select.clone());
                    response.would_drop += count.await?.0;
                }
            }
            response.held = self.count_held(&Filter::over(scope)).await?;
            response.would_drop = response.would_drop.saturating_sub(response.held);
            return Ok(response);
        }
        let counted = self.count_briefly(&view, &scope, now).await;
        response.held = counted.held;
        let counted = Some(counted);
        let at = self.node.clock.now()?.plus(view.topology.max_clock_offset);
        let options =
            JobOptions { rate_limit: None, reason: request.reason, request_id: request.request_id };
        let (job, is_undoable) =
            (Some(options.spec(Task::Drop, Filter::over(scope), at)?), !request.no_undo);
        let change = CatalogChange { job, counted, is_undoable, ..CatalogChange::new(change, at) };
        let (job_id, undo_until) = self.commit(change).await?;
        Ok(v1::DropBucketResponse {
            job_id,
            undo_until: undo_until.and_then(timestamp),
            ..response
        })
    }

    fn types(&self, request: &v1::ListTypesRequest) -> Result<v1::ListTypesResponse> {
        let ((view, _), tokens) = (self.node.serving()?, Tokens::of(&"types"));
        let after: Option<String> = tokens.read(&request.page_token)?;
        let later = view
            .catalog
            .existing_types()
            .filter(|(name, _)| Some(*name) > after.as_deref() && check_type(Some(name)).is_ok());
        let mut types: Vec<_> = later
            .map(|(name, bucket_type)| (name.to_owned(), &**bucket_type.rules(None)))
            .map(|(bucket_type, rules)| v1::BucketType {
                bucket_type,
                props: Some(rules.into()),
                sources: sources(rules),
            })
            .collect();
        let size = page::size(request.page_size);
        let next_page_token = tokens
            .cut(&mut types, size, prost::Message::encoded_len, |last| last.bucket_type.clone());
        Ok(v1::ListTypesResponse { types, next_page_token })
    }
}

#[tonic::async_trait]
impl buckets_server::Buckets for Gateway {
    async fn create_type(
        &self,
        request: Request<v1::CreateTypeRequest>,
    ) -> Reply<v1::CreateTypeResponse> {
        respond(self.create(request.into_inner()).await)
    }

    async fn delete_type(
        &self,
        request: Request<v1::DeleteTypeRequest>,
    ) -> Reply<v1::DeleteTypeResponse> {
        respond(self.delete_empty_type(request.into_inner().bucket_type).await)
    }

    async fn update_type(
        &self,
        request: Request<v1::UpdateTypeRequest>,
    ) -> Reply<v1::UpdateTypeResponse> {
        respond(self.update(request.into_inner(), None).await)
    }

    async fn update_bucket(
        &self,
        request: Request<v1::UpdateBucketRequest>,
    ) -> Reply<v1::UpdateBucketResponse> {
        let (request, bucket) = request.into_inner().split();
        respond(self.update(request, Some(&bucket)).await.map(Into::into))
    }

    async fn get_type(&self, request: Request<v1::GetTypeRequest>) -> Reply<v1::GetTypeResponse> {
        let rules = self.rules(&request.get_ref().bucket_type, None);
        respond(rules.map(|rules| v1::GetTypeResponse {
            undo_windows: self.undo_windows(&request.get_ref().bucket_type, None),
            props: Some((&*rules).into()),
            sources: sources(&rules),
        }))
    }

    async fn get_bucket(
        &self,
        request: Request<v1::GetBucketRequest>,
    ) -> Reply<v1::GetBucketResponse> {
        let v1::GetBucketRequest { bucket_type, bucket } = request.get_ref();
        respond(self.rules(bucket_type, Some(bucket)).map(|rules| v1::GetBucketResponse {
            undo_windows: self.undo_windows(bucket_type, Some(bucket)),
            props: Some((&*rules).into()),
            sources: sources(&rules),
        }))
    }

    async fn list_types(
        &self,
        request: Request<v1::ListTypesRequest>,
    ) -> Reply<v1::ListTypesResponse> {
        respond(self.types(request.get_ref()))
    }

    async fn drop_bucket(
        &self,
        request: Request<v1::DropBucketRequest>,
    ) -> Reply<v1::DropBucketResponse> {
        respond(self.drop_all(request.into_inner()).await)
    }
}
