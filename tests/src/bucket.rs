//! The calls about one bucket. Those without `try_` in their name expect to succeed.

use std::ops::Range;

use bytes::Bytes;
use ebb_client::Batched;
use futures::StreamExt;
use proto::v1::{self, ChangeMethod, ReplicaState};
use tonic::Status;

use crate::Client;

const BATCH: usize = 1000;

/// Keys sort as their numbers do.
pub fn key(number: usize) -> String {
    format!("k{number:07}")
}

pub fn text(text: &str) -> Option<v1::Term> {
    Some(v1::Term { kind: Some(v1::term::Kind::Text(text.to_owned())) })
}

pub fn number(number: i64) -> Option<v1::Term> {
    Some(v1::Term { kind: Some(v1::term::Kind::Number(number)) })
}

pub fn entry(name: &str, term: Option<v1::Term>) -> v1::IndexEntry {
    v1::IndexEntry { name: name.to_owned(), term }
}

/// Sorted.
pub fn having(name: &str, equals: Option<v1::Term>) -> v1::IndexFilter {
    v1::IndexFilter { name: name.to_owned(), equals, any_of: Vec::new() }
}

pub fn values(siblings: &[v1::Sibling]) -> Vec<String> {
    let mut values: Vec<_> = siblings
        .iter()
        .map(|sibling| String::from_utf8_lossy(&sibling.value).into_owned())
        .collect();
    values.sort();
    values
}

#[derive(Clone)]
pub struct Bucket {
    pub client: Client,
    pub bucket_type: String,
    pub name: String,
}

impl Bucket {
    pub fn via(&self, client: Client) -> Self {
        Self { client, ..self.clone() }
    }

    pub fn sibling(&self, name: &str) -> Self {
        self.client.bucket(&self.bucket_type, name)
    }

    fn names(&self) -> (String, String) {
        (self.bucket_type.clone(), self.name.clone())
    }

    pub fn put_request(&self, key: &str, value: impl AsRef<[u8]>) -> v1::PutRequest {
        let ((bucket_type, bucket), value) = (self.names(), Bytes::copy_from_slice(value.as_ref()));
        v1::PutRequest { bucket_type, bucket, key: key.to_owned(), value, ..Default::default() }
    }

    pub fn get_request(&self, key: &str) -> v1::GetRequest {
        let (bucket_type, bucket) = self.names();
        v1::GetRequest { bucket_type, bucket, key: key.to_owned(), ..Default::default() }
    }

    pub fn delete_request(&self, key: &str) -> v1::DeleteRequest {
        let (bucket_type, bucket) = self.names();
        v1::DeleteRequest { bucket_type, bucket, key: key.to_owned(), ..Default::default() }
    }

    pub fn query_request(&self, index: &str) -> v1::QueryRequest {
        let (bucket_type, bucket) = self.names();
        v1::QueryRequest { bucket_type, bucket, index: index.to_owned(), ..Default::default() }
    }

    /// With an empty name, it is about the whole type.
    pub fn filter(&self) -> v1::Filter {
        let (bucket_type, bucket) = self.names();
        v1::Filter { all_buckets: bucket.is_empty(), bucket_type, bucket, ..Default::default() }
    }

    pub async fn try_put(
        &self,
        key: &str,
        value: &str,
        edit: impl FnOnce(&mut v1::PutRequest),
    ) -> Result<v1::PutResponse, Status> {
        let mut request = self.put_request(key, value);
        edit(&mut request);
        Ok(self.client.key_value().put(request).await?.into_inner())
    }

    /// Writes with no context, and returns the new one.
    pub async fn put(&self, key: &str, value: &str) -> Bytes {
        self.put_over(key, value, &Bytes::new()).await
    }

    pub async fn put_over(&self, key: &str, value: &str, context: &Bytes) -> Bytes {
        self.try_put(key, value, |put| put.context = context.clone()).await.unwrap().context
    }

    /// Reads, and writes with the context read.
    pub async fn replace(&self, key: &str, value: &str) -> Bytes {
        self.put_over(key, value, &self.get(key).await.context).await
    }

    pub async fn try_get(
        &self,
        key: &str,
        edit: impl FnOnce(&mut v1::GetRequest),
    ) -> Result<v1::GetResponse, Status> {
        let mut request = self.get_request(key);
        edit(&mut request);
        Ok(self.client.key_value().get(request).await?.into_inner())
    }

    pub async fn get(&self, key: &str) -> v1::GetResponse {
        self.try_get(key, |_| {}).await.unwrap()
    }

    pub async fn values(&self, key: &str) -> Vec<String> {
        values(&self.get(key).await.siblings)
    }

    pub async fn try_touch(&self, key: &str) -> Result<v1::TouchResponse, Status> {
        let (bucket_type, bucket) = self.names();
        let request = v1::TouchRequest { bucket_type, bucket, key: key.to_owned() };
        Ok(self.client.key_value().touch(request).await?.into_inner())
    }

