//! Takes the dead values out of records that compaction must keep.

use std::sync::Arc;

use kv_core::base::limits::Room;
use kv_core::layout::keys::{self, KeyRange};
use kv_core::policy::garbage::oldest_rival;
use kv_core::records::encoding::decode_head;
use kv_core::{Object, Reason, Result, Rules, Stamp, View};
use kv_replicas::BATCH_BYTES;
use kv_store::{Family, Seen};
use proto::internal::write::Action;
use proto::internal::{Origin, Write};

use crate::handle::Handle;
use crate::schema::HINTS;
use crate::slot::Slot;
use crate::store::Store;

const PAGE_KEYS: usize = 512;

/// Whether a record holds such values.
pub type IsDue = fn(&Rules, &Object, &View) -> bool;

pub struct Shed {
    pub has_shed: bool,
    /// It ends early when the disk has no more room for its writes.
    pub is_complete: bool,
    /// Of the records that it left as they were.
    pub oldest_rival: Stamp,
}

struct Page {
    writes: Vec<Write>,
    oldest_rival: Stamp,
    next: Option<Vec<u8>>,
}

impl Handle {
    pub async fn shed_hints(&self, view: &Arc<View>) -> Result<Shed> {
        let has_dead_value: IsDue = |rules, hint, view| {
            hint.siblings.iter().any(|sibling| rules.is_gone(sibling, view.times.agreed))
        };
        self.shed(view, &[HINTS], keys::everything(), has_dead_value).await
    }

    pub async fn shed(
        &self,
        view: &Arc<View>,
        families: &'static [Family],
        range: KeyRange,
        is_due: IsDue,
    ) -> Result<Shed> {
        let (mut next, mut shed) = (
            Some(Vec::new()),
            Shed { has_shed: false, is_complete: true, oldest_rival: Stamp::MAX },
        );
        while let Some(from) = next.filter(|_| shed.is_complete) {
            let (view, range) = (view.clone(), range.clone());
            let page =
                self.scan(move |store| store.expiries(&view, families, &range, &from, is_due));
            let page = page.await?;
            shed.has_shed |= !page.writes.is_empty();
            (shed.oldest_rival, next) = (shed.oldest_rival.min(page.oldest_rival), page.next);
            for outcome in self.write_all(Origin::Job, page.writes).await? {
                match outcome.into_result() {
                    Err(error) if error.reason == Reason::DiskFull => shed.is_complete = false,
                    // What has moved is about to be removed here.
                    Err(error) if error.reason != Reason::Moved => return Err(error),
                    _ => {}
                }
            }
        }
        Ok(shed)
    }
}

impl Store {
    fn expiries(
        &self,
        view: &View,
        families: &[Family],
        range: &KeyRange,
        from: &[u8],
        is_due: IsDue,
    ) -> Result<Page> {
        let mut page = Page { writes: Vec::new(), oldest_rival: Stamp::MAX, next: None };
        let room = &mut Room::new(PAGE_KEYS, BATCH_BYTES);
        page.next = self.db.page(families, range, from, room, |key, value| {
            let Slot { address, hint_for } = Slot::of_key(families, key)?;
            let head = decode_head(value)?;
            if !is_due(view.catalog.rules_at(&address)?, &head, view) {
                page.oldest_rival = page.oldest_rival.min(oldest_rival(&head));
                return Ok(Seen::Passed);
            }
            let hint_for = hint_for.map(|member| member.to_string());
            page.writes.push(Write { hint_for, ..Write::new(&address, Action::Expire(true)) });
            Ok(Seen::Taken(key.len()))
        })?;
        Ok(page)
    }
}
