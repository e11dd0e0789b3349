//! TLS for the public and HTTP ports, and mutual TLS for the cluster port.

use std::sync::Arc;

use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::ParsedCertificate;
use tokio_rustls::rustls::{self, ServerConfig};
use tonic::transport::{Certificate, ClientTlsConfig, Identity};

use crate::authority::{Authority, certificates, provider};
use crate::peers::{self, Peers};

/// What every cluster certificate is made out to. Addresses change with each pod, so it is the
/// authority, not the host, that makes a member.
const CLUSTER_NAME: &str = "ebb-cluster";

pub struct Tls {
    pub(crate) grpc: TlsAcceptor,
    pub(crate) web: TlsAcceptor,
    /// For calls to other members.
    pub(crate) client: ClientTlsConfig,
    /// Only with mutual TLS.
    members: Option<Authority>,
    pub(crate) peers: Peers,
}

impl Tls {
    /// From a certificate chain, its key and, for mutual TLS, the members' authority and any peers.
    pub fn parse(files: &[Vec<u8>]) -> Result<Self, String> {
        let [cert, key, trusted @ ..] = files else {
            return Err("a file is missing".to_owned());
        };
        let chain = certificates(cert, "certificate")?;
        let private = PrivateKeyDer::from_pem_slice(key)
            .map_err(|_| "the key is not an unencrypted PEM private key")?;
        let members = trusted.first().map(|pem| Authority::parse(pem)).transpose()?;
        let (mut client, mut peers) =
            (ClientTlsConfig::new().domain_name(CLUSTER_NAME), Peers::new());
        let builder = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(|error| error.to_string())?;
        let builder = match &members {
            None => builder.with_no_client_auth(),
            Some(members) => {
                check_name(&chain[0])
                    .map_err(|_| format!("the certificate lacks the DNS name {CLUSTER_NAME}"))?;
                client = client
                    .identity(Identity::from_pem(cert, key))
                    .ca_certificate(Certificate::from_pem(&members.pem));
                peers = peers::parse(trusted.get(1).map_or(&[], Vec::as_slice), members)?;
                let all = peers.values().map(|(authority, _)| authority).chain([members]);
                builder.with_client_cert_verifier(Authority::any_of(all)?.verifier)
            }
        };
        let web = builder.with_single_cert(chain, private).map_err(|error| error.to_string())?;
        let mut grpc = web.clone();
        grpc.alpn_protocols = vec![b"h2".to_vec()];
        Ok(Self { grpc: Arc::new(grpc).into(), web: Arc::new(web).into(), client, members, peers })
    }

    pub(crate) fn is_outsider(&self, chain: &[CertificateDer]) -> bool {
        self.members.as_ref().is_some_and(|members| !members.has_issued(chain))
    }

    /// At first contact the id is empty, and any peer may answer.
    pub(crate) fn client_of_peer(&self, id: &str) -> ClientTlsConfig {
        let meant = self.peers.iter().filter(|(known, _)| id.is_empty() || *known == id);
        let authorities = meant.map(|(_, (authority, _))| Certificate::from_pem(&authority.pem));
        self.client.clone().ca_certificates(authorities)
    }
}

fn check_name(certificate: &CertificateDer) -> Result<(), Box<dyn std::error::Error>> {
    let parsed = ParsedCertificate::try_from(certificate)?;
    Ok(rustls::client::verify_server_name(&parsed, &CLUSTER_NAME.try_into()?)?)
}
