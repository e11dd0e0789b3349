//! Sends one batch of rows, repeating those that the cluster could not take for the moment.

use std::time::Duration;

use anyhow::Result;
use kv_core::{Error, Reason};
use proto::time::stamp;
use proto::v1::{self, PutOutcome, batch_get_result, batch_put_result};
use tonic::Code;

use super::batch::Batch;
use super::destination::Item;
use crate::client::Client;

const ATTEMPTS: u32 = 6;

fn is_passing(reason: Reason) -> bool {
    matches!(proto::code(reason), Code::Unavailable | Code::DeadlineExceeded)
        || matches!(reason, Reason::Overloaded | Reason::Conflict)
}

/// Whether a key holds exactly what an undated row would write, but for its date.
fn holds(found: &v1::GetResponse, item: &Item) -> bool {
    let ([only], put) = (found.siblings.as_slice(), &item.put) else { return false };
    let includes = |all: &[v1::IndexEntry], some: &[v1::IndexEntry]| {
        some.iter().all(|entry| all.contains(entry))
    };
    let time = |time| stamp("a time", time).ok().flatten();
    (&only.value, &only.content_type, &only.metadata)
        == (&put.value, &put.content_type, &put.metadata)
        && includes(&only.indexes, &put.indexes)
        && includes(&put.indexes, &only.indexes)
        && time(only.last_modified).and_then(|date| item.deadline(date)) == time(only.expires_at)
}

/// An undated row replaces what its key holds, also when it has expired itself.
async fn delete_replaced(client: &Client, put: &v1::PutRequest) -> Result<(), tonic::Status> {
    if put.context.is_empty() {
        return Ok(());
    }
    let v1::PutRequest { bucket_type, bucket, key, context, .. } = put.clone();
    let request = v1::DeleteRequest { bucket_type, bucket, key, context, ..Default::default() };
    client.key_value().delete(request).await.map(drop)
}

impl Batch {
    pub async fn send(mut self, client: &Client) -> Result<Self> {
        let mut attempt = 0;
        while !self.items.is_empty() {
            let Err(status) = self.attempt(client).await else { continue };
            attempt += 1;
            if attempt == ATTEMPTS || !is_passing(proto::from_status(&status).reason) {
                return Err(status.into());
            }
            tokio::time::sleep(Duration::from_millis(100) * 2u32.pow(attempt)).await;
        }
        self.bad_rows.sort();
        Ok(self)
    }

    async fn attempt(&mut self, client: &Client) -> Result<(), tonic::Status> {
        self.compare(client).await?;
        let requests = self.items.iter().map(|item| item.put.clone()).collect();
        let results = client
            .key_value()
            .batch_put(v1::BatchPutRequest { requests })
            .await?
            .into_inner()
            .results;
        let mut outcome = Ok(());
        for (item, result) in std::mem::take(&mut self.items).into_iter().zip(results) {
            match result.result {
                Some(batch_put_result::Result::Response(response)) => match response.outcome() {
                    PutOutcome::Expired => match delete_replaced(client, &item.put).await {
                        Ok(()) => self.totals.expired += 1,
                        Err(status) => {
                            outcome = outcome.and(self.failed(item, proto::from_status(&status)))
                        }
                    },
                    PutOutcome::Purged => self.totals.purged += 1,
                    PutOutcome::NewerExists => self.totals.present += 1,
                    _ => {
                        self.totals.stored += 1;
                        // A Put gets no new context while the key has a value that it has not seen.
                        self.totals.siblings += u64::from(response.context == item.put.context);
                    }
                },
                Some(batch_put_result::Result::Error(error)) => {
                    outcome = outcome.and(self.failed(item, error.into()))
                }
                None => {
                    outcome = outcome
                        .and(self.failed(item, Reason::Internal.because("a result is missing")))
                }
            }
        }
        outcome
    }

    /// Drops the undated rows that are there already, and gives the others the context to replace.
    async fn compare(&mut self, client: &Client) -> Result<(), tonic::Status> {
        let is_undated = |item: &Item| item.lifetime.last_modified.is_none();
        let get = |Item { put, .. }: &Item| v1::GetRequest {
            bucket_type: put.bucket_type.clone(),
            bucket: put.bucket.clone(),
            key: put.key.clone(),
            ..Default::default()
        };
        let requests: Vec<_> = self.items.iter().filter(|item| is_undated(item)).map(get).collect();
        if requests.is_empty() {
            return Ok(());
        }
        let results = client
            .key_value()
            .batch_get(v1::BatchGetRequest { requests })
            .await?
            .into_inner()
            .results;
        let undated: Vec<_> = self.items.extract_if(.., |item| is_undated(item)).collect();
        let mut outcome = Ok(());
        for (mut item, result) in undated.into_iter().zip(results) {
            let found = match result.result {
                Some(batch_get_result::Result::Response(found)) => Ok(found),
                // Also when the old values are too large for one batch.
                _ => client.key_value().get(get(&item)).await.map(tonic::Response::into_inner),
            };
            match found {
                Ok(found) if holds(&found, &item) => self.totals.present += 1,
                Ok(found) => {
                    item.put.context = found.context;
                    self.items.push(item);
                }
                Err(status) => {
                    outcome = outcome.and(self.failed(item, proto::from_status(&status)))
                }
            }
        }
        outcome
    }

    /// A row that is at fault is reported; any other stays in the batch, and the attempt fails.
    fn failed(&mut self, item: Item, error: Error) -> Result<(), tonic::Status> {
        if proto::code(error.reason) == Code::InvalidArgument
            || [Reason::ObjectTooLarge, Reason::Held].contains(&error.reason)
        {
            self.bad_rows.push((item.line, error.message));
            return Ok(());
        }
        self.items.push(item);
        Err(proto::to_status(error))
    }
}
