//! Reading a feed.

use std::time::Duration;

use proto::v1;

use crate::client::Client;
use crate::error::Result;

const POLL: Duration = Duration::from_secs(20);

/// A place in a feed. It starts after the last acknowledgement.
pub struct Feed {
    pub client: Client,
    pub name: String,
    cursor: String,
}

impl Client {
    pub fn feed(&self, name: impl Into<String>) -> Feed {
        Feed { client: self.clone(), name: name.into(), cursor: String::new() }
    }
}

impl Feed {
    /// Gives the next events or a gap, or after `wait` neither.
    pub async fn poll(&mut self, wait: Duration) -> Result<v1::ReadFeedResponse> {
        let (name, cursor) = (self.name.clone(), self.cursor.clone());
        let request =
            v1::ReadFeedRequest { name, cursor, wait: Some(proto::time::from_duration(wait)) };
        let read = self.client.longer_by(wait).call(request).await?;
        self.cursor.clone_from(&read.cursor);
        Ok(read)
    }

    /// Waits for the next events. The inner error is a gap in their place.
    pub async fn next(&mut self) -> Result<Result<Vec<v1::FeedEvent>, v1::FeedGap>> {
        loop {
            match self.poll(POLL).await? {
                v1::ReadFeedResponse { gap: Some(gap), .. } => return Ok(Err(gap)),
                read if read.events.is_empty() => {}
                read => return Ok(Ok(read.events)),
            }
        }
    }

    /// Says that all which has been read is dealt with.
    pub async fn ack(&self) -> Result<()> {
        let (name, cursor) = (self.name.clone(), self.cursor.clone());
        self.client.call(v1::AckFeedRequest { name, cursor }).await.map(drop)
    }
}
