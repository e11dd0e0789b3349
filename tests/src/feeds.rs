//! The calls about feeds.

use proto::v1;
use tonic::Status;

use crate::{Bucket, Client, PATIENCE, seconds};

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

pub struct Reader {
    pub client: Client,
    pub name: String,
    pub cursor: String,
}

impl Client {
    pub fn reader(&self, feed: &str) -> Reader {
        Reader { client: self.clone(), name: feed.to_owned(), cursor: String::new() }
    }
}

impl Reader {
    pub async fn try_read(&mut self, wait_seconds: i64) -> Result<v1::ReadFeedResponse, Status> {
        let (name, cursor, wait) = (self.name.clone(), self.cursor.clone(), seconds(wait_seconds));
        let read =
            self.client.feeds().read_feed(v1::ReadFeedRequest { name, cursor, wait }).await?;
        self.cursor.clone_from(&read.get_ref().cursor);
        Ok(read.into_inner())
    }

    pub async fn try_ack(&self) -> Result<(), Status> {
        let ack = v1::AckFeedRequest { name: self.name.clone(), cursor: self.cursor.clone() };
        self.client.feeds().ack_feed(ack).await.map(drop)
    }

    /// Reads on, through outages, until the events are enough.
    pub async fn until(
        &mut self,
        is_enough: impl Fn(&[v1::FeedEvent]) -> bool,
    ) -> Vec<v1::FeedEvent> {
        let (mut events, mut last_news) = (Vec::new(), tokio::time::Instant::now());
        while !is_enough(&events) {
            let read = self.try_read(1).await;
            let latest = &events[events.len().saturating_sub(9)..];
            assert!(
                last_news.elapsed() < PATIENCE,
                "{} events, {latest:?}, {read:?}",
                events.len()
            );
            match read {
                Ok(v1::ReadFeedResponse { gap: Some(gap), .. }) => panic!("{gap:?}"),
                Ok(read) if read.events.is_empty() => {}
                Ok(read) => {
                    events.extend(read.events);
                    last_news = tokio::time::Instant::now();
                }
                Err(_) => tokio::time::sleep(std::time::Duration::from_millis(100)).await,
            }
        }
        events
    }

    pub async fn take(&mut self, count: usize) -> Vec<v1::FeedEvent> {
        self.until(|events| events.len() >= count).await
    }
}
