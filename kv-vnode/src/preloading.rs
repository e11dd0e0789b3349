//! Fetches the records that a batch of writes will change, so that the owner waits for no disk.

use std::collections::HashMap;

use kv_core::Result;
use kv_core::base::limits::{self, Room};
use kv_replicas::BATCH_BYTES;
use kv_store::Reach;
use prost::Message;
use proto::internal::{Origin, WriteRequest};

use crate::slot::Slot;
use crate::store::Store;
use crate::stripes::Preloaded;

/// A record this large is read once for all the writes to it in a batch.
const LARGE_BYTES: usize = 16 << 10;

pub struct Preloading {
    pub request: WriteRequest,
    /// For each of the first few writes: as many as have records that fit in memory together.
    pub found: Vec<Result<(Slot, Preloaded)>>,
    pub bytes: usize,
    room: Room,
    large: HashMap<Slot, Preloaded>,
}

impl Preloading {
    pub fn new(request: WriteRequest) -> Self {
        // A client's batch may go to and fro between large records, and each is written once a call.
        let most =
            if request.origin() == Origin::Client { limits::BATCH_BYTES } else { BATCH_BYTES };
        Self {
            found: Vec::with_capacity(request.writes.len()),
            bytes: request.encoded_len(),
            room: Room::new(usize::MAX, most),
            large: HashMap::new(),
            request,
        }
    }

    /// Says whether it got to the end.
    pub fn go_on(&mut self, store: &Store, reach: Reach) -> bool {
        let view = store.node.view();
        while let Some(write) = self.request.writes.get(self.found.len()) {
            let slot = Slot::parse(&write.address, write.hint_for.as_deref());
            if let Some((slot, again)) =
                slot.as_ref().ok().and_then(|slot| self.large.get_key_value(slot))
            {
                self.found.push(Ok((slot.clone(), again.clone())));
                continue;
            }
            if self.room.is_full() {
                break;
            }
            if self.request.origin() != Origin::Client {
                store.db.disk().give_way();
            }
            let found = slot.and_then(|slot| {
                let preloaded = store.stripes.preload(&slot, || store.load(&slot, &view, reach))?;
                let held = preloaded.record.as_ref().map_or(0, |record| record.object.body_bytes());
                self.room.take(held);
                self.bytes += held;
                self.large.extend((held > LARGE_BYTES).then(|| (slot.clone(), preloaded.clone())));
                Ok((slot, preloaded))
            });
            if found.is_err() && reach == Reach::Memory {
                return false;
            }
            self.found.push(found);
        }
        true
    }
}
