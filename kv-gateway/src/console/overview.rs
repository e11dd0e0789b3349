//! The first page: whether the cluster is healthy, and what it is doing.

use maud::{Markup, html};
use proto::v1;

use super::frame::Content;
use super::page::Page;
use super::text::{link, section, sentence};

const JOBS_SHOWN: u32 = 8;

impl Page<'_> {
    fn verdict(&self) -> Markup {
        let (status, mut blockers) = (&self.status, Vec::from_iter(&self.status.blockers));
        let of_jobs = self.view.jobs.values().flat_map(|job| &job.progress.blockers).cloned();
        let of_jobs = Vec::from_iter(of_jobs.map(v1::Blocker::from));
        for blocker in &of_jobs {
            if blockers.iter().all(|known| known.holder != blocker.holder) {
                blockers.push(blocker);
            }
        }
        let (ready, all) =
            (status.members.iter().filter(|it| it.ready).count(), status.members.len());
        let is_healthy = blockers.is_empty() && self.is_current() && ready == all;
        html! {
            section #verdict .healthy[is_healthy].alarm[!is_healthy] {
                @if is_healthy { h2.good { "The cluster is healthy" } } @else { h2.bad { "The cluster needs attention" } }
                p {
                    "Members ready: " (ready) " of " (all) ". "
                    @if is_healthy { "Nothing holds up reaping, jobs or service." }
                }
                (self.blockers(blockers))
            }
        }
    }

    pub async fn overview(&self) -> Content {
        let request = v1::ListJobsRequest {
            without_sweeps: true,
            page_size: JOBS_SHOWN,
            ..Default::default()
        };
        let jobs = html! {
            @match self.job_table(request, true).await {
                Ok((table, _)) => (table),
                Err(error) => p { (sentence(&error.message)) },
            }
            .more { (link("jobs", &[], "All jobs")) (link("jobs", &[("state", "active")], "Active")) }
        };
        let body = html! {
            (self.verdict())
            (self.charts(None))
            (section("members", "Members", self.member_table()))
            (section("jobs", "Latest jobs", jobs))
            @if !self.view.catalog.open_changes().is_empty() { (section("undo", "Changes that can be undone", self.undo_table(None))) }
            @if !self.status.peers.is_empty() { (section("peers", "Peers", self.peer_table())) }
            @if !self.status.feeds.is_empty() { (section("feeds", "Feeds", self.feed_table(None))) }
        };
        Content::new("Overview", body)
    }
}
