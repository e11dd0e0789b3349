//! Sends one batch of rows, repeating those that the cluster could not take for the moment.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::Result;
use kv_core::{Error, Reason, limits};
use prost::Message;
use proto::v1::{self, PutOutcome, batch_get_result, batch_put_result};
use serde::Serialize;

use crate::client::Client;

const BATCH_ROWS: usize = 500;
const BATCH_BYTES: usize = 2 * limits::MIB;
const ATTEMPTS: u32 = 6;

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Totals {
    pub stored: u64,
    /// There already, or replaced by something later.
    pub present: u64,
    pub expired: u64,
    pub bad: u64,
    /// Of those stored, the ones whose key has another value too.
    pub siblings: u64,
}

impl Totals {
    pub fn add(&mut self, other: Self) {
        self.stored += other.stored;
        self.present += other.present;
        self.expired += other.expired;
        self.siblings += other.siblings;
    }
}

type Put = (u64, v1::PutRequest);

#[derive(Default)]
pub struct Batch {
    puts: Vec<Put>,
    bytes: usize,
    pub bad_rows: Vec<(u64, String)>,
    pub totals: Totals,
    pub last_line: u64,
    pub has_undated_rows: bool,
}

fn is_passing(reason: Reason) -> bool {
    proto::code(reason) == tonic::Code::Unavailable || reason == Reason::Overloaded
}

/// Whether a key holds exactly what a row would write.
fn holds(found: &v1::GetResponse, put: &v1::PutRequest) -> bool {
    let [only] = found.siblings.as_slice() else { return false };
    let includes = |all: &[v1::IndexEntry], some: &[v1::IndexEntry]| {
        some.iter().all(|entry| all.contains(entry))
    };
    only.value == put.value
        && includes(&only.indexes, &put.indexes)
        && includes(&put.indexes, &only.indexes)
}

impl Batch {
    pub fn push(&mut self, line: u64, row: Result<v1::PutRequest, String>) {
        self.last_line = line;
        match row {
            Ok(put) if put.encoded_len() > limits::BATCH_BYTES - BATCH_BYTES => {
                self.bad_rows.push((line, "it is over the limit of 16 MiB".to_owned()));
            }
            Ok(put) => {
                self.bytes += put.encoded_len();
                self.has_undated_rows |= put.last_modified.is_none();
                self.puts.push((line, put));
            }
            Err(problem) => self.bad_rows.push((line, problem)),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.last_line == 0
    }

    pub fn is_full(&self) -> bool {
        self.puts.len() + self.bad_rows.len() >= BATCH_ROWS || self.bytes >= BATCH_BYTES
    }

    pub async fn send(mut self, client: &Client) -> Result<Self> {
        let is_dated = !self.has_undated_rows;
        if !is_dated {
            let last: HashMap<_, _> =
                self.puts.iter().map(|(line, put)| (put.key.clone(), *line)).collect();
            self.totals.present += (self.puts.len() - last.len()) as u64;
            self.puts.retain(|(line, put)| last.get(&put.key) == Some(line));
        }
        let mut attempt = 0;
        while !self.puts.is_empty() {
            let Err(status) = self.attempt(client, is_dated).await else { continue };
            attempt += 1;
            if attempt == ATTEMPTS || !is_passing(proto::from_status(&status).reason) {
                return Err(status.into());
            }
            tokio::time::sleep(Duration::from_millis(100) * 2u32.pow(attempt)).await;
        }
        self.bad_rows.sort();
        Ok(self)
    }

    async fn attempt(&mut self, client: &Client, is_dated: bool) -> Result<(), tonic::Status> {
        if !is_dated {
            self.compare(client).await?;
        }
        let requests = self.puts.iter().map(|(_, put)| put.clone()).collect();
        let results = client
            .key_value()
            .batch_put(v1::BatchPutRequest { requests })
            .await?
            .into_inner()
            .results;
        let mut outcome = Ok(());
        for (put, result) in std::mem::take(&mut self.puts).into_iter().zip(results) {
            match result.result {
                Some(batch_put_result::Result::Response(response)) => match response.outcome() {
                    PutOutcome::Expired => self.totals.expired += 1,
                    PutOutcome::NewerExists => self.totals.present += 1,
                    _ => {
                        self.totals.stored += 1;
                        // A Put gets no new context while the key has a value that it has not seen.
                        self.totals.siblings += u64::from(response.context == put.1.context);
                    }
                },
                Some(batch_put_result::Result::Error(error)) => {
                    outcome = outcome.and(self.failed(put, error.into()))
                }
                None => {
                    outcome = outcome
                        .and(self.failed(put, Reason::Internal.because("a result is missing")))
                }
            }
        }
        outcome
    }

    /// Drops the rows that are there already, and gives the others the context to replace.
    async fn compare(&mut self, client: &Client) -> Result<(), tonic::Status> {
        let get = |(_, put): &Put| v1::GetRequest {
            bucket_type: put.bucket_type.clone(),
            bucket: put.bucket.clone(),
            key: put.key.clone(),
            ..Default::default()
        };
        let requests = self.puts.iter().map(get).collect();
        let results = client
            .key_value()
            .batch_get(v1::BatchGetRequest { requests })
            .await?
            .into_inner()
            .results;
        let mut outcome = Ok(());
        for (mut put, result) in std::mem::take(&mut self.puts).into_iter().zip(results) {
            let found = match result.result {
                Some(batch_get_result::Result::Response(found)) => Ok(found),
                // Also when the old values are too large for one batch.
                _ => client.key_value().get(get(&put)).await.map(tonic::Response::into_inner),
            };
            match found {
                Ok(found) if holds(&found, &put.1) => self.totals.present += 1,
                Ok(found) => {
                    put.1.context = found.context;
                    self.puts.push(put);
                }
                Err(status) => outcome = outcome.and(self.failed(put, proto::from_status(&status))),
            }
        }
        outcome
    }

    /// A row that is at fault is reported; any other stays in the batch, and the attempt fails.
    fn failed(&mut self, put: Put, error: Error) -> Result<(), tonic::Status> {
        if proto::code(error.reason) == tonic::Code::InvalidArgument
            || error.reason == Reason::ObjectTooLarge
        {
            self.bad_rows.push((put.0, error.message));
            return Ok(());
        }
        self.puts.push(put);
        Err(proto::to_status(error))
    }
}
