//! The Holds service.

use std::sync::Arc;

use kv_core::cluster::job::{JobQuery, Task};
use kv_core::control::{Applied, CatalogChange, Command};
use kv_core::policy::catalog::{Change, Edit};
use kv_core::policy::filter::Filter;
use kv_core::policy::holds::{Hold, HoldEdit, Phase};
use kv_core::records::address::type_or_default;
use kv_core::records::pins::HoldId;
use kv_core::scans::fold::Select;
use kv_core::{Reason, Result, View, ensure};
use kv_replicas::HasReplicas;
use proto::page::{self, Tokens};
use proto::respond;
use proto::v1::{self, HoldState, holds_server};
use tonic::Request;

use crate::jobs::JobOptions;
use crate::rewind::check_time;
use crate::tokens::{caller_name, check_type};
use crate::{Gateway, Reply};

fn type_of(hold: &Hold) -> &str {
    &hold.filter.scope.bucket_type
}

fn job_id(view: &View, hold: &Hold) -> String {
    view.job_of(hold).map(|job| job.id.to_string()).unwrap_or_default()
}

pub fn shown(view: &View, hold: &Hold) -> v1::Hold {
    let job_id = job_id(view, hold);
    let state = match hold.phase {
        Phase::Pinned(_) if job_id.is_empty() => HoldState::InForce,
        Phase::Pinned(_) | Phase::Placing => HoldState::Placing,
        Phase::Releasing => HoldState::Releasing,
    };
    v1::Hold {
        name: hold.name.clone(),
        filter: Some(Filter::clone(&hold.filter).into()),
        reason: hold.reason.clone(),
        placed_by: hold.placed_by.clone(),
        placed_at: proto::time::timestamp(hold.id.placed_at),
        state: state.into(),
        job_id,
        objects: None,
        overdue: None,
    }
}

impl Gateway {
    /// It reads nothing where there is no hold.
    pub(crate) async fn count_held(&self, filter: &Filter) -> Result<u64> {
        let view = self.node.view();
        match filter.scopes().any(|scope| view.catalog.has_holds_in(&scope)) {
            true => Ok(self.node.replicas().count(filter.clone(), Select::Held).await?.0),
            false => Ok(0),
        }
    }

    async fn count_under(&self, hold: &Hold, select: Select) -> Result<u64> {
        Ok(self.node.replicas().count(Filter::clone(&hold.filter), select).await?.0)
    }

    /// With all that has been committed, so that a repeated call finds what it did.
    async fn latest_view(&self) -> Result<Arc<View>> {
        self.node.find_jobs(&JobQuery::default()).await?;
        Ok(self.node.serving()?.0)
    }

    /// Gives the id of the job that sees it through.
    async fn edit_holds(&self, bucket_type: &str, edit: HoldEdit, reason: &str) -> Result<String> {
        let (view, now) = self.node.serving()?;
        check_time(&view, now)?;
        let options = JobOptions { reason: reason.to_owned(), ..JobOptions::default() };
        let job = Some(options.spec(Task::Pin(HoldId::default()), Filter::default(), now)?);
        let change =
            Change { bucket_type: bucket_type.to_owned(), bucket: None, edit: Edit::Hold(edit) };
        let change = CatalogChange { job, ..CatalogChange::new(change, now) };
        match self.administer(Command::ChangeCatalog(Box::new(change))).await? {
            Applied::Job(id) => Ok(id.to_string()),
            other => Err(Reason::Internal.because(format!("changing a hold gave {other:?}"))),
        }
    }

    async fn place(&self, request: v1::PlaceHoldRequest) -> Result<v1::PlaceHoldResponse> {
        let v1::PlaceHoldRequest { name, filter, reason, validate_only, allow_unknown_index } =
            request;
        check_type(filter.as_ref().and_then(v1::Filter::only_type))?;
        let (view, (_, now)) = (self.latest_view().await?, self.node.serving()?);
        ensure!(
            filter.as_ref().is_some_and(|filter| !filter.all_types),
            InvalidArgument,
            "a hold needs a filter that names one type; place one for each"
        );
        let filter = Arc::new(v1::Filter::resolve_for_erasing(filter, now, Default::default)?);
        let id = HoldId { origin: view.hold_origin(), ..HoldId::default() };
        let hold = Hold { id, name, filter, reason, placed_by: caller_name(), ..Hold::default() };
        hold.validate()?;
        let bucket_type = type_of(&hold).to_owned();
        view.catalog.existing(&bucket_type)?;
        view.check_writable(&bucket_type)?;
        let reaches = view.topology.reach(&bucket_type);
        let mut response = v1::PlaceHoldResponse { reaches, ..Default::default() };
        let is_same = |other: &&Arc<Hold>| {
            other.stands() && (&other.name, &other.filter) == (&hold.name, &hold.filter)
        };
        let same = view.catalog.holds().find(is_same);
        if same.is_none() && !allow_unknown_index {
            self.check_index(&hold.filter, &None).await?;
        }
        match same {
            _ if validate_only => {
                response.would_hold = self.count_under(&hold, Select::Live).await?
            }
            Some(same) => response.job_id = job_id(&view, same),
            None => {
                let (reason, edit) = (hold.reason.clone(), HoldEdit::Place(Box::new(hold)));
                response.job_id = self.edit_holds(&bucket_type, edit, &reason).await?;
            }
        }
        Ok(response)
    }

