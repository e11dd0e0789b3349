//! What an update, a drop, and the end of either do to a type and its buckets.

use std::collections::BTreeMap;

use crate::base::stamp::span_text;
use crate::policy::bucket_type::{BucketType, Level};
use crate::policy::expiry::Cut;
use crate::policy::lifecycle::{TTL_GROUP, only, swap};
use crate::policy::props::{Effective, OFF, Props, resolve};
use crate::policy::window::{Decision, Shortening, Ticket, Window, WindowLog};
use crate::{Result, Stamp, ensure};

#[derive(Clone, Copy)]
pub(crate) struct Editing<'a> {
    pub old: &'a BucketType,
    /// With none, the edit is of the type, and reaches all of its buckets.
    pub bucket: Option<&'a str>,
    pub at: Stamp,
    /// Without one, the edit is final at once.
    pub ticket: Option<&'a Ticket>,
}

impl Editing<'_> {
    /// Edits each level that is reached, and tells it which bucket's it is.
    fn each_level(
        self,
        mut edit: impl FnMut(Option<&str>, &mut Level, &mut WindowLog),
    ) -> Result<BucketType> {
        let (record, mut log) = (&self.old.record, self.old.record.log.clone());
        let mut new = match self.bucket {
            Some(name) => self.old.with_bucket(name, |level| edit(Some(name), level, &mut log))?,
            None => {
                let mut own = record.own.clone();
                edit(None, &mut own, &mut log);
                record.remade(own, |name, level| edit(Some(name), level, &mut log)).into()
            }
        };
        new.record.log = log;
        Ok(new)
    }

    fn window(self, cut: Cut, props: &Effective, shortening: Option<Shortening>) -> Option<Window> {
        let ticket = self.ticket.filter(|_| props.undo_window != OFF)?.clone();
        let until = self.at.plus(props.undo_window);
        Some(Window { ticket, is_of_type: self.bucket.is_none(), until, cut, shortening })
    }

    pub fn updated(self, update: impl FnOnce(&mut Props) -> Result<()>) -> Result<BucketType> {
        let Self { old, bucket, at, .. } = self;
        let before = match bucket {
            Some(name) => old.record.level_of(name).props,
            None => old.record.own.props.clone(),
        };
        let (mut props, none) = (before.clone(), &Props::default());
        update(&mut props)?;
        let of_type = if bucket.is_some() { &old.record.own.props } else { &props };
        match bucket {
            Some(_) => props.validate(old.n_val())?,
            None => props.validate_as_type()?,
        }
        let (n_val, (after, _)) = (old.n_val(), resolve(of_type, &props));
        ensure!(after.n_val == n_val, InvalidProperty, "n_val was fixed at {n_val} with the type");

        self.each_level(|name, level, log| {
            if name == bucket {
                level.props = props.clone();
                level.date_changes(&before, at);
            }
            let (was, (is, _)) =
                (&old.rules(name).props, resolve(of_type, name.map_or(none, |_| &level.props)));
            if let Some(ttl) = was.replaced_ttl(&is) {
                level.keep_dead(Cut::replacing(ttl, at));
            }
            let old_ttl = was.ttl();
            let Some(new_ttl) = is.ttl().filter(|ttl| old_ttl.is_none_or(|old| *ttl < old)) else {
                return;
            };
            let (cut, old_props) = (Cut::replacing(new_ttl, at), only([TTL_GROUP], &before).into());
            match self.window(cut, &is, Some(Shortening { old_ttl, new_ttl, old_props })) {
                Some(window) => level.open(window, None, log),
                // Or undoing an earlier shortening would bring it back.
                None if level.windows.iter().any(|open| open.shortening.is_some()) => {
                    level.add_final(cut);
                }
                None => {}
            }
        })
    }

    pub fn dropped(self) -> Result<BucketType> {
        let cut = Cut::dropping(self.at);
        self.each_level(|name, level, log| {
            let props = &self.old.rules(name).props;
            match self.window(cut, props, None) {
                Some(window) => level.open(window, props.ttl(), log),
                None => level.add_final(cut),
            }
        })
    }

    pub fn decided(self, ticket: &Ticket, decision: Decision) -> Result<BucketType> {
        let is_due = |open: &Window| {
            open.ticket == *ticket && (decision != Decision::Lapse || open.until <= self.at)
        };
        let window = self.old.windows(self.bucket).into_iter().find(|(_, open)| is_due(open));
        let Some((_, window)) = window else {
            let message = format!("job {} has just been undone, or become final", ticket.job);
            return Err(crate::Reason::NoUndo.because(message));
        };
        if decision != Decision::Undo {
            return self.each_level(|name, level, log| {
                if level.windows.iter().any(is_due) {
                    level.finalize(ticket, self.old.rules(name).expiry.ttl, self.at, log);
                }
            });
        }
        let restored = window.shortening.as_ref().map(|it| self.restored(ticket, &it.old_props));
        let restored = restored.transpose()?;
        let undoing = Editing { old: restored.as_ref().unwrap_or(self.old), ..self };
        undoing.each_level(|name, level, _| {
            level.undo(ticket, undoing.old.rules(name).expiry.ttl, self.at);
        })
    }

    /// With the old TTL back, unless a longer one has been set since: no undo is to hide anything.
    fn restored(self, ticket: &Ticket, old_props: &Props) -> Result<BucketType> {
        let (old, restore) = (self.old, |props: &mut Props| {
            swap(TTL_GROUP, props, &mut old_props.clone());
            Ok(())
        });
        let mut new = Self { ticket: None, ..self }.updated(restore)?;
        let is_shorter = |name| new.rules(name).expiry.shorter_than(&old.rules(name).expiry);
        let reached = old.buckets_apart(&new).into_iter().map(Some);
        if reached.chain([None]).any(|name| is_shorter(name).is_some()) {
            new = old.clone();
        }
        // Only the latest shortening of each bucket: a later one takes over what an earlier keeps.
        let windows = new.windows(self.bucket).into_iter();
        let shortenings =
            windows.filter_map(|(name, it)| Some((name, (&it.ticket, it.shortening.as_ref()?))));
        for (name, (its, Shortening { old_ttl, .. })) in BTreeMap::from_iter(shortenings) {
            let Some(ttl) = new.rules(name).expiry.ttl.filter(|_| its == ticket) else { continue };
            ensure!(
                old_ttl.is_some_and(|old| old <= ttl),
                NoUndo,
                "a later change would leave {} with a TTL of {}, which removes what the undo brings \
                 back; first undo that change, or set the TTL there to {}",
                name.map_or("the type".to_owned(), |name| format!("the bucket {name}")),
                span_text(ttl),
                old_ttl.map_or("off".to_owned(), span_text)
            );
        }
        Ok(new)
    }
}
