//! TLS for the public and HTTP ports, and mutual TLS for the cluster port.

use std::sync::Arc;

use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use tokio_rustls::rustls::{self, RootCertStore, ServerConfig};
use tonic::transport::{Certificate, ClientTlsConfig, Identity};

/// What every cluster certificate is made out to. Addresses change with each pod, so it is the
/// authority, not the host, that makes a member.
const CLUSTER_NAME: &str = "ebb-cluster";

pub struct Tls {
    pub(crate) grpc: TlsAcceptor,
    pub(crate) web: TlsAcceptor,
    /// For calls to other members and peers.
    pub(crate) client: ClientTlsConfig,
}

fn certificates(pem: &[u8], what: &str) -> Result<Vec<CertificateDer<'static>>, String> {
    let all = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
    all.ok()
        .filter(|all| !all.is_empty())
        .ok_or_else(|| format!("the {what} is not a PEM certificate"))
}

impl Tls {
    /// From a certificate chain, its key and, for mutual TLS, the authorities to trust.
    pub fn parse(files: &[Vec<u8>]) -> Result<Self, String> {
        let [cert, key, authorities @ ..] = files else {
            return Err("a file is missing".to_owned());
        };
        let chain = certificates(cert, "certificate")?;
        let private = PrivateKeyDer::from_pem_slice(key)
            .map_err(|_| "the key is not an unencrypted PEM private key")?;
        let mut client = ClientTlsConfig::new().domain_name(CLUSTER_NAME);
        #[expect(
            deprecated,
            reason = "it lacks post-quantum key exchange, but is what tonic's clients use"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let builder = ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()
            .map_err(|error| error.to_string())?;
        let builder = match authorities.first() {
            None => builder.with_no_client_auth(),
            Some(pem) => {
                check_name(&chain[0])
                    .map_err(|_| format!("the certificate lacks the DNS name {CLUSTER_NAME}"))?;
                client = client
                    .identity(Identity::from_pem(cert, key))
                    .ca_certificate(Certificate::from_pem(pem));
                let mut roots = RootCertStore::empty();
                for authority in certificates(pem, "authority")? {
                    roots.add(authority).map_err(|error| error.to_string())?;
                }
                let verifier =
                    WebPkiClientVerifier::builder_with_provider(roots.into(), provider).build();
                builder.with_client_cert_verifier(verifier.map_err(|error| error.to_string())?)
            }
        };
        let web = builder.with_single_cert(chain, private).map_err(|error| error.to_string())?;
        let mut grpc = web.clone();
        grpc.alpn_protocols = vec![b"h2".to_vec()];
        Ok(Self { grpc: Arc::new(grpc).into(), web: Arc::new(web).into(), client })
    }
}

fn check_name(certificate: &CertificateDer) -> Result<(), Box<dyn std::error::Error>> {
    let parsed = ParsedCertificate::try_from(certificate)?;
    Ok(rustls::client::verify_server_name(&parsed, &CLUSTER_NAME.try_into()?)?)
}
