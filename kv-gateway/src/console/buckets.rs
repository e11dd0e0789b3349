//! The list of buckets, and the page of each.

use bytesize::ByteSize;
use futures::{StreamExt, stream};
use kv_core::base::shell::last_argument;
use kv_core::base::stamp::span_text;
use kv_core::policy::props::OFF;
use kv_core::scans::stats::Stats;
use kv_core::{Result, Rules};
use maud::{Markup, html};
use proto::v1;

use super::ages;
use super::census::{AT_ONCE, scope_of};
use super::frame::Content;
use super::page::{BucketName, Page, ROWS, Sampled};
use super::text::{bucket_link, commands, facts, link, number, plain, section, sentence, table};

fn ttl(rules: &Rules) -> String {
    let kind = if rules.props.backend_object_ttl == OFF { "sweeper" } else { "backend" };
    rules.expiry.ttl.map_or("none".to_owned(), |ttl| format!("{}, {kind}", span_text(ttl)))
}

fn counts(Sampled { found, scale }: &Sampled<Stats>) -> [String; 4] {
    let about = if *scale > 1 { "about " } else { "" };
    let [live, expired, tombstones] =
        [found.live, found.expired, found.tombstones].map(|it| number(it * scale));
    [live, expired, tombstones, ByteSize(found.live_bytes * scale).to_string()]
        .map(|it| format!("{about}{it}"))
}

impl Page<'_> {
    fn rules(&self, name: &BucketName) -> Result<&Rules> {
        Ok(self.view.catalog.existing(&name.0)?.rules(scope_of(name).bucket.as_deref()))
    }

    pub async fn buckets(&self) -> Content {
        let (listing, search) = (self.listing().await, self.parameter("search"));
        let wanted = search.trim().to_lowercase();
        let matches =
            |(of, name): &&BucketName| format!("{of}/{name}").to_lowercase().contains(&wanted);
        let names = Vec::from_iter(listing.names.iter().filter(matches));
        // A page begins at a name, so its link holds while others come and go.
        let from = (self.parameter("type").to_owned(), self.parameter("from").to_owned());
        let start = names.partition_point(|name| **name < from);
        let turn = |at: Option<usize>, text: &str| match at.and_then(|at| names.get(at)) {
            Some((of, name)) => {
                link("buckets", &[("search", search), ("type", of), ("from", name)], text)
            }
            None => html! {},
        };
        let shown = Vec::from_iter(names.iter().skip(start).take(ROWS).map(|name| (*name).clone()));
        let count = |name: BucketName| async move { (self.stats(name.clone()).await, name) };
        let counted: Vec<_> = stream::iter(shown).map(count).buffered(AT_ONCE).collect().await;
        let problem = counted.iter().find_map(|(stats, _)| stats.as_ref().err());
        let rows = counted.iter().map(|(stats, name)| {
            let [live, expired, tombstones, size] =
                stats.as_ref().map(counts).unwrap_or_default().map(plain);
            let ttl = plain(self.rules(name).map(ttl).unwrap_or_default());
            [bucket_link(&name.0, &name.1), ttl, live, expired, tombstones, size]
        });
        let body = html! {
            @if let Some(problem) = &listing.problem { p.note { "Buckets may be missing: " (sentence(problem)) } }
            @if let Some(error) = problem { p.note { "Not counted: " (sentence(&error.message)) } }
            section #buckets {
                (table(["Bucket", "TTL", "Live", "Expired", "Tombstones", "Values"], rows, "No bucket matches."))
                .more {
                    (turn((start > 0).then(|| start.saturating_sub(ROWS)), "Previous"))
                    (turn(Some(start + ROWS), "Next"))
                    @if !counted.is_empty() { span.quiet { (start + 1) " to " (start + counted.len()) " of " (number(names.len() as u64)) } }
                    @if let Some((of, name)) = search.split_once('/').filter(|_| names.is_empty()) { (bucket_link(of, name)) }
                }
            }
        };
        Content::new("Buckets", body).with_form(self.field("search", "Part of TYPE/BUCKET"))
    }

    pub async fn bucket(&self) -> Result<Content> {
        let bucket_type = kv_core::records::address::type_or_default(self.parameter("type"));
        let (bucket, name) =
            (self.parameter("name"), (bucket_type.to_owned(), self.parameter("name").to_owned()));
        let (rules, scope) = (self.rules(&name)?, scope_of(&name));
        let request = v1::ListJobsRequest {
            bucket_type: bucket_type.to_owned(),
            bucket: bucket.to_owned(),
            without_sweeps: true,
            page_size: 10,
            ..Default::default()
        };
        let (objects, jobs) =
            tokio::join!(self.objects(&name, rules), self.job_table(request, true));
        let (title, target, show) = match bucket {
            "" => (
                format!("Type {bucket_type}"),
                format!("--all-buckets {}", last_argument(bucket_type)),
                format!("type get {}", last_argument(bucket_type)),
            ),
            _ => {
                let target = last_argument(&format!("{bucket_type}/{bucket}"));
                (format!("{bucket_type}/{bucket}"), target.clone(), format!("bucket get {target}"))
            }
        };
        let reaped = match rules.props.least_tombstone_age() {
            Some(age) => format!("reaped after {}", span_text(age)),
            None => "kept until they are reaped by hand".to_owned(),
        };
        let props = v1::Props::from(rules).values().map(|(name, value)| (name, plain(value)));
        let read_only = self.view.check_writable(bucket_type).err();
        let body = html! {
            @if let Some(refusal) = &read_only { p.note { (sentence(&refusal.message)) } }
            (section("objects", "Objects", objects))
            (section("lifecycle", "Lifecycle", facts([("TTL", plain(ttl(rules))), ("Tombstones", plain(reaped))])))
            (section("jobs", "Jobs", jobs?.0))
            (section("holds", "Holds", self.hold_table(Some(&scope))))
            (section("undo", "Changes that can be undone", self.undo_table(Some(&scope))))
            (section("feeds", "Feeds", self.feed_table(Some(&scope))))
            (section("properties", "Properties", facts(props)))
            (commands([
                ("Count exactly", format!("bucket stats {target}")),
                ("Show properties", show),
                ("Reap tombstones", format!("fold reap {target}")),
            ].into_iter().take(if read_only.is_some() { 2 } else { 3 })))
        };
        Ok(Content::new(title, body))
    }

    async fn objects(&self, name: &BucketName, rules: &Rules) -> Markup {
        let stats = match self.stats(name.clone()).await {
            Ok(stats) => stats,
            Err(error) => return html! { p { "Not counted: " (sentence(&error.message)) } },
        };
        // The buckets of a type may each have another.
        let has_one_ttl = !name.1.is_empty()
            || self.view.catalog.parts(&scope_of(name)).is_ok_and(|it| it.len() == 1);
        let ttl = rules.expiry.ttl.filter(|_| has_one_ttl);
        let width = ages::width(stats.found.oldest, ttl);
        html! {
            p.counts {
                @for (count, what) in counts(&stats).iter().zip(["live", "expired", "tombstones", "of values"]) {
                    span { strong { (count) } " " (what) }
                }
            }
            @if stats.scale > 1 { p.quiet { "Estimated from one partition." } }
            @if stats.found.live > 0 {
                @match self.ages(name.clone(), width, stats.scale).await {
                    Ok(counts) => (ages::chart(&counts, width, ttl)),
                    Err(error) => p { "Ages are not counted: " (sentence(&error.message)) },
                }
            }
        }
    }
}
