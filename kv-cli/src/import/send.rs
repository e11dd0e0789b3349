//! Sends one batch of rows.

use anyhow::Result;
use ebb_client::Client;
use kv_core::Reason;
use proto::time::stamp;
use proto::v1::{self, PutOutcome};
use tonic::Code;

use super::batch::Batch;
use super::destination::Item;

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
async fn delete_replaced(client: &Client, put: &v1::PutRequest) -> ebb_client::Result<()> {
    if put.context.is_empty() {
        return Ok(());
    }
    let v1::PutRequest { bucket_type, bucket, key, context, .. } = put.clone();
    let request = v1::DeleteRequest { bucket_type, bucket, key, context, ..Default::default() };
    client.call(request).await.map(drop)
}

impl Batch {
    pub async fn send(mut self, client: &Client) -> Result<Self> {
        self.compare(client).await?;
        let requests = Vec::from_iter(self.items.iter().map(|item| item.put.clone()));
        let results = client.batch(&requests).await?;
        for (item, result) in std::mem::take(&mut self.items).into_iter().zip(results) {
            match result.map(|response| (response.outcome(), response.context)) {
                Ok((PutOutcome::Expired, _)) => match delete_replaced(client, &item.put).await {
                    Ok(()) => self.totals.expired += 1,
                    Err(error) => self.failed(&item, error)?,
                },
                Ok((PutOutcome::Purged, _)) => self.totals.purged += 1,
                Ok((PutOutcome::NewerExists, _)) => self.totals.present += 1,
                Ok((_, context)) => {
                    self.totals.stored += 1;
                    // A Put gets no new context while the key has a value that it has not seen.
                    self.totals.siblings += u64::from(context == item.put.context);
                }
                Err(error) => self.failed(&item, error)?,
            }
        }
        self.bad_rows.sort();
        Ok(self)
    }

    /// Drops the undated rows that are there already, and gives the others the context to replace.
    async fn compare(&mut self, client: &Client) -> Result<()> {
        let is_undated = |item: &mut Item| item.lifetime.last_modified.is_none();
        let get = |Item { put, .. }: &Item| v1::GetRequest {
            bucket_type: put.bucket_type.clone(),
            bucket: put.bucket.clone(),
            key: put.key.clone(),
            ..Default::default()
        };
        let undated: Vec<_> = self.items.extract_if(.., is_undated).collect();
        let results = client.batch(&Vec::from_iter(undated.iter().map(get))).await?;
        for (mut item, found) in undated.into_iter().zip(results) {
            match found {
                Ok(found) if holds(&found, &item) => self.totals.present += 1,
                Ok(found) => {
                    item.put.context = found.context;
                    self.items.push(item);
                }
                Err(error) => self.failed(&item, error)?,
            }
        }
        Ok(())
    }

    /// A row that is at fault is reported; any other failure stops the import.
    fn failed(&mut self, item: &Item, error: ebb_client::Error) -> Result<()> {
        let is_of_the_row = error.code() == Code::InvalidArgument
            || [Reason::ObjectTooLarge, Reason::Held].contains(&error.reason);
        if !is_of_the_row {
            return Err(error.into());
        }
        self.bad_rows.push((item.line, error.message));
        Ok(())
    }
}
