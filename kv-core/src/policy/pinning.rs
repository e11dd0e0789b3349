//! Which versions are held.
//!
//! Each store works the pins out for itself, whenever it writes a record and before it lets any of
//! it go. So a hold protects from the moment a store has it, and its job only has to reach the
//! records that nobody writes.

use std::collections::BTreeSet;

use crate::records::pins::HoldId;
use crate::{Address, Object, Result, Rules, Sibling, Stamp};

impl Rules {
    /// The first of the holds that a version was under at a time.
    pub(crate) fn first_hold(&self, version: &Sibling, time: Stamp) -> Option<HoldId> {
        version.pins.holds.iter().copied().find(|&id| self.holds.stood(id, time))
    }

    pub fn is_held(&self, version: &Sibling) -> bool {
        self.first_hold(version, Stamp::MAX).is_some()
    }

    /// Whether a purge has had to leave it, and now may take it.
    pub fn is_left_by_holds(&self, version: &Sibling) -> bool {
        version.pins.awaits_purge && !self.is_held(version)
    }

    pub fn hold_names<'a>(&self, versions: impl IntoIterator<Item = &'a Sibling>) -> Vec<String> {
        let ids = versions.into_iter().flat_map(|version| &version.pins.holds);
        let holds = ids.filter_map(|&id| self.holds.get(id)).filter(|hold| hold.stands());
        BTreeSet::from_iter(holds.map(|hold| &hold.name)).into_iter().cloned().collect()
    }

    /// Whether it shows only because of this hold or, with none, because of any.
    pub fn is_overdue(&self, sibling: &Sibling, without: Option<HoldId>, now: Stamp) -> bool {
        let mut bare = sibling.clone();
        bare.pins.holds.retain(|&id| without.is_some_and(|without| id != without));
        !self.is_dead(sibling, now) && self.is_dead(&bare, now)
    }

    /// Pins each value that a hold covers and that showed when it came or is later. Then takes void
    /// pins out.
    pub fn pin(&self, address: &Address, object: &mut Object) -> Result<()> {
        if self.holds.is_unused() {
            return Ok(());
        }
        let (may_cover, mut new) = (self.holds.may_cover(address), Vec::new());
        let values = object.siblings.iter().enumerate();
        for (at, sibling) in values.filter(|(_, sibling)| may_cover && sibling.body.is_some()) {
            let mut holds = self.holds.covering(address, sibling)?;
            holds.retain(|hold| {
                !sibling.pins.holds.contains(&hold.id)
                    && (sibling.stamps.written_at >= hold.since
                        || self.shows(sibling, object, hold.since))
            });
            new.extend(holds.into_iter().map(|hold| (at, hold.id)));
        }
        for (at, id) in new {
            object.siblings[at].pins.holds.insert(id);
        }
        for version in object.versions_mut() {
            version.pins.holds.retain(|&id| self.holds.stood(id, Stamp::MAX));
        }
        object.remove_the_deleted();
        Ok(())
    }

    /// Whether a version may lack a pin only because its copy was made before the hold's job got to
    /// it. It has no value to judge by, or the rules have changed since; only a fresh copy can tell.
    pub(crate) fn may_lack_a_pin(
        &self,
        address: &Address,
        version: &Sibling,
        made_at: Stamp,
    ) -> Result<bool> {
        let is_old = Some(made_at) <= self.holds.last_pinned(address.bucket());
        Ok(is_old
            && version.pins.holds.is_empty()
            && self.holds.may_cover(address)
            && (version.body.is_none() || !self.holds.covering(address, version)?.is_empty()))
    }

    /// Whether compaction, which pins nothing, must leave a head to a hold's job.
    pub fn may_come_to_be_pinned(&self, bucket: &str, head: &Object) -> bool {
        let mut placing = self.holds.being_placed_on(bucket);
        placing.any(|hold| head.siblings.iter().any(|sibling| !self.is_dead(sibling, hold.since)))
    }
}
