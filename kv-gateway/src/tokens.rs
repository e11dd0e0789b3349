//! Bearer tokens, and the caller that a request runs as.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use kv_core::policy::access::{Caller, Need, Role};
use kv_core::{Reason, Result};
use ring::digest::{SHA256, digest};
use serde::Deserialize;

const TOKEN_BYTES_MIN: usize = 16;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    tokens: Vec<Entry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    name: String,
    token: String,
    role: Role,
    types: Option<BTreeSet<String>>,
}

/// By the hash of each token, so the time that a lookup takes says nothing of any.
pub struct Tokens(HashMap<Vec<u8>, Arc<Caller>>);

impl Tokens {
    pub fn parse(files: &[Vec<u8>]) -> Result<Self, String> {
        let expected = "each [[tokens]] table has a name, a token, a role (reader, writer or admin) \
                        and optionally types";
        let file: File = kv_rpc::from_secret_toml(&files.concat(), expected)?;
        let mut callers = HashMap::new();
        for (place, Entry { name, token, role, types }) in (1..).zip(file.tokens) {
            let problem = if name.is_empty() || name == token {
                "needs a name that can be shown"
            } else if token.len() < TOKEN_BYTES_MIN || !token.bytes().all(|b| b.is_ascii_graphic())
            {
                "needs a token of at least 16 ASCII characters, without spaces"
            } else if types.as_ref().is_some_and(BTreeSet::is_empty) {
                "has an empty list of types; leave it out to allow all"
            } else if callers
                .insert(hash(token.as_bytes()), Arc::new(Caller { name, role, types }))
                .is_some()
            {
                "repeats an earlier token"
            } else {
                continue;
            };
            return Err(format!("entry {place} {problem}"));
        }
        if callers.is_empty() { Err("it holds no token".to_owned()) } else { Ok(Self(callers)) }
    }

    pub fn identify(&self, token: Option<&[u8]>) -> Result<Arc<Caller>> {
        let refuse = |why| Reason::Unauthenticated.because(why);
        let token = token
            .ok_or_else(|| refuse("this call needs a token, as `authorization: Bearer TOKEN`"))?;
        self.0.get(&hash(token)).cloned().ok_or_else(|| refuse("the token is not known here"))
    }
}

fn hash(token: &[u8]) -> Vec<u8> {
    digest(&SHA256, token).as_ref().to_vec()
}

/// What follows a scheme, such as `Bearer`, in a request's `authorization` header.
pub fn credentials<'a>(headers: &'a http::HeaderMap, scheme: &str) -> Option<&'a [u8]> {
    let (given, rest) = headers.get(http::header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    given.eq_ignore_ascii_case(scheme).then(|| rest.trim().as_bytes())
}

tokio::task_local! {
    /// Set around each call, so that whatever resolves a type can check it.
    pub static CALLER: Arc<Caller>;
}

fn ask_caller(check: impl FnOnce(&Arc<Caller>) -> Result<()>) -> Result<()> {
    CALLER.try_with(check).map_err(|_| Reason::Internal.because("the call has no caller"))?
}

/// Whether the call in hand may use a type; `None` stands for the whole cluster.
pub fn check_type(bucket_type: Option<&str>) -> Result<()> {
    ask_caller(|caller| caller.check_type(bucket_type))
}

/// For a request that needs more than its method does.
pub fn check(need: Need) -> Result<()> {
    ask_caller(|caller| caller.check(need))
}

pub fn caller_name() -> String {
    CALLER.try_with(|caller| caller.name.clone()).unwrap_or_default()
}
