//! What feeds ask of the stores: their pages, and the handing on of watches.

use std::collections::BTreeSet;
use std::time::Duration;

use kv_core::base::quorum::Quorum;
use kv_core::cluster::feeds::{Event, Mark, Page};
use kv_core::policy::feeds::Feed;
use kv_core::records::content::Content;
use kv_core::records::encoding::{decode, encode};
use kv_core::records::object::Stamps;
use kv_core::replication::replica::Replica;
use kv_core::replication::write::Put;
use kv_core::{Name, Object, Result, Stamp, View, ensure};
use proto::internal::BequeathRequest;
use proto::internal::vnode_client::VnodeClient;

use crate::replicas::Replicas;

/// A page with the tries of other keepers, which are its siblings.
pub struct StoredPage {
    /// Dated by the first of them, so that a drop up to it takes no later page.
    pub mark: Mark,
    pub last_written: Stamp,
    pub events: Vec<Event>,
}

/// It reads all of a store's watches.
const BEQUEST_LIMIT: Duration = Duration::from_secs(24 * 3600);

impl Replicas<'_> {
    /// Has a store hand watches on, to one other or to all that hold their keys.
    pub async fn bequeath(self, store: &Name, heir: Option<&Name>, is_leaving: bool) -> Result<()> {
        let (view, heir) = (self.node.view(), heir.map(Name::to_string));
        let request = BequeathRequest { view_version: view.version, heir, is_leaving };
        if !view.catalog.feeds.is_empty() {
            let call = |link| async move { VnodeClient::new(link).bequeath(request).await };
            self.node.call(store, BEQUEST_LIMIT, call).await?;
        }
        Ok(())
    }

    /// Has a majority fsync a page, dated after a time. It replaces nothing but its own repeats:
    /// another keeper may have published a page of that number.
    pub async fn write_page(
        self,
        view: &View,
        (feed, number): (&Feed, u64),
        page: &Page,
        after: Stamp,
    ) -> Result<()> {
        let content = Content { value: encode(page).into(), ..Content::default() };
        let context = Object { stamps: Stamps::at(after), ..Object::default() };
        let put = Put { context, ..Put::plain(content.encode(), content.value.len() as u32) };
        let outcomes = self.put_all(view, &[(feed.page_address(number)?, put)]).await?;
        outcomes.into_iter().try_for_each(|outcome| outcome.map(drop))
    }

    /// `None` if no primary has it.
    pub async fn read_page(
        self,
        view: &View,
        feed: &Feed,
        number: u64,
    ) -> Result<Option<StoredPage>> {
        let address = feed.page_address(number)?;
        let copies = self.copies(view, std::slice::from_ref(&address), false).await?.concat();
        let merged = Replica::merged(copies.iter().map(|(_, copy)| copy)).object;
        let dropped_before = self.node.view().catalog.pages_dropped_before(feed);
        let (mut whole, mut dates) = (Page::default(), BTreeSet::new());
        for sibling in merged.siblings.iter().filter(|it| it.stamps.written_at >= dropped_before) {
            let page: Page = decode(&sibling.content()?.value)?;
            whole.events_before = page.events_before;
            whole.events.extend(page.events);
            dates.insert(sibling.stamps.written_at);
        }
        let primaries = view.primaries(&address)?.len();
        let needed =
            if whole.events.is_empty() { primaries } else { Quorum::Majority.of(primaries) };
        ensure!(
            copies.len() >= needed,
            QuorumNotMet,
            "too few of the nodes that hold the next events of the feed {:?} are up",
            feed.name
        );
        if merged.siblings.len() > 1 {
            let mut met = BTreeSet::new();
            whole.events.retain(|event| met.insert(event.id));
        }
        let events = whole.events_before + whole.events.len() as u64;
        Ok(dates.first().zip(dates.last()).map(|(&written_at, &last_written)| StoredPage {
            mark: Mark { page: number, events, written_at },
            last_written,
            events: whole.events,
        }))
    }
}
