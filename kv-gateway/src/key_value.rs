//! The KeyValue service: admission, deadlines and batches around the single operations.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures::future::join_all;
use futures::{StreamExt, stream};
use kv_core::base::limits;
use kv_core::{Reason, Result};
use prost::Message;
use proto::v1::{self, key_value_server};
use tokio::time::Instant;
use tonic::Request;

use crate::replicate::MAY_HAVE_APPLIED;
use crate::{Gateway, Reply};

const REQUEST_LIMIT: Duration = Duration::from_secs(10);
const QUERY_LIMIT: Duration = Duration::from_secs(60);
/// A batch's values are fetched this many at a time, so that its byte limit bounds its memory.
const GETS_AT_ONCE: usize = 125;

impl Gateway {
    /// Runs a call of `requests` requests, unless too many are in progress.
    async fn admit<T>(
        &self,
        call: &'static str,
        requests: usize,
        work: impl Future<Output = Result<T>>,
    ) -> Reply<T> {
        let began = Instant::now();
        let result = match self.admission.try_acquire_many(requests as u32) {
            Ok(_admitted) => work.await,
            Err(_) => Err(crate::rooms::overloaded()),
        };
        let seconds = began.elapsed().as_secs_f64();
        self.node.metrics.latencies.observe(began.elapsed());
        self.node.metrics.request_seconds.get_or_create(&[("call", call)]).observe(seconds);
        proto::respond(result.inspect_err(|error| self.count(error.reason)))
    }

    fn item<T, R>(
        &self,
        result: Result<T>,
        response: fn(T) -> R,
        error: fn(v1::Error) -> R,
    ) -> Option<R> {
        Some(
            result
                .inspect_err(|error| self.count(error.reason))
                .map_or_else(|cause| error(cause.into()), response),
        )
    }

    async fn get_in_time(&self, request: v1::GetRequest) -> Result<v1::GetResponse> {
        within(REQUEST_LIMIT, "try again", self.get_one(request)).await
    }

    /// Reads no further once a value does not fit in the reply, or in the budget.
    async fn get_batch(&self, requests: Vec<v1::GetRequest>) -> Result<v1::BatchGetResponse> {
        use v1::batch_get_result::Result::{Error, Response};
        const OTHERWISE: &str = "read this key in another";
        let (mut found, room) = (vec![None; requests.len()], ReplyRoom::default());
        let get = |(at, request)| async move { (at, self.get_in_time(request).await) };
        let mut gets =
            stream::iter(requests.into_iter().enumerate()).map(get).buffer_unordered(GETS_AT_ONCE);
        let mut of_the_rest = no_room(OTHERWISE);
        while let Some((at, result)) = gets.next().await {
            match result.map(|response| room.take(response, OTHERWISE)) {
                Ok(Err(_full)) => break,
                Err(error) if error.reason == Reason::Overloaded => {
                    of_the_rest = error;
                    break;
                }
                result => found[at] = Some(result.flatten()),
            }
        }
        let item = |found: Option<_>| v1::BatchGetResult {
            result: self.item(found.unwrap_or_else(|| Err(of_the_rest.clone())), Response, Error),
        };
        Ok(v1::BatchGetResponse { results: found.into_iter().map(item).collect() })
    }
}

/// Bounds a batch's reply. Each result is charged as it comes, and dropped if it does not fit.
#[derive(Default)]
struct ReplyRoom(AtomicUsize);

impl ReplyRoom {
    fn take<T: Message>(&self, response: T, otherwise: &str) -> Result<T> {
        let bytes = response.encoded_len();
        let charge = |used: usize| Some(used + bytes).filter(|&used| used <= limits::BATCH_BYTES);
        self.0
            .try_update(Ordering::Relaxed, Ordering::Relaxed, charge)
            .map(|_| response)
            .map_err(|_| no_room(otherwise))
    }
}

fn no_room(otherwise: &str) -> kv_core::Error {
    Reason::ObjectTooLarge.because(format!("the batch's reply passes 32 MiB; {otherwise}"))
}

