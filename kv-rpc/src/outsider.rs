//! Callers of the cluster port whose certificate is no member's.

use std::sync::Arc;

use kv_core::cluster::peer_rights::Grant;
use kv_core::{Reason, Result};
use tokio_rustls::rustls::pki_types::CertificateDer;

use crate::reload::Reloading;
use crate::tls::Tls;

/// Each of its requests has this as an extension.
#[derive(Clone)]
pub struct Outsider {
    pub(crate) chain: Arc<[CertificateDer<'static>]>,
    pub(crate) tls: Arc<Reloading<Tls>>,
}

impl Outsider {
    pub fn of(extensions: &http::Extensions) -> Option<&Self> {
        extensions.get::<Option<Self>>()?.as_ref()
    }

    /// By the file as it is now, so that a change reaches the connections that are open.
    pub fn grant_as(&self, id: &str) -> Result<Grant> {
        let tls = self.tls.get();
        let entry = tls.peers.get(id).filter(|(authority, _)| authority.has_issued(&self.chain));
        entry.map(|(_, grant)| grant.clone()).ok_or_else(|| {
            Reason::PermissionDenied.because(format!(
                "the called cluster's security.peers_file does not have the cluster {id:.64} with \
                 the authority of this certificate"
            ))
        })
    }
}
