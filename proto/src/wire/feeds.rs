//! Feeds.

use kv_core::cluster::feeds::{Mark, Standing};
use kv_core::control::FeedChange;
use kv_core::policy::feeds::Feed;

use super::mirror::{choices, messages};

messages! {
    Feed => Feed { id, name, scope, metadata_keys, retention, created_at, slot }
    Mark => FeedMark { page, events, written_at }
    Standing => FeedStanding {
        has_started, has_gap, head, acked, dropped, waiting_since, acked_at, trimmed_at,
    }
}

choices! {
    FeedChange in feed_change {
        Create(it), Delete { feed, at }, Start(it), Append { feed, page, after },
        Ack { feed, through, lineage }, Trim { feed, lapsed, horizon },
    }
}
