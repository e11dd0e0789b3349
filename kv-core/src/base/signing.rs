//! The cluster's Ed25519 key. Public keys and signatures are written in Base64.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ring::hmac;
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use serde::{Deserialize, Serialize};

use crate::{Reason, Result};

const SALT_BYTES: usize = 16;

/// Only control members have it.
#[derive(Clone, Serialize, Deserialize)]
pub struct SigningKey {
    pub seed: [u64; 4],
}

impl std::fmt::Debug for SigningKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("SigningKey")
    }
}

impl SigningKey {
    fn secret(&self) -> Vec<u8> {
        self.seed.map(u64::to_be_bytes).concat()
    }

    fn pair(&self) -> Ed25519KeyPair {
        Ed25519KeyPair::from_seed_unchecked(&self.secret()).expect("any 32 bytes are a seed")
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(self.pair().public_key().as_ref().try_into().expect("it has 32 bytes"))
    }

    pub fn sign(&self, message: &[u8]) -> String {
        BASE64_STANDARD.encode(self.pair().sign(message))
    }

    /// The same at every control member, and unknown to anyone else until it is shown.
    pub fn salt(&self, subject: u64) -> String {
        let key = hmac::Key::new(hmac::HMAC_SHA256, &self.secret());
        hex::encode(&hmac::sign(&key, &subject.to_be_bytes()).as_ref()[..SALT_BYTES])
    }
}

#[derive(Clone, Copy, Debug)]
pub struct PublicKey([u8; 32]);

impl PublicKey {
    pub fn has_signed(&self, message: &[u8], signature: &str) -> bool {
        let key = UnparsedPublicKey::new(&ED25519, self.0);
        BASE64_STANDARD.decode(signature).is_ok_and(|bytes| key.verify(message, &bytes).is_ok())
    }
}

impl std::fmt::Display for PublicKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&BASE64_STANDARD.encode(self.0))
    }
}

impl std::str::FromStr for PublicKey {
    type Err = crate::Error;

    fn from_str(text: &str) -> Result<Self> {
        let bytes = BASE64_STANDARD.decode(text.trim()).ok().and_then(|it| it.try_into().ok());
        bytes.map(Self).ok_or_else(|| {
            Reason::InvalidArgument
                .because("a public key is 32 bytes in Base64, as `ebb cluster signing-key` prints")
        })
    }
}
