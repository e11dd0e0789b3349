//! The keys that a purge has found by what they held.
//!
//! In an older copy, such a key may have another term or date, so the filter would miss it there.
//!
//! Invariant: up to the limits, a key is committed as found before it is erased.

use crate::base::limits;
use crate::cluster::job::{Found, JobId, JobSpec};
use crate::scans::hashing::short_hash;
use crate::{Address, Object, View};

pub(crate) const FOUND: &str = "found";

/// The same in every cluster. A ledger salts it.
pub(crate) fn digest(address: &Address) -> String {
    short_hash(address.bucket_type(), address.bucket(), address.key())
}

impl JobSpec {
    /// What a purge has found in these heads.
    pub fn finds<'a>(&self, heads: impl IntoIterator<Item = &'a (Address, Object)>) -> Found {
        let goes_by_content = self.filter.index.is_some() || self.filter.modified_from.is_some();
        let find = |(address, head): &(Address, Object)| {
            let taken = head.siblings.iter().filter(|it| it.precedes_erase(self.start, true));
            Some((digest(address), taken.map(|it| it.first_written()).max()?))
        };
        let heads = heads.into_iter().filter(|_| goes_by_content && self.task.is_purge());
        heads.filter_map(find).collect()
    }
}

impl View {
    /// Those that a job has yet to keep, and has room for.
    pub fn newly_found(&self, job: JobId, mut found: Found) -> Found {
        let Some(kept) =
            self.jobs.get(&job).filter(|it| it.salt.is_none()).map(|it| &it.spec.found)
        else {
            return Found::new();
        };
        let all: usize = self.jobs.values().map(|it| it.spec.found.len()).sum();
        let mut room = limits::FOUND
            .saturating_sub(kept.len())
            .min(limits::FOUND_WHILE_ACTIVE.saturating_sub(all));
        found.retain(|key, written| match kept.get(key) {
            Some(known) => known < written,
            None => room.checked_sub(1).inspect(|left| room = *left).is_some(),
        });
        found
    }
}
