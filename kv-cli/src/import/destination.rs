//! Gives each Put its bucket, and checks it as the cluster will.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::Result;
use kv_core::records::content::Content;
use kv_core::replication::write::Lifetime;
use kv_core::{Address, Stamp};
use proto::time::{duration, stamp};
use proto::v1::{self, GetBucketRequest, GetTypeRequest};
use tokio::runtime::Handle;

use crate::client::Client;
use crate::parse::Bucket;

const BUCKETS_REMEMBERED: usize = 10_000;
/// This machine's clock may be wrong, so what is nearer than this is left to the cluster.
const CLOCK_SLACK: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub struct Terms {
    pub ttl: Option<Duration>,
    pub has_sweeper_ttl: bool,
    pub allow_mult: bool,
}

/// A row that is ready to be sent.
pub struct Item {
    pub line: u64,
    pub put: v1::PutRequest,
    pub lifetime: Lifetime,
    pub terms: Terms,
    pub has_expired: bool,
}

pub struct Destination {
    /// Its name is empty if each row names a bucket of the type.
    bucket: Bucket,
    calls: Client,
    runtime: Handle,
    known: HashMap<String, Terms>,
}

impl Item {
    /// Whether it takes the place of its key's other rows, so that their order matters.
    pub fn replaces(&self) -> bool {
        self.lifetime.last_modified.is_none() || !(self.terms.allow_mult || self.has_expired)
    }

    pub fn deadline(&self, now: Stamp) -> Option<Stamp> {
        self.lifetime.deadline(self.terms.ttl, now)
    }
}

impl Destination {
    pub async fn new(client: &Client, bucket: Bucket) -> Result<Self> {
        client.call(GetTypeRequest { bucket_type: bucket.bucket_type.clone() }).await?;
        let known = Default::default();
        Ok(Self { bucket, calls: client.clone(), runtime: Handle::current(), known })
    }

    pub fn now(&self) -> Stamp {
        kv_cluster::system_time()
    }

    fn terms(&mut self, bucket: &str) -> Result<Terms> {
        if let Some(&terms) = self.known.get(bucket) {
            return Ok(terms);
        }
        let request = GetBucketRequest {
            bucket_type: self.bucket.bucket_type.clone(),
            bucket: bucket.to_owned(),
        };
        let props = self.runtime.block_on(self.calls.call(request))?.props.unwrap_or_default();
        let on = |ttl| duration("a TTL", ttl).map(|ttl| ttl.filter(|ttl| !ttl.is_zero()));
        let (sweeper, backend) = (on(props.sweeper_object_ttl)?, on(props.backend_object_ttl)?);
        let terms = Terms {
            ttl: sweeper.or(backend),
            has_sweeper_ttl: sweeper.is_some(),
            allow_mult: props.allow_mult(),
        };
        if self.known.len() == BUCKETS_REMEMBERED {
            self.known.clear();
        }
        self.known.insert(bucket.to_owned(), terms);
        Ok(terms)
    }

    fn address(&self, put: &mut v1::PutRequest) -> Result<(), String> {
        match (self.bucket.name.is_empty(), put.bucket.is_empty()) {
            (true, true) => return Err("it names no bucket, which --all-buckets needs".to_owned()),
            (false, false) => {
                return Err(
                    "it names its bucket; import it into a type, with --all-buckets".to_owned()
                );
            }
            (false, true) => put.bucket.clone_from(&self.bucket.name),
            (true, false) => {}
        }
        put.bucket_type.clone_from(&self.bucket.bucket_type);
        Address::new(&put.bucket_type, &put.bucket, &put.key)
            .map(drop)
            .map_err(|error| error.message)
    }

    fn check(&self, put: &v1::PutRequest, terms: Terms) -> kv_core::Result<Lifetime> {
        let content = Content {
            content_type: put.content_type.clone(),
            metadata: put.metadata.clone(),
            indexes: put
                .indexes
                .iter()
                .cloned()
                .map(TryInto::try_into)
                .collect::<Result<_, _>>()?,
            value: put.value.clone(),
        };
        let lifetime = Lifetime {
            last_modified: stamp("last_modified", put.last_modified)?,
            ttl: duration("ttl", put.ttl)?,
            expires_at: stamp("expires_at", put.expires_at)?,
        };
        content.validate()?;
        lifetime.check(terms.ttl, self.now().plus(CLOCK_SLACK)).map(|()| lifetime)
    }

    /// The inner error is the row's fault. It blocks, so it is for the thread that reads.
    pub fn admit(&mut self, line: u64, mut put: v1::PutRequest) -> Result<Result<Item, String>> {
        if let Err(problem) = self.address(&mut put) {
            return Ok(Err(problem));
        }
        let terms = self.terms(&put.bucket)?;
        let now = self.now();
        let has_expired =
            |lifetime: Lifetime| lifetime.deadline(terms.ttl, now).is_some_and(|at| at <= now);
        Ok(self
            .check(&put, terms)
            .map(|lifetime| Item { line, put, lifetime, terms, has_expired: has_expired(lifetime) })
            .map_err(|error| error.message))
    }
}
