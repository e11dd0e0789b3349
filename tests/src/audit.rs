//! Reads the audit trail.

use kv_core::cluster::audit::{Check, Event};
use proto::v1;
use tonic::Status;

use crate::Client;

impl Client {
    /// Every event. It fails unless they form a whole chain.
    pub async fn trail(&self) -> Result<Vec<Event>, Status> {
        let (client, mut events) = (self.0.without_retries(), Vec::new());
        let (mut pages, mut page) =
            (client.pages(v1::ListEventsRequest::default()), Default::default());
        while let Some(mut next) = pages.next().await.map_err(crate::client::status)? {
            events.extend(next.events.drain(..).map(|event| Event::try_from(event).unwrap()));
            page = next;
        }
        let mut check = Check::from(page.trimmed.unwrap().into());
        let checked = events.iter().try_for_each(|event| check.take(event));
        let checked = checked.and_then(|()| check.finish(&page.latest.unwrap().into()));
        checked.map(|()| events).map_err(proto::to_status)
    }
}
