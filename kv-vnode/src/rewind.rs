//! A store's step of [`kv_core::rewind`].
//!
//! Each page is committed with the place that it has reached. A record must not be judged twice:
//! once it has been dated back, the cuts that lay ahead would seem to cover it.

use std::sync::atomic::Ordering;

use kv_core::rewind::{Rewind, redate};
use kv_core::{Result, View, keys};
use kv_rpc::BATCH_BYTES;
use kv_store::Flow;
use kv_store::fold::clipped;
use proto::internal::{Changes, Origin};
use serde::{Deserialize, Serialize};

use crate::notes::Notes;
use crate::schema::{HINTS, OBJECTS};
use crate::store::{Slot, Store, Writer, load_hints};
use crate::txn::Txn;

pub const FOLLOWED: &str = "rewind_version";
const PLACE: &str = "rewind_place";
const PAGE_RECORDS: usize = 1024;

#[derive(Default, Serialize, Deserialize)]
struct Place {
    version: u64,
    is_at_hints: bool,
    from: Vec<u8>,
}

impl Store {
    pub fn follow_rewind(&self) -> Result<()> {
        let view = self.node.view();
        let version = view.rewind_version();
        if self.rewind_version.load(Ordering::Acquire) == version {
            return Ok(());
        }
        let (writer, mut batch) = (&mut *self.writer.lock(), self.db.batch());
        if let Some(rewind) = &view.topology.rewind {
            let begun = self.db.meta::<Place>(PLACE)?.filter(|place| place.version == version);
            let mut place = Some(begun.unwrap_or(Place { version, ..Place::default() }));
            while let Some(from) = place {
                place = self.redate_page(&view, rewind, writer, from)?;
            }
            writer.ledgers.set_back(rewind.to);
            writer.ledgers.save(&mut batch);
            writer.marks.set_back(rewind.to);
            batch.set_meta("marks", &writer.marks);
            writer.notes.write_down_while(&mut batch, |_| true);
            self.node.clock.set_back(rewind.to);
        }
        batch.set_meta(FOLLOWED, &version);
        batch.commit()?;
        self.db.sync()?;
        (writer.hints, writer.notes) = (load_hints(&self.db)?, Notes::load(&self.db)?);
        self.rewind_version.store(version, Ordering::Release);
        Ok(())
    }

    fn redate_page(
        &self,
        view: &View,
        rewind: &Rewind,
        writer: &mut Writer,
        place: Place,
    ) -> Result<Option<Place>> {
        let (mut txn, mut records, mut bytes) = (Txn::new(self, view, writer), 0, 0);
        let (families, mut from) =
            (if place.is_at_hints { &[HINTS] } else { OBJECTS }, place.from.clone());
        let flow =
            self.db.scan(families, &clipped(keys::everything(), &place.from), |key, value| {
                let slot = match place.is_at_hints {
                    true => keys::parse_hint(key)
                        .map(|(member, address)| Slot { address, hint_for: Some(member.into()) })?,
                    false => Slot { address: keys::parse_object(key)?, hint_for: None },
                };
                // A type that was made since has nothing from before.
                if let (Ok(rules), Some(old)) =
                    (rewind.catalog.rules_at(&slot.address), txn.load(&slot)?)
                {
                    match redate(&old.object, rules, rewind.to) {
                        Some(object) if object == old.object => {}
                        Some(object) => txn.put(&slot, Some(&old), object, old.actor)?,
                        None if place.is_at_hints => txn.remove(&slot, &old),
                        None => txn.remove_replica(&slot, &old)?,
                    }
                }
                (from, records, bytes) = (keys::after(key), records + 1, bytes + value.len());
                Ok(if records < PAGE_RECORDS && bytes < BATCH_BYTES {
                    Flow::Continue
                } else {
                    Flow::Stop
                })
            })?;
        let (is_done, reached) = match flow {
            Flow::Continue if !place.is_at_hints => {
                (false, Place { is_at_hints: true, from: Vec::new(), ..place })
            }
            flow => (flow == Flow::Continue, Place { from, ..place }),
        };
        txn.batch.set_meta(PLACE, &reached);
        txn.commit(Changes { origin: Origin::Job.into(), ..Changes::default() })?;
        Ok((!is_done).then_some(reached))
    }
}