    /// Two linked clusters may each have placed a hold of the name. In one type, it means both.
    async fn release(&self, request: v1::ReleaseHoldRequest) -> Result<v1::ReleaseHoldResponse> {
        let v1::ReleaseHoldRequest { name, reason, validate_only, bucket_type } = request;
        let (view, asked) =
            (self.latest_view().await?, bucket_type.as_deref().map(type_or_default));
        let mut holds =
            Vec::from_iter(view.catalog.holds().filter(|hold| {
                hold.name == name && asked.is_none_or(|asked| asked == type_of(hold))
            }));
        let latest = holds.iter().copied().max_by_key(|hold| (hold.stands(), hold.since));
        let latest = latest.ok_or_else(|| Hold::unknown(&name))?;
        holds.retain(|hold| hold.stands());
        let bucket_type = type_of(latest);
        ensure!(
            holds.iter().all(|hold| type_of(hold) == bucket_type),
            InvalidArgument,
            "there are holds named {name:?} on several types; say which, with bucket_type"
        );
        check_type(Some(bucket_type))?;
        view.check_writable(bucket_type)?;
        let reaches = view.topology.reach(bucket_type);
        let mut response = v1::ReleaseHoldResponse { reaches, ..Default::default() };
        if validate_only {
            for hold in holds {
                let overdue = Select::Overdue { without: Some(hold.id) };
                response.would_expire += self.count_under(hold, overdue).await?;
            }
        } else if holds.is_empty() {
            response.job_id = job_id(&view, latest);
        } else {
            response.job_id =
                self.edit_holds(bucket_type, HoldEdit::Release(name), &reason).await?;
        }
        Ok(response)
    }

    pub(crate) async fn holds(
        &self,
        request: v1::ListHoldsRequest,
    ) -> Result<v1::ListHoldsResponse> {
        let v1::ListHoldsRequest { page_size, page_token, name, count } = request;
        ensure!(!count || !name.is_empty(), InvalidArgument, "count needs the name of a hold");
        let ((view, _), tokens) = (self.node.serving()?, Tokens::of(&("holds", &name)));
        let (after, place) = (tokens.read(&page_token)?, |it: &Hold| (it.name.clone(), it.id));
        let mut holds = Vec::from_iter(view.catalog.holds().filter(|hold| {
            (name.is_empty() || hold.name == name) && check_type(Some(type_of(hold))).is_ok()
        }));
        if holds.is_empty() && !name.is_empty() {
            return Err(Hold::unknown(&name));
        }
        holds.retain(|hold| Some(place(hold)) > after);
        holds.sort_by_cached_key(|hold| place(hold));
        let size = page::size(page_size);
        let mut page = Vec::from_iter(holds.iter().take(size + 1).map(|it| (it, shown(&view, it))));
        let bytes = |(_, shown): &(_, v1::Hold)| prost::Message::encoded_len(shown);
        let next_page_token = tokens.cut(&mut page, size, bytes, |(hold, _)| place(hold));
        for (hold, shown) in page.iter_mut().filter(|_| count) {
            let overdue = Select::Overdue { without: Some(hold.id) };
            shown.objects = Some(self.count_under(hold, Select::Pinned(hold.id)).await?);
            shown.overdue = Some(self.count_under(hold, overdue).await?);
        }
        let holds = page.into_iter().map(|(_, shown)| shown).collect();
        Ok(v1::ListHoldsResponse { holds, next_page_token })
    }
}

#[tonic::async_trait]
impl holds_server::Holds for Gateway {
    async fn place_hold(
        &self,
        request: Request<v1::PlaceHoldRequest>,
    ) -> Reply<v1::PlaceHoldResponse> {
        respond(self.place(request.into_inner()).await)
    }

    async fn release_hold(
        &self,
        request: Request<v1::ReleaseHoldRequest>,
    ) -> Reply<v1::ReleaseHoldResponse> {
        respond(self.release(request.into_inner()).await)
    }

    async fn list_holds(
        &self,
        request: Request<v1::ListHoldsRequest>,
    ) -> Reply<v1::ListHoldsResponse> {
        respond(self.holds(request.into_inner()).await)
    }
}
