//! The latest changes of a catalog. A member that is a little behind repeats them, where it would
//! otherwise be sent every type and bucket again.

use std::sync::Arc;

use crate::Stamp;
use crate::policy::catalog::{Catalog, Change, Edit};
use crate::policy::window::Ticket;

const STEPS_MAX: usize = 128;

/// A change that took the catalog from the version `after` to `version`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    pub after: u64,
    pub version: u64,
    pub change: Change,
    pub at: Stamp,
    pub ticket: Option<Ticket>,
}

/// Oldest first, with no change missing between two steps.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Journal(pub Arc<Vec<Arc<Step>>>);

impl Journal {
    pub(crate) fn add(&mut self, step: Arc<Step>) {
        let steps = Arc::make_mut(&mut self.0);
        if steps.last().is_some_and(|last| last.version != step.after) {
            steps.clear();
        }
        steps.push(step);
        steps.drain(..steps.len().saturating_sub(STEPS_MAX));
    }

    /// The steps from the catalog of the view `since` to that of `version`, if it has them all.
    pub(crate) fn between(&self, since: u64, version: u64) -> Option<Vec<Arc<Step>>> {
        let steps = &self.0[self.0.partition_point(|step| step.version <= since)..];
        (steps.first()?.after <= since && steps.last()?.version == version).then(|| steps.to_vec())
    }
}

impl Change {
    /// One that reaches many buckets is cheaper to send the result of.
    pub(crate) fn is_quick_to_repeat(&self, on: &Catalog) -> bool {
        self.bucket.is_some()
            || matches!(self.edit, Edit::Hold(_))
            || on.types.get(&self.bucket_type).is_none_or(|it| it.record.buckets.is_empty())
    }
}
