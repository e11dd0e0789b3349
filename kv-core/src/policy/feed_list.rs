//! The catalog's feeds, and the buckets of their pages.

use std::sync::Arc;

use crate::base::limits;
use crate::policy::bucket_type::TypeRecord;
use crate::policy::catalog::Catalog;
use crate::policy::expiry::Cut;
use crate::policy::feeds::{Feed, FeedId, PAGES_TYPE};
use crate::{Address, Reason, Result, Stamp, ensure};

impl Catalog {
    pub fn feed(&self, name: &str) -> Result<&Arc<Feed>> {
        self.feeds.get(name).ok_or_else(|| {
            Reason::UnknownFeed.because(format!(
                "there is no feed \"{name:.255}\"; create it with CreateFeed or `ebb feed create`"
            ))
        })
    }

    pub fn feed_with(&self, id: FeedId) -> Result<&Arc<Feed>> {
        let deleted = || Reason::UnknownFeed.because("the feed has been deleted");
        self.feeds.values().find(|feed| feed.id == id).ok_or_else(deleted)
    }

    pub fn feeds_on<'a>(&'a self, address: &'a Address) -> impl Iterator<Item = &'a Arc<Feed>> {
        self.feeds.values().filter(|feed| feed.is_on(address))
    }

    pub fn pages_dropped_before(&self, feed: &Feed) -> Stamp {
        let rules = self.rules(PAGES_TYPE, Some(&feed.slot.to_string()));
        rules.map_or(Stamp::MIN, |rules| rules.expiry.cuts.dropped_before())
    }

    /// `None` if it has that feed already.
    pub(crate) fn with_feed(&self, mut feed: Feed) -> Result<Option<Self>> {
        feed.validate()?;
        if let Some(namesake) = self.feeds.get(&feed.name) {
            let name = &feed.name;
            ensure!(feed.is_repeat_of(namesake), FeedExists, "another feed is named {name:?}");
            return Ok(None);
        }
        self.existing(&feed.scope.bucket_type)?;
        limits::at_most("the number of feeds", self.feeds.len() + 1, limits::FEEDS)?;
        while self.feeds.values().any(|other| other.slot == feed.slot) {
            feed.slot += 1;
        }
        let mut next = self.clone();
        next.types.entry(PAGES_TYPE.to_owned()).or_insert_with(|| {
            let mut pages = TypeRecord::default();
            // The trees are compared with those of peers, which have feeds of their own.
            pages.own.props.aae_tree_exclude = Some(true);
            Arc::new(pages.into())
        });
        next.feeds.insert(feed.name.clone(), Arc::new(feed.clone()));
        next.with_pages_dropped(&feed, feed.created_at).map(Some)
    }

    pub(crate) fn with_pages_dropped(&self, feed: &Feed, before: Stamp) -> Result<Self> {
        let (pages, mut next) = (self.bucket_type(PAGES_TYPE)?, self.clone());
        let pages = pages.with_bucket(&feed.slot.to_string(), |level| {
            level.cuts.add(Cut::dropping(before));
            // The keeper of a deleted feed may write one more.
            level.props.backend_object_ttl =
                self.feed_with(feed.id).is_err().then_some(limits::TTL_MIN);
        })?;
        next.types.insert(PAGES_TYPE.to_owned(), Arc::new(pages));
        Ok(next)
    }
}
