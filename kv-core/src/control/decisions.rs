//! The command that undoes a change, or makes it final.

use super::command::CatalogChange;
use crate::cluster::job::{JobSpec, Task};
use crate::policy::catalog::{Change, Edit};
use crate::policy::filter::Filter;
use crate::policy::scope::Scope;
use crate::policy::window::{Decision, Ticket};
use crate::{Result, Stamp, View};

impl Decision {
    /// Makes asking for it again harmless.
    pub fn request_id(self, Ticket { origin, job }: &Ticket) -> Option<String> {
        let what = match self {
            Self::Undo => "undo",
            Self::Finalize => "finalizing",
            Self::Lapse => return None,
        };
        Some(format!("{what} of job {job} of cluster {origin}"))
    }
}

impl View {
    /// Its job erases what is left dead, and waits for every member and peer. The lapse of a drop
    /// needs none: compaction does the rest, and nobody waits.
    pub fn deciding(
        &self,
        (ticket, scope): (&Ticket, &Scope),
        decision: Decision,
        at: Stamp,
    ) -> Result<CatalogChange> {
        let edit = Edit::Decide { ticket: ticket.clone(), decision };
        let change =
            Change { bucket_type: scope.bucket_type.clone(), bucket: scope.bucket.clone(), edit };
        let next = self.catalog.changed(&change, at)?;
        let (name, bucket) = (&scope.bucket_type, scope.bucket.as_deref());
        let mut first_dates = Vec::new();
        for (bucket, window) in self.catalog.bucket_type(name)?.windows(bucket) {
            if let Some(change) = window.shortening.as_ref().filter(|_| window.ticket == *ticket) {
                // An undo leaves dead what was written since, so its job need not read what is back.
                let is_as_before = next.rules(name, bucket)?.expiry.ttl == change.old_ttl;
                let first = window.opened_at().minus(change.new_ttl);
                first_dates.push((decision == Decision::Undo && is_as_before).then_some(first));
            }
        }
        let sweep = !first_dates.is_empty() && self.catalog.leaves_sweeping(&next);
        let modified_from = first_dates.into_iter().min().flatten().filter(|_| sweep);
        let filter = Filter { modified_from, ..Filter::over(scope.clone()) };
        let job = (sweep || decision != Decision::Lapse).then(|| JobSpec {
            request_id: decision.request_id(ticket),
            decides: Some((ticket.job, decision)),
            ..JobSpec::new(Task::Apply { sweep }, filter, at)
        });
        Ok(CatalogChange { job, ..CatalogChange::new(change, at) })
    }
}
