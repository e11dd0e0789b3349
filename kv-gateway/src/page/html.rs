//! The status page's markup. maud escapes everything that is not a literal.

use std::time::Duration;

use bytesize::ByteSize;
use kv_core::base::stamp::span_text;
use kv_core::policy::props::OFF;
use kv_core::{Rules, Stamp, View};
use maud::{DOCTYPE, Markup, PreEscaped, html};
use prost_types::Timestamp;
use proto::v1;

use super::census::{Bucket, Census};
use super::chart;

const STYLE: &str = include_str!("style.css");

pub struct Page<'a> {
    pub gateway: &'a str,
    pub now: Stamp,
    pub view: &'a View,
    pub status: v1::GetStatusResponse,
    pub jobs: Vec<v1::Job>,
    pub census: Census,
}

fn stamp(time: Option<Timestamp>) -> Option<Stamp> {
    proto::time::stamp("a time", time).ok().flatten()
}

fn whole_seconds(span: Duration) -> String {
    span_text(Duration::from_secs(span.as_secs()))
}

fn number(count: u64) -> String {
    let digits = count.to_string();
    let groups = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
    Vec::from_iter(groups).join(",")
}

fn table(header: &[&str], rows: Markup) -> Markup {
    html! { .scroll { table { thead { tr { @for name in header { th { (name) } } } } tbody { (rows) } } } }
}

fn state(word: &str) -> Markup {
    let tone = match word {
        "ready" | "up" | "done" => "good",
        "down" | "unreachable" | "blocked" | "failed" => "bad",
        _ => "busy",
    };
    html! { span.state.(tone) { (word) } }
}

fn lifecycle(rules: &Rules) -> String {
    let kind = if rules.props.backend_object_ttl == OFF { "Sweeper" } else { "Backend" };
    let ttl = rules
        .expiry
        .ttl
        .map_or("No TTL".to_owned(), |ttl| format!("{kind} TTL of {}", span_text(ttl)));
    match rules.props.least_tombstone_age() {
        Some(age) => format!("{ttl}. Tombstones are reaped after {}.", span_text(age)),
        None => format!("{ttl}. Tombstones are kept until they are reaped by hand."),
    }
}

