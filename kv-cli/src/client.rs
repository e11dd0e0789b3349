//! The connection to a gateway, and the options that all client commands share.

use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use proto::v1::aae_fold_client::AaeFoldClient;
use proto::v1::audit_client::AuditClient;
use proto::v1::backups_client::BackupsClient;
use proto::v1::buckets_client::BucketsClient;
use proto::v1::cluster_client::ClusterClient;
use proto::v1::feeds_client::FeedsClient;
use proto::v1::holds_client::HoldsClient;
use proto::v1::jobs_client::JobsClient;
use proto::v1::key_value_client::KeyValueClient;
use proto::v1::peers_client::PeersClient;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Certificate, ClientTlsConfig};

use crate::exit::{Failure, bad_input};
use crate::output::{self, Format};
use crate::parse::Bucket;

#[derive(clap::Args)]
#[command(next_help_heading = "Client options")]
pub struct ClientArgs {
    /// The gateway to talk to
    #[arg(
        long,
        global = true,
        env = "EBB_ENDPOINT",
        default_value = "127.0.0.1:7700",
        value_name = "HOST:PORT"
    )]
    pub endpoint: String,
    /// How to print results; json is one message of the API a line
    #[arg(long, global = true, value_enum, default_value_t)]
    pub output: Format,
    /// Use TLS, trusting the system's authorities
    #[arg(long, global = true, env = "EBB_TLS")]
    tls: bool,
    /// Use TLS, trusting the authorities in this PEM file
    #[arg(long, global = true, env = "EBB_CA_CERT", value_name = "FILE")]
    ca_cert: Option<PathBuf>,
    /// The name that the gateway's certificate must have [default: the endpoint's host]
    #[arg(long, global = true, env = "EBB_TLS_NAME", value_name = "NAME")]
    tls_name: Option<String>,
    /// A file that holds the token; or set EBB_TOKEN. No flag takes one, as others could see it
    #[arg(long, global = true, value_name = "FILE")]
    token_file: Option<PathBuf>,
}

fn read(path: &Path) -> Result<String> {
    std::fs::read_to_string(path)
        .map_err(|error| bad_input(format!("cannot read {}: {error}", path.display())))
}

impl ClientArgs {
    fn tls(&self) -> Result<Option<ClientTlsConfig>> {
        let config = match &self.ca_cert {
            Some(path) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read(path)?)),
            None if self.tls || self.tls_name.is_some() => {
                ClientTlsConfig::new().with_native_roots()
            }
            None => return Ok(None),
        };
        Ok(Some(self.tls_name.iter().fold(config, ClientTlsConfig::domain_name)))
    }

    fn bearer(&self) -> Result<Bearer> {
        let token =
            self.token_file.as_deref().map(read).transpose()?.or(std::env::var("EBB_TOKEN").ok());
        let header = token.map(|token| format!("Bearer {}", token.trim()).parse()).transpose();
        Ok(Bearer(header.map_err(|_| bad_input("the token is not one line of ASCII characters"))?))
    }
}

/// Adds the token to each call.
#[derive(Clone)]
pub struct Bearer(Option<AsciiMetadataValue>);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: tonic::Request<()>) -> tonic::Result<tonic::Request<()>> {
        if let Some(header) = &self.0 {
            request.metadata_mut().insert("authorization", header.clone());
        }
        Ok(request)
    }
}

pub type Channel = InterceptedService<tonic::transport::Channel, Bearer>;

pub struct Client {
    channel: Channel,
    pub format: Format,
}

impl Client {
    pub fn new(args: &ClientArgs) -> Result<Self> {
        Self::to(&args.endpoint, args)
    }

    /// Like [`Client::new`], for another gateway.
    pub fn to(address: &str, args: &ClientArgs) -> Result<Self> {
        let endpoint = match args.tls()? {
            Some(tls) => kv_rpc::secure_endpoint(address, tls)?,
            None => kv_rpc::endpoint(address)?,
        };
        Ok(Self {
            channel: Channel::new(endpoint.connect_lazy(), args.bearer()?),
            format: args.output,
        })
    }

    /// A bare name is a bucket of the default type, which is easily given in place of a type.
    pub async fn note_if_type(&self, Bucket { bucket_type, name }: &Bucket) {
        let request = proto::v1::GetTypeRequest { bucket_type: name.clone() };
        // Any failure that matters is met again by the command's own call.
        if bucket_type == kv_core::records::address::DEFAULT_TYPE
            && !name.is_empty()
            && self.buckets().get_type(request).await.is_ok()
        {
            let name = output::plain(name);
            eprintln!(
                "Note: this is the bucket default/{name}. The buckets of the type {name} are \
                 written {name}/BUCKET."
            );
        }
    }

    pub fn key_value(&self) -> KeyValueClient<Channel> {
        kv_rpc::unlimited!(KeyValueClient::new(self.channel.clone()))
    }

    pub fn buckets(&self) -> BucketsClient<Channel> {
        BucketsClient::new(self.channel.clone())
    }

    pub fn folds(&self) -> AaeFoldClient<Channel> {
        AaeFoldClient::new(self.channel.clone())
    }

    pub fn jobs(&self) -> JobsClient<Channel> {
        JobsClient::new(self.channel.clone())
    }

    pub fn holds(&self) -> HoldsClient<Channel> {
        HoldsClient::new(self.channel.clone())
    }

    pub fn feeds(&self) -> FeedsClient<Channel> {
        FeedsClient::new(self.channel.clone())
    }

    pub fn audit(&self) -> AuditClient<Channel> {
        AuditClient::new(self.channel.clone())
    }

    pub fn backups(&self) -> BackupsClient<Channel> {
        BackupsClient::new(self.channel.clone())
    }

    pub fn peers(&self) -> PeersClient<Channel> {
        PeersClient::new(self.channel.clone())
    }

    pub fn cluster(&self) -> ClusterClient<Channel> {
        ClusterClient::new(self.channel.clone())
    }
}

/// Says what is about to be removed and, unless `yes`, asks. With nobody to ask, it refuses.
pub fn confirm(what: &str, yes: bool) -> Result<()> {
    let what = output::plain(what);
    if yes {
        eprintln!("This will {what}.");
        return Ok(());
    }
    if !std::io::stdin().is_terminal() {
        return Err(Failure::Refused(format!("this would {what}; add --yes to go ahead")).into());
    }
    eprint!("This will {what}. Go ahead? [y/N] ");
    std::io::stderr().flush()?;
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Failure::Refused("nothing was changed".to_owned()).into()),
    }
}
