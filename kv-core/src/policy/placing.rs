//! What holds ask of the catalog's changes; [`crate::policy::holds`] has the steps.

use std::sync::Arc;

use crate::base::limits;
use crate::policy::bucket_type::{BucketType, TypeRecord};
use crate::policy::catalog::Catalog;
use crate::policy::holds::{Hold, HoldEdit, Phase};
use crate::policy::scope::Scope;
use crate::{Error, Reason, Result, Stamp, ensure};

impl Hold {
    pub fn unknown(name: &str) -> Error {
        Reason::UnknownHold.because(format!(
            "there is no hold \"{name:.255}\"; ListHolds or `ebb hold list` shows the known ones"
        ))
    }
}

impl Catalog {
    pub fn holds(&self) -> impl Iterator<Item = &Arc<Hold>> {
        self.types().flat_map(|(_, bucket_type)| &bucket_type.record.holds.holds)
    }

    /// Whether a hold reaches into a scope.
    pub fn has_holds_in(&self, scope: &Scope) -> bool {
        let of_type = self.types.get(&scope.bucket_type).into_iter();
        of_type.flat_map(|it| it.record.holds.standing()).any(|it| it.filter.scope.overlaps(scope))
    }

    pub(crate) fn with_holds(&self, name: &str, edit: &HoldEdit, at: Stamp) -> Result<BucketType> {
        let mut record = self.bucket_type(name)?.record.clone();
        match edit {
            HoldEdit::Place(new) => self.existing(name).and_then(|_| self.check_new(new))?,
            HoldEdit::Release(name) => {
                let is_known = record.holds.standing().any(|hold| hold.name == *name);
                is_known.then_some(()).ok_or_else(|| Hold::unknown(name))?;
            }
            HoldEdit::Settle { .. } => {}
        }
        Arc::make_mut(&mut record.holds).edit(edit, at);
        Ok(record.into())
    }

    fn check_new(&self, new: &Hold) -> Result<()> {
        new.validate()?;
        ensure!(
            !self.holds().any(|hold| hold.stands() && hold.name == new.name),
            HoldExists,
            "the hold {:?} exists, with another filter; choose another name",
            new.name
        );
        limits::at_most("the number of holds", self.holds().count() + 1, limits::HOLDS)?;
        let bytes = self.holds().map(|hold| hold.bytes()).sum::<usize>() + new.bytes();
        limits::at_most("the size in bytes of all holds' texts", bytes, limits::HOLD_BYTES)
    }

    /// Step 2.
    pub(crate) fn check_no_hold_is_blurred(&self, name: &str, next: &Self) -> Result<()> {
        let holds = self.types.get(name).into_iter().flat_map(|it| it.record.holds.standing());
        let placing = Vec::from_iter(holds.filter(|hold| hold.phase == Phase::Placing));
        let changes = if placing.is_empty() { Vec::new() } else { self.differences(next) };
        for (scope, ..) in changes.iter().filter(|(_, old, new)| old.expiry != new.expiry) {
            if let Some(hold) = placing.iter().find(|hold| hold.filter.scope.overlaps(scope)) {
                return Err(Reason::Held.because(format!(
                    "the hold {0:?} is still being placed on {1}; try again when its job is done, \
                     which `ebb hold show` names",
                    hold.name, hold.filter.scope
                )));
            }
        }
        Ok(())
    }
}

impl BucketType {
    /// Step 3.
    pub(crate) fn following_revivals(self, old: &Self, at: Stamp) -> Self {
        if self.record.holds.standing().next().is_none() {
            return self;
        }
        let mut undone = old.windows(None);
        undone.retain(|&(bucket, window)| {
            let level = bucket.and_then(|name| self.record.buckets.get(name));
            let level = level.unwrap_or(&self.record.own);
            level.window(&window.ticket).is_none() && !level.cuts.includes(window.cut)
        });
        // Each bucket, and since when what shows there again has been hidden.
        let mut revived = Vec::from_iter(undone.iter().map(|(name, it)| (*name, it.opened_at())));
        for name in old.buckets_apart(&self).into_iter().map(Some).chain([None]) {
            let shows_more = self.rules(name).props.allow_mult && !old.rules(name).props.allow_mult;
            revived.extend(shows_more.then_some((name, Stamp::MIN)));
        }
        if revived.is_empty() {
            return self;
        }
        let mut holds = self.record.holds.clone();
        Arc::make_mut(&mut holds).place_again(at, |hold| {
            revived.iter().any(|&(bucket, hidden_at)| {
                bucket.is_none_or(|name| hold.filter.scope.has(name))
                    && !matches!(hold.phase, Phase::Pinned(then) if then < hidden_at)
            })
        });
        TypeRecord { holds, ..self.record }.into()
    }
}