    pub async fn touch(&self, key: &str) -> v1::TouchResponse {
        self.try_touch(key).await.unwrap()
    }

    pub async fn delete(&self, key: &str) {
        self.client.key_value().delete(self.delete_request(key)).await.unwrap();
    }

    /// Writes numbered keys, each with its own name as the value.
    pub async fn load(&self, numbers: Range<usize>) {
        self.load_with(numbers, |_, _| {}).await;
    }

    /// Returns the contexts.
    pub async fn load_with(
        &self,
        numbers: Range<usize>,
        edit: impl Fn(usize, &mut v1::PutRequest),
    ) -> Vec<Bytes> {
        let request = |&number: &usize| {
            let mut request = self.put_request(&key(number), key(number));
            edit(number, &mut request);
            request
        };
        let send = async |chunk: &[usize]| self.batch(chunk.iter().map(request)).await;
        let numbers: Vec<_> = numbers.collect();
        let puts = futures::stream::iter(numbers.chunks(BATCH)).map(send).buffered(2).concat();
        puts.await.into_iter().map(|put| put.context).collect()
    }

    pub async fn delete_all(&self, numbers: Range<usize>) {
        self.batch(numbers.map(|number| self.delete_request(&key(number)))).await;
    }

    pub async fn get_all(&self, numbers: Range<usize>) -> Vec<v1::GetResponse> {
        self.batch(numbers.map(|number| self.get_request(&key(number)))).await
    }

    /// Each is to succeed at once.
    async fn batch<R: Batched>(&self, requests: impl Iterator<Item = R>) -> Vec<R::Response> {
        let (client, requests) = (self.client.0.without_retries(), Vec::from_iter(requests));
        client.batch(&requests).await.unwrap().into_iter().map(Result::unwrap).collect()
    }

    /// How many of the numbered keys a read finds.
    pub async fn readable(&self, numbers: Range<usize>) -> usize {
        self.get_all(numbers).await.iter().filter(|got| got.found).count()
    }

    pub async fn inspect(&self, key: &str) -> Vec<v1::Replica> {
        let (bucket_type, bucket) = self.names();
        let request = v1::InspectKeyRequest { bucket_type, bucket, key: key.to_owned() };
        self.client.cluster().inspect_key(request).await.unwrap().into_inner().replicas
    }

    /// What each primary holds. This repairs nothing.
    pub async fn states(&self, key: &str) -> Vec<ReplicaState> {
        self.inspect(key)
            .await
            .iter()
            .filter(|replica| replica.primary)
            .map(v1::Replica::state)
            .collect()
    }

    /// How many of the numbered keys have every primary in this state, with the same siblings.
    pub async fn agreeing(&self, numbers: Range<usize>, state: ReplicaState) -> usize {
        let agrees = async |number| {
            let replicas = self.inspect(&key(number)).await;
            let same = |replica: &v1::Replica| {
                state != ReplicaState::Live || replica.context == replicas[0].context
            };
            replicas
                .iter()
                .all(|replica| replica.primary && replica.state() == state && same(replica))
        };
        futures::stream::iter(numbers)
            .map(agrees)
            .buffered(32)
            .filter(|agrees| std::future::ready(*agrees))
            .count()
            .await
    }

    /// Every page of a query.
    pub async fn query_pages(&self, request: v1::QueryRequest) -> Vec<Vec<v1::Match>> {
        self.client.pages(request).await.into_iter().map(|page| page.matches).collect()
    }

    pub async fn query(
        &self,
        index: &str,
        edit: impl FnOnce(&mut v1::QueryRequest),
    ) -> Vec<String> {
        let mut request = self.query_request(index);
        edit(&mut request);
        self.query_pages(request).await.into_iter().flatten().map(|found| found.key).collect()
    }

    pub async fn keys(&self) -> Vec<String> {
        self.query("$key", |_| {}).await
    }

    pub async fn stats(&self) -> v1::ObjectStatsResponse {
        self.client
            .folds()
            .object_stats(v1::ObjectStatsRequest { filter: Some(self.filter()) })
            .await
            .unwrap()
            .into_inner()
    }

    /// Live objects, expired ones and tombstones.
    pub async fn census(&self) -> [u64; 3] {
        let stats = self.stats().await;
        [stats.total_count, stats.expired_count, stats.tombstone_count]
    }

    pub async fn try_erase(
        &self,
        method: ChangeMethod,
        edit: impl FnOnce(&mut v1::EraseKeysRequest, &mut v1::Filter),
    ) -> Result<v1::EraseKeysResponse, Status> {
        let (mut request, mut filter) = (
            v1::EraseKeysRequest { change_method: method.into(), ..Default::default() },
            self.filter(),
        );
        edit(&mut request, &mut filter);
        Ok(self
            .client
            .folds()
            .erase_keys(v1::EraseKeysRequest { filter: Some(filter), ..request })
            .await?
            .into_inner())
    }

