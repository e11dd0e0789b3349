//! What the control plane keeps of the audit trail: its two ends, and the sweeps of the day.
//!
//! Invariant: the events follow from the log alone, so every member makes the same chain. It
//! begins with the first command that says who asked, and a log of format 1 has none.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::limits::{CONFIGURED_BUCKETS, DAY};
use crate::base::stamp::{micros, time_text};
use crate::cluster::audit::{Event, Link, Span};
use crate::cluster::job::{Job, Task};
use crate::cluster::member::Role;
use crate::{Result, Stamp, View, ensure};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Swept {
    pub expired: u64,
    pub reaped: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trail {
    pub span: Span,
    /// The midnight that `swept` counts from.
    pub day: Stamp,
    /// By type and bucket, with a NUL between them. An empty bucket stands for the rest of a type.
    pub swept: BTreeMap<String, Swept>,
}

impl Trail {
    pub(super) fn has_begun(&self) -> bool {
        self.span.end.sequence > 0
    }

    pub(super) fn count_sweep(&mut self, job: &Job) {
        let (scope, progress) = (&job.spec.filter.scope, &job.progress);
        let rest = progress.counts.changed.saturating_sub(progress.by_bucket.values().sum());
        let listed = progress.by_bucket.iter().map(|(bucket, count)| (bucket.as_str(), *count));
        let counts = listed.chain([(scope.bucket.as_deref().unwrap_or_default(), rest)]);
        for (bucket, count) in counts.filter(|(_, count)| *count > 0) {
            let name = |bucket: &str| format!("{}\0{bucket}", scope.bucket_type);
            let has_room =
                self.swept.len() < CONFIGURED_BUCKETS || self.swept.contains_key(&name(bucket));
            let swept = self.swept.entry(name(if has_room { bucket } else { "" })).or_default();
            match job.spec.task {
                Task::SweepTombstones => swept.reaped += count,
                _ => swept.expired += count,
            }
        }
    }

    /// The lines of a day that is over.
    pub(super) fn turn_day(&mut self, agreed: Stamp) -> Vec<Event> {
        let midnight = |Stamp(time)| Stamp(time - time.rem_euclid(micros(DAY)));
        let Some(today) = agreed.known().map(midnight).filter(|today| *today != self.day) else {
            return Vec::new();
        };
        let Some(day) = std::mem::replace(&mut self.day, today).known() else { return Vec::new() };
        let line = |(name, Swept { expired, reaped }): (String, Swept)| {
            let (bucket_type, bucket) = name.split_once('\0').unwrap_or_default();
            Event {
                at: day.plus(DAY).previous(),
                bucket_type: bucket_type.to_owned(),
                bucket: bucket.to_owned(),
                details: [("from".to_owned(), time_text(day))].into(),
                counts: [("expired".to_owned(), expired), ("reaped".to_owned(), reaped)].into(),
                ..Event::new("sweep", "done")
            }
        };
        std::mem::take(&mut self.swept).into_iter().map(line).collect()
    }

    pub(super) fn trim(&mut self, through: Link, view: &View) -> Result<()> {
        let Span { start, end } = &self.span;
        let is_kept = start.sequence < through.sequence && through.sequence <= end.sequence;
        ensure!(is_kept, Conflict, "event {} is not in the trail", through.sequence);
        let is_copied = view.jobs.values().any(|job| job.spec.task == Task::Backup);
        ensure!(!is_copied, Conflict, "a backup is copying the trail");
        self.span.start = through;
        Ok(())
    }
}

impl View {
    /// The longest that a control member asks for, so one wrong setting removes nothing.
    pub fn audit_retention(&self) -> Option<Duration> {
        let members = self.topology.members.values();
        let controls = members.filter(|member| member.roles.contains(&Role::Control));
        controls.map(|member| member.audit_retention).collect::<Option<Vec<_>>>()?.into_iter().max()
    }
}
