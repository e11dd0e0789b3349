//! Reads of single records.
//!
//! A change of thread costs more than a few lookups do. So a small batch is begun on its caller's,
//! and goes to one of the store's only at the first record that is not in memory.

use kv_core::base::limits::Room;
use kv_core::replication::claims::Claim;
use kv_core::replication::replica::Replica;
use kv_core::{Result, Stamp, View};
use kv_replicas::BATCH_BYTES;
use kv_store::Reach;
use proto::internal::{KeyClaim, Outcome, Read, ReadRequest, ReadResponse};

use crate::handle::Handle;
use crate::slot::Slot;
use crate::store::Store;

/// The most that is looked up on a caller's thread.
pub const AT_HAND: usize = 64;

struct Reading {
    request: ReadRequest,
    outcomes: Vec<Outcome>,
    room: Room,
}

impl Handle {
    /// Answers the first few reads at least.
    pub async fn look_up(&self, request: ReadRequest) -> Result<ReadResponse> {
        if request.for_client {
            self.store.note_client_call(None);
        }
        let (count, room) = (request.reads.len(), Room::new(usize::MAX, BATCH_BYTES));
        let mut reading = Reading { request, outcomes: Vec::with_capacity(count), room };
        if count > AT_HAND || !reading.go_on(&self.store, Reach::Memory)? {
            let rest = move |store: &Store| reading.go_on(store, Reach::Disk).map(|_| reading);
            reading = self.read(rest).await?;
        }
        // The view as it is now: a partition may have been drained during the reads.
        let rules_version = self.store.node.view().rules_version();
        Ok(ReadResponse { outcomes: reading.outcomes, rules_version })
    }
}

impl Reading {
    /// Says whether it got to the end.
    fn go_on(&mut self, store: &Store, reach: Reach) -> Result<bool> {
        let view = store.node.view();
        let read_at = store.proof(&view, store.stamp(&view)?);
        while let Some(read) =
            self.request.reads.get(self.outcomes.len()).filter(|_| !self.room.is_full())
        {
            let copy = match self.copy(store, &view, read, read_at, reach) {
                Err(_) if reach == Reach::Memory => return Ok(false),
                copy => copy,
            };
            // The disk reads the values even for a head.
            let values = copy.iter().flatten().flat_map(|copy| &copy.object.siblings);
            let value_bytes = values.map(|sibling| sibling.value_bytes as usize).sum();
            let found = |copy: Option<Replica>| Outcome {
                replica: copy.as_ref().map(Into::into),
                ..Outcome::default()
            };
            let outcome = copy.map_or_else(Outcome::from, found);
            let sent = outcome.replica.as_ref().map_or(0, |replica| replica.object.len());
            self.room.take(sent.max(value_bytes));
            self.outcomes.push(outcome);
        }
        Ok(true)
    }

    fn copy(
        &self,
        store: &Store,
        view: &View,
        read: &Read,
        read_at: Stamp,
        reach: Reach,
    ) -> Result<Option<Replica>> {
        let slot = Slot::parse(&read.address, read.hint_for.as_deref())?;
        if slot.hint_for.is_none() && !self.request.inspect {
            store.check_filled(view)?;
            let partition = view.ring().partition(&slot.address);
            view.check_whole(&store.node.name, slot.address.bucket_type(), &[partition])?;
            if let Some(KeyClaim { coordinator, is_for_put }) = &read.claim {
                let claim =
                    Claim { coordinator: coordinator.as_str().into(), is_for_put: *is_for_put };
                store.grant(&slot.address, claim)?;
            }
        }
        let read_at = if slot.hint_for.is_some() { Stamp::MIN } else { read_at };
        Ok(store.peek(&slot, view, read.head, reach)?.map(|object| Replica { object, read_at }))
    }
}
