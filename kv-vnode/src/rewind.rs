//! A store's step of [`kv_core::cluster::rewind`].
//!
//! Each page is committed with the place that it has reached. A record must not be judged twice:
//! once it has been dated back, the cuts that lay ahead would seem to cover it.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use kv_core::base::limits::Room;
use kv_core::cluster::rewind::redate;
use kv_core::cluster::topology::Rewind;
use kv_core::layout::keys;
use kv_core::{Result, View};
use kv_replicas::BATCH_BYTES;
use kv_store::{Batch, Command, Seen};
use serde::{Deserialize, Serialize};

use crate::handle::Handle;
use crate::schema::{HINTS, OBJECTS};
use crate::slot::Slot;
use crate::state::State;
use crate::state::notes::Notes;
use crate::state::tallies::load_hints;
use crate::store::FOLLOWED;
use crate::txn::Txn;

const PLACE: &str = "rewind_place";
const PAGE_RECORDS: usize = 1024;

#[derive(Default, Serialize, Deserialize)]
struct Place {
    version: u64,
    is_at_hints: bool,
    from: Vec<u8>,
}

impl Handle {
    /// The store serves nothing until this has ended.
    pub async fn follow_rewind(&self) -> Result<()> {
        let view = self.store.node.view();
        if self.store.rewind_version.load(Ordering::Acquire) == view.rewind_version() {
            return Ok(());
        }
        if let Some(rewind) = &view.topology.rewind {
            let page = || RedatePage { view: view.clone(), rewind: rewind.clone() };
            while self.owner.ask(page()).await? {}
        }
        self.owner.ask(SetBack(view.clone())).await?;
        self.owner.ask(Resume(view.rewind_version())).await
    }
}

/// Says whether there is another page.
struct RedatePage {
    view: Arc<View>,
    rewind: Arc<Rewind>,
}

impl Command<State> for RedatePage {
    type Reply = bool;

    fn apply(self, state: &mut State, batch: &mut Batch) -> Result<bool> {
        let (Self { view, rewind }, db) = (self, state.store.db.clone());
        let begun = db.meta::<Place>(PLACE)?.filter(|place| place.version == rewind.version);
        let mut place = begun.unwrap_or(Place { version: rewind.version, ..Place::default() });
        let (families, from) =
            (if place.is_at_hints { &[HINTS] } else { OBJECTS }, place.from.clone());
        let room = &mut Room::new(PAGE_RECORDS, BATCH_BYTES);
        let next = Txn::run(state, batch, &view, |txn| {
            db.page(families, &keys::everything(), &from, room, |key, value| {
                let slot = Slot::of_key(families, key)?;
                redate_record(txn, &slot, &rewind)?;
                place.from = keys::after(key);
                Ok(Seen::Taken(value.len()))
            })
        });
        let turns_to_hints = matches!(next, Ok(None)) && !place.is_at_hints;
        if turns_to_hints {
            (place.is_at_hints, place.from) = (true, Vec::new());
        }
        batch.set_meta(PLACE, &place);
        state.ledgers.save(batch);
        Ok(next?.is_some() || turns_to_hints)
    }
}

fn redate_record(txn: &mut Txn, slot: &Slot, rewind: &Rewind) -> Result<()> {
    // A type that was made since has nothing from before.
    if let (Ok(rules), Some(old)) = (rewind.catalog.rules_at(&slot.address), txn.load(slot)?) {
        match redate(&old.object, rules, rewind.to) {
            Some(object) if object == old.object => {}
            Some(object) => txn.put(slot, Some(&old), object, old.actor)?,
            None if slot.hint_for.is_some() => txn.remove(slot, &old)?,
            None => txn.remove_replica(slot, &old)?,
        }
    }
    Ok(())
}

/// Sets back all of the store's times but its records'.
struct SetBack(Arc<View>);

impl Command<State> for SetBack {
    type Reply = ();

    fn must_sync(&self) -> bool {
        true
    }

    fn apply(self, state: &mut State, batch: &mut Batch) -> Result<()> {
        if let Some(rewind) = &self.0.topology.rewind {
            state.ledgers.set_back(rewind.to);
            state.ledgers.save(batch);
            state.watches.forget_bounds();
            state.marks.set_back(rewind.to);
            batch.set_meta("marks", &state.marks);
            state.notes.write_down_while(batch, |_| true);
            state.store.node.clock.set_back(rewind.to);
        }
        batch.set_meta(FOLLOWED, &self.0.rewind_version());
        Ok(())
    }
}

/// Counts the hints and notes afresh, and lets the store serve under this rewind.
struct Resume(u64);

impl Command<State> for Resume {
    type Reply = ();

    fn apply(self, State { store, hints, notes, .. }: &mut State, _: &mut Batch) -> Result<()> {
        (*hints, *notes) =
            (load_hints(&store.db)?, Notes::load(&store.db, store.node.random.number())?);
        store.rewind_version.store(self.0, Ordering::Release);
        Ok(())
    }
}
