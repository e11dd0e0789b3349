//! What a store holds for a member or a peer that is away must not outlast the deadline.
//!
//! 1. A hint gives up the values that the key's primaries have removed.
//! 2. The change log is trimmed past each key that is gone. A reader that it overruns starts afresh.
//! 3. A note of such a key lapses, and a peer's scan that stands at one steps back.
//!
//! Invariant: whoever was away still gets all that lives.

use std::sync::Arc;
use std::time::Duration;

use kv_core::base::limits::Room;
use kv_core::layout::keys;
use kv_core::records::encoding::decode_head;
use kv_core::replication::replica::{self, Replica};
use kv_core::{Address, Object, Reason, Result, View};
use kv_replicas::{BATCH_BYTES, HasReplicas};
use kv_store::{Batch, Command, Flow, Reach, Seen};
use proto::internal::{Origin, Write};
use tokio::time::Instant;

use crate::handle::Handle;
use crate::schema::{HINTS, NOTES};
use crate::slot::Slot;
use crate::state::{State, log};
use crate::store::Store;

const PAGE_KEYS: usize = 512;
const POLL: Duration = Duration::from_millis(100);

impl Store {
    fn is_gone(&self, address: Address, view: &View) -> Result<bool> {
        let rules = view.catalog.rules_at(&address)?;
        let head = self.peek(&Slot { address, hint_for: None }, view, true, Reach::Disk)?;
        Ok(head.is_none_or(|head| rules.compaction_removes(&head, view.agreed())))
    }
}

struct Overrun(u64);

impl Command<State> for Overrun {
    type Reply = ();

    fn apply(self, state: &mut State, _: &mut Batch) -> Result<()> {
        state.log.overdue_to = self.0;
        Ok(())
    }
}

/// Step 3, for these notes and for every scan.
struct Lapse(Arc<View>, Vec<Vec<u8>>);

impl Command<State> for Lapse {
    type Reply = ();

    fn apply(self, State { store, outboxes, .. }: &mut State, batch: &mut Batch) -> Result<()> {
        for note in self.1 {
            // Or it has been written again.
            if store.is_gone(keys::parse_hint(&note)?.1, &self.0)? {
                batch.delete(NOTES, &note);
            }
        }
        for place in outboxes.places() {
            let last_read = place.strip_suffix(&[0]).and_then(|key| keys::parse_object(key).ok());
            if let Some(address) = last_read
                && store.is_gone(address.clone(), &self.0)?
            {
                place.truncate(address.bucket_prefix().len() + keys::OBJECT_INFIX);
            }
        }
        outboxes.save(batch);
        Ok(())
    }
}

impl Handle {
    pub async fn drop_leftovers(&self, view: &Arc<View>) -> Result<()> {
        self.trim_past_gone_keys(view).await?;
        self.lapse_notes(view).await?;
        self.update_hints(view).await
    }

    async fn update_hints(&self, view: &Arc<View>) -> Result<()> {
        let (node, mut next) = (&self.store.node, Some(Vec::new()));
        while let Some(from) = next {
            let page = self.scan(move |store| {
                let (mut hints, room) = (Vec::new(), &mut Room::new(PAGE_KEYS, BATCH_BYTES));
                let next =
                    store.db.page(&[HINTS], &keys::everything(), &from, room, |key, hint| {
                        let ((member, address), head) =
                            (keys::parse_hint(key)?, decode_head(hint)?);
                        hints.extend(
                            (!head.is_tombstone()).then(|| (address, (member.to_owned(), head))),
                        );
                        Ok(Seen::Taken(hint.len()))
                    })?;
                Ok((hints, next))
            });
            let (hints, after) = page.await?;
            let (addresses, hints): (Vec<_>, Vec<_>) = hints.into_iter().unzip();
            let read = node.replicas().copies(view, &addresses, true);
            let silent = |_| Reason::NoAnswer.because("a hint's primaries did not answer in time");
            let copies =
                tokio::time::timeout(node.deadline().patience(), read).await.map_err(silent)??;
            let mut writes = Vec::new();
            for ((address, (member, hint)), copies) in addresses.iter().zip(hints).zip(copies) {
                let heads: Vec<Object> = copies.into_iter().map(|(_, copy)| copy.object).collect();
                writes.extend(replica::outdating(&hint, &heads).map(|head| Write {
                    hint_for: Some(member),
                    ..Write::merge(address, &Replica::unproven(head.clone()))
                }));
            }
            for outcome in self.write_all(Origin::Repair, writes).await? {
                outcome.into_result()?;
            }
            next = after;
        }
        Ok(())
    }

    async fn trim_past_gone_keys(&self, view: &Arc<View>) -> Result<()> {
        let log = self.owner.look(|state| state.log.clone()).await?;
        let (mut from, mut gone_to, end) = (log.start(), 0, log.end());
        while from < end {
            let view = view.clone();
            let page = self.scan(move |store| {
                let (mut next, mut room) = (end, Room::new(PAGE_KEYS, BATCH_BYTES));
                log::scan(&store.db, from..end, |changes, offsets| {
                    for change in changes.heads {
                        room.take(change.address.len());
                        if store.is_gone(Address::from_joined(&change.address)?, &view)? {
                            gone_to = offsets.end;
                            break;
                        }
                    }
                    next = if room.is_full() { offsets.end } else { end };
                    Ok(if room.is_full() { Flow::Stop } else { Flow::Continue })
                })?;
                Ok((next, gone_to))
            });
            (from, gone_to) = page.await?;
        }
        let overdue_at = Instant::now() + self.store.node.deadline().patience();
        // The heartbeat does the trimming.
        while self.owner.look(|state| state.log.start()).await? < gone_to {
            if Instant::now() >= overdue_at {
                self.owner.ask(Overrun(gone_to)).await?;
            }
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    }

    async fn lapse_notes(&self, view: &Arc<View>) -> Result<()> {
        let mut next = Some(Vec::new());
        while let (Some(from), seen) = (next, view.clone()) {
            let page = self.scan(move |store| {
                let (mut notes, room) = (Vec::new(), &mut Room::new(PAGE_KEYS, BATCH_BYTES));
                let next =
                    store.db.page(&[NOTES], &keys::everything(), &from, room, |note, _| {
                        if store.is_gone(keys::parse_hint(note)?.1, &seen)? {
                            notes.push(note.to_vec());
                        }
                        Ok(Seen::Taken(note.len()))
                    })?;
                Ok((notes, next))
            });
            let (notes, after) = page.await?;
            self.owner.ask(Lapse(view.clone(), notes)).await?;
            next = after;
        }
        Ok(())
    }
}