    pub async fn count(&self, edit: impl FnOnce(&mut v1::Filter)) -> v1::EraseKeysResponse {
        self.try_erase(ChangeMethod::Count, |_, filter| edit(filter)).await.unwrap()
    }

    /// Starts a job, and returns its id.
    pub async fn erase(
        &self,
        edit: impl FnOnce(&mut v1::EraseKeysRequest, &mut v1::Filter),
    ) -> String {
        self.try_erase(ChangeMethod::Job, edit).await.unwrap().job_id
    }

    pub async fn reap_with(
        &self,
        method: ChangeMethod,
        edit: impl FnOnce(&mut v1::Filter),
    ) -> v1::ReapTombsResponse {
        let mut filter = self.filter();
        edit(&mut filter);
        let request = v1::ReapTombsRequest {
            filter: Some(filter),
            change_method: method.into(),
            ..Default::default()
        };
        self.client.folds().reap_tombs(request).await.unwrap().into_inner()
    }

    pub async fn reap(&self) -> String {
        self.reap_with(ChangeMethod::Job, |_| {}).await.job_id
    }

    pub async fn find_keys(
        &self,
        edit: impl FnOnce(&mut v1::FindKeysRequest),
    ) -> Vec<v1::FindKeysResponse> {
        let mut request = v1::FindKeysRequest { filter: Some(self.filter()), ..Default::default() };
        edit(&mut request);
        self.client.pages(request).await
    }

    pub async fn find_tombs(&self) -> Vec<v1::KeyInfo> {
        let request = v1::FindTombsRequest { filter: Some(self.filter()), ..Default::default() };
        self.client.pages(request).await.into_iter().flat_map(|page| page.keys).collect()
    }

    /// Updates the bucket or, if its name is empty, the type. Unless edited, it cannot be undone.
    pub async fn try_update(
        &self,
        props: v1::Props,
        edit: impl FnOnce(&mut v1::UpdateTypeRequest),
    ) -> Result<v1::UpdateBucketResponse, Status> {
        let (bucket_type, bucket) = self.names();
        let mut request = v1::UpdateTypeRequest {
            bucket_type,
            props: Some(props),
            no_undo: true,
            ..Default::default()
        };
        edit(&mut request);
        Ok(match bucket.is_empty() {
            true => self.client.buckets().update_type(request).await?.into_inner().into(),
            false => self
                .client
                .buckets()
                .update_bucket(v1::UpdateBucketRequest::joined(request, bucket))
                .await?
                .into_inner(),
        })
    }

    /// Waives both guards.
    pub async fn update(&self, props: v1::Props) -> v1::UpdateBucketResponse {
        let waive = |request: &mut v1::UpdateTypeRequest| {
            (request.allow_short_ttl, request.confirm_expiry) = (true, Some(u64::MAX))
        };
        self.try_update(props, waive).await.unwrap()
    }

    pub async fn props(&self) -> v1::GetBucketResponse {
        let (bucket_type, bucket) = self.names();
        self.client
            .buckets()
            .get_bucket(v1::GetBucketRequest { bucket_type, bucket })
            .await
            .unwrap()
            .into_inner()
    }

    pub async fn drop_with(
        &self,
        edit: impl FnOnce(&mut v1::DropBucketRequest),
    ) -> v1::DropBucketResponse {
        self.try_drop(edit).await.unwrap()
    }

    /// Unless edited, it cannot be undone.
    pub async fn try_drop(
        &self,
        edit: impl FnOnce(&mut v1::DropBucketRequest),
    ) -> Result<v1::DropBucketResponse, Status> {
        let (bucket_type, bucket) = self.names();
        let mut request = v1::DropBucketRequest {
            all_buckets: bucket.is_empty(),
            bucket_type,
            bucket,
            no_undo: true,
            ..Default::default()
        };
        edit(&mut request);
        Ok(self.client.buckets().drop_bucket(request).await?.into_inner())
    }
}

impl Client {
    pub fn bucket(&self, bucket_type: &str, name: &str) -> Bucket {
        Bucket { client: self.clone(), bucket_type: bucket_type.to_owned(), name: name.to_owned() }
    }

    pub async fn try_create(&self, bucket_type: &str, props: v1::Props) -> Result<Bucket, Status> {
        let request = v1::CreateTypeRequest {
            bucket_type: bucket_type.to_owned(),
            props: Some(props),
            allow_short_ttl: true,
        };
        self.buckets().create_type(request).await.map(|_| self.bucket(bucket_type, "b"))
    }

    /// Creates a type, and gives its bucket `b`.
    pub async fn create(&self, bucket_type: &str, props: v1::Props) -> Bucket {
        self.try_create(bucket_type, props).await.unwrap()
    }
}
