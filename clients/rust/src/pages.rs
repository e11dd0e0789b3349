//! Follows page tokens, through streams that break too.

use futures::{Stream, TryStreamExt, stream};

use crate::call::{Answers, Call};
use crate::client::Client;
use crate::error::Result;
use crate::request::Paged;

/// Each page has the whole timeout.
pub struct Pages<'a, R: Paged> {
    client: &'a Client,
    /// For the next page.
    pub request: R,
    answers: Option<Answers<'a, R::Response>>,
    has_more: bool,
}

impl Client {
    pub fn pages<R: Paged>(&self, request: R) -> Pages<'_, R> {
        Pages { client: self, request, answers: None, has_more: true }
    }
}

impl<'a, R: Paged> Pages<'a, R> {
    pub async fn next(&mut self) -> Result<Option<R::Response>> {
        if !self.has_more {
            return Ok(None);
        }
        let mut call = self.client.new_call();
        let page = match R::IS_STREAMED {
            true => self.next_streamed(call).await?,
            false => call.run(self.request.clone()).await?,
        };
        self.has_more = self.request.go_past(&page);
        Ok(Some(page))
    }

    async fn next_streamed(&mut self, mut call: Call<'a>) -> Result<R::Response> {
        // A crowded gateway ends a stream that is read slowly. A lasting failure comes again below.
        if let Some(answers) = &mut self.answers
            && let Ok(page) = call.receive(answers).await
        {
            return Ok(page);
        }
        loop {
            let first = async {
                call.receive(self.answers.insert(call.open(self.request.clone()).await?)).await
            };
            match first.await {
                Ok(page) => return Ok(page),
                Err(error) => call.recover(error, false).await?,
            }
        }
    }

    /// What `of` takes from each page, one by one.
    pub fn items<T, F>(self, of: F) -> impl Stream<Item = Result<T>> + Unpin + use<'a, R, T, F>
    where
        F: Fn(R::Response) -> Vec<T>,
    {
        let next =
            async |mut pages: Self| Result::<_>::Ok(pages.next().await?.map(|page| (page, pages)));
        let pages = stream::try_unfold(self, next);
        Box::pin(pages.map_ok(move |page| stream::iter(of(page).into_iter().map(Ok))).try_flatten())
    }
}
