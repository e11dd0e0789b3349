//! Makes notes, strikes them out, and tells what a store owes; [`kv_core::replication::debt`] has
//! the protocol.

use std::collections::BTreeSet;

use kv_core::base::limits::Room;
use kv_core::layout::keys;
use kv_core::records::encoding::decode_head;
use kv_core::replication::debt::Debts;
use kv_core::{Address, Name, Result, Stamp};
use kv_replicas::BATCH_BYTES;
use kv_store::{Batch, Command, Flow, Seen};
use proto::internal::{AdvanceResponse, ConfirmRequest};

use crate::handle::Handle;
use crate::schema::{NOTES, OBJECTS};
use crate::state::notes::CURSOR;
use crate::state::{State, log};
use crate::store::Store;

const PAGE_RECORDS: usize = 4096;

pub struct Confirm(pub ConfirmRequest);

impl Command<State> for Confirm {
    type Reply = ();

    fn bytes(&self) -> usize {
        prost::Message::encoded_len(&self.0)
    }

    fn apply(self, state: &mut State, batch: &mut Batch) -> Result<()> {
        for confirmation in self.0.confirmations {
            for ticket in confirmation.tickets {
                state.notes.confirm(ticket, &confirmation.stored_at, batch);
            }
        }
        Ok(())
    }
}

pub struct TellDebts {
    pub noted_by: Stamp,
}

impl Command<State> for TellDebts {
    type Reply = Debts;

    fn apply(self, state: &mut State, _: &mut Batch) -> Result<Debts> {
        let (node, view) = (&state.store.node, state.store.node.view());
        let mut debts = Debts { clock: node.clock.stamp()?, ..Debts::default() };
        for member in &state.notes.uncompared {
            let (slices, ring) = (debts.owed.entry(member.clone()).or_default(), view.ring());
            let own = ring.owned_by(&node.name, view.catalog.widest_n_val());
            own.into_iter().for_each(|partition| slices.add_partition(partition, ring));
        }
        state.hints.tell(&mut debts, self.noted_by);
        state.notes.tell(&mut debts, self.noted_by);
        Ok(debts)
    }
}

/// Moves the hybrid clock past a time, and tells which hints are left from before.
pub struct Advance {
    pub past: Stamp,
}

impl Command<State> for Advance {
    type Reply = AdvanceResponse;

    fn apply(self, state: &mut State, _: &mut Batch) -> Result<AdvanceResponse> {
        let clock = &state.store.node.clock;
        clock.observe(self.past);
        let hints = state.hints.oldest().into_iter().map(|(member, at)| (member.to_string(), at.0));
        Ok(AdvanceResponse { clock: clock.stamp()?.0, hints: hints.collect() })
    }
}

/// For writes that are older than their notes.
pub struct NoteAgain(pub Vec<Address>);

impl Command<State> for NoteAgain {
    type Reply = ();

    fn bytes(&self) -> usize {
        self.0.iter().map(|address| address.joined().len()).sum()
    }

    fn apply(self, State { store, notes, .. }: &mut State, batch: &mut Batch) -> Result<()> {
        let (view, now) = (store.node.view(), store.node.clock.unchecked());
        for address in self.0 {
            for member in store.other_holders(&view, &address)? {
                batch.put(NOTES, &keys::hint(&member, &address), &now.0.to_be_bytes());
                notes.on_disk.add(&member, &address, Stamp::MIN, now);
            }
        }
        Ok(())
    }
}

/// Ends the recovery of the notes.
struct Resume {
    uncompared: Option<BTreeSet<Name>>,
}

impl Command<State> for Resume {
    type Reply = ();

    fn apply(self, State { notes, log, .. }: &mut State, batch: &mut Batch) -> Result<()> {
        self.uncompared.into_iter().for_each(|members| notes.set_uncompared(members, batch));
        notes.save(batch, log.end());
        Ok(())
    }
}

impl Handle {
    /// Notes again what was noted only in memory, before the store serves.
    pub async fn recover_notes(&self) -> Result<()> {
        let found = self.read(|store| {
            let has_records = store.db.first_key(OBJECTS, &keys::everything())?.is_some();
            Ok((store.db.meta::<u64>(CURSOR)?, has_records))
        });
        let ((mut cursor, has_records), mut uncompared) = (found.await?, None);
        if cursor.is_none() && has_records {
            self.note_what_no_tree_covers().await?;
            let (node, view) = (&self.store.node, self.store.node.view());
            let others = view.topology.storage_nodes().filter(|name| **name != node.name);
            uncompared = Some(others.filter(|_| view.topology.has_aae()).cloned().collect());
        }
        while let Some(from) = cursor {
            let addresses;
            (addresses, cursor) = self.read(move |store| store.noted_in_the_log(from)).await?;
            self.owner.ask(NoteAgain(addresses)).await?;
        }
        self.owner.ask(Resume { uncompared }).await
    }

    /// For a store that has lost its notes with its disk, or had none in format 1.
    pub async fn note_what_no_tree_covers(&self) -> Result<()> {
        let mut next = Some(Vec::new());
        while let Some(from) = next {
            let addresses;
            (addresses, next) = self.read(move |store| store.outside_the_trees(&from)).await?;
            self.owner.ask(NoteAgain(addresses)).await?;
        }
        Ok(())
    }
}

impl Store {
    fn noted_in_the_log(&self, from: u64) -> Result<(Vec<Address>, Option<u64>)> {
        let (mut addresses, mut next) = (Vec::new(), None);
        log::scan(&self.db, from..u64::MAX, |changes, offsets| {
            for change in changes.heads.iter().filter(|change| change.is_noted) {
                addresses.push(Address::from_joined(&change.address)?);
            }
            next = (addresses.len() >= PAGE_RECORDS).then_some(offsets.end);
            Ok(if next.is_some() { Flow::Stop } else { Flow::Continue })
        })?;
        Ok((addresses, next))
    }

    fn outside_the_trees(&self, from: &[u8]) -> Result<(Vec<Address>, Option<Vec<u8>>)> {
        let (view, mut addresses) = (self.node.view(), Vec::new());
        let (has_aae, room) = (view.topology.has_aae(), &mut Room::new(PAGE_RECORDS, BATCH_BYTES));
        let next = self.db.page(OBJECTS, &keys::everything(), from, room, |key, value| {
            let address = keys::parse_object(key)?;
            let rules = view.catalog.rules_at(&address)?;
            if has_aae && !rules.props.aae_tree_exclude {
                return Ok(Seen::PassedAll(address.bucket_prefix().to_vec()));
            }
            if rules.is_all_gone(&decode_head(value)?, view.times.agreed) {
                return Ok(Seen::Passed);
            }
            addresses.push(address);
            Ok(Seen::Taken(key.len()))
        })?;
        Ok((addresses, next))
    }
}
