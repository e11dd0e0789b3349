//! Changes to watches and timers that no write of a record brings about.

use std::time::Duration;

use kv_core::layout::watches::{self, Line};
use kv_core::policy::feeds::FeedId;
use kv_core::records::encoding::{decode, digest, encode};
use kv_core::replication::departures::{Watch, event_id};
use kv_core::{Address, Result, Stamp};
use kv_store::{Batch, Command};
use proto::internal::StrikeRequest;
use proto::internal::strike_request::{Doubt, Release};

use crate::handle::Handle;
use crate::schema::{TIMERS, WATCHES};
use crate::state::State;

/// This many cost about as much as the write of a record.
const EDITS_PER_WRITE: usize = 4;

pub enum Edit {
    /// By the name of its watch.
    SetTimer(Line, Stamp, Vec<u8>),
    RemoveTimer(Vec<u8>),
    RemoveWatch(Vec<u8>),
    Release(Release),
    SetBack(Vec<u8>, Stamp),
    Inherit(Box<Watch>),
}

struct Edits(FeedId, Vec<Edit>);

impl Command<State> for Edits {
    type Reply = ();

    fn apply(self, state: &mut State, batch: &mut Batch) -> Result<()> {
        let Self(feed, edits) = self;
        let view = state.store.node.view();
        view.catalog.feed_with(feed)?;
        for edit in edits {
            match edit {
                Edit::SetTimer(line, at, name) => {
                    state.watches.set_timer(batch, (feed, line), at, &name)
                }
                Edit::RemoveTimer(key) => batch.delete(TIMERS, &key),
                Edit::RemoveWatch(name) => batch.delete(WATCHES, &watches::watch(feed, &name)),
                Edit::Release(Release { timer, watch_digest }) => {
                    let key = watches::watch(feed, watches::parse_timer(&timer)?.1);
                    let watch = state.store.db.get_with(WATCHES, &key, decode::<Watch>)?;
                    // The version may have arrived since it was judged, and then it needs the watch.
                    if watch.is_some_and(|watch| digest(&watch) == watch_digest) {
                        batch.delete(WATCHES, &key);
                        batch.delete(TIMERS, &timer);
                    }
                }
                Edit::Inherit(watch) => {
                    let address = Address::from_joined(&watch.address)?;
                    let name = watches::name(
                        address.bucket_prefix(),
                        event_id(&address, watch.version.dot),
                    );
                    let (key, rules) =
                        (watches::watch(feed, &name), view.catalog.rules_at(&address)?);
                    let soon = state.store.node.clock.now()?.plus(state.store.trail());
                    if let Some(watch) = watch.for_an_heir(rules, soon)
                        && let Some(due) = watch.due_at(rules)
                        && state.store.db.get(WATCHES, &key)?.is_none()
                    {
                        batch.put(WATCHES, &key, &encode(&watch));
                        state.watches.set_timer(batch, (feed, Line::Left), due, &name);
                    }
                }
                Edit::SetBack(name, now) => {
                    let key = watches::watch(feed, &name);
                    if let Some(mut watch) =
                        state.store.db.get_with(WATCHES, &key, decode::<Watch>)?
                    {
                        watch.set_back(now);
                        batch.put(WATCHES, &key, &encode(&watch));
                        state.watches.set_timer(batch, (feed, Line::Left), now, &name);
                    }
                }
            }
        }
        Ok(())
    }
}

impl Handle {
    pub(super) async fn edit_watches(&self, feed: FeedId, edits: Vec<Edit>) -> Result<()> {
        self.in_slices(edits, EDITS_PER_WRITE, |slice| Edits(feed, slice)).await
    }

    pub async fn strike(&self, request: StrikeRequest) -> Result<()> {
        let StrikeRequest { feed, watches: struck, timers, doubted, released } = request;
        let mut edits = Vec::from_iter(struck.into_iter().map(|it| Edit::RemoveWatch(it.into())));
        edits.extend(released.into_iter().map(Edit::Release));
        let now = self.store.node.clock.now()?;
        for Doubt { timer, millis } in doubted {
            let (at, name) =
                (now.plus(Duration::from_millis(millis)), watches::parse_timer(&timer)?.1);
            edits.extend([
                Edit::SetTimer(Line::Doubted, at, name.to_vec()),
                Edit::RemoveTimer(timer.into()),
            ]);
        }
        edits.extend(timers.into_iter().map(|key| Edit::RemoveTimer(key.into())));
        self.edit_watches(feed, edits).await
    }
}
