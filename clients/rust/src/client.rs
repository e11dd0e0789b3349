//! The connections to a cluster.

use std::sync::Arc;
use std::time::Duration;

use kv_core::Reason;
use tonic::transport::{Certificate, ClientTlsConfig};

use crate::call::Call;
use crate::error::{Error, Result};
use crate::gateways::{Bearer, Channel, Gateways};
use crate::request::Request;

const TIMEOUT: Duration = Duration::from_secs(30);
/// With other gateways to go to, one that is silent for this long counts as lost.
const SILENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Default)]
pub struct Options {
    pub token: Option<String>,
    /// Use TLS, trusting the system's authorities.
    pub tls: bool,
    /// Use TLS, trusting the authorities in this PEM text.
    pub ca_cert: Option<String>,
    /// The name that the gateways' certificates must have, in place of their hosts.
    pub tls_name: Option<String>,
}

impl Options {
    fn tls(&self) -> Option<ClientTlsConfig> {
        let config = match &self.ca_cert {
            Some(pem) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)),
            None if self.tls || self.tls_name.is_some() => {
                ClientTlsConfig::new().with_native_roots()
            }
            None => return None,
        };
        Some(self.tls_name.iter().fold(config, ClientTlsConfig::domain_name))
    }
}

/// Its clones share the connections.
#[derive(Clone)]
pub struct Client {
    gateways: Arc<Gateways>,
    timeout: Option<Duration>,
}

impl Client {
    /// Takes gateways as `HOST:PORT`, and connects to each as it is first used.
    pub fn connect(addresses: &[impl AsRef<str>], options: &Options) -> Result<Self> {
        let has_others = addresses.len() > 1;
        let dial = |address: &str| {
            let mut endpoint = match options.tls() {
                Some(tls) if has_others => kv_rpc::secure_endpoint(address, tls.timeout(SILENCE))?,
                Some(tls) => kv_rpc::secure_endpoint(address, tls)?,
                None => kv_rpc::endpoint(address)?,
            };
            if has_others {
                endpoint =
                    endpoint.http2_keep_alive_interval(SILENCE / 2).keep_alive_timeout(SILENCE);
            }
            Ok((address.to_owned(), kv_rpc::Channel::to(endpoint.connect_lazy())))
        };
        let channels = addresses.iter().map(|address| dial(address.as_ref().trim()));
        Self::over(channels.collect::<Result<_>>()?, options.token.as_deref())
    }

    /// On channels of the caller's, each with a name for errors.
    pub fn over(channels: Vec<(String, kv_rpc::Channel)>, token: Option<&str>) -> Result<Self> {
        let invalid = |message| Error::own(Reason::InvalidArgument, message);
        if channels.is_empty() {
            return Err(invalid("give the address of at least one gateway"));
        }
        let header = token.map(|token| format!("Bearer {}", token.trim()).parse()).transpose();
        let bearer =
            Bearer(header.map_err(|_| invalid("the token is not one line of ASCII characters"))?);
        let channels =
            channels.into_iter().map(|(name, it)| (name, Channel::new(it, bearer.clone())));
        Ok(Self { gateways: Arc::new(Gateways::new(channels.collect())), timeout: Some(TIMEOUT) })
    }

    /// The same, with another timeout for each call than 30 seconds.
    pub fn within(&self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self.clone() }
    }

    /// The same, but that it tries each gateway once, and for as long as that works on the call.
    pub fn without_retries(&self) -> Self {
        Self { timeout: None, ..self.clone() }
    }

    /// For a call that the gateway keeps waiting.
    pub(crate) fn longer_by(&self, wait: Duration) -> Self {
        Self { timeout: self.timeout.map(|timeout| timeout.saturating_add(wait)), ..self.clone() }
    }

    /// Makes any call of `ebb.v1`.
    pub async fn call<R: Request>(&self, request: R) -> Result<R::Response> {
        self.new_call().run(request).await
    }

    pub(crate) fn new_call(&self) -> Call<'_> {
        Call::new(&self.gateways, self.timeout)
    }

    /// For generated clients, which neither fail over nor retry.
    pub fn channel(&self) -> Channel {
        self.gateways.next().channel.clone()
    }
}
