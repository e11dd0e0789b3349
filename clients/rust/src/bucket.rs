//! The operations on one bucket.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::{Stream, TryStreamExt};
use kv_core::Reason;
use kv_core::records::address::DEFAULT_TYPE;
use proto::v1;

use crate::call::Call;
use crate::client::Client;
use crate::error::{Error, Result};
use crate::job::Job;
use crate::marks::{self, Marks, Writer};
use crate::value::{Object, Term, Value};

type Resolve = Arc<dyn Fn(Vec<Value>) -> Value + Send + Sync>;

const ROUNDS: usize = 8;

/// The conditional writes of one call that may have applied.
struct Tries {
    writer: Writer,
    /// For when that cannot be found out.
    lost: Error,
    /// What each would have written, by its mark.
    results: BTreeMap<String, Value>,
    /// What the first was made on.
    before: Marks,
}

fn check_stored(response: v1::PutResponse) -> Result<()> {
    let passed =
        || Error::own(Reason::InvalidArgument, "expires_at has passed; nothing was written");
    (response.outcome() == v1::PutOutcome::Stored).then_some(()).ok_or_else(passed)
}

#[derive(Clone)]
pub struct Bucket {
    client: Client,
    bucket_type: String,
    name: String,
    resolve: Option<Resolve>,
}

impl Client {
    /// `TYPE/BUCKET`, or a bucket of the default type.
    pub fn bucket(&self, name: &str) -> Bucket {
        let (bucket_type, name) = name.split_once('/').unwrap_or((DEFAULT_TYPE, name));
        Bucket {
            client: self.clone(),
            bucket_type: bucket_type.into(),
            name: name.into(),
            resolve: None,
        }
    }
}

impl Bucket {
    /// Merges siblings, which come oldest first. Without this, the latest counts.
    pub fn resolving(self, resolve: impl Fn(Vec<Value>) -> Value + Send + Sync + 'static) -> Self {
        Self { resolve: Some(Arc::new(resolve)), ..self }
    }

    pub async fn get(&self, key: &str) -> Result<Option<Object>> {
        self.object(key, self.client.call(self.get_request(key)).await?)
    }

    /// Also restarts the TTL.
    pub async fn get_and_touch(&self, key: &str) -> Result<Option<Object>> {
        let request = v1::GetRequest { touch: true, ..self.get_request(key) };
        self.object(key, self.client.call(request).await?)
    }

    pub async fn put(&self, key: &str, value: Value) -> Result<()> {
        self.client.call(self.put_request(key, value)).await.and_then(check_stored)
    }

    /// Fails with `KeyExists` if the key has a value.
    pub async fn put_if_absent(&self, key: &str, value: Value) -> Result<()> {
        let request = v1::PutRequest { if_none_match: true, ..self.put_request(key, value) };
        self.put_once(request, Marks::fresh()).await
    }

    /// Fails with `Modified` if the key was written or deleted since it was read.
    pub async fn replace(&self, found: &Object, value: Value) -> Result<()> {
        self.put_once(self.replacement(found, value), self.marks(found)).await
    }

    async fn put_once(&self, mut request: v1::PutRequest, before: Marks) -> Result<()> {
        let (mut call, writer, key) = (self.client.new_call(), Writer::new(), request.key.clone());
        let mark = writer.new_mark();
        request.metadata.insert(marks::KEY.to_owned(), before.and_also(&mark));
        match call.run(request).await {
            Err(error)
                if error.may_have_applied
                    && matches!(error.reason, Reason::KeyExists | Reason::Modified) =>
            {
                let refuse =
                    |_: &mut Value| Err(Error { may_have_applied: false, ..error.clone() });
                let tries = Tries {
                    writer,
                    lost: error.clone(),
                    results: [(mark, Value::default())].into(),
                    before,
                };
                self.change(call, &key, refuse, tries).await?.map(drop).ok_or(error)
            }
            result => result.and_then(check_stored),
        }
    }

