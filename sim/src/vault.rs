//! The storage that backups go to. It is slow, and fails some calls before or after their effect.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::{BoxStream, StreamExt};
use kv_core::cluster::place::Place;
use kv_repository::{Folder, Keys, Storage};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use parking_lot::Mutex;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

const KEY: &str = "the key of every simulated backup";
const FAILURES: f64 = 0.002;

#[derive(Clone, Debug)]
pub struct Vault {
    files: Arc<InMemory>,
    /// With none, it never fails.
    luck: Option<Arc<Mutex<SmallRng>>>,
}

impl Vault {
    pub fn new(seed: u64) -> Self {
        Self {
            files: Arc::default(),
            luck: Some(Arc::new(Mutex::new(SmallRng::seed_from_u64(seed)))),
        }
    }

    /// The same files.
    pub fn sound(&self) -> Self {
        Self { luck: None, ..self.clone() }
    }

    async fn travel(&self) -> Result<()> {
        let Some(luck) = &self.luck else { return Ok(()) };
        let (millis, fails) = {
            let mut luck = luck.lock();
            (
                if luck.random_bool(0.003) {
                    luck.random_range(0..3000)
                } else {
                    luck.random_range(0..4)
                },
                luck.random_bool(FAILURES),
            )
        };
        tokio::time::sleep(Duration::from_millis(millis)).await;
        match fails {
            true => Err(object_store::Error::Generic {
                store: "vault",
                source: "the connection broke".into(),
            }),
            false => Ok(()),
        }
    }

    async fn call<T>(&self, effect: impl Future<Output = Result<T>>) -> Result<T> {
        self.travel().await?;
        let outcome = effect.await;
        self.travel().await.and(outcome)
    }
}

impl Storage for Vault {
    fn open(&self, place: &Place) -> kv_core::Result<Folder> {
        let (store, keys) = (Arc::new(self.clone()), Arc::new(Keys::parse(KEY)?));
        Ok(Folder { place: place.clone(), store, keys, offload: |work| work(), is_local: false })
    }
}

impl std::fmt::Display for Vault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("vault")
    }
}

#[tonic::async_trait]
impl ObjectStore for Vault {
    async fn put_opts(
        &self,
        at: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> Result<PutResult> {
        self.call(self.files.put_opts(at, payload, options)).await
    }

    async fn put_multipart_opts(
        &self,
        at: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.call(self.files.put_multipart_opts(at, options)).await
    }

    async fn get_opts(&self, at: &Path, options: GetOptions) -> Result<GetResult> {
        self.call(self.files.get_opts(at, options)).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        let own = self.clone();
        let delayed = paths.then(move |path| {
            let own = own.clone();
            async move { own.travel().await.and(path) }
        });
        self.files.delete_stream(delayed.boxed())
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.files.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.call(self.files.list_with_delimiter(prefix)).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.call(self.files.copy_opts(from, to, options)).await
    }
}
