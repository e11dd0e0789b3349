//! The audit trail's events, in the control store. The Raft state holds only the chain's ends.
//!
//! 1. Each member stores the events of a command as it applies it, ahead of any later snapshot.
//!    What a power cut takes, the replay of the log makes again.
//! 2. A snapshot, or the command that forms a restored cluster, stands for events that it does not
//!    carry. The leader first sends the member those that it lacks.
//!
//! Invariant: a member holds every event between the ends in its state.

use std::path::Path;
use std::sync::Arc;

use kv_core::Result;
use kv_core::base::limits::{PAGE_BYTES, Room};
use kv_core::cluster::audit::{Event, Link, Page, Query, Span};
use kv_store::{Batch, Db, Disk, FamilySpec, LogDamage, Seen};

use crate::commands::{AUDIT, Write, indexes, put_events};
use crate::log_store::LogStore;

const IS_RESTORED: &str = "the trail is restored";

/// Makes the control store of a member that is restored from a backup, or adds events to it.
pub fn restore_trail(disk: &Arc<dyn Disk>, path: &Path, events: &[Event]) -> Result<()> {
    let mut db = Db::open(disk, path, &[FamilySpec::named(AUDIT)], LogDamage::IsCorruption)?;
    let mut batch = Batch::default();
    put_events(&mut batch, events);
    batch.set_meta(IS_RESTORED, &true);
    db.prepare(&batch)
}

fn read_page(db: &Db, span: Span, query: &Query) -> Result<Page> {
    let mut last = query.after.max(span.start.sequence);
    let (mut room, mut events) = (Room::new(query.limit, PAGE_BYTES), Vec::new());
    if last >= span.end.sequence {
        return Ok(Page { span, events, next: None });
    }
    let more =
        db.page(&[AUDIT], &indexes(last + 1..=span.end.sequence), &[], &mut room, |key, json| {
            let event: Event = Db::parse_json(json)?;
            // By the key, so that a listing moves on whatever the event claims to be.
            last = key.try_into().map_or(last + 1, u64::from_be_bytes);
            if !query.has(&event) {
                return Ok(Seen::Passed);
            }
            events.push(event);
            Ok(Seen::Taken(json.len()))
        })?;
    let next = more.map(|_| last).filter(|last| *last < span.end.sequence);
    Ok(Page { span, events, next })
}

impl LogStore {
    pub async fn has_restored_trail(&self) -> Result<bool> {
        Ok(self.owner.read(|db| db.meta::<bool>(IS_RESTORED)).await?.is_some())
    }

    pub async fn events(&self, span: Span, query: Query) -> Result<Page> {
        // Behind the writes of the commands that have been applied.
        self.owner
            .ask(Write::Applied { events: Vec::new(), trimmed: None, leaves_names: false })
            .await?;
        self.owner.read(move |db| read_page(db, span, &query)).await
    }

    /// Stores what the leader has sent, and gives the last event that this member holds.
    pub async fn stock(&self, events: Vec<Event>) -> Result<Link> {
        self.owner.ask(Write::Stock(events)).await?;
        let last = self.owner.read(|db| db.last(AUDIT, &indexes(..))).await?;
        last.map_or(Ok(Link::default()), |(_, json)| Ok(Db::parse_json::<Event>(&json)?.link()))
    }

    /// Whether another member's event is this one's too, and so all that came before it.
    pub async fn has_event(&self, link: Link) -> Result<bool> {
        let key = link.sequence.to_be_bytes();
        let own = self.owner.read(move |db| db.get_with(AUDIT, &key, Db::parse_json::<Event>));
        Ok(own.await?.is_some_and(|event| event.hash == link.hash))
    }
}