async fn within<T>(
    limit: Duration,
    outcome: &str,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let late = |_| {
        Reason::DeadlineExceeded
            .because(format!("too few replicas answered within {limit:?}; {outcome}"))
    };
    tokio::time::timeout(limit, work).await.map_err(late)?
}

async fn write<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    within(REQUEST_LIMIT, MAY_HAVE_APPLIED, work).await
}

fn check_batch(batch: &impl Message, requests: usize) -> Result<usize, tonic::Status> {
    limits::at_most("the number of requests in the batch", requests, limits::BATCH_REQUESTS)
        .and(limits::at_most("the batch's size in bytes", batch.encoded_len(), limits::BATCH_BYTES))
        .map(|()| requests)
        .map_err(proto::to_status)
}

#[tonic::async_trait]
impl key_value_server::KeyValue for Gateway {
    async fn get(&self, request: Request<v1::GetRequest>) -> Reply<v1::GetResponse> {
        self.admit("get", 1, self.get_in_time(request.into_inner())).await
    }

    async fn put(&self, request: Request<v1::PutRequest>) -> Reply<v1::PutResponse> {
        self.admit("put", 1, write(self.put_one(request.into_inner()))).await
    }

    async fn touch(&self, request: Request<v1::TouchRequest>) -> Reply<v1::TouchResponse> {
        self.admit("touch", 1, write(self.touch_one(request.into_inner()))).await
    }

    async fn delete(&self, request: Request<v1::DeleteRequest>) -> Reply<v1::DeleteResponse> {
        self.admit("delete", 1, write(self.delete_one(request.into_inner()))).await
    }

    async fn batch_get(
        &self,
        request: Request<v1::BatchGetRequest>,
    ) -> Reply<v1::BatchGetResponse> {
        let batch = request.into_inner();
        self.admit(
            "batch_get",
            check_batch(&batch, batch.requests.len())?,
            self.get_batch(batch.requests),
        )
        .await
    }

    async fn batch_put(
        &self,
        request: Request<v1::BatchPutRequest>,
    ) -> Reply<v1::BatchPutResponse> {
        use v1::batch_put_result::Result::{Error, Response};
        let batch = request.into_inner();
        self.admit("batch_put", check_batch(&batch, batch.requests.len())?, async {
            let room = ReplyRoom::default();
            let put = async |put| {
                room.take(write(self.put_one(put)).await?, "the write has applied, so read the key")
            };
            let results = join_all(batch.requests.into_iter().map(put)).await;
            let item = |result| v1::BatchPutResult { result: self.item(result, Response, Error) };
            Ok(v1::BatchPutResponse { results: results.into_iter().map(item).collect() })
        })
        .await
    }

    async fn batch_delete(
        &self,
        request: Request<v1::BatchDeleteRequest>,
    ) -> Reply<v1::BatchDeleteResponse> {
        use v1::batch_delete_result::Result::{Error, Response};
        let batch = request.into_inner();
        self.admit("batch_delete", check_batch(&batch, batch.requests.len())?, async {
            let results =
                join_all(batch.requests.into_iter().map(|delete| write(self.delete_one(delete))))
                    .await;
            let item =
                |result| v1::BatchDeleteResult { result: self.item(result, Response, Error) };
            Ok(v1::BatchDeleteResponse { results: results.into_iter().map(item).collect() })
        })
        .await
    }

    async fn get_time(&self, _: Request<v1::GetTimeRequest>) -> Reply<v1::GetTimeResponse> {
        proto::respond(self.node.serving().map(|(view, now)| v1::GetTimeResponse {
            now: proto::time::timestamp(now),
            max_clock_offset: Some(proto::time::from_duration(view.topology.max_clock_offset)),
        }))
    }

    async fn query(&self, request: Request<v1::QueryRequest>) -> Reply<v1::QueryResponse> {
        self.admit(
            "query",
            1,
            within(QUERY_LIMIT, "try a narrower range", self.query_page(request.into_inner())),
        )
        .await
    }
}
