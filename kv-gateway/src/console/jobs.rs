//! The list of jobs, and the page of each.

use std::time::Duration;

use bytesize::ByteSize;
use futures::future::join_all;
use kv_core::Result;
use kv_core::cluster::job::{Job, JobId, Task};
use kv_core::cluster::plan::Plan;
use kv_core::cluster::topology::Phase;
use kv_core::policy::filter::Filter;
use kv_core::scans::fold::Select;
use kv_core::{Reason, Stamp};
use maud::{Markup, html};
use proto::v1::{self, JobKind, JobState};

use super::frame::Content;
use super::page::{Page, ROWS};
use super::text::{
    brief, bucket_link, commands, facts, job_link, link, name, number, plain, section, sentence,
    short, stamp, state, table, time,
};
use crate::job_lists::Selection;

/// In a list, only the first few active jobs have their keys counted.
const SHARES_COUNTED: usize = 4;

/// What it covers, so that a part of a bucket never reads as the whole.
pub fn covered(filter: &v1::Filter) -> Markup {
    let times = [
        ("modified from", time(filter.modified_from)),
        ("modified before", time(filter.modified_before)),
    ];
    let limits = filter.names().into_iter().chain(times).filter(|(_, text)| !text.is_empty());
    html! {
        @match filter.only_type() { Some(of) => (bucket_link(of, &filter.bucket)), None => "every type" }
        @for (label, text) in limits {
            br; span.quiet { (label) " " }
            @if text.contains("sha256:") { (text.split("sha256:").next().unwrap_or_default()) "(hashed)" } @else { (name(&text)) }
        }
        @if !filter.segments.is_empty() { br; span.quiet { "segments " } (filter.segments.len()) }
    }
}

/// What a job has yet to find, if its work can be counted.
fn work_left(Job { spec, progress, salt, .. }: &Job) -> Option<(Filter, Select)> {
    let (filter, start) = (spec.filter.clone(), spec.start);
    let older = Some(filter.times().end.min(start.next()));
    match spec.task {
        _ if salt.is_some() || progress.covered || !filter.types.is_empty() => None,
        Task::Erase { purge } => {
            Some((filter, Select::Erasable { start, hidden_too: purge, is_purge: purge }))
        }
        Task::Reap => Some((Filter { modified_before: older, ..filter }, Select::Tombstones)),
        _ => None,
    }
}

