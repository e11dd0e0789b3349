//! Any number of requests, in batches that the cluster takes.

use kv_core::Reason;
use kv_core::base::limits::{BATCH_REQUESTS, MIB, Room};
use proto::v1;

use crate::client::Client;
use crate::error::{Error, Result};
use crate::request::Request;

const BATCH_BYTES: usize = 8 * MIB;

/// A Get, a Put or a Delete.
pub trait Batched: Request {
    type Batch: Request;

    fn batch(requests: Vec<Self>) -> Self::Batch;
    fn results(response: <Self::Batch as Request>::Response) -> Vec<Result<Self::Response>>;
}

fn missing() -> Error {
    Error::own(Reason::Internal, "a result is missing from the batch")
}

macro_rules! batched {
    ($request:ident, $batch:ident, $result:ident) => {
        impl Batched for v1::$request {
            type Batch = v1::$batch;

            fn batch(requests: Vec<Self>) -> Self::Batch {
                v1::$batch { requests }
            }

            fn results(response: <v1::$batch as Request>::Response) -> Vec<Result<Self::Response>> {
                let result = |result| match result {
                    Some(v1::$result::Result::Response(response)) => Ok(response),
                    Some(v1::$result::Result::Error(error)) => {
                        Err(kv_core::Error::from(error).into())
                    }
                    None => Err(missing()),
                };
                response.results.into_iter().map(|it| result(it.result)).collect()
            }
        }
    };
}

batched!(GetRequest, BatchGetRequest, batch_get_result);
batched!(PutRequest, BatchPutRequest, batch_put_result);
batched!(DeleteRequest, BatchDeleteRequest, batch_delete_result);

impl Client {
    /// Gives a result for each request, and fails as a whole where the cluster is away. The requests
    /// take effect in no order. Each batch has the whole timeout.
    pub async fn batch<R: Batched>(&self, requests: &[R]) -> Result<Vec<Result<R::Response>>> {
        let mut results = Vec::with_capacity(requests.len());
        while let rest @ [_, ..] = &requests[results.len()..] {
            let mut room = Room::new(BATCH_REQUESTS, BATCH_BYTES);
            let fits = |request: &&R| {
                let had_room = !room.is_full();
                room.take(request.encoded_len());
                had_room
            };
            let has_written = !R::IS_HARMLESS && !results.is_empty();
            let partly = |error: Error| Error {
                may_have_applied: error.may_have_applied || has_written,
                ..error
            };
            results.extend(
                self.one_batch(&rest[..rest.iter().take_while(fits).count()])
                    .await
                    .map_err(partly)?,
            );
        }
        Ok(results)
    }

    async fn one_batch<R: Batched>(&self, requests: &[R]) -> Result<Vec<Result<R::Response>>> {
        let mut results = Vec::from_iter(requests.iter().map(|_| None));
        let (mut call, mut left) = (self.new_call(), Vec::from_iter(0..requests.len()));
        while !left.is_empty() {
            let batch = R::batch(left.iter().map(|&at| requests[at].clone()).collect());
            let answers = R::results(call.run(batch).await?);
            let (mut cause, mut is_unsure) = (None, false);
            for (at, answer) in std::mem::take(&mut left).into_iter().zip(answers) {
                results[at] = match answer {
                    Err(error) if error.is_passing() => {
                        is_unsure |= error.is_unsure() && !R::IS_HARMLESS;
                        cause.get_or_insert(error);
                        left.push(at);
                        continue;
                    }
                    // The values are too large for one reply.
                    Err(error) if R::IS_HARMLESS && error.reason == Reason::ObjectTooLarge => {
                        Some(self.call(requests[at].clone()).await)
                    }
                    answer => Some(answer.map_err(|error| call.failure(error))),
                };
            }
            call.may_have_applied |= is_unsure;
            if let Some(cause) = cause {
                call.recover(cause, is_unsure).await?;
            }
        }
        Ok(results.into_iter().map(|result| result.unwrap_or_else(|| Err(missing()))).collect())
    }
}
