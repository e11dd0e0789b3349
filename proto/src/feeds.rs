//! Feeds and their events, as clients see them.

use kv_core::cluster::feeds::Event;
use kv_core::policy::feeds::Feed;
use kv_core::replication::departures::Cause;
use kv_core::{Address, Error, Result, View};

use crate::time::{from_duration, timestamp};
use crate::v1::{self, EventCause};

impl v1::Feed {
    pub fn of(feed: &Feed, view: &View) -> Self {
        let standing = view.standing_of(feed);
        Self {
            name: feed.name.clone(),
            bucket_type: feed.scope.bucket_type.clone(),
            bucket: feed.scope.bucket.clone().unwrap_or_default(),
            metadata_keys: feed.metadata_keys.iter().cloned().collect(),
            retention: Some(from_duration(feed.retention)),
            created_at: timestamp(feed.created_at),
            started: standing.has_started,
            waiting_events: standing.waiting_events(),
            lag: Some(from_duration(standing.lag(view.times.agreed))),
            acked_at: timestamp(standing.acked_at),
        }
    }
}

impl TryFrom<Event> for v1::FeedEvent {
    type Error = Error;

    fn try_from(event: Event) -> Result<Self> {
        let address = Address::from_joined(&event.address)?;
        let cause = match event.cause {
            Cause::Deleted => EventCause::Deleted,
            Cause::Replaced => EventCause::Replaced,
            Cause::Expired => EventCause::Expired,
            Cause::Erased => EventCause::Erased,
            Cause::Dropped => EventCause::Dropped,
        };
        Ok(Self {
            id: format!("{:032x}", event.id),
            bucket_type: address.bucket_type().to_owned(),
            bucket: address.bucket().to_owned(),
            key: address.key().to_owned(),
            cause: cause.into(),
            time: timestamp(event.at),
            job_id: event.author.job.map(|job| job.to_string()).unwrap_or_default(),
            actor: event.author.caller,
            metadata: event.metadata,
        })
    }
}