impl Page<'_> {
    fn ago(&self, time: Option<Timestamp>) -> String {
        stamp(time).map_or("never".to_owned(), |time| {
            format!("{} ago", whole_seconds(self.now.since(time)))
        })
    }

    pub fn render(&self) -> String {
        let status = &self.status;
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    title { "Ebb at " (self.gateway) }
                    style { (PreEscaped(STYLE)) }
                }
                body {
                    h1 { "Ebb" }
                    p.quiet {
                        "Cluster " (status.cluster_id) ", as " (self.gateway) " saw it at "
                        (proto::time::timestamp(self.now).map(|time| Timestamp { nanos: 0, ..time }).unwrap_or_default())
                        ". Agreed time: " (self.ago(status.agreed_time)) ". Settled time: " (self.ago(status.settled_time)) "."
                    }
                    section #blockers { h2 { "Blockers" } (self.blockers()) }
                    section #members { h2 { "Members" } (self.members()) (self.ring()) }
                    section #buckets { h2 { "Buckets" } (self.buckets()) }
                    section #jobs { h2 { "Jobs" } (self.jobs()) }
                    section #feeds { h2 { "Feeds" } (self.feeds()) }
                    section #peers { h2 { "Peers" } (self.peers()) }
                }
            }
        };
        page.into_string()
    }

    fn blockers(&self) -> Markup {
        html! {
            @if self.status.blockers.is_empty() { p.quiet { "Nothing holds up reaping, jobs or service." } }
            @for blocker in &self.status.blockers { (self.blocker(blocker)) }
        }
    }

    fn blocker(&self, blocker: &v1::Blocker) -> Markup {
        html! {
            p.blocker {
                strong { (blocker.holder) } ", since " (self.ago(blocker.since)) ": " (blocker.reason) "."
                br; "Remedy: " (blocker.remedy) "."
            }
        }
    }

    /// Neighbours in the list of members are far apart on the colour wheel.
    fn colour(&self, member: &str) -> String {
        let place = self.status.members.iter().position(|known| known.name == member);
        place.map_or("background: gray".to_owned(), |place| {
            format!("background: hsl({} 55% 55%)", (205 + place * 137) % 360)
        })
    }

    fn members(&self) -> Markup {
        let rows = html! {
            @for member in &self.status.members {
                tr {
                    td { span.swatch style=(self.colour(&member.name)) {} (member.name) }
                    td { (state(member.state())) }
                    td { (member.address) }
                    td { (member.zone) }
                    td { (member.partitions) }
                    td { (member.clock_offset_text()) }
                    td { (member.version) }
                    td { (member.roles.join(", ")) }
                }
            }
        };
        table(
            &["Member", "State", "Address", "Zone", "Partitions", "Clock", "Version", "Roles"],
            rows,
        )
    }

    fn ring(&self) -> Markup {
        let (ring, n_val) = (self.view.ring(), self.view.catalog.widest_n_val());
        html! {
            p.quiet { "The ring: a column for each of the " (ring.size()) " partitions, with its first primary on top." }
            .ring {
                @for partition in ring.partitions() {
                    @let owners = ring.primaries(partition, n_val);
                    div title={ "Partition " (partition) ": " (owners.join(", ")) } {
                        @for owner in owners { span style=(self.colour(owner)) {} }
                    }
                }
            }
        }
    }

    fn buckets(&self) -> Markup {
        let Census { buckets, next } = &self.census;
        html! {
            @if buckets.is_empty() { p.quiet { "No bucket here holds anything." } }
            .cards { @for bucket in buckets { (card(bucket)) } }
            @if !next.is_empty() { p { a href={ "?after=" (next) } { "More buckets" } } }
        }
    }

    fn jobs(&self) -> Markup {
        let rows = html! {
            @for job in &self.jobs {
                @let began = stamp(job.started_at).unwrap_or(self.now);
                @let took = stamp(job.finished_at).unwrap_or(self.now).since(began);
                tr {
                    td { (job.job_id) }
                    td { (job.kind_text()) }
                    td.name { (job.scope()) }
                    td { (state(&job.state().word())) }
                    td { (self.ago(job.started_at)) }
                    td {
                        @if job.matched > 0 {
                            (number(job.changed)) " changed, " (number(job.skipped)) " skipped, "
                            (number((job.matched as f64 / took.as_secs_f64().max(1.0)) as u64)) "/s"
                        }
                    }
                    td.name { (job.reason) " " (job.error) }
                }
                @if !job.blockers.is_empty() {
                    tr { td {} td.name colspan="6" { @for blocker in &job.blockers { (self.blocker(blocker)) } } }
                }
            }
        };
        html! {
            @if self.jobs.is_empty() { p.quiet { "No job is active." } }
            @else { (table(&["Job", "Kind", "Bucket", "State", "Started", "Progress", "Reason"], rows)) }
        }
    }

    fn feeds(&self) -> Markup {
        let rows = html! {
            @for feed in &self.status.feeds {
                tr {
                    td.name { (feed.name) }
                    td.name { (proto::words::scope(&feed.bucket_type, &feed.bucket)) }
                    td { (number(feed.waiting_events)) }
                    td { (whole_seconds(feed.lag.and_then(|lag| lag.try_into().ok()).unwrap_or_default())) }
                }
            }
        };
        html! {
            @if self.status.feeds.is_empty() { p.quiet { "This cluster has no feeds." } }
            @else { (table(&["Feed", "Bucket", "Waiting events", "Lag"], rows)) }
        }
    }

    fn peers(&self) -> Markup {
        let rows = html! {
            @for peer in &self.status.peers {
                tr {
                    td.name { (peer.name) }
                    td { (state(peer.state())) }
                    td { (peer.direction()) }
                    td.name { (peer.types()) }
                    td { (whole_seconds(peer.lag.and_then(|lag| lag.try_into().ok()).unwrap_or_default())) }
                    td { (ByteSize(peer.backlog_bytes)) }
                }
            }
        };
        html! {
            @if self.status.peers.is_empty() { p.quiet { "This cluster has no peers." } }
            @else { (table(&["Peer", "State", "Direction", "Types", "Lag", "Backlog"], rows)) }
        }
    }
}

fn card(bucket: &Bucket) -> Markup {
    html! {
        article {
            h3 { (bucket.scope) }
            p.quiet { (lifecycle(&bucket.rules)) }
            @match &bucket.counted {
                Err(error) => p.blocker { "Not counted: " (error) "." },
                Ok(counted) => {
                    @let (stats, about) = (&counted.stats, if counted.scale > 1 { "about " } else { "" });
                    p.counts {
                        @for (count, what) in [(stats.live, "live"), (stats.expired, "expired"), (stats.tombstones, "tombstones")] {
                            span { (about) strong { (number(count * counted.scale)) } " " (what) }
                        }
                    }
                    (chart::ages(counted, bucket.rules.expiry.ttl))
                }
            }
        }
    }
}
