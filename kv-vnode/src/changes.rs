//! Serves the change log to the AAE store.

use kv_core::base::limits::Room;
use kv_core::base::pace::log_page_bytes;
use kv_core::{Reason, Result};
use kv_store::{Batch, Command, Flow};
use proto::internal::{Entry, LogPosition, ReadLogResponse};

use crate::handle::Handle;
use crate::state::State;
use crate::state::log::{self, Log};
use crate::store::Store;

/// Lets the log be trimmed up to a position, and gives the log as it stands.
struct Follow(Option<LogPosition>);

impl Command<State> for Follow {
    type Reply = Log;

    fn apply(self, State { log, store, .. }: &mut State, _: &mut Batch) -> Result<Log> {
        let from = self.0.filter(|&from| log.contains(from));
        let off = || Reason::AaeOff.because(format!("{} keeps no log for AAE", store.node.name));
        let stored = log.followed_to.as_mut().ok_or_else(off)?;
        *stored = from.map_or(*stored, |from| from.sequence);
        Ok(log.clone())
    }
}

impl Handle {
    pub async fn read_log(&self, from: Option<LogPosition>) -> Result<ReadLogResponse> {
        let log = self.owner.ask(Follow(from)).await?;
        let end = log.end();
        let page = match from.filter(|&from| log.contains(from)).map(|from| from.sequence) {
            Some(from) if from < end => self.read(move |store| page(store, from, end)).await?,
            from => from.map(|from| (Vec::new(), from)),
        };
        let gap = page.is_none();
        let (heads, next) = page.unwrap_or((Vec::new(), end));
        let catalog_version = self.store.node.view().catalog.changed_at;
        Ok(ReadLogResponse {
            heads,
            next: log.position(next),
            end: log.position(end),
            gap,
            catalog_version,
        })
    }
}

/// The heads from an offset on, and where they end; unless the log's cap has cut into them.
fn page(store: &Store, from: u64, end: u64) -> Result<Option<(Vec<Entry>, u64)>> {
    let (mut heads, mut next) = (Vec::new(), from);
    let mut room =
        Room::new(usize::MAX, log_page_bytes(end - from, store.node.background.is_busy()));
    log::scan(&store.db, from..end, |changes, offsets| {
        if offsets.start != next {
            return Ok(Flow::Stop);
        }
        let entry = |change: log::Change| Entry { address: change.address, object: change.head };
        heads.extend(changes.heads.into_iter().map(entry));
        next = offsets.end;
        room.take((offsets.end - offsets.start) as usize);
        Ok(if room.is_full() { Flow::Stop } else { Flow::Continue })
    })?;
    Ok((next > from).then_some((heads, next)))
}
