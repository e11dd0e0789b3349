//! What a view says of its feeds.

use std::time::Duration;

use crate::View;
use crate::cluster::feeds::Standing;
use crate::policy::feeds::Feed;
use crate::records::encoding;

/// Each drop has the stores rewrite the pages that are left.
const LEAST_TRIM_PERIOD: Duration = Duration::from_secs(60);

impl View {
    pub fn standing_of(&self, feed: &Feed) -> Standing {
        self.times.feeds.get(&feed.id).copied().unwrap_or_default()
    }

    /// A page's number means the same for as long as this does.
    pub fn feed_lineage(&self) -> u64 {
        encoding::subject(&(
            &self.topology.cluster_id,
            self.topology.recovery.version,
            self.rewind_version(),
        ))
    }

    /// Whether two versions of the catalog are known to have the same rules for clients' data.
    pub fn are_alike(&self, catalogs: [u64; 2]) -> bool {
        let feed_edits = self.times.feed_edits_from..=self.times.feed_edits_until;
        catalogs[0] == catalogs[1] || catalogs.iter().all(|version| feed_edits.contains(version))
    }

    /// Whether to drop what has been acknowledged, or has outlived the retention.
    pub fn is_trim_due(&self, feed: &Feed) -> bool {
        let (standing, now) = (self.standing_of(feed), self.times.agreed);
        let longest =
            (feed.retention / 20).min(self.deadline().map_or(Duration::MAX, |it| it.0 / 4));
        let (rested, acked) = (
            now.since(standing.trimmed_at),
            standing.done().events.saturating_sub(standing.dropped.events),
        );
        let has_any =
            standing.acked.page > standing.dropped.page || standing.lag(now) > feed.retention;
        let is_worth_it = rested >= LEAST_TRIM_PERIOD && acked >= standing.waiting_events();
        has_any && (rested >= longest || is_worth_it) && rested >= Duration::from_secs(1)
    }
}