impl Page<'_> {
    /// Nothing saves its progress without a control quorum.
    fn state_of(&self, job: &v1::Job, has_quorum: bool) -> Markup {
        let is_stalled =
            !has_quorum && matches!(job.state(), JobState::Running | JobState::Blocked);
        state(&if is_stalled { "stalled".to_owned() } else { job.state().word() })
    }

    fn rate(&self, job: &v1::Job) -> f64 {
        let (began, ended) = (stamp(job.started_at).unwrap_or(self.now), stamp(job.finished_at));
        let took = ended.unwrap_or(self.now).since(began).as_secs_f64().max(1.0);
        let active = job.job_id.parse().ok().and_then(|id| self.view.jobs.get(&id));
        let recent = active.and_then(|job| self.shared.history.recent_rate(job));
        recent.unwrap_or(job.matched as f64 / took)
    }

    /// The share that is done, and the time that is left.
    async fn share(&self, job: &v1::Job, has_quorum: bool) -> Option<Markup> {
        let active =
            self.view.jobs.get(&job.job_id.parse().ok()?).filter(|_| !job.state().has_ended())?;
        let (filter, select) = work_left(active)?;
        let (matched, left) = self.keys_left(active, filter, select).await.ok()?;
        let all = (matched + left.found * left.scale).max(job.matched).max(1);
        let rate = job.rate_limit.map_or(self.rate(job), |limit| self.rate(job).min(limit.into()));
        let time_left = Duration::try_from_secs_f64((all - job.matched) as f64 / rate).ok();
        Some(html! {
            progress max=(all) value=(job.matched) {}
            (100 * job.matched / all) "% of about " (number(all))
            @if let Some(left) = time_left.filter(|_| has_quorum && job.state() == JobState::Running) {
                ", " (brief(left)) " left"
            }
        })
    }

    /// Also gives the token of the next page.
    pub async fn job_table(
        &self,
        request: v1::ListJobsRequest,
        with_all_active: bool,
    ) -> Result<(Markup, String)> {
        let selection = Selection::of(request.clone())?;
        let (mut listed, has_quorum) =
            match self.ask_control(self.gateway.jobs(request.clone())).await {
                Ok(listed) => (listed, true),
                Err(error) if error.reason == Reason::InvalidArgument => return Err(error),
                Err(_) => {
                    let active =
                        self.view.jobs.values().rev().map(|job| (job, self.gateway.shown(job)));
                    let active = active
                        .filter(|(job, shown)| selection.has(job, shown))
                        .map(|(_, shown)| shown);
                    let jobs = active.take(request.page_size as usize).collect();
                    (v1::ListJobsResponse { jobs, ..Default::default() }, false)
                }
            };
        if with_all_active {
            let active = self.view.jobs.values().rev().map(|job| (job, self.gateway.shown(job)));
            let is_left_out =
                |it: &v1::Job| listed.jobs.iter().all(|shown| shown.job_id != it.job_id);
            let older = active.filter(|(job, it)| selection.has(job, it) && is_left_out(it));
            listed.jobs.extend(Vec::from_iter(older.map(|(_, it)| it).take(ROWS)));
        }
        let active = listed.jobs.iter().filter(|job| !job.state().has_ended()).take(SHARES_COUNTED);
        let share = |job| async move { (job, self.share(job, has_quorum).await) };
        let shares = join_all(Vec::from_iter(active.map(share))).await;
        let row = |job: &v1::Job| {
            let share = shares
                .iter()
                .find(|(it, _)| it.job_id == job.job_id)
                .and_then(|(_, it)| it.as_ref());
            let progress = html! {
                @if let Some(share) = share { (share) }
                @else if job.matched + job.changed > 0 { (number(job.changed)) " changed" }
                @if let Some(limit) = job.rate_limit { br; span.quiet { "at most " (number(limit.into())) "/s" } }
            };
            let notes = html! {
                @if !job.reason.is_empty() { (name(&job.reason)) }
                @if !job.error.is_empty() { p.bad { (job.error) } }
                @for blocker in &job.blockers { p.bad { "waits for " (self.holder(&blocker.holder)) } }
            };
            let (covers, by) = (job.filter.as_ref().map(covered).unwrap_or_default(), job.author());
            let started = html! { (self.when(job.started_at)) @if !by.is_empty() { br; span.quiet { "by " (name(&by)) } } };
            [
                job_link(&job.job_id),
                plain(job.kind_text()),
                self.state_of(job, has_quorum),
                covers,
                progress,
                started,
                notes,
            ]
        };
        let header = ["Job", "Kind", "State", "Covers", "Progress", "Started", "Reason"];
        let table = html! {
            @if !has_quorum { p.bad { "Without a control quorum no job goes on, and those that have ended cannot be listed." } }
            (table(header, listed.jobs.iter().map(row), if has_quorum { "No jobs." } else { "None was active." }))
        };
        Ok((table, listed.next_page_token))
    }

    pub async fn jobs(&self) -> Result<Content> {
        let given = ["kind", "state", "bucket", "sweeps"].map(|name| (name, self.parameter(name)));
        let [kind, in_state, bucket, sweeps] =
            given.map(|(_, text)| Some(text).filter(|it| !it.is_empty()));
        let invalid = |choices| Reason::InvalidArgument.because(choices);
        let (kind, purges_only) =
            kind.map(JobKind::named).transpose().map_err(invalid)?.unwrap_or_default();
        let bare =
            |name| if self.view.catalog.existing(name).is_ok() { (name, "") } else { ("", name) };
        let (bucket_type, bucket) =
            bucket.map(|it| it.split_once('/').unwrap_or(bare(it))).unwrap_or_default();
        let (active_only, in_state) =
            (in_state == Some("active"), in_state.filter(|it| *it != "active"));
        let request = v1::ListJobsRequest {
            kind: kind.into(),
            purges_only,
            state: in_state
                .map(JobState::named)
                .transpose()
                .map_err(invalid)?
                .unwrap_or_default()
                .into(),
            bucket_type: bucket_type.to_owned(),
            bucket: bucket.to_owned(),
            active_only,
            without_sweeps: sweeps.is_none(),
            page_size: ROWS as u32,
            page_token: self.parameter("page").to_owned(),
            ..Default::default()
        };
        let (table, next) = self.job_table(request, false).await?;
        let body = html! { section #jobs { (table) .more {
            @if !self.parameter("page").is_empty() { (link("jobs", &given, "Newest")) }
            @if !next.is_empty() { (link("jobs", &[&given[..], &[("page", &next)]].concat(), "Older")) }
        } } };
        let kinds = (1..).map_while(|it| JobKind::try_from(it).ok()).map(JobKind::word);
        let form = html! {
            (self.choice("kind", "Kind", kinds.chain(["purge".to_owned()])))
            (self.choice("state", "State", (1..).map_while(|it| JobState::try_from(it).ok()).map(JobState::word).chain(["active".to_owned()])))
            (self.field("bucket", "TYPE or TYPE/BUCKET"))
            label { "Sweeps" select name="sweeps" { option value="" { "hidden" } option selected[sweeps.is_some()] { "shown" } } }
        };
        Ok(Content::new("Jobs", body).with_form(form))
    }

    /// What a transfer that is under way changes.
    fn moves(&self, id: JobId) -> Markup {
        let Some(transfer) = self.view.topology.transfer.as_ref().filter(|it| it.job == id) else {
            return html! {};
        };
        let ring = self.view.ring();
        let joining = transfer
            .other
            .nodes()
            .iter()
            .filter(|it| transfer.phase == Phase::Copy && !ring.contains(it));
        html! {
            "in the phase " (format!("{:?}", transfer.phase).to_lowercase())
            @for name in joining { br; (self.holder(name)) " joins" }
            @for name in &transfer.leaving { br; (self.holder(name)) " leaves" }
        }
    }

    pub async fn job(&self) -> Result<Content> {
        let id = self.parameter("id").parse().map_err(|_| Job::unknown(self.parameter("id")))?;
        let (job, has_quorum) =
            match (self.ask_control(self.gateway.job(id)).await, self.view.jobs.get(&id)) {
                (Ok(job), _) => (job, true),
                (Err(error), Some(active)) if error.reason != Reason::UnknownJob => {
                    (self.gateway.shown(active), false)
                }
                (Err(error), _) => return Err(error),
            };
        let count = |count: u64| html! { @if count > 0 { (number(count)) } };
        let size = |bytes: u64| html! { @if bytes > 0 { (ByteSize(bytes)) } };
        let at = |at| html! { @if stamp(at).is_some_and(|at| at != Stamp::MIN) { (time(at)) ", " (self.when(at)) } };
        let about = facts([
            ("State", self.state_of(&job, has_quorum)),
            ("Error", html! { @if !job.error.is_empty() { span.bad { (sentence(&job.error)) } } }),
            ("Covers", job.filter.as_ref().map(covered).unwrap_or_default()),
            ("Restored from", name(&job.source())),
            ("Changes", html! { @for change in job.changes() { div { (change) } } }),
            ("Expired at once", count(job.expired)),
            ("Progress", self.share(&job, has_quorum).await.unwrap_or_default()),
            ("Rate", html! { @if job.matched > 0 { (short(self.rate(&job))) "/s" } }),
            (
                "Rate limit",
                html! { @if let Some(limit) = job.rate_limit { (number(limit.into())) "/s" } },
            ),
            ("Reason", name(&job.reason)),
            ("Started by", name(&job.author())),
            ("Moves", self.moves(id)),
            ("Of job", job_link(&job.of_job_id)),
            ("Undone by job", job_link(&job.undone_by_job_id)),
            ("Place", name(&job.directory)),
            ("Holds", name(&job.holds.join(", "))),
            ("Started", at(job.started_at)),
            ("Ended", at(job.finished_at)),
            ("Undo until", at(job.undo_until)),
            ("Run by", self.holder(&job.sweeper)),
            ("Matched", plain(number(job.matched))),
            ("Changed", plain(number(job.changed))),
            ("Skipped", count(job.skipped)),
            ("Held", count(job.held)),
            ("Left out as purged", count(job.purged_keys)),
            ("Written since", count(job.written_since)),
            ("Size", size(job.bytes)),
            ("Sent", size(job.bytes_sent)),
        ]);
        let (is_active, is_paused) = (!job.state().has_ended(), job.state() == JobState::Paused);
        let may_be_cancelled = match job.kind() {
            JobKind::PlaceHold | JobKind::ReleaseHold => false,
            JobKind::Transfer => Plan::taking_back(&self.view).is_ok(),
            _ => true,
        };
        let possible = [
            ("Show", "get", true),
            ("Wait", "wait", is_active),
            ("Pause", "pause", is_active && !is_paused),
            ("Resume", "resume", is_paused),
            ("Cancel", "cancel", is_active && may_be_cancelled),
            ("Undo", "undo", job.undo_until.is_some()),
            ("Make final", "finalize", job.undo_until.is_some()),
            ("Receipt", "receipt", job.purge && job.state() == JobState::Done),
        ];
        let possible = possible.into_iter().filter(|(.., is_possible)| *is_possible);
        let clean = job.purged.iter().map(|it| [self.holder(&it.holder), at(it.clean_at)]);
        let body = html! {
            @if !job.blockers.is_empty() { (section("blockers", "Blockers", self.blockers(&job.blockers))) }
            section #job { (about) }
            @if job.purge { (section("clean", "Found clean", table(["Holder", "At"], clean, "None yet."))) }
            (commands(possible.map(|(what, verb, _)| (what, format!("job {verb} {id}")))))
        };
        Ok(Content::new(format!("Job {id}: {}", job.kind_text()), body))
    }
}
