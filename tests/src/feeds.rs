//! The calls about feeds.

use std::time::Duration;

use proto::v1;
use tonic::Status;

use crate::client::status;
use crate::{Bucket, Client, PATIENCE};

impl Bucket {
    pub async fn try_feed(
        &self,
        name: &str,
        edit: impl FnOnce(&mut v1::CreateFeedRequest),
    ) -> Result<v1::Feed, Status> {
        let v1::Filter { bucket_type, bucket, .. } = self.filter();
        let mut request = v1::CreateFeedRequest {
            name: name.to_owned(),
            bucket_type,
            bucket,
            ..Default::default()
        };
        edit(&mut request);
        Ok(self.client.feeds().create_feed(request).await?.into_inner())
    }

    /// Returns when it has started. Its events carry the metadata `path`.
    pub async fn feed(&self, name: &str) -> Reader {
        let create = || self.try_feed(name, |feed| feed.metadata_keys = vec!["path".to_owned()]);
        crate::eventually!(create().await.unwrap().started);
        self.client.reader(name)
    }
}

pub struct Reader(pub ebb_client::Feed);

impl Client {
    pub fn reader(&self, feed: &str) -> Reader {
        Reader(self.0.feed(feed))
    }
}

impl Reader {
    pub async fn try_read(&mut self, wait_seconds: u64) -> Result<v1::ReadFeedResponse, Status> {
        self.0.poll(Duration::from_secs(wait_seconds)).await.map_err(status)
    }

    pub async fn try_ack(&self) -> Result<(), Status> {
        self.0.ack().await.map_err(status)
    }

    /// Reads on, through outages, until the events are enough.
    pub async fn until(
        &mut self,
        is_enough: impl Fn(&[v1::FeedEvent]) -> bool,
    ) -> Vec<v1::FeedEvent> {
        let (mut events, mut last_news) = (Vec::new(), tokio::time::Instant::now());
        while !is_enough(&events) {
            let read = self.try_read(1).await.unwrap();
            assert_eq!(read.gap, None);
            if !read.events.is_empty() {
                last_news = tokio::time::Instant::now();
            }
            events.extend(read.events);
            let latest = &events[events.len().saturating_sub(9)..];
            assert!(last_news.elapsed() < PATIENCE, "{} events, {latest:?}", events.len());
        }
        events
    }

    pub async fn take(&mut self, count: usize) -> Vec<v1::FeedEvent> {
        self.until(|events| events.len() >= count).await
    }
}
