//! `--dry-run`: shows the first rows as they would be stored, and counts the rest.

use anyhow::Result;
use kv_core::Stamp;
use proto::time::timestamp;
use proto::v1;

use super::batch::Batch;
use super::destination::Item;
use crate::output::{self, Format};

pub const ROWS_SHOWN: usize = 5;

fn print(Item { line, put, .. }: &Item, deadline: Option<Stamp>) -> Result<()> {
    let entry = |entry: &v1::IndexEntry| {
        let is_number =
            matches!(entry.term, Some(v1::Term { kind: Some(v1::term::Kind::Number(_)) }));
        let kind = if is_number { ":number" } else { "" };
        ("index", format!("{}{kind}={}", entry.name, output::term(entry.term.as_ref())))
    };
    let time = |time: Option<prost_types::Timestamp>, otherwise: &str| {
        time.map_or_else(|| otherwise.to_owned(), |time| time.to_string())
    };
    let fields = [
        ("line", line.to_string()),
        ("bucket", format!("{}/{}", put.bucket_type, put.bucket)),
        ("key", put.key.clone()),
        ("modified", time(put.last_modified, "at the import")),
        ("expires", time(deadline.and_then(timestamp), "never")),
        ("content type", put.content_type.clone()),
        ("value", format!("{:.200}", String::from_utf8_lossy(&put.value))),
    ];
    output::fields(fields.into_iter().chain(put.indexes.iter().map(entry)))?;
    output::line("")
}

impl Batch {
    /// Prints up to `to_show` rows, and lowers that.
    pub fn preview(mut self, to_show: &mut usize, format: Format) -> Result<Self> {
        let now = kv_cluster::system_time();
        for item in std::mem::take(&mut self.items) {
            let deadline = item.deadline(now);
            match item.has_expired {
                true => self.totals.expired += 1,
                false => self.totals.stored += 1,
            }
            if let Some(rest) = to_show.checked_sub(1) {
                *to_show = rest;
                format.print(&item.put, |_| print(&item, deadline))?;
            }
        }
        Ok(self)
    }
}