    /// Has `edit` change a key's value, and gives the result; `None` if the key has no value.
    /// `edit` may be called several times, and one result is kept.
    pub async fn update(
        &self,
        key: &str,
        mut edit: impl FnMut(&mut Value),
    ) -> Result<Option<Value>> {
        let edit = |value: &mut Value| {
            edit(value);
            Ok(())
        };
        let lost = Error::own(Reason::NoAnswer, "a try got no answer, and may have applied");
        let tries = Tries {
            writer: Writer::new(),
            lost,
            results: BTreeMap::new(),
            before: Marks::default(),
        };
        self.change(self.client.new_call(), key, edit, tries).await
    }

    async fn change(
        &self,
        mut call: Call<'_>,
        key: &str,
        mut edit: impl FnMut(&mut Value) -> Result<()>,
        mut tries: Tries,
    ) -> Result<Option<Value>> {
        let quorum = || Some("quorum".to_owned());
        let read = v1::GetRequest { r: quorum(), pr: quorum(), ..self.get_request(key) };
        while let Some(found) = self.object(key, call.run(read.clone()).await?)? {
            let (mut value, marks) = (found.value.clone(), self.marks(&found));
            if !call.may_have_applied {
                (tries.results, tries.before) = (BTreeMap::new(), marks.clone());
            }
            let mark = match marks.all.iter().find(|mark| tries.results.contains_key(*mark)) {
                // It may be on one replica only, so it is written again as it is.
                Some(mark) => mark.clone(),
                None if marks.may_have_lost_one_after(&tries.before) => {
                    return Err(call.failure(tries.lost));
                }
                None => {
                    edit(&mut value)?;
                    let mark = tries.writer.new_mark();
                    tries.results.insert(mark.clone(), value.clone());
                    mark
                }
            };
            let mut request = self.replacement(&found, value);
            request.metadata.insert(marks::KEY.to_owned(), marks.and_also(&mark));
            match call.run(request).await {
                Err(error) if error.reason == Reason::Modified => call.pause(error, false).await?,
                result => {
                    return result.and_then(check_stored).map(|()| tries.results.remove(&mark));
                }
            }
        }
        Ok(None)
    }

    /// Restarts a key's TTL, and says whether it has a value.
    pub async fn touch(&self, key: &str) -> Result<bool> {
        let v1::GetRequest { bucket_type, bucket, key, .. } = self.get_request(key);
        Ok(self.client.call(v1::TouchRequest { bucket_type, bucket, key }).await?.found)
    }

    pub async fn delete(&self, key: &str) -> Result<()> {
        self.client.call(self.delete_request(key)).await.map(drop)
    }

    /// In the order of the keys.
    pub async fn get_many(&self, keys: &[impl AsRef<str>]) -> Result<Vec<Option<Object>>> {
        let requests = Vec::from_iter(keys.iter().map(|key| self.get_request(key.as_ref())));
        let results = requests.iter().zip(self.client.batch(&requests).await?);
        results.map(|(request, result)| self.object(&request.key, result?)).collect()
    }

    /// Tries all, and gives the first error. [`Client::batch`] gives each.
    pub async fn put_many(&self, values: BTreeMap<String, Value>) -> Result<()> {
        let requests = values.into_iter().map(|(key, value)| self.put_request(&key, value));
        let results = self.client.batch(&Vec::from_iter(requests)).await?;
        results.into_iter().try_for_each(|result| result.and_then(check_stored))
    }

    /// Likewise.
    pub async fn delete_many(&self, keys: &[impl AsRef<str>]) -> Result<()> {
        let requests = Vec::from_iter(keys.iter().map(|key| self.delete_request(key.as_ref())));
        self.client.batch(&requests).await?.into_iter().try_for_each(|result| result.map(drop))
    }

    /// Deletes the keys that have an index entry, and gives their number.
    pub async fn delete_where(&self, index: &str, equals: Term) -> Result<usize> {
        let mut deleted = BTreeSet::new();
        // A value that is being moved to another key is found there by the next round.
        for _ in 0..ROUNDS {
            let mut keys: Vec<_> =
                self.query(index, equals.clone()..=equals.clone()).try_collect().await?;
            keys.retain(|key| deleted.insert(key.clone()));
            if keys.is_empty() {
                break;
            }
            self.delete_many(&keys).await?;
        }
        Ok(deleted.len())
    }

