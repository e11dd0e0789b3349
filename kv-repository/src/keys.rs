//! Encrypts files with AES-256-GCM, under keys that the operator holds.
//!
//! A sealed file is a mark, its key's fingerprint, a random nonce and the cipher text. Its name is
//! authenticated with it.

use bytes::Bytes;
use kv_core::{Reason, Result, ensure};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hkdf::{HKDF_SHA256, Salt};
use ring::rand::{SecureRandom, SystemRandom};
use ring::{error::Unspecified, hmac};

const MARK: &[u8] = b"\0ebb sealed\0";
const FINGERPRINT_BYTES: usize = 8;
const SECRET_BYTES_MIN: usize = 32;

struct Key {
    fingerprint: Vec<u8>,
    cipher: LessSafeKey,
}

/// The first one seals, and each opens. With none, files are plain.
#[derive(Default)]
pub struct Keys(Vec<Key>);

fn failed(_: Unspecified) -> kv_core::Error {
    Reason::Internal.because("the cipher has failed")
}

impl Key {
    fn derive(secret: &[u8]) -> Result<Self, Unspecified> {
        let secret = Salt::new(HKDF_SHA256, MARK).extract(secret);
        let namer = hmac::Key::from(secret.expand(&[b"fingerprint"], hmac::HMAC_SHA256)?);
        Ok(Self {
            fingerprint: hmac::sign(&namer, &[]).as_ref()[..FINGERPRINT_BYTES].to_vec(),
            cipher: LessSafeKey::new(UnboundKey::from(secret.expand(&[b"cipher"], &AES_256_GCM)?)),
        })
    }
}

impl Keys {
    /// One secret on each line.
    pub fn parse(text: &str) -> Result<Self> {
        let secrets = Vec::from_iter(
            text.trim_start_matches('\u{feff}').lines().map(str::trim).filter(|it| !it.is_empty()),
        );
        ensure!(
            !secrets.is_empty() && secrets.iter().all(|it| it.len() >= SECRET_BYTES_MIN),
            InvalidArgument,
            "each line must be a key of {SECRET_BYTES_MIN} characters or more, as `openssl rand -base64 32` prints"
        );
        secrets
            .iter()
            .map(|it| Key::derive(it.as_bytes()).map_err(failed))
            .collect::<Result<_>>()
            .map(Self)
    }

    pub fn fingerprint(&self) -> Option<String> {
        self.0.first().map(|key| hex::encode(&key.fingerprint))
    }

    pub(crate) fn seal(&self, name: &str, mut plain: Vec<u8>) -> Result<Bytes> {
        let Some(key) = self.0.first() else { return Ok(plain.into()) };
        let mut nonce = [0; NONCE_LEN];
        SystemRandom::new().fill(&mut nonce).map_err(failed)?;
        let once = Nonce::assume_unique_for_key(nonce);
        key.cipher.seal_in_place_append_tag(once, Aad::from(name), &mut plain).map_err(failed)?;
        Ok([MARK, &key.fingerprint, &nonce, &plain].concat().into())
    }

    /// Where others can write, a file that is not sealed may be anyone's.
    pub(crate) fn open(
        &self,
        name: &str,
        stored: Bytes,
        must_be_sealed: bool,
    ) -> Result<Bytes, String> {
        let damaged = || "is damaged".to_owned();
        let Some(sealed) = stored.strip_prefix(MARK) else {
            return if must_be_sealed {
                Err("is damaged, or not encrypted".to_owned())
            } else {
                Ok(stored)
            };
        };
        let (fingerprint, rest) =
            sealed.split_first_chunk::<FINGERPRINT_BYTES>().ok_or_else(damaged)?;
        let (nonce, text) = rest.split_first_chunk::<NONCE_LEN>().ok_or_else(damaged)?;
        let key =
            self.0.iter().find(|key| key.fingerprint == fingerprint).ok_or_else(|| {
                match self.0.len() {
                    0 => "is encrypted; give its key in backup.key_file".to_owned(),
                    _ => "is encrypted with another key than those in backup.key_file".to_owned(),
                }
            })?;
        let (mut text, nonce) = (text.to_vec(), Nonce::assume_unique_for_key(*nonce));
        let length = key
            .cipher
            .open_in_place(nonce, Aad::from(name), &mut text)
            .map_err(|_| damaged())?
            .len();
        Ok(Bytes::from(text).slice(..length))
    }
}
