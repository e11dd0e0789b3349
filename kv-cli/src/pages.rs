//! Follows page tokens.

use anyhow::Result;
use proto::v1;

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

pages!(ListBucketsResponse, ListJobsResponse, ListSweepsResponse, ListTypesResponse, QueryResponse);

/// `fetch` asks for the page of a token.
pub struct Pages<F> {
    fetch: F,
    token: Option<String>,
}

impl<P: Page, F: AsyncFnMut(String) -> tonic::Result<tonic::Response<P>>> Pages<F> {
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
