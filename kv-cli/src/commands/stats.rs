//! `bucket stats` and `fold stats`.

use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use kv_core::base::stamp::span_text;
use proto::v1;

use super::filter::FilterFlags;
use crate::client::Client;
use crate::output;

const BAR_WIDTH: u64 = 40;

fn histogram(title: &str, bins: &[v1::Bin], label: impl Fn(u64) -> String) -> Result<()> {
    let Some(tallest) = bins.iter().map(|bin| bin.count).max() else { return Ok(()) };
    let row = |bin: &v1::Bin| {
        let range = match bin.below {
            Some(below) if below == bin.from + 1 => label(bin.from),
            Some(below) => format!("{} to {}", label(bin.from), label(below)),
            None => format!("{} or more", label(bin.from)),
        };
        [
            range,
            bin.count.to_string(),
            "#".repeat((bin.count * BAR_WIDTH).div_ceil(tallest.max(1)) as usize),
        ]
    };
    output::line("")?;
    output::table(&[title, "OBJECTS", ""], bins.iter().map(row))
}

pub async fn run(client: &Client, filter: &FilterFlags) -> Result<()> {
    let stats = client.call(v1::ObjectStatsRequest { filter: Some(filter.to_filter()?) }).await?;
    client.format.print(&stats, |stats| {
        let size = |bytes| ByteSize(bytes).display().si().to_string();
        output::fields([
            ("live objects", stats.total_count.to_string()),
            ("live bytes", size(stats.total_size)),
            ("expired", stats.expired_count.to_string()),
            ("tombstones", stats.tombstone_count.to_string()),
            ("examined", stats.examined.to_string()),
        ])?;
        histogram("AGE", &stats.ages, |seconds| span_text(Duration::from_secs(seconds)))?;
        histogram("SIZE", &stats.sizes, size)?;
        histogram("SIBLINGS", &stats.siblings, |count| count.to_string())
    })
}
