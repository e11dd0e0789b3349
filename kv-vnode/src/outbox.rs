//! Reads a page of what a peer cluster has yet to acknowledge; [`crate::state::outboxes`] has the
//! protocol.

use std::collections::BTreeSet;

use kv_core::base::limits::Room;
use kv_core::cluster::peer::Peer;
use kv_core::layout::keys;
use kv_core::records::encoding::encode_object;
use kv_core::{Address, Error, Reason, Result, Stamp, View};
use kv_replicas::BATCH_BYTES;
use kv_store::{Batch, Command, Flow, Reach, Seen};
use proto::internal::{Entry, OutboxRequest, OutboxResponse};

use crate::handle::Handle;
use crate::schema::OBJECTS;
use crate::slot::Slot;
use crate::state::outboxes::{Cursor, Resend};
use crate::state::{State, log};
use crate::store::Store;

fn unknown() -> Error {
    Reason::UnknownPeer.because("this store sends nothing to that cluster")
}

fn bad_receipt(error: serde_json::Error) -> Error {
    Reason::InvalidArgument.because(format!("the receipt is none of this store's: {error}"))
}

/// Takes in a request's receipt, and gives the peer's cursor and the log's end.
struct Acknowledge(OutboxRequest);

impl Command<State> for Acknowledge {
    type Reply = (Cursor, u64);

    fn apply(
        self,
        State { store, outboxes, log, .. }: &mut State,
        _: &mut Batch,
    ) -> Result<Self::Reply> {
        let OutboxRequest { peer, receipt, left_some_out, .. } = self.0;
        let receipt =
            receipt.as_deref().map(serde_json::from_slice).transpose().map_err(bad_receipt)?;
        let cursor = outboxes.acknowledge(&store.node.view(), log, &peer, receipt, left_some_out);
        Ok((cursor.ok_or_else(unknown)?, log.end()))
    }
}

impl Handle {
    pub async fn outbox(&self, request: OutboxRequest) -> Result<OutboxResponse> {
        let (cursor, end) = self.owner.ask(Acknowledge(request.clone())).await?;
        self.read(move |store| store.outbox(&request, &cursor, end)).await
    }
}

/// The records of one page.
struct Page<'a> {
    store: &'a Store,
    view: &'a View,
    peer: &'a Peer,
    taken: BTreeSet<Address>,
    entries: Vec<Entry>,
}

impl Page<'_> {
    fn add(&mut self, address: Address) -> Result<Seen> {
        if !self.peer.sends(address.bucket_type()) || !self.taken.insert(address.clone()) {
            return Ok(Seen::Passed);
        }
        let slot = Slot { address, hint_for: None };
        let (rules, agreed) = (self.view.catalog.rules_at(&slot.address)?, self.view.agreed());
        // The peer has the same rules, so it removes what is dead by itself.
        let held = self.store.peek(&slot, self.view, false, Reach::Disk)?;
        let Some(mut object) = held.filter(|object| !rules.is_spent(object, agreed)) else {
            return Ok(Seen::Passed);
        };
        rules.shed(&mut object, agreed.time);
        let object = encode_object(&object);
        let bytes = object.len();
        self.entries.push(Entry::new(&slot.address, object));
        Ok(Seen::Taken(bytes))
    }

    fn fill_from_log(&mut self, room: &mut Room, cursor: &mut Cursor, end: u64) -> Result<Flow> {
        let is_complete = cursor.resend.is_none();
        log::scan(&self.store.db, cursor.offset..end, |changes, offsets| {
            let is_echo = changes.from_peer == self.peer.id;
            for change in changes.heads.iter().skip(cursor.done) {
                if room.is_full() {
                    return Ok(Flow::Stop);
                }
                let is_wanted = change.for_peers && !is_echo;
                match is_wanted
                    .then(|| self.add(Address::from_joined(&change.address)?))
                    .transpose()?
                {
                    Some(Seen::Taken(bytes)) => room.take(bytes),
                    _ => room.pass(),
                }
                cursor.done += 1;
            }
            (cursor.offset, cursor.done) = (offsets.end, 0);
            if is_complete {
                cursor.delivered = cursor.delivered.max(Stamp(changes.logged_at));
            }
            Ok(Flow::Continue)
        })
    }

    /// Returns how the scan goes on, unless it has ended.
    fn fill_by_scan(&mut self, room: &mut Room, resend: &Resend) -> Result<Option<Resend>> {
        let store = self.store;
        let next = store.db.page(OBJECTS, &keys::everything(), &resend.from, room, |key, _| {
            let address = keys::parse_object(key)?;
            let is_first = self.view.primaries(&address)?.first() == Some(&store.node.name);
            if resend.every_replica || is_first { self.add(address) } else { Ok(Seen::Passed) }
        })?;
        Ok(next.map(|from| Resend { from, ..*resend }))
    }
}

impl Store {
    fn outbox(&self, request: &OutboxRequest, before: &Cursor, end: u64) -> Result<OutboxResponse> {
        let view = self.node.view();
        let peer = view.topology.peers.get(&request.peer).ok_or_else(unknown)?;
        let (read_at, mut after) = (self.proof(&view, self.stamp(&view)?), before.clone());
        let room = &mut Room::new(request.limit as usize, BATCH_BYTES / 4);
        let mut page =
            Page { store: self, view: &view, peer, taken: BTreeSet::new(), entries: Vec::new() };
        let may_scan = !request.hold_resend && view.topology.is_filled(&self.node.name);
        match before
            .resend
            .as_ref()
            .filter(|_| may_scan && (before.scans_next || before.offset == end))
        {
            Some(resend) => {
                (after.resend, after.scans_next) = (page.fill_by_scan(room, resend)?, false)
            }
            None => {
                page.fill_from_log(room, &mut after, end)?;
                after.scans_next |= after != *before;
            }
        }
        let receipt = (after != *before).then(|| serde_json::to_vec(&(before, &after)));
        let receipt = receipt.transpose().map_err(bad_receipt)?.map(Into::into);
        let has_more = after.offset < end || (may_scan && after.resend.is_some());
        Ok(OutboxResponse {
            entries: page.entries,
            has_more,
            read_at: read_at.0,
            receipt,
            catalog_version: view.catalog.changed_at,
        })
    }
}
