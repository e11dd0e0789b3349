//! Certificate authorities, and whom they vouch for.

use std::sync::Arc;

use tokio_rustls::rustls::crypto::CryptoProvider;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, UnixTime};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::server::danger::ClientCertVerifier;
use tokio_rustls::rustls::{self, RootCertStore};

pub fn provider() -> Arc<CryptoProvider> {
    #[expect(
        deprecated,
        reason = "it lacks post-quantum key exchange, but is what tonic's clients use"
    )]
    Arc::new(rustls::crypto::ring::default_provider())
}

pub(crate) fn certificates(pem: &[u8], what: &str) -> Result<Vec<CertificateDer<'static>>, String> {
    let all = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
    all.ok()
        .filter(|all| !all.is_empty())
        .ok_or_else(|| format!("the {what} is not a PEM certificate"))
}

/// One or, while it is being replaced, several.
pub(crate) struct Authority {
    pub pem: Vec<u8>,
    pub verifier: Arc<dyn ClientCertVerifier>,
    roots: Arc<RootCertStore>,
}

impl Authority {
    pub fn parse(pem: &[u8]) -> Result<Self, String> {
        let mut roots = RootCertStore::empty();
        for certificate in certificates(pem, "authority")? {
            roots.add(certificate).map_err(|error| error.to_string())?;
        }
        let roots = Arc::new(roots);
        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots.clone(), provider()).build();
        Ok(Self {
            pem: pem.to_vec(),
            verifier: verifier.map_err(|error| error.to_string())?,
            roots,
        })
    }

    pub fn any_of<'a>(all: impl IntoIterator<Item = &'a Self>) -> Result<Self, String> {
        Self::parse(&Vec::from_iter(all.into_iter().map(|it| &it.pem[..])).join(&b'\n'))
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.roots.roots.iter().any(|root| other.roots.roots.contains(root))
    }

    pub fn has_issued(&self, chain: &[CertificateDer]) -> bool {
        chain.split_first().is_some_and(|(own, intermediates)| {
            self.verifier.verify_client_cert(own, intermediates, UnixTime::now()).is_ok()
        })
    }
}
