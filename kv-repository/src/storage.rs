//! The machine's own directories, and S3.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use kv_core::cluster::place::Place;
use kv_core::{Error, Reason, Result, ensure};
use object_store::aws::AmazonS3Builder;
use object_store::local::LocalFileSystem;
use object_store::{ClientOptions, ObjectStore, RetryConfig};
use parking_lot::Mutex;
use serde::Deserialize;

use crate::folder::{Folder, Storage};
use crate::keys::Keys;

/// A job tries again by itself, and meanwhile says what holds it up.
const RETRIES: usize = 3;
/// Enough for the largest object on a slow line.
const REQUEST_LIMIT: Duration = Duration::from_secs(300);
const CLIENTS_MAX: usize = 16;

/// The settings of the section `s3`.
#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct S3 {
    pub endpoint: Option<String>,
    pub region: String,
    pub access_key_id: Option<String>,
    pub secret_access_key: Option<String>,
    pub credentials_file: Option<PathBuf>,
    pub instance_credentials: bool,
}

impl std::fmt::Debug for S3 {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("S3")
            .field("endpoint", &self.endpoint)
            .field("access_key_id", &self.access_key_id)
            .field("secret_access_key", &self.secret_access_key.as_ref().map(|_| "hidden"))
            .field("credentials_file", &self.credentials_file)
            .finish_non_exhaustive()
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Credentials {
    Given { id: String, secret: String, token: Option<String> },
    OfTheInstance,
}

fn unusable(setting: &str, path: &Path, cause: impl std::fmt::Display) -> Error {
    Reason::InvalidArgument.because(format!("cannot use {setting}, {}: {cause}", path.display()))
}

/// As the AWS tools write them: the profile `default`, or the only one.
fn credentials_in(path: &Path) -> Result<Credentials> {
    let unusable = |cause: &dyn std::fmt::Display| unusable("s3.credentials_file", path, cause);
    let file = ini::Ini::load_from_file_noescape(path).map_err(|error| unusable(&error))?;
    let profiles =
        Vec::from_iter(file.iter().map(|(_, profile)| profile).filter(|it| !it.is_empty()));
    let only = profiles.first().copied().filter(|_| profiles.len() == 1);
    let profile = file
        .section(Some("default"))
        .or(only)
        .ok_or_else(|| unusable(&"it has no [default] profile"))?;
    let field = |name: &str| {
        profile.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, it)| it.to_owned())
    };
    let required = |name| field(name).ok_or_else(|| unusable(&format_args!("it has no {name}")));
    Ok(Credentials::Given {
        id: required("aws_access_key_id")?,
        secret: required("aws_secret_access_key")?,
        token: field("aws_session_token"),
    })
}

impl S3 {
    /// The library would otherwise ask the cloud's metadata address, unbidden.
    fn credentials(&self) -> Result<Credentials> {
        let given = self.access_key_id.clone().zip(self.secret_access_key.clone());
        match (given, &self.credentials_file, self.instance_credentials) {
            (Some((id, secret)), None, false) => Ok(Credentials::Given { id, secret, token: None }),
            (None, Some(path), false) => credentials_in(path),
            (None, None, true) => Ok(Credentials::OfTheInstance),
            _ => Err(Reason::InvalidArgument.because(
                "S3 needs exactly one of s3.credentials_file, s3.access_key_id with \
                 s3.secret_access_key, and s3.instance_credentials",
            )),
        }
    }

    fn connect(&self, bucket: &str, credentials: Credentials) -> Result<Arc<dyn ObjectStore>> {
        // It fails only if there is one already.
        Arc::unwrap_or_clone(kv_rpc::provider()).install_default().unwrap_or_default();
        let mut builder = match credentials {
            Credentials::OfTheInstance => AmazonS3Builder::from_env(),
            Credentials::Given { id, secret, token } => {
                let builder =
                    AmazonS3Builder::new().with_access_key_id(id).with_secret_access_key(secret);
                token.into_iter().fold(builder, AmazonS3Builder::with_token)
            }
        };
        let mut options = ClientOptions::new().with_timeout(REQUEST_LIMIT);
        if let Some(endpoint) = &self.endpoint {
            let url = reqwest::Url::parse(endpoint)
                .ok()
                .filter(|url| ["http", "https"].contains(&url.scheme()));
            let url = url.ok_or_else(|| {
                Reason::InvalidArgument
                    .because("s3.endpoint must be a URL, such as https://s3.example.com")
            })?;
            options = options.with_allow_http(url.scheme() == "http");
            builder = builder.with_endpoint(url.as_str());
        }
        ensure!(
            self.region.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)),
            InvalidArgument,
            "s3.region must be a name such as eu-west-1"
        );
        let retry = RetryConfig { max_retries: RETRIES, ..RetryConfig::default() };
        let builder = builder.with_bucket_name(bucket).with_region(&self.region);
        let built = builder.with_client_options(options).with_retry(retry).build();
        Ok(Arc::new(
            built.map_err(|error| {
                Reason::InvalidArgument.because(format!("cannot use S3: {error}"))
            })?,
        ))
    }
}

/// Its files are read at each use, so keys and credentials can be changed while a node runs.
pub struct Access {
    key_file: Option<PathBuf>,
    s3: S3,
    clients: Mutex<BTreeMap<(String, Credentials), Arc<dyn ObjectStore>>>,
}

impl Access {
    pub fn new(key_file: Option<PathBuf>, s3: S3) -> Self {
        Self { key_file, s3, clients: Mutex::default() }
    }

    pub fn keys(&self) -> Result<Keys> {
        let Some(path) = &self.key_file else { return Ok(Keys::default()) };
        let text =
            std::fs::read_to_string(path).map_err(|it| unusable("backup.key_file", path, it))?;
        Keys::parse(&text).map_err(|it| unusable("backup.key_file", path, it))
    }

    fn client(&self, bucket: &str) -> Result<Arc<dyn ObjectStore>> {
        ensure!(
            self.key_file.is_some(),
            InvalidArgument,
            "what goes to S3 is encrypted; set backup.key_file to a file that `openssl rand -base64 32` has made"
        );
        let (wanted, mut clients) =
            ((bucket.to_owned(), self.s3.credentials()?), self.clients.lock());
        if let Some(client) = clients.get(&wanted) {
            return Ok(client.clone());
        }
        if clients.len() == CLIENTS_MAX {
            clients.clear();
        }
        let client = self.s3.connect(bucket, wanted.1.clone())?;
        Ok(clients.entry(wanted).or_insert(client).clone())
    }
}

impl Storage for Access {
    fn open(&self, place: &Place) -> Result<Folder> {
        let store = match place.split().0 {
            Some(bucket) => self.client(bucket)?,
            None => Arc::new(LocalFileSystem::new().with_fsync(true).with_automatic_cleanup(true)),
        };
        #[expect(clippy::disallowed_methods, reason = "the simulator has a Storage of its own")]
        let offload = |work| drop(tokio::task::spawn_blocking(work));
        Ok(Folder {
            place: place.clone(),
            store,
            keys: Arc::new(self.keys()?),
            offload,
            is_local: !place.is_in_s3(),
        })
    }
}
