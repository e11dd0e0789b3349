//! The values that expire before their record does, and so escape both compaction and sweeps.
//!
//! A store lists each record that has one, by time. A listing does not depend on the bucket's
//! rules, so a change of TTL rewrites none.

use crate::policy::garbage::oldest_rival;
use crate::{Object, Rules, Sibling, Stamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Listing {
    /// Under the first deadline that a sibling's own TTL sets.
    Own = 1,
    /// Under the date of the oldest sibling, if there are several.
    Rival = 2,
}

impl Listing {
    pub const ALL: [Self; 2] = [Self::Own, Self::Rival];

    pub fn time_of(self, head: &Object) -> Option<Stamp> {
        match self {
            Self::Own => {
                let unpinned = head.siblings.iter().filter(|sibling| sibling.pins.is_empty());
                unpinned.filter_map(Sibling::own_deadline).min()
            }
            Self::Rival => Some(oldest_rival(head)).filter(|date| *date != Stamp::MAX),
        }
    }

    pub fn is_due(self, time: Stamp, rules: &Rules, agreed: Stamp) -> bool {
        match self {
            Self::Own => time <= agreed,
            Self::Rival => time < rules.expiry.horizon_for(Stamp::MIN, agreed),
        }
    }
}

/// What a listing keeps of its record: enough to tell when all of that is gone.
pub fn summary(head: &Object) -> Object {
    if head.is_pinned() {
        return head.clone();
    }
    Object { stamps: head.stamps, deleted_before: head.deleted_before, ..Object::default() }
}

/// Whether the bucket's own means take the whole record, which is cheaper than rewriting it.
pub fn is_left_to_the_bucket(summary: &Object, rules: &Rules, agreed: Stamp) -> bool {
    rules.is_dropped(summary) || rules.is_all_gone(summary, agreed)
}
