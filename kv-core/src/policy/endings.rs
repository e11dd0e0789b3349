//! When a version ends with no write to say so, and when that is past recall.

use crate::base::limits;
use crate::{Rules, Sibling, Stamp};

impl Rules {
    /// The drop that covers a version, final or not, unless it had expired by then.
    pub fn dropped_at(&self, version: &Sibling) -> Option<Stamp> {
        let drops =
            self.expiry.all_cuts().filter(|cut| cut.is_drop() && cut.covers(version.stamps));
        // A deleted type has the least TTL, which no version has lived under.
        let ttls =
            self.expiry.ttl.filter(|ttl| *ttl > limits::TTL_MIN).into_iter().chain(version.ttl);
        let deadline = ttls.map(|ttl| version.stamps.renewed_at().plus(ttl)).min();
        drops.map(|cut| cut.written_before).min().filter(|at| deadline.is_none_or(|it| *at < it))
    }

    pub fn ends_at(&self, version: &Sibling) -> Option<Stamp> {
        self.dropped_at(version).or_else(|| self.expires_at(version))
    }

    /// The first time after its end at which it is [gone](Self::is_gone), unless the rules change.
    pub fn gone_from(&self, version: &Sibling) -> Option<Stamp> {
        let earliest = self.ends_at(version)?.max(version.stamps.written_at).next();
        let undone = self.expiry.reprieves.iter().filter_map(|reprieve| reprieve.old_ttl);
        let ttls = undone.chain(self.expiry.ttl).chain(version.ttl);
        let deadlines = ttls.map(|ttl| version.stamps.renewed_at().plus(ttl).max(earliest));
        deadlines.chain([earliest]).filter(|&time| self.is_gone(version, time)).min()
    }
}