    /// The keys that have a term in a range, ordered by term.
    pub fn query(
        &self,
        index: &str,
        terms: std::ops::RangeInclusive<Term>,
    ) -> impl Stream<Item = Result<String>> + Unpin + use<'_> {
        let (from, to) = terms.into_inner();
        let request = v1::QueryRequest {
            bucket_type: self.bucket_type.clone(),
            bucket: self.name.clone(),
            index: index.to_owned(),
            from: Some(from.into()),
            to: Some(to.into()),
            ..Default::default()
        };
        self.client.pages(request).items(|page| page.matches.into_iter().map(|it| it.key).collect())
    }

    /// The live keys that match, in no order. The filter needs no type and no bucket.
    pub fn find_keys(
        &self,
        filter: v1::Filter,
    ) -> impl Stream<Item = Result<v1::KeyInfo>> + Unpin + use<'_> {
        let request = v1::FindKeysRequest { filter: self.filter(filter), ..Default::default() };
        self.client.pages(request).items(|page| page.keys)
    }

    pub fn find_tombs(
        &self,
        filter: v1::Filter,
    ) -> impl Stream<Item = Result<v1::KeyInfo>> + Unpin + use<'_> {
        let request = v1::FindTombsRequest { filter: self.filter(filter), ..Default::default() };
        self.client.pages(request).items(|page| page.keys)
    }

    pub async fn stats(&self, filter: v1::Filter) -> Result<v1::ObjectStatsResponse> {
        self.client.call(v1::ObjectStatsRequest { filter: self.filter(filter) }).await
    }

    /// Starts a job that erases what the request's filter matches in this bucket.
    pub async fn erase(&self, mut request: v1::EraseKeysRequest) -> Result<Job> {
        let filter = request.filter.take().filter(|filter| *filter != v1::Filter::default());
        let none = || {
            Error::own(Reason::InvalidArgument, "give a filter; DropBucket removes a whole bucket")
        };
        request.filter = self.filter(filter.ok_or_else(none)?);
        request.set_change_method(v1::ChangeMethod::Job);
        Ok(self.client.job(self.client.call(request).await?.job_id))
    }

    /// The siblings that the key's value is made of.
    fn current<'a>(&self, response: &'a v1::GetResponse) -> &'a [v1::Sibling] {
        let older = response.siblings.len().saturating_sub(1);
        &response.siblings[if self.resolve.is_some() { 0 } else { older }..]
    }

    fn marks(&self, found: &Object) -> Marks {
        Marks::of(self.current(&found.response))
    }

    fn object(&self, key: &str, response: v1::GetResponse) -> Result<Option<Object>> {
        let mut values =
            self.current(&response).iter().map(Value::of).collect::<Result<Vec<_>>>()?;
        let value = match &self.resolve {
            Some(resolve) if values.len() > 1 => Some(resolve(values)),
            _ => values.pop(),
        };
        Ok(value.map(|value| Object { key: key.to_owned(), value, response }))
    }

    fn filter(&self, filter: v1::Filter) -> Option<v1::Filter> {
        Some(v1::Filter {
            bucket_type: self.bucket_type.clone(),
            bucket: self.name.clone(),
            ..filter
        })
    }

    fn get_request(&self, key: &str) -> v1::GetRequest {
        let (bucket_type, bucket) = (self.bucket_type.clone(), self.name.clone());
        v1::GetRequest { bucket_type, bucket, key: key.to_owned(), ..Default::default() }
    }

    fn put_request(&self, key: &str, value: Value) -> v1::PutRequest {
        let v1::GetRequest { bucket_type, bucket, key, .. } = self.get_request(key);
        v1::PutRequest { bucket_type, bucket, key, ..value.into_request() }
    }

    fn replacement(&self, found: &Object, value: Value) -> v1::PutRequest {
        let context = found.response.context.clone();
        v1::PutRequest { context, if_not_modified: true, ..self.put_request(&found.key, value) }
    }

    fn delete_request(&self, key: &str) -> v1::DeleteRequest {
        let v1::GetRequest { bucket_type, bucket, key, .. } = self.get_request(key);
        v1::DeleteRequest { bucket_type, bucket, key, ..Default::default() }
    }
}
