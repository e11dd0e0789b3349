//! Holds, changes that can be undone, feeds, backups and the audit trail.

use kv_core::base::shell::last_argument;
use kv_core::cluster::audit::{KINDS, Query};
use kv_core::policy::scope::Scope;
use kv_core::{Reason, Result};
use maud::{Markup, html};
use proto::v1;
use proto::words::{span, word};

use super::frame::Content;
use super::jobs::covered;
use super::page::Page;
use super::text::{
    brief, bucket_link, commands, job_link, link, name, number, plain, section, state, table, time,
};

const LISTED: usize = 200;
/// One page of the audit trail is a stretch of this many events, or with a filter of the next many.
const STRETCH: u64 = 50;
const FILTERED_STRETCH: u64 = 2000;

fn scope_link(scope: &Scope) -> Markup {
    bucket_link(&scope.bucket_type, scope.bucket.as_deref().unwrap_or_default())
}

/// The first rows, and the command that lists all.
fn capped<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = [Markup; N]>,
    if_empty: &str,
    all: &str,
) -> Markup {
    let rows = Vec::from_iter(rows.take(LISTED + 1));
    html! {
        @if rows.len() > LISTED { p { "These are the first " (LISTED) ". " code { (all) } " has them all." } }
        (table(header, rows.into_iter().take(LISTED), if_empty))
    }
}

