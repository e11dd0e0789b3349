//! Reads the audit trail.

use kv_core::cluster::audit::{Check, Event};
use proto::v1;
use tonic::Status;

use crate::Client;

impl Client {
    /// Every event. It fails unless they form a whole chain.
    pub async fn trail(&self) -> Result<Vec<Event>, Status> {
        let (mut request, mut events) = (v1::ListEventsRequest::default(), Vec::new());
        let page = loop {
            let mut page = self.audit().list_events(request.clone()).await?.into_inner();
            events.extend(page.events.drain(..).map(|event| Event::try_from(event).unwrap()));
            if page.next_page_token.is_empty() {
                break page;
            }
            request.page_token = page.next_page_token;
        };
        let mut check = Check::from(page.trimmed.unwrap().into());
        let checked = events.iter().try_for_each(|event| check.take(event));
        let checked = checked.and_then(|()| check.finish(&page.latest.unwrap().into()));
        checked.map(|()| events).map_err(proto::to_status)
    }
}
