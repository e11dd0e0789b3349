//! Follows page tokens.

use anyhow::Result;
use proto::v1;
use tonic::{Response, Streaming};

pub trait Page {
    fn next_token(&self) -> &str;
}

macro_rules! pages {
    ($($response:ident),*) => {$(
        impl Page for v1::$response {
            fn next_token(&self) -> &str {
                &self.next_page_token
            }
        }
    )*};
}

pages!(FindKeysResponse, FindTombsResponse, FetchClocksRangeResponse, FetchClocksNvalResponse);
pages!(ListEventsResponse, ListHoldsResponse);
pages!(
    ListBackupsResponse,
    ListBucketsResponse,
    ListJobsResponse,
    ListSweepsResponse,
    ListTypesResponse,
    QueryResponse
);

/// `fetch` asks for the page of a token.
pub struct Pages<F> {
    fetch: F,
    token: Option<String>,
}

impl<P: Page, F: AsyncFnMut(String) -> tonic::Result<Response<P>>> Pages<F> {
    pub fn new(fetch: F) -> Self {
        Self { fetch, token: Some(String::new()) }
    }

    pub async fn next(&mut self) -> Result<Option<P>> {
        let Some(token) = self.token.take() else { return Ok(None) };
        let page = (self.fetch)(token).await?.into_inner();
        self.token = Some(page.next_token().to_owned()).filter(|token| !token.is_empty());
        Ok(Some(page))
    }
}

/// Hands each page of a stream to `take`. A crowded gateway ends a stream that is read slowly, as
/// through a pager, so one that breaks is opened again from its last token. A lasting failure then
/// comes again before any page, and is reported.
pub async fn each_streamed<P: Page>(
    mut open: impl AsyncFnMut(String) -> tonic::Result<Response<Streaming<P>>>,
    mut take: impl AsyncFnMut(P) -> Result<()>,
) -> Result<()> {
    let (mut stream, mut resume_at) = (open(String::new()).await?.into_inner(), None);
    loop {
        match (stream.message().await, resume_at.take()) {
            (Ok(None), _) => return Ok(()),
            (Ok(Some(page)), _) => {
                resume_at = Some(page.next_token().to_owned());
                take(page).await?;
            }
            (Err(_), Some(token)) if token.is_empty() => return Ok(()),
            (Err(_), Some(token)) => stream = open(token).await?.into_inner(),
            (Err(status), None) => return Err(status.into()),
        }
    }
}
