//! What peer clusters share of a type: its lifecycle properties, its cuts, windows and holds.
//!
//! Properties that could contradict each other change as a group, and the later change wins.
//! Cuts only add up. So clusters that adopt each other's types end with the same rules. A cluster
//! that a type reaches only one way follows instead: it takes the properties as they are.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crate::policy::bucket_type::{BucketType, Level, TypeRecord};
use crate::policy::catalog::Catalog;
use crate::policy::expiry::Cut;
use crate::policy::lifecycle::{GROUPS, TTL_GROUP, only, swap};
use crate::policy::props::resolve;
use crate::policy::window::Window;
use crate::records::encoding;
use crate::{Name, Result, Stamp};

impl Level {
    fn merge(&mut self, other: &Self) {
        let mut theirs = other.props.clone();
        for group in 0..GROUPS {
            let rank = |level: &Self| {
                (level.changed[group], encoding::digest(&only([group], &level.props)))
            };
            if rank(other) > rank(self) {
                swap(group, &mut self.props, &mut theirs);
                self.changed[group] = other.changed[group];
            }
        }
    }

    fn follow(&mut self, other: &Self) {
        let mut theirs = other.props.clone();
        (0..GROUPS).for_each(|group| swap(group, &mut self.props, &mut theirs));
        self.changed = other.changed;
    }
}

impl Catalog {
    pub fn digests(&self) -> BTreeMap<String, u64> {
        self.types().map(|(name, bucket_type)| (name.to_owned(), bucket_type.digest())).collect()
    }

    /// The catalog after merging a peer's type in at `at`.
    pub fn adopted(&self, name: &str, theirs: &BucketType, at: Stamp) -> Result<Self> {
        // What the old TTL went on expiring here must stay dead. What was written since the change
        // is spared: its writer was promised the new TTL.
        let cut = |ttl, changed| Some(Cut { written_before: changed, ..Cut::replacing(ttl, at) });
        self.with_type(name, theirs, None, at, |ours| {
            combined(ours, &theirs.record, Level::merge, cut, at)
        })
    }

    /// The catalog after taking over, at `at`, a type that arrives one way.
    pub fn following(&self, name: &str, theirs: &BucketType, at: Stamp) -> Result<Self> {
        self.with_type(name, theirs, Some(theirs.digest()), at, |ours| {
            // A TTL that was this cluster's own leaves a cut. Any other has left one upstream.
            let cut = |ttl, _| Some(Cut::replacing(ttl, at)).filter(|_| !ours.is_followed());
            let expired_until = if ours.is_followed() { Stamp::MIN } else { at };
            combined(ours, &theirs.record, Level::follow, cut, expired_until)
        })
    }

    /// A new type starts with the peer's `n_val`. A later life of a name replaces an earlier one.
    fn with_type(
        &self,
        name: &str,
        theirs: &BucketType,
        follows: Option<u64>,
        at: Stamp,
        combine: impl FnOnce(&BucketType) -> TypeRecord,
    ) -> Result<Self> {
        let ours = self.types.get(name);
        let mut record = match ours {
            Some(ours) if ours.record.life == theirs.record.life => combine(ours),
            Some(ours) if ours.record.life > theirs.record.life => return Ok(self.clone()),
            _ => {
                self.check_room_for(name, &theirs.record)?;
                let holds = ours.map(|ours| ours.record.holds.clone()).unwrap_or_default();
                let mut record = TypeRecord { holds, ..theirs.record.shared() };
                record.own.props.n_val = theirs.record.own.props.n_val;
                record
            }
        };
        Arc::make_mut(&mut record.holds).merge(&theirs.record.holds, at);
        let new = BucketType::from(TypeRecord { follows, ..record });
        let new = ours.into_iter().fold(new, |new, old| new.following_revivals(old, at));
        let mut next = self.clone();
        next.types.insert(name.to_owned(), Arc::new(new));
        Ok(next)
    }
}

/// `cut` gives what a replaced TTL leaves behind, from that TTL and the time of the change. What
/// an old TTL had killed here by `at` stays dead.
fn combined(
    ours: &BucketType,
    theirs: &TypeRecord,
    combine: fn(&mut Level, &Level),
    cut: impl Fn(Duration, Stamp) -> Option<Cut>,
    at: Stamp,
) -> TypeRecord {
    let names: BTreeSet<_> = ours.record.buckets.keys().chain(theirs.buckets.keys()).collect();
    let mut own = ours.record.own.clone();
    combine(&mut own, &theirs.own);

    let (of_type, type_changed) = (own.props.clone(), own.changed[TTL_GROUP]);
    let settle = |name: Option<&str>, level: &mut Level, other: &Level| {
        let of_bucket = name.map(|_| level.props.clone()).unwrap_or_default();
        let (props, _) = resolve(&of_type, &of_bucket);
        let was = ours.rules(name);
        let replaced = was.props.replaced_ttl(&props);
        // The cut comes first: it belongs to the windows that were open while that TTL held here.
        if let Some(cut) =
            replaced.and_then(|ttl| cut(ttl, level.changed[TTL_GROUP].max(type_changed)))
        {
            level.keep_dead(cut);
        }
        // A window that arrives must not keep what has gone here already.
        let is_news = |open: &&Window| open.shortening.is_some() && !ours.record.log.has_met(open);
        if let Some(news) = other.windows.iter().rfind(is_news).filter(|_| at.known().is_some()) {
            was.expiry.gone_as_cuts(news.opened_at(), at).for_each(|cut| level.cuts.add(cut));
        }
        level.merge_windows(other, (&ours.record.log, &theirs.log), props.ttl(), at);
    };
    settle(None, &mut own, &theirs.own);
    let bucket = |name: &Name| {
        let (mut level, other) = (ours.record.level_of(name), theirs.level_of(name));
        combine(&mut level, &other);
        settle(Some(name), &mut level, &other);
        (name.clone(), level)
    };
    let mut record = ours.record.with_levels(own, names.into_iter().map(bucket));
    record.log.merge(&theirs.log);
    record
}
