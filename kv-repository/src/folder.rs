//! One directory of a repository, whatever it is kept on.
//!
//! What will not pass, such as a damaged file or a refusal, is `InvalidArgument`. Any other failure
//! is `RepositoryUnavailable`.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use futures::stream::{self, StreamExt, TryStreamExt};
use kv_core::cluster::backup::{from_document, to_document};
use kv_core::cluster::place::Place;
use kv_core::{Error, Reason, Result};
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;

use crate::keys::Keys;

/// How many small files are asked for at once.
pub(crate) const AT_ONCE: usize = 16;

/// All that a process learns of repositories. The simulator has its own.
pub trait Storage: Send + Sync {
    fn open(&self, place: &Place) -> Result<Folder>;
}

/// Runs what would keep clients waiting, if it ran on their threads.
pub type Offload = fn(Box<dyn FnOnce() + Send>);

#[derive(Clone)]
pub struct Folder {
    pub place: Place,
    pub store: Arc<dyn ObjectStore>,
    pub keys: Arc<Keys>,
    pub offload: Offload,
    /// Whether its place is a path of this machine.
    pub is_local: bool,
}

#[derive(Default)]
pub(crate) struct Names {
    pub folders: BTreeSet<String>,
    pub files: BTreeSet<String>,
}

fn path_of(place: &Place) -> Result<Path> {
    Path::parse(place.split().1)
        .map_err(|error| Reason::InvalidArgument.because(format!("{place}: {error}")))
}

fn failed(place: &Place, error: &object_store::Error) -> Error {
    use object_store::Error::{InvalidPath, NotFound, PermissionDenied, Unauthenticated};
    let reason = match error {
        InvalidPath { .. } | NotFound { .. } | PermissionDenied { .. } | Unauthenticated { .. } => {
            Reason::InvalidArgument
        }
        _ => Reason::RepositoryUnavailable,
    };
    // The library's own text has the whole request, and how long each attempt took.
    let causes =
        std::iter::successors(Some(error as &dyn std::error::Error), |cause| cause.source());
    let cause = causes.last().map(ToString::to_string).unwrap_or_default();
    reason.because(format!("cannot use {place}: {cause:.500}"))
}

fn unless_missing<T>(place: &Place, outcome: object_store::Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        outcome => outcome.map(Some).map_err(|error| failed(place, &error)),
    }
}

impl Folder {
    pub fn child(&self, name: &str) -> Self {
        Self { place: self.place.child(name), ..self.clone() }
    }

    pub fn parent(&self) -> Self {
        Self { place: self.place.parent(), ..self.clone() }
    }

    pub(crate) fn fault(&self, name: &str, what: impl std::fmt::Display) -> Error {
        Reason::InvalidArgument.because(format!("{} {what}", self.place.child(name)))
    }

    pub(crate) async fn compute<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, result) = oneshot::channel();
        // Whoever asked may have given up.
        (self.offload)(Box::new(move || drop(reply.send(work()))));
        result.await.map_err(|_| Reason::Internal.because("a thread has stopped"))?
    }

    pub(crate) async fn get_as_stored(&self, name: &str) -> Result<Option<Bytes>> {
        let place = self.place.child(name);
        let path = path_of(&place)?;
        unless_missing(&place, async { self.store.get(&path).await?.bytes().await }.await)
    }

    pub(crate) async fn get(&self, name: &str) -> Result<Option<Bytes>> {
        let Some(stored) = self.get_as_stored(name).await? else { return Ok(None) };
        let (own, name) = (self.clone(), name.to_owned());
        let open = move || {
            own.keys.open(&name, stored, own.place.is_in_s3()).map_err(|it| own.fault(&name, it))
        };
        self.compute(open).await.map(Some)
    }

    pub(crate) async fn get_document<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let place = self.place.child(name).to_string();
        self.get(name).await?.map(|bytes| from_document(&place, &bytes)).transpose()
    }

    /// A file appears whole or not at all, and is on disk by then. Gives its ETag.
    pub(crate) async fn put_as_is(&self, name: &str, bytes: Bytes) -> Result<String> {
        let place = self.place.child(name);
        let stored = self.store.put(&path_of(&place)?, bytes.into()).await;
        Ok(stored.map_err(|error| failed(&place, &error))?.e_tag.unwrap_or_default())
    }

    pub(crate) async fn put(&self, name: &str, plain: Vec<u8>) -> Result<String> {
        let (keys, own_name) = (self.keys.clone(), name.to_owned());
        self.put_as_is(name, self.compute(move || keys.seal(&own_name, plain)).await?).await
    }

    pub(crate) async fn put_document(&self, name: &str, value: &impl Serialize) -> Result<()> {
        self.put(name, to_document(value)).await.map(drop)
    }

    /// The file's ETag, if it is there.
    pub(crate) async fn tag(&self, name: &str) -> Result<Option<String>> {
        let place = self.place.child(name);
        let found = unless_missing(&place, self.store.head(&path_of(&place)?).await)?;
        Ok(found.map(|meta| meta.e_tag.unwrap_or_default()))
    }

    /// In a directory, this makes a hard link.
    pub(crate) async fn copy_from(&self, other: &Self, name: &str) -> Result<()> {
        let (from, to) = (other.place.child(name), self.place.child(name));
        self.store.copy(&path_of(&from)?, &path_of(&to)?).await.map_err(|error| failed(&to, &error))
    }

    /// One that is not there has none.
    pub(crate) async fn names(&self) -> Result<Names> {
        let listed = self.store.list_with_delimiter(Some(&path_of(&self.place)?)).await;
        let listed = listed.map_err(|error| failed(&self.place, &error))?;
        let name = |path: &Path| path.filename().map(str::to_owned);
        Ok(Names {
            folders: listed.common_prefixes.iter().filter_map(name).collect(),
            files: listed.objects.iter().filter_map(|meta| name(&meta.location)).collect(),
        })
    }

    pub(crate) async fn remove(&self, names: impl IntoIterator<Item = String>) -> Result<()> {
        let remove = async |name: String| {
            let place = self.place.child(&name);
            unless_missing(&place, self.store.delete(&path_of(&place)?).await).map(drop)
        };
        let removals = Vec::from_iter(names.into_iter().map(remove));
        stream::iter(removals).buffer_unordered(AT_ONCE).try_collect().await
    }

    /// Removes it with all that it holds.
    pub(crate) async fn clear(&self) -> Result<()> {
        if self.is_local {
            // A write that was cut short leaves a file which the library does not list.
            let place = self.place.clone();
            let remove = move || match std::fs::remove_dir_all(place.split().1) {
                Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
                    Err(Reason::RepositoryUnavailable
                        .because(format!("cannot remove {place}: {error}")))
                }
                _ => Ok(()),
            };
            return self.compute(remove).await;
        }
        let mut left = vec![self.clone()];
        while let Some(folder) = left.pop() {
            let Names { folders, files } = folder.names().await?;
            folder.remove(files).await?;
            left.extend(folders.iter().map(|name| folder.child(name)));
        }
        Ok(())
    }
}