impl Page<'_> {
    pub fn hold_table(&self, scope: Option<&Scope>) -> Markup {
        let search = self.parameter("search").trim().to_lowercase();
        let holds = self
            .view
            .catalog
            .holds()
            .filter(|it| scope.is_none_or(|scope| it.filter.scope.overlaps(scope)));
        let mut holds = Vec::from_iter(holds.filter(|it| it.name.to_lowercase().contains(&search)));
        holds.sort_by_key(|hold| &hold.name);
        let row = |hold: v1::Hold| {
            [
                name(&hold.name),
                html! { (state(&word(hold.state().as_str_name(), "HOLD_STATE_"))) " " (job_link(&hold.job_id)) },
                hold.filter.as_ref().map(covered).unwrap_or_default(),
                html! { (self.when(hold.placed_at)) @if !hold.placed_by.is_empty() { " by " (name(&hold.placed_by)) } },
                name(&hold.reason),
                html! { code { "ebb hold show " (last_argument(&hold.name)) } },
            ]
        };
        let rows = holds.into_iter().map(|hold| row(crate::holds::shown(&self.view, hold)));
        capped(
            ["Hold", "State", "Covers", "Placed", "Reason", "Its counts"],
            rows,
            "No holds.",
            "ebb hold list",
        )
    }

    pub fn holds(&self) -> Content {
        let body = html! { section #holds { (self.hold_table(None)) } };
        Content::new("Holds", body).with_form(self.field("search", "Part of a hold's name"))
    }

    pub fn undo_table(&self, within: Option<&Scope>) -> Markup {
        let mut changes = Vec::from_iter(self.view.catalog.open_changes());
        changes.retain(|((_, scope), _)| within.is_none_or(|within| scope.overlaps(within)));
        changes.sort_by_key(|(_, until)| *until);
        let rows = changes.into_iter().map(|((ticket, scope), until)| {
            let (id, is_own) =
                (ticket.job.to_string(), ticket.origin == self.view.topology.own_id());
            let origin = name(&self.view.topology.label_of(&ticket.origin));
            let there = html! { @if !self.view.decides(&ticket, &scope) { " at " (origin) } };
            [
                if is_own {
                    job_link(&id)
                } else {
                    html! { (id) " of " (origin) }
                },
                scope_link(&scope),
                self.when(proto::time::timestamp(until)),
                html! { code { "ebb job undo " (id) } (there) },
                html! { code { "ebb job finalize " (id) } (there) },
            ]
        });
        let header = ["Job", "Hides data in", "Final", "Take it back", "Free the space now"];
        capped(header, rows, "Nothing waits in an undo window.", "ebb job list")
    }

    pub fn undo(&self) -> Content {
        Content::new(
            "Changes that can be undone",
            html! { section #undo { (self.undo_table(None)) } },
        )
    }

    pub fn feed_table(&self, within: Option<&Scope>) -> Markup {
        let feeds = self
            .view
            .catalog
            .feeds
            .values()
            .filter(|it| within.is_none_or(|within| it.scope.overlaps(within)));
        let rows = feeds.map(|feed| {
            let shown = v1::Feed::of(feed, &self.view);
            [
                name(&feed.name),
                state(if shown.started { "started" } else { "starting" }),
                scope_link(&feed.scope),
                plain(number(shown.waiting_events)),
                plain(brief(shown.lag.and_then(|lag| lag.try_into().ok()).unwrap_or_default())),
                plain(span(shown.retention)),
                html! { code { "ebb feed read " (last_argument(&feed.name)) } },
            ]
        });
        table(
            ["Feed", "State", "Bucket", "Waiting", "Lag", "Retention", "Its events"],
            rows,
            "No feeds.",
        )
    }

    pub fn feeds(&self) -> Content {
        Content::new("Feeds", html! { section #feeds { (self.feed_table(None)) } })
    }

    pub async fn backups(&self) -> Result<Content> {
        let register = self.ask_control(self.gateway.node.backups()).await?;
        let mut backups = Vec::from_iter(&register.backups);
        backups.sort_by_key(|backup| std::cmp::Reverse(backup.began));
        let rows = backups.into_iter().map(|known| {
            let backup = v1::Backup::new(known, self.view.backup_schedule());
            [
                html! { (time(backup.began_at)) br; span.quiet { (self.when(backup.began_at)) } },
                state(if backup.whole { "whole" } else { "not whole" }),
                name(&backup.place),
                self.when(backup.expires_at),
                html! { @if backup.whole { code { "ebb backup verify " (last_argument(&backup.place)) } } },
            ]
        });
        let ledgers = register.ledgers.keys().map(|place| [name(&place.to_string())]);
        let take = if self.view.backup_schedule().is_some() {
            "backup create"
        } else {
            "backup create DIRECTORY"
        };
        let body = html! {
            section #backups { (capped(["Began", "State", "Place", "Pruned", "Check it"], rows, "No backups.", "ebb backup list")) }
            (section("ledgers", "Erasure ledgers", table(["Place"], ledgers, "None, until there is a backup.")))
            (commands([("Take one", take.to_owned())]))
        };
        Ok(Content::new("Backups", body))
    }

    /// Newest first. A page ends at an event's number, so its link holds.
    pub async fn audit(&self) -> Result<Content> {
        let given = ["kind", "actor"].map(|name| (name, self.parameter(name)));
        let [kind, actor] = given.map(|(_, text)| text.to_owned());
        let stretch = if kind.is_empty() && actor.is_empty() { STRETCH } else { FILTERED_STRETCH };
        let (node, query) = (&self.gateway.node, Query { kind, actor, ..Query::default() });
        query.validate()?;
        let ends = self
            .ask_control(node.events(&Query { after: u64::MAX, ..Query::default() }))
            .await?
            .span;
        let last = match self.parameter("last") {
            "" => ends.end.sequence,
            text => text
                .parse::<u64>()
                .map_err(|_| Reason::InvalidArgument.because("last is the number of an event"))?,
        };
        let (mut first, mut events) =
            (last.min(ends.end.sequence).saturating_sub(stretch), Vec::new());
        let mut next = Some(first);
        while let Some(after) = next.filter(|after| *after < last) {
            let page = self
                .ask_control(node.events(&Query {
                    after,
                    limit: stretch as usize,
                    ..query.clone()
                }))
                .await?;
            events.extend(page.events.into_iter().filter(|event| event.sequence <= last));
            next = page.next;
        }
        if let Some(left_out) =
            events.drain(..events.len().saturating_sub(STRETCH as usize)).next_back()
        {
            first = left_out.sequence;
        }
        let rows = events.into_iter().rev().map(v1::AuditEvent::from).map(|event| {
            [
                plain(event.sequence),
                html! { time { (time(event.at)) } },
                html! { @if !event.actor.is_empty() { (name(&event.actor)) } },
                html! { (event.kind) " " span.quiet { (event.call) } },
                state(&event.outcome),
                html! { @if !event.bucket_type.is_empty() { (bucket_link(&event.bucket_type, &event.bucket)) } },
                job_link(&event.job_id),
                name(&event.particulars()),
            ]
        });
        let up_to = |last: u64, text| {
            link("audit", &[&given[..], &[("last", &last.to_string())]].concat(), text)
        };
        let header = ["Event", "Time", "Actor", "What", "Outcome", "Bucket", "Job", "Details"];
        let body = html! {
            section #audit {
                (table(header, rows, "None in this stretch of the trail."))
                .more {
                    @if last < ends.end.sequence { (link("audit", &given, "Newest")) }
                    @if first > ends.start.sequence { (up_to(first, "Older")) }
                }
            }
            (commands([("Check the chain", "audit verify".to_owned())]))
        };
        let kinds = KINDS.iter().map(|(kind, _)| (*kind).to_owned());
        Ok(Content::new("Audit trail", body).with_form(
            html! { (self.choice("kind", "Kind", kinds)) (self.field("actor", "Actor")) },
        ))
    }
}
